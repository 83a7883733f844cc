"""Drafts by finding the latest tokens earlier in the chat and copying what followed them there."""

from collections.abc import Iterator

from draftlight_backend.machine.graphs import upload
from draftlight_backend.sampling.probabilities import point_masses
from draftlight_backend.sampling.sampler import Sampler
from draftlight_backend.sampling.verify import Draft

from . import GoOn
from .suffixes import SuffixIndex


class LookupDrafter:
    """Within a reply the tokens only grow, so nothing here looks at the whole chat again."""

    def __init__(self) -> None:
        self._index = SuffixIndex()

    def begin_reply(self, prompt: list[int]) -> None:
        self._index.rewind_to(prompt)

    def match_length(self, tokens: list[int]) -> int:
        for token in tokens[len(self._index.tokens) :]:
            self._index.add(token)
        return self._index.match.length

    def hindsight(self, committed: list[int]) -> Iterator[tuple[int, bool]]:
        """Reads on, giving for each token that had a match its length, and whether it foretold the token."""
        for token in committed:
            length, follower = self._index.match
            if length:
                yield length, self._index.tokens[follower] == token
            self._index.add(token)

    def propose(self, tokens: list[int], k: int, sampler: Sampler, go_on: GoOn | None = None) -> Draft:
        if not self.match_length(tokens):
            return sampler.draft(0)
        start = self._index.match.follower
        # A match that runs into the end is a repeating pattern.
        proposal = upload((tokens[start : start + k] * k)[:k], sampler.device)
        return Draft(proposal, point_masses(proposal, sampler.vocabulary))

    def reveal(self, draft: list[int]) -> None:
        """It knew them already."""
