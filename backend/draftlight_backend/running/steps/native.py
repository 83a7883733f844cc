"""A pass as a replay of recorded native kernel calls."""

import numpy as np
import torch
from torch import Tensor

from draftlight_models.kernels.cpu.native import CACHE_LINE_SLOTS, MAX_ROWS, NativeKernels
from draftlight_models.kernels.kv_cache import Placement
from draftlight_models.network.rope import rotation_table
from draftlight_models.network.transformer import Transformer


class NativeStep:
    device = torch.device("cpu")
    max_rows = MAX_ROWS

    def __init__(self, network: Transformer, kernels: NativeKernels, context: int) -> None:
        # An odd number of lines: with a power of two, every head's stream would land on the same cache sets.
        capacity = (-(-context // CACHE_LINE_SLOTS) | 1) * CACHE_LINE_SLOTS
        self.network = network
        self.vocab_rows = network.spec.vocab_rows
        self._slots = np.arange(capacity)
        # The programs' inputs are filled through NumPy, whose small operations cost a tenth of PyTorch's.
        self._tokens = np.zeros(MAX_ROWS, np.int64)
        self._positions = np.zeros(MAX_ROWS, np.int64)
        self._mask = np.zeros((MAX_ROWS, capacity), np.bool_)
        self._head_input = np.zeros((MAX_ROWS, network.spec.hidden), np.float32)

        positions = torch.from_numpy(self._positions)
        placement = Placement(positions, positions, torch.from_numpy(self._mask))
        rotations = kernels.store_vector(rotation_table(network.spec, capacity))
        cache = [kernels.new_cache(capacity) for _ in network.layers]
        with kernels.recording() as self._body:
            hidden = network.hidden_states(torch.from_numpy(self._tokens), placement, rotations, cache)
        with kernels.recording() as self._head:
            logits = network.logits(torch.from_numpy(self._head_input))
        self._hidden, self._logits = hidden.numpy(), logits.numpy()

    def __call__(self, ids: Tensor, start: int, outputs: int) -> Tensor | None:
        tokens = ids.tolist()
        rows, end = len(tokens), start + len(tokens)
        # The kernels check nothing, so nothing out of range may reach them.
        if not 0 <= start < end <= len(self._slots) or min(tokens) < 0 or max(tokens) >= self.vocab_rows:
            raise ValueError("a token or its position is out of range")
        if outputs > rows:
            raise ValueError("a pass cannot have more outputs than rows")
        self._tokens[:rows] = tokens
        self._positions[:rows] = self._slots[start:end]
        window = end + -end % CACHE_LINE_SLOTS
        slots, positions, mask = (
            self._slots[:window],
            self._positions[:rows, None],
            self._mask[:rows, :window],
        )
        np.less_equal(slots, positions, out=mask)
        if sliding_window := self.network.spec.sliding_window:
            mask &= slots > positions - sliding_window
        if not outputs:  # a prefill needs nothing past the last layer's keys and values
            self._body.run(rows, end, until_last="remember")
            return None
        self._body.run(rows, end)
        self._head_input[:outputs] = self._hidden[rows - outputs : rows]
        self._head.run(outputs)
        return torch.from_numpy(self._logits[:outputs].copy())
