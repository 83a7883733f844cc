"""This executor records a routine's calls of the CPU kernels once, and replays them in C."""

import numpy as np
import torch
from torch import Tensor

from draftlight_models.kernels.cpu.limits import CACHE_LINE_SLOTS, MAX_ROWS, cache_capacity
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.kv_cache import Backlog, Placement
from draftlight_models.network.routine import Routine

from .interface import Pass, visible_slots


class RecordedExecutor:
    def __init__(self, routine: Routine, kernels: NativeKernels, capacity: int) -> None:
        self._routine = routine
        self._capacity = capacity
        self._vocab_rows = kernels.spec.vocab_rows
        # The inputs are filled through NumPy, whose small operations cost a tenth of PyTorch's.
        self._tokens, self._positions, self._slots = np.zeros((3, MAX_ROWS), np.int64)
        self._embeddings = np.zeros((MAX_ROWS, routine.width), np.float32)
        self._backlog = np.zeros(2, np.int64)
        self._masks = {
            spec: np.zeros((MAX_ROWS, cache_capacity(capacity)), np.bool_) for spec in routine.masks
        }
        tokens, embeddings, positions, slots, bounds = map(
            torch.from_numpy, (self._tokens, self._embeddings, self._positions, self._slots, self._backlog)
        )
        placements = [
            Placement(positions, slots, torch.from_numpy(self._masks[spec]), Backlog(bounds, 0, 0))
            for spec in routine.masks
        ]
        with kernels.recording() as self._program:
            self._results = [each.numpy() for each in routine.function(tokens, embeddings, placements)]

    def padded_rows(self, forward: Pass, backlog: tuple[int, int]) -> int:
        return forward.rows

    def __call__(
        self, forward: Pass, backlog: tuple[int, int] = (0, 0), prefill: bool = False
    ) -> list[Tensor]:
        rows = forward.rows
        length = visible_slots(self._routine, forward)
        # The kernels check nothing, so nothing out of range may reach them.
        if forward.tokens is not None:
            tokens = forward.tokens.tolist()
            if min(tokens) < 0 or max(tokens) >= self._vocab_rows:
                raise ValueError("a token is out of range")
            self._tokens[:rows] = tokens
        if forward.embeddings is not None:
            self._embeddings[:rows] = forward.embeddings.float().numpy()
        if self._masks:
            first_slot = forward.start - self._routine.only_reads
            if first_slot < 0 or forward.start + rows + forward.rows_ahead > self._capacity:
                raise ValueError("a position is out of range")
            self._positions[:rows] = forward.positions
            self._slots[:rows] = range(first_slot, first_slot + rows)
            self._backlog[:] = backlog
        for spec, mask in self._masks.items():
            mask[:rows, :length] = forward.attention_mask(spec.window, spec.causal)[:, :length]
            mask[:rows, length : length + CACHE_LINE_SLOTS] = False  # the kernels read it in whole lines
        self._program.run(rows, length, shortened=prefill)
        return [torch.from_numpy(each[:rows].copy()) for each in self._results]
