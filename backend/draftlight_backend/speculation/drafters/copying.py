"""This is the base of the drafters that find the latest tokens in a text, and copy what followed them."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from draftlight_backend.machine.graphs import upload
from draftlight_backend.sampling.probabilities import point_masses
from draftlight_backend.sampling.sampler import Sampler
from draftlight_backend.sampling.verify import Draft

from .interface import Branch, Drafter, Offer, ShouldContinue

# A match's length falls into groups with these borders, and each group has a usual acceptance.
MATCH_BORDERS = (1, 2, 3, 4, 6, 9, 14, 24)
MATCH_ACCEPTANCES = (0.0, 0.17, 0.45, 0.6, 0.7, 0.8, 0.86, 0.9, 0.93)


def match_acceptance(length: int) -> float:
    return MATCH_ACCEPTANCES[bisect_right(MATCH_BORDERS, length)]


class Copy(NamedTuple):
    match_length: int
    tokens: Sequence[int]  # up to MAX_K, and none without a match


NO_COPY = Copy(0, ())


class CopyingDrafter(Drafter):
    def copies(self, tokens: list[int], path: Sequence[int] = ()) -> Iterator[Copy]:
        """Gives what it would copy after `tokens`, and then after each further token of `path`."""
        raise NotImplementedError

    def offer(self, tokens: list[int]) -> Offer:
        length, copied = next(self.copies(tokens))
        return Offer(self, match_acceptance(length), match_length=length, max_length=len(copied))

    def propose(
        self, tokens: list[int], k: int, sampler: Sampler, should_continue: ShouldContinue | None
    ) -> Draft:
        copied = upload(next(self.copies(tokens)).tokens[:k], sampler.device)
        return Draft(copied, point_masses(copied, sampler.vocabulary))

    def branches(self, tokens: list[int], chain: Draft, is_own: bool, can_read: bool) -> Iterator[Branch]:
        """Follows another drafter's chain, and suggests its match wherever that differs or goes further."""
        if is_own:
            return
        drafted = chain.tokens.tolist() if can_read else []
        for depth, (length, copied) in enumerate(self.copies(tokens, drafted)):
            if length and [copied[0]] != drafted[depth : depth + 1]:
                chances = [match_acceptance(length + index) for index in range(len(copied))]
                yield Branch(depth, upload(copied, chain.tokens.device), chances, self.name)

    def hindsight(self, tokens: list[int], committed: list[int]) -> Iterator[tuple[int, bool]]:
        for token, (length, copied) in zip(committed, self.copies(tokens, committed), strict=False):
            if length:
                yield length, copied[0] == token
