"""This step runs short passes in a few fixed shapes, which can be replayed or compiled.

Longer ones stay eager, on the same cache.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from draftlight_backend.machine.graphs import Capture, Replayer, upload
from draftlight_backend.requests import MAX_K
from draftlight_models.kernels.kv_cache import MAX_TREE_ROWS, MOST_UNSETTLED, Backlog
from draftlight_models.network.transformer import run_layer

from .eager import EagerStep
from .interface import Pass, Scores

SHORTEST_WINDOW = 256
HALF_STEPS_FROM = 4096


class Shapes(NamedTuple):
    row_counts: tuple[int, ...]  # a pass is padded to the next of these
    most_pieces: int = 1  # a longer chain may be run as this many passes of the largest count
    most_replayed: int = 0  # draft tokens before a pass, which a recurrent state may not absorb yet


# Each pair is for the target, then for the draft, which reads two tokens after a fully accepted round.
# A draft that has sat out some rounds catches up in pieces, since launching its kernels singly takes longer.
GPU_SHAPES = (
    Shapes((1, 4, 8, 16, MAX_TREE_ROWS)),
    Shapes((1, 2, MAX_TREE_ROWS), most_pieces=4, most_replayed=MOST_UNSETTLED),
)
CPU_SHAPES = (Shapes((1, 5, 9, MAX_K + 1)), Shapes((1, 2), most_replayed=MOST_UNSETTLED))


def attention_windows(context: int) -> list[int]:
    """Lists doubling lengths, with half steps between those whose empty slots would cost much to read."""
    longest = context + MAX_TREE_ROWS + -context % 16
    windows = [SHORTEST_WINDOW << doublings for doublings in range(context.bit_length())]
    windows += [window * 3 // 2 for window in windows if window >= HALF_STEPS_FROM]
    return [*(window for window in sorted(windows) if window < longest * 0.9), longest]


class StaticStep:
    def __init__(
        self,
        eager: EagerStep,
        shapes: Shapes,
        capture: Capture | None = None,
        layer: Callable[..., Tensor] = run_layer,
    ) -> None:
        self.device = eager.device
        self.max_rows = eager.max_rows
        self.vocab_rows = eager.vocab_rows
        self.eager = eager
        self.network = eager.network
        self.cache = eager.cache
        self.shapes = shapes
        self.layer = layer
        windows = attention_windows(eager.context)
        self.windows = windows if eager.kernels.needs_window else windows[-1:]
        self._replayer = Replayer(capture)
        self._largest = max(shapes.row_counts)
        integers = partial(torch.zeros, dtype=torch.int64, device=self.device)
        self._ids = integers(self._largest)
        self._layouts = {
            rows: integers(len(self.network.spec.windows), 3, rows) for rows in shapes.row_counts
        }
        self._backlog = (
            Backlog(integers(2), MOST_UNSETTLED, shapes.most_replayed) if eager.cache.is_recurrent else None
        )
        self._logits = torch.zeros(self._largest, self.vocab_rows, device=self.device)
        self._hidden = self.network.final_norm.new_zeros(self._largest, self.network.spec.hidden)
        self._tapped = self._hidden.repeat(1, len(eager.taps))
        self.tapped = self._tapped[:0]

    def __call__(self, forward: Pass) -> Scores | None:
        excess = len(forward.tokens) - self._largest
        first, settled = self.eager.cache.backlog_of(forward.start, forward.num_final)
        # The fixed shapes have no room for the backlog that a chunk of a prompt leaves.
        fits = settled - first <= MOST_UNSETTLED and forward.start - settled <= self.shapes.most_replayed
        if excess <= 0 and fits:
            return self._run_padded(forward)
        is_divisible = fits and forward.parents is None and forward.num_scored <= self._largest
        if not is_divisible or len(forward.tokens) > self.shapes.most_pieces * self._largest:
            scores = self.eager(forward)
            self.tapped = self.eager.tapped
            return scores
        final = forward.start if forward.num_final is None else forward.num_final
        self(Pass(forward.tokens[:excess], forward.start, 0, num_final=final))
        earlier = self.tapped
        scores = self(
            Pass(forward.tokens[excess:], forward.start + excess, forward.num_scored, num_final=final)
        )
        if self.eager.taps:
            self.tapped = torch.cat([earlier, self.tapped])
        return scores

    def commit(self, start: int, path: Sequence[int]) -> None:
        self.eager.commit(start, path)

    def _run_padded(self, forward: Pass) -> Scores | None:
        real_rows = len(forward.tokens)
        rows = next(count for count in self.shapes.row_counts if count >= real_rows)
        window = next(window for window in self.windows if window >= forward.start + rows)
        self._ids[:real_rows].copy_(forward.tokens)
        layouts = [forward.layout(rows, each) for each in self.network.spec.windows]
        self._layouts[rows].copy_(upload(layouts, self.device))
        bounds = self.eager.cache.begin_pass(forward.start, forward.num_final, rows)
        if self._backlog:
            self._backlog.bounds.copy_(upload(bounds, self.device))
        self._replayer.run((rows, window), partial(self._pass, rows, window))
        if self.eager.taps:
            self.tapped = self._tapped[:real_rows].clone()
        if not forward.num_scored:
            return None
        scored = slice(real_rows - forward.num_scored, real_rows)
        # These are copies, since the next replay overwrites the buffers.
        return Scores(self._logits[scored].clone(), self._hidden[scored].clone())

    def _pass(self, rows: int, window: int) -> None:
        hidden, tapped = self.eager.run_layers(
            self._ids[:rows], self._layouts[rows], window, self._backlog, self.layer
        )
        if self._backlog:  # a capture runs the pass twice, and the states must absorb each token once
            self._backlog.bounds[:1].copy_(self._backlog.bounds[1:])
        if tapped:
            self._tapped[:rows].copy_(torch.cat(tapped, dim=1))
        self._hidden[:rows].copy_(hidden)
        self._logits[:rows].copy_(self.network.logits(hidden))
