"""Drafters propose; the verifier decides."""

from collections.abc import Iterator
from typing import Protocol

from ..sampler import Sampler
from ..verify import Draft


class Drafter(Protocol):
    context: float  # the most tokens it can continue from

    def prepare(self, tokens: list[int]) -> Iterator[object]:
        """Catches up with `tokens`, yielding before each slow part so that the caller can give up."""

    def propose(self, tokens: list[int], k: int, sampler: Sampler) -> Draft:
        """Up to k tokens to follow `tokens`."""

    def reveal(self, draft: list[int]) -> None:
        """Tells it the ids of its draft, which reach the host only with the verdict."""
