"""This step runs a chain of tokens in a few fixed shapes, which can be compiled and replayed.

Prefills and trees stay eager, on the same cache.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from draftlight_backend.machine.graphs import Capture, Replayer
from draftlight_backend.requests import MAX_K
from draftlight_models.kernels.kv_cache import causal_placement

from .eager import EagerStep
from .interface import Pass, Scores

# For the target, then for the draft, which reads two tokens after a fully accepted round.
ROW_COUNTS = ((1, 5, 9, MAX_K + 1), (1, 2))
SHORTEST_WINDOW = 256


def attention_windows(context: int) -> list[int]:
    """Lists doubling lengths, so that a pass looks at no more than about twice the filled cache."""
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
        self.device = eager.device
        self.max_rows = eager.max_rows
        self.vocab_rows = eager.vocab_rows
        self.eager = eager
        self.network = eager.network
        self.row_counts = row_counts
        self.windows = attention_windows(eager.context)
        self.layer = layer
        self.is_replayed = capture is not None
        self._replayer = Replayer(capture)
        self._ids = torch.zeros(max(row_counts), dtype=torch.int64, device=self.device)
        self._start = torch.zeros(1, dtype=torch.int64, device=self.device)
        self._logits = torch.zeros(max(row_counts), self.vocab_rows, device=self.device)
        self._hidden = self.network.final_norm.new_zeros(max(row_counts), self.network.spec.hidden)

    def __call__(self, forward: Pass) -> Scores | None:
        real_rows = len(forward.tokens)
        rows = next((count for count in self.row_counts if count >= real_rows), None)
        if rows is None or not forward.num_scored or forward.parents is not None:
            return self.eager(forward)
        # Padding rows come last: no real row sees them, and their slots are overwritten before they are read.
        window = next(window for window in self.windows if window >= forward.start + rows)
        self._ids[:real_rows].copy_(forward.tokens)
        self._start.fill_(forward.start)
        self._replayer.run((rows, window), partial(self._pass, rows, window))
        scored = slice(real_rows - forward.num_scored, real_rows)
        # These are copies, since the next replay overwrites the buffers.
        return Scores(self._logits[scored].clone(), self._hidden[scored].clone())

    def commit(self, start: int, path: Sequence[int]) -> None:
        self.eager.commit(start, path)

    def _pass(self, rows: int, window: int) -> None:
        eager = self.eager
        placement = causal_placement(self._start, rows, window, self.device, self.network.spec.sliding_window)
        hidden = eager.network.hidden_states(
            self._ids[:rows], placement, eager.rotations, eager.cache, self.layer
        )
        self._hidden[:rows].copy_(hidden)
        self._logits[:rows].copy_(eager.network.logits(hidden))
