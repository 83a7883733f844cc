"""One model with its cache, and the knowledge of which tokens that cache holds."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .steps import Step


class Runner:
    """Callers say which tokens they want; rejection, stop, edit and chat switch need nothing more."""

    def __init__(self, step: Step, context: int, vocabulary: int) -> None:
        self.context = context
        self.vocabulary = vocabulary
        self._step = step
        self._cached: list[int] = []

    def prefill(self, tokens: list[int], unless_within: int = 1) -> Iterator[int]:
        """Reads all but the last token, yielding how many are cached before each chunk.

        Reads nothing if at most `unless_within` tokens are missing: the next pass takes those along.
        """
        self._keep_shared(tokens, at_most=len(tokens) - 1)
        if len(tokens) - len(self._cached) > unless_within:
            yield from self._read_chunks(tokens, len(tokens) - 1)

    def logits(self, tokens: list[int], rows: int = 1) -> Tensor:
        """[rows][vocabulary]: the logits after each of the last `rows` tokens, which are always computed."""
        self._keep_shared(tokens, at_most=len(tokens) - rows)
        for _ in self._read_chunks(tokens, len(tokens) - self._step.max_rows):
            pass
        logits = self._read(tokens[len(self._cached) :], rows)
        assert logits is not None
        # Heads are padded to different sizes, and a padding row is no token.
        missing = self.vocabulary - logits.shape[1]
        return F.pad(logits, (0, missing), value=-torch.inf) if missing > 0 else logits[:, : self.vocabulary]

    def _keep_shared(self, tokens: list[int], at_most: int) -> None:
        if len(tokens) > self.context:
            raise ValueError(f"{len(tokens)} tokens do not fit a context of {self.context}")
        del self._cached[min(shared_prefix(self._cached, tokens), at_most) :]

    def _read_chunks(self, tokens: list[int], end: int) -> Iterator[int]:
        while (start := len(self._cached)) < end:
            yield start
            self._read(tokens[start : min(start + self._step.max_rows, end)], 0)

    def _read(self, tokens: list[int], outputs: int) -> Tensor | None:
        logits = self._step(tokens, len(self._cached), outputs)
        self._cached += tokens  # only now, so that a failed pass leaves the record true
        return logits


def shared_prefix(a: list[int], b: list[int]) -> int:
    """Bisects by comparing slices, which is far quicker than a loop over the tokens."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
