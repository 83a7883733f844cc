"""These run one routine of a trained drafter: as a native replay, or in PyTorch in a few fixed shapes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from draftlight_backend.machine.graphs import Capture, Replayer, upload
from draftlight_models.kernels.cpu.limits import CACHE_LINE_SLOTS, MAX_ROWS, cache_capacity
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.kv_cache import Placement, dense_mask
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.drafters.interface import Routine, Sight

from .interface import ALL_ANCESTORS
from .static import attention_windows

# This takes the rows' tokens and states, either of which may be None, and the first row's position.
RunRoutine = Callable[[Tensor | None, Tensor | None, int], Tensor]


class NativeRoutine:
    def __init__(self, routine: Routine, kernels: NativeKernels, capacity: int) -> None:
        self._routine = routine
        self._capacity = capacity
        self._vocab_rows = kernels.spec.vocab_rows
        self._tokens = torch.zeros(MAX_ROWS, dtype=torch.int64)
        self._states = torch.zeros(MAX_ROWS, routine.width, dtype=torch.float32)
        self._layout = torch.zeros(3, MAX_ROWS, dtype=torch.int64)
        width = cache_capacity(capacity + CACHE_LINE_SLOTS)
        self._masks = {sight: torch.zeros(MAX_ROWS, width, dtype=torch.bool) for sight in routine.sights}
        placements = {
            sight: Placement(self._layout[0], self._layout[1], mask) for sight, mask in self._masks.items()
        }
        with kernels.recording() as self._program:
            self._result = routine.function(self._tokens, self._states, placements)

    def __call__(self, tokens: Tensor | None, states: Tensor | None, position: int) -> Tensor:
        rows = _fill(self._tokens, tokens, self._states, states)
        # The kernels check nothing, so nothing out of range may reach them.
        if not self._routine.only_reads <= position <= self._capacity - rows or not all(
            0 <= token < self._vocab_rows for token in self._tokens[:rows].tolist()
        ):
            raise ValueError("a token or its position is out of range")
        length = _length(self._routine, position, rows)
        if self._masks:
            layout = torch.tensor(_layout(self._routine, position, rows))
            self._layout[:, :rows] = layout
            for sight, mask in self._masks.items():
                mask[:rows, :length] = _mask(layout, length, sight)
                mask[:rows, length : length + CACHE_LINE_SLOTS] = False  # it is read in whole lines
        self._program.run(rows, length)
        return self._result[:rows].clone()


class StaticRoutine:
    """With a capture, each of its shapes is replayed as a graph."""

    def __init__(
        self, routine: Routine, kernels: TorchKernels, context: int, capture: Capture | None
    ) -> None:
        self.routine = routine
        self._kernels = kernels.reference() if routine.plain_attention else kernels
        windows = attention_windows(context)
        reads_window = routine.sights and not routine.only_writes and self._kernels.needs_window
        self.windows = windows if reads_window else windows[-1:]
        self._replayer = Replayer(capture)
        zeros = partial(torch.zeros, device=kernels.device)
        self._tokens = zeros(max(routine.row_counts), dtype=torch.int64)
        self._states = zeros(max(routine.row_counts), routine.width, dtype=kernels.dtype)
        self._layouts = {rows: zeros(3, rows, dtype=torch.int64) for rows in routine.row_counts}
        self._results: dict[int, Tensor] = {}

    def __call__(self, tokens: Tensor | None, states: Tensor | None, position: int) -> Tensor:
        real_rows = _fill(self._tokens, tokens, self._states, states)
        rows = next(count for count in self.routine.row_counts if count >= real_rows)
        window = next(window for window in self.windows if window >= position + rows)
        if self.routine.sights:
            self._layouts[rows].copy_(upload(_layout(self.routine, position, rows), self._kernels.device))
        if rows not in self._results:  # a buffer that outlives the graphs must be made outside them
            self._results[rows] = torch.empty_like(self._compute(rows, window))
        self._replayer.run((rows, window), partial(self._compute_into, rows, window))
        return self._results[rows][:real_rows].clone()

    def _compute_into(self, rows: int, window: int) -> None:
        self._results[rows].copy_(self._compute(rows, window))

    def _compute(self, rows: int, window: int) -> Tensor:
        layout = self._layouts[rows]
        length = 1 if self.routine.only_writes else window
        placements = {
            sight: self._kernels.place(layout, length, sight.window, sight.ring)
            if sight.causal
            else Placement(layout[0], layout[1], _mask(layout, length, sight))
            for sight in self.routine.sights
        }
        return self.routine.function(self._tokens[:rows], self._states[:rows], placements)


def _fill(token_buffer: Tensor, tokens: Tensor | None, state_buffer: Tensor, states: Tensor | None) -> int:
    rows = 0
    for buffer, given in ((token_buffer, tokens), (state_buffer, states)):
        if given is not None:
            rows = len(given)
            buffer[:rows].copy_(given)
    return rows


def _layout(routine: Routine, position: int, rows: int) -> list[list[int]]:
    """A row that only reads is placed as if it had the slot before its own, which it may then see."""
    positions = list(range(position, position + rows))
    return [positions, [each - routine.only_reads for each in positions], [ALL_ANCESTORS] * rows]


def _length(routine: Routine, position: int, rows: int) -> int:
    return 1 if routine.only_writes else position + rows - routine.only_reads


def _mask(layout: Tensor, length: int, sight: Sight) -> Tensor:
    """Where attention is not causal, each row sees as far as the last one does."""
    if not sight.causal:
        layout = torch.stack([layout[0], layout[1, -1:].expand_as(layout[1]), layout[2]])
    return dense_mask(layout, length, sight.window)
