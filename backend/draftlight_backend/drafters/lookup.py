"""Drafts by finding the latest tokens earlier in the chat and copying what followed them there."""

import math
from collections.abc import Iterator

from ..graphs import upload
from ..runner import shared_prefix
from ..sampler import Sampler
from ..sampling import point_masses
from ..verify import Draft

MATCH_LENGTHS = (6, 4, 3, 2)  # longest first


class LookupDrafter:
    context = math.inf

    def __init__(self) -> None:
        self._indexed: list[int] = []
        self._follower: dict[tuple[int, ...], int] = {}  # where the token after a run last stood

    def prepare(self, tokens: list[int]) -> Iterator[object]:
        self._index(tokens)
        return iter(())

    def propose(self, tokens: list[int], k: int, sampler: Sampler) -> Draft:
        self._index(tokens)
        matches = (self._follower.get(tuple(tokens[-length:])) for length in MATCH_LENGTHS)
        start = next((match for match in matches if match is not None), None)
        if start is None:
            return sampler.draft(0)
        following = tokens[start : start + k]
        # A match that runs into the end is a repeating pattern.
        proposal = upload((following * k)[:k], sampler.device)
        return Draft(proposal, point_masses(proposal, sampler.vocabulary))

    def reveal(self, draft: list[int]) -> None:
        """It knew them already."""

    def _index(self, tokens: list[int]) -> None:
        if shared_prefix(self._indexed, tokens) < len(self._indexed):
            self._indexed, self._follower = [], {}
        for position in range(len(self._indexed), len(tokens)):
            for length in MATCH_LENGTHS:
                if length <= position:
                    self._follower[tuple(tokens[position - length : position])] = position
            self._indexed.append(tokens[position])
