"""This executor runs a routine in PyTorch or Triton: short passes in a few fixed shapes, which CUDA graphs
replay or torch.compile compiles, and the rest as they come.
"""

from functools import partial

import torch
from torch import Tensor

from draftlight_backend.machine.graphs import Capture, Replayer, upload, working_on
from draftlight_models.kernels.kv_cache import MAX_TREE_ROWS, MOST_UNSETTLED, Backlog, Placement
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.routine import Routine

from .interface import Pass, visible_slots

# A cache has room for padding rows and a rounded window. That window must also never be the whole cache,
# since the compiler would treat that as another shape.
SPARE_SLOTS = 48
SHORTEST_WINDOW = 256
HALF_STEPS_FROM = 4096


def attention_windows(context: int) -> list[int]:
    """Lists doubling lengths, with half steps between those whose empty slots would cost much to read."""
    longest = context + MAX_TREE_ROWS + -context % 16
    windows = [SHORTEST_WINDOW << doublings for doublings in range(context.bit_length())]
    windows += [window * 3 // 2 for window in windows if window >= HALF_STEPS_FROM]
    return [*(window for window in sorted(windows) if window < longest * 0.9), longest]


class StaticExecutor:
    def __init__(
        self, routine: Routine, kernels: TorchKernels, capacity: int, capture: Capture | None
    ) -> None:
        self.routine = routine
        self._device = kernels.device
        self._kernels = kernels
        self._masks = list(dict.fromkeys(routine.masks))
        windows = attention_windows(capacity - SPARE_SLOTS)
        reads_window = routine.masks and not routine.only_writes and kernels.needs_window
        self.windows = windows if reads_window else windows[-1:]
        self._replayer = Replayer(capture)
        self._most_rows = max(routine.row_counts, default=0)
        integers = partial(torch.zeros, dtype=torch.int64, device=kernels.device)
        self._tokens = integers(self._most_rows)
        self._embeddings = torch.zeros(
            self._most_rows, routine.width, dtype=kernels.dtype, device=kernels.device
        )
        self._layouts = {rows: integers(len(self._masks), 3, rows) for rows in routine.row_counts}
        self._backlog = None
        if routine.most_replayed is not None:
            self._backlog = Backlog(integers(2), MOST_UNSETTLED, routine.most_replayed)
        self._real_rows = integers(1, dtype=torch.int32) if kernels.spec.experts and routine.masks else None
        self._results: list[Tensor] = []

    def padded_rows(self, forward: Pass, backlog: tuple[int, int]) -> int:
        return self._fixed_rows(forward, backlog) or forward.rows

    def __call__(
        self, forward: Pass, backlog: tuple[int, int] = (0, 0), prefill: bool = False
    ) -> list[Tensor]:
        with working_on(self._device):
            if rows := self._fixed_rows(forward, backlog):
                return self._run_padded(forward, backlog, rows)
            return self._run_directly(forward, backlog, prefill)

    def _run_padded(self, forward: Pass, backlog: tuple[int, int], rows: int) -> list[Tensor]:
        for buffer, given in ((self._tokens, forward.tokens), (self._embeddings, forward.embeddings)):
            if given is not None:
                buffer[: forward.rows].copy_(given)
        if self._masks:
            self._layouts[rows].copy_(self._layouts_of(forward, rows))
        if self._real_rows is not None:  # or padding would bring experts of its own
            self._real_rows.fill_(forward.rows)
        if self._backlog:
            self._backlog.bounds.copy_(upload(backlog, self._device))
        window = next(window for window in self.windows if window >= forward.start + rows)
        self._replayer.run((rows, window), partial(self._run_on_buffers, rows, window))
        return [each[: forward.rows].clone() for each in self._results]

    def _fixed_rows(self, forward: Pass, backlog: tuple[int, int]) -> int | None:
        """No fixed shape has room for the backlog that a chunk of a prompt leaves."""
        first, settled = backlog
        if (room := self._backlog) and (
            settled - first > room.most_settled or forward.start - settled > room.most_replayed
        ):
            return None
        return next((count for count in self.routine.row_counts if count >= forward.rows), None)

    def _run_on_buffers(self, rows: int, window: int) -> None:
        length = 1 if self.routine.only_writes else window
        placements = self._placements(self._layouts[rows], length, self._backlog)
        placements = [each._replace(real_rows=self._real_rows) for each in placements]
        function = self.routine.compiled or self.routine.function
        results = function(self._tokens[:rows], self._embeddings[:rows], placements)
        if self._backlog:  # a capture runs the pass twice, and the states must absorb each token once
            self._backlog.bounds[:1].copy_(self._backlog.bounds[1:])
        # A capture's first run is outside its graph, so these buffers outlive every graph.
        self._results = self._results or [
            each.new_zeros(self._most_rows, each.shape[1], dtype=self.routine.result_dtype)
            for each in results
        ]
        for buffer, result in zip(self._results, results, strict=True):
            buffer[:rows].copy_(result)

    def _run_directly(self, forward: Pass, bounds: tuple[int, int], prefill: bool) -> list[Tensor]:
        first, settled = bounds
        backlog = self._backlog and Backlog(
            upload(bounds, self._device), settled - first, forward.start - settled
        )
        layouts = self._layouts_of(forward, forward.rows) if self._masks else torch.empty(0)
        placements = self._placements(layouts, visible_slots(self.routine, forward), backlog)
        tokens = self._tokens if forward.tokens is None else forward.tokens
        embeddings = self._embeddings if forward.embeddings is None else forward.embeddings
        function = (prefill and self.routine.prefill) or self.routine.function
        return list(function(tokens, embeddings.to(self._embeddings.dtype), placements))

    def _layouts_of(self, forward: Pass, rows: int) -> Tensor:
        layouts = [forward.layout(rows, mask.window) for mask in self._masks]
        for layout in layouts if self.routine.only_reads else ():
            layout[1] = [slot - 1 for slot in layout[1]]  # as if it had the last slot that it may see
        return upload(layouts, self._device)

    def _placements(self, layouts: Tensor, length: int, backlog: Backlog | None) -> list[Placement]:
        placed = {
            mask: self._kernels.place(layouts[index], length, mask, backlog)
            for index, mask in enumerate(self._masks)
        }
        return [placed[mask] for mask in self.routine.masks]
