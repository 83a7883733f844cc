"""One model with its cache, and the knowledge of which tokens that cache holds."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from draftlight_backend.machine.graphs import upload

from .steps import Step


class Runner:
    """Callers say which tokens they want; rejection, stop, edit and chat switch need nothing more.

    Draft tokens stay on the device until their round is over, so they join the record through `reveal`.
    """

    def __init__(self, step: Step, context: int, vocabulary: int) -> None:
        self.step = step
        self.context = context
        self.vocabulary = vocabulary
        self._cached: list[int] = []
        self._unrevealed = 0

    def prefill(self, tokens: list[int], unless_within: int = 1) -> Iterator[int]:
        """Reads all but the last token, yielding how many are cached before each chunk.

        Reads nothing if at most `unless_within` tokens are missing: the next pass takes those along.
        """
        self._keep_shared(tokens, at_most=len(tokens) - 1)
        if len(tokens) - len(self._cached) > unless_within:
            yield from self._read_chunks(tokens, len(tokens) - 1)

    def logits(self, tokens: list[int], rows: int = 1, draft: Tensor | None = None) -> Tensor:
        """[rows][vocabulary]: the logits after each of the last `rows` of the tokens and the draft."""
        drafted = 0 if draft is None else len(draft)
        self._keep_shared(tokens, at_most=len(tokens) + drafted - rows)
        for _ in self._read_chunks(tokens, len(tokens) + drafted - self.step.max_rows):
            pass
        return self._fit(self._read(tokens[len(self._cached) :], draft, rows))

    def missing(self, tokens: list[int]) -> int:
        return len(tokens) - shared_prefix(self._cached, tokens)

    def logits_after(self, draft_token: Tensor) -> Tensor:
        """Goes on from the last call with one more draft token."""
        return self._fit(self._read([], draft_token, 1))

    def reveal(self, draft: list[int]) -> None:
        self._cached += draft[: self._unrevealed]
        self._unrevealed = 0

    def forget(self) -> None:
        """For when something else has written to the cache."""
        self._keep_shared([], at_most=0)

    def _keep_shared(self, tokens: list[int], at_most: int) -> None:
        del self._cached[min(shared_prefix(self._cached, tokens), at_most) :]
        self._unrevealed = 0

    def _read_chunks(self, tokens: list[int], end: int) -> Iterator[int]:
        while (start := len(self._cached)) < end:
            yield start
            self._read(tokens[start : min(start + self.step.max_rows, end)], None, 0)

    def _read(self, tokens: list[int], draft: Tensor | None, outputs: int) -> Tensor | None:
        parts = [upload(tokens, self.step.device)] if tokens else []
        ids = torch.cat(parts if draft is None else [*parts, draft])
        start = len(self._cached) + self._unrevealed
        if start + len(ids) > self.context:
            raise ValueError(f"{start + len(ids)} tokens do not fit a context of {self.context}")
        if self.vocabulary > self.step.vocab_rows:
            # A draft may lack some of the target's tokens. A stand-in costs acceptance, never exactness.
            ids = ids.clamp(max=self.step.vocab_rows - 1)
        logits = self.step(ids, start, outputs)
        self._cached += tokens  # only now, so that a failed pass leaves the record true
        self._unrevealed += len(ids) - len(tokens)
        return logits

    def _fit(self, logits: Tensor | None) -> Tensor:
        """Heads are padded to different sizes, and a padding row is no token."""
        assert logits is not None
        missing = self.vocabulary - logits.shape[1]
        return F.pad(logits, (0, missing), value=-torch.inf) if missing > 0 else logits[:, : self.vocabulary]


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
