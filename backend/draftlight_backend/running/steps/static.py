"""Decode passes in a few fixed shapes, to compile and to replay. Prefill stays eager, on the same cache."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from draftlight_backend.machine.graphs import Capture, Replayer
from draftlight_backend.requests import MAX_K
from draftlight_models.kernels.kv_cache import causal_placement

from .eager import EagerStep

# For the target, then for the draft, which reads two tokens after a fully accepted round.
ROW_COUNTS = ((1, 5, 9, MAX_K + 1), (1, 2))
SHORTEST_WINDOW = 256


def attention_windows(context: int) -> list[int]:
    """Doubling lengths, so that a pass looks at no more than about twice the filled cache."""
    longest = context + MAX_K + -context % 16
    windows = [SHORTEST_WINDOW << doublings for doublings in range(context.bit_length())]
    return [*(window for window in windows if window < longest * 0.9), longest]


class StaticStep:
    def __init__(
        self,
        eager: EagerStep,
        row_counts: Sequence[int],
        layer: Callable[..., Tensor],
        capture: Capture | None,
    ) -> None:
        self.device, self.max_rows, self.vocab_rows = eager.device, eager.max_rows, eager.vocab_rows
        self.eager, self.network = eager, eager.network
        self.row_counts = row_counts
        self.windows = attention_windows(eager.context)
        self.layer = layer
        self.is_replayed = capture is not None
        self._replayer = Replayer(capture)
        self._ids = torch.zeros(max(row_counts), dtype=torch.int64, device=self.device)
        self._start = torch.zeros(1, dtype=torch.int64, device=self.device)
        self._logits = torch.zeros(max(row_counts), self.vocab_rows, device=self.device)

    def __call__(self, ids: Tensor, start: int, outputs: int) -> Tensor | None:
        real = len(ids)
        rows = next((count for count in self.row_counts if count >= real), None)
        if rows is None or not outputs:
            return self.eager(ids, start, outputs)
        # Padding rows come last: no real row sees them, and their slots are overwritten before they are read.
        window = next(window for window in self.windows if window >= start + rows)
        self._ids[:real].copy_(ids)
        self._start.fill_(start)
        self._replayer.run((rows, window), partial(self._pass, rows, window))
        return self._logits[real - outputs : real].clone()  # the next replay overwrites the buffer

    def _pass(self, rows: int, window: int) -> None:
        eager = self.eager
        placement = causal_placement(self._start, rows, window, self.device, self.network.spec.sliding_window)
        hidden = eager.network.hidden_states(
            self._ids[:rows], placement, eager.rotations, eager.cache, self.layer
        )
        self._logits[:rows].copy_(eager.network.logits(hidden))
