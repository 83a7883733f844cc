"""This step runs a pass by replaying recorded calls of the native CPU kernels."""

from collections.abc import Sequence

import numpy as np
import torch

from draftlight_models.kernels.cpu.native import CACHE_LINE_SLOTS, MAX_ROWS, NativeKernels, cache_capacity
from draftlight_models.kernels.kv_cache import Placement
from draftlight_models.network.rope import rotation_table
from draftlight_models.network.transformer import Transformer

from .interface import Pass, Scores


class NativeStep:
    device = torch.device("cpu")
    max_rows = MAX_ROWS

    def __init__(self, network: Transformer, kernels: NativeKernels, context: int) -> None:
        self.network = network
        self.vocab_rows = network.spec.vocab_rows
        self._capacity = cache_capacity(context)
        self.cache = [kernels.new_cache(self._capacity) for _ in network.layers]
        # The programs' inputs are filled through NumPy, whose small operations cost a tenth of PyTorch's.
        self._tokens = np.zeros(MAX_ROWS, np.int64)
        self._positions = np.zeros(MAX_ROWS, np.int64)
        self._slots = np.zeros(MAX_ROWS, np.int64)
        self._mask = np.zeros((MAX_ROWS, self._capacity), np.bool_)
        self._head_input = np.zeros((MAX_ROWS, network.spec.hidden), np.float32)

        placement = Placement(*map(torch.from_numpy, (self._positions, self._slots, self._mask)))
        rotations = kernels.store_vector(rotation_table(network.spec, self._capacity))
        with kernels.recording() as self._body:
            hidden = network.hidden_states(torch.from_numpy(self._tokens), placement, rotations, self.cache)
        with kernels.recording() as self._head:
            logits = network.logits(torch.from_numpy(self._head_input))
        self._hidden = hidden.numpy()
        self._logits = logits.numpy()

    def __call__(self, forward: Pass) -> Scores | None:
        rows = len(forward.tokens)
        end = forward.start + rows
        self._fill_inputs(forward)
        if not forward.num_scored:  # a prefill needs nothing past the last layer's keys and values
            self._body.run(rows, end, until_last="write_cache")
            return None
        self._body.run(rows, end)
        hidden = self._hidden[rows - forward.num_scored : rows].copy()
        self._head_input[: len(hidden)] = hidden
        self._head.run(len(hidden))
        logits = self._logits[: len(hidden)].copy()
        return Scores(torch.from_numpy(logits), torch.from_numpy(hidden))

    def commit(self, start: int, path: Sequence[int]) -> None:
        self.network.keep_path(self.cache, start, path)

    def _fill_inputs(self, forward: Pass) -> None:
        tokens = forward.tokens.tolist()
        rows = len(tokens)
        end = forward.start + rows
        # The kernels check nothing, so nothing out of range may reach them.
        if (
            not 0 <= forward.start < end <= self._capacity
            or min(tokens) < 0
            or max(tokens) >= self.vocab_rows
        ):
            raise ValueError("a token or its position is out of range")
        self._tokens[:rows] = tokens
        self._positions[:rows] = forward.positions
        self._slots[:rows] = range(forward.start, end)
        self._mask[:rows, :end] = forward.attention_mask(self.network.spec.sliding_window)
        self._mask[:rows, end : end + CACHE_LINE_SLOTS] = False  # the kernels read the mask in whole lines
