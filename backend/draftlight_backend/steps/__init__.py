"""Ways to run one pass of a network over its cache: native replay, eager PyTorch and compiled PyTorch."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class Step(Protocol):
    max_rows: int

    def __call__(self, tokens: Sequence[int], start: int, outputs: int) -> Tensor | None:
        """Reads `tokens` into the cache from slot `start` on.

        Returns float32 logits for the last `outputs` of them, which the caller may keep; None for 0.
        """
