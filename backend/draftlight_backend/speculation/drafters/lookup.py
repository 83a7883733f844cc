"""This drafter finds the latest tokens earlier in the chat, and copies what followed them there."""

from bisect import bisect_right
from collections.abc import Iterator

from draftlight_backend.machine.graphs import upload
from draftlight_backend.requests import MAX_K
from draftlight_backend.sampling.probabilities import point_masses
from draftlight_backend.sampling.sampler import Sampler
from draftlight_backend.sampling.verify import Draft
from draftlight_backend.speculation.drafters.interface import ChatView

from .interface import Branch, Drafter, Offer, ShouldContinue
from .suffixes import SuffixIndex

# A match's length falls into groups with these borders, and each group has a usual acceptance.
MATCH_BORDERS = (1, 2, 3, 4, 6, 9, 14, 24)
MATCH_ACCEPTANCES = (0.0, 0.17, 0.45, 0.6, 0.7, 0.8, 0.86, 0.9, 0.93)


def match_acceptance(length: int) -> float:
    return MATCH_ACCEPTANCES[bisect_right(MATCH_BORDERS, length)]


class LookupDrafter(Drafter):
    name = "lookup"

    def __init__(self) -> None:
        self._index = SuffixIndex()
        self._num_suggested = 0  # how many of the index's tokens are not the chat's

    def begin_reply(self, prompt: list[int], chat: ChatView) -> None:
        self._num_suggested = len(chat.suggested)
        if not chat.suggested:
            self._index.rewind_to(prompt)
            return
        before_reply = [*prompt[: chat.reply_start], *chat.suggested]
        self._index.rewind_to(before_reply)
        for token in before_reply[len(self._index.tokens) :]:
            self._index.add(token)

    def offer(self, tokens: list[int]) -> Offer:
        self._index_new(tokens)
        length = self._index.match.length
        return Offer(self, match_acceptance(length), match_length=length)

    def propose(
        self, tokens: list[int], k: int, sampler: Sampler, should_continue: ShouldContinue | None
    ) -> Draft:
        copied = upload(self._copy(k), sampler.device)
        return Draft(copied, point_masses(copied, sampler.vocabulary))

    def branches(self, tokens: list[int], chain: Draft, is_own: bool, can_read: bool) -> list[Branch]:
        """Follows another drafter's chain, and suggests its match wherever that differs or goes further."""
        if is_own:
            return []
        branches = []
        for depth, drafted in enumerate([*(chain.tokens.tolist() if can_read else ()), None]):
            length = self._index.match.length
            if length and (copied := self._copy(MAX_K))[0] != drafted:
                chances = [match_acceptance(length + index) for index in range(MAX_K)]
                branches.append(Branch(depth, upload(copied, chain.tokens.device), chances, self.name))
            if drafted is not None:
                self._index.add(drafted)
        self._index.truncate(len(tokens) + self._num_suggested)
        return branches

    def hindsight(self, tokens: list[int], committed: list[int]) -> Iterator[tuple[int, bool]]:
        self._index_new(tokens)
        for token in committed:
            match = self._index.match
            if match.length:
                yield match.length, self._index.tokens[match.follower] == token
            self._index.add(token)

    def _copy(self, count: int) -> list[int]:
        start = self._index.match.follower
        # A match that runs into the end is a repeating pattern.
        return (self._index.tokens[start : start + count] * count)[:count]

    def _index_new(self, tokens: list[int]) -> None:
        for token in tokens[len(self._index.tokens) - self._num_suggested :]:
            self._index.add(token)
