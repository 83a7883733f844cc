"""Drafters propose; the verifier decides."""

from collections.abc import Callable
from typing import Protocol

from draftlight_backend.sampling.sampler import Sampler
from draftlight_backend.sampling.verify import Draft

GoOn = Callable[[float], bool]  # told the confidence in each token drawn, it says whether to draw another


class Drafter(Protocol):
    def propose(self, tokens: list[int], k: int, sampler: Sampler, go_on: GoOn | None = None) -> Draft:
        """Up to k tokens to follow `tokens`."""

    def reveal(self, draft: list[int]) -> None:
        """Tells it the ids of its draft, which reach the host only with the verdict."""
