"""This step runs a pass by replaying recorded calls of the native CPU kernels."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from draftlight_models.kernels.cpu.formats import PANEL
from draftlight_models.kernels.cpu.limits import CACHE_LINE_SLOTS, MAX_ROWS, cache_capacity
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.kv_cache import Backlog, Placement
from draftlight_models.network.rope import rotation_tables
from draftlight_models.network.transformer import Transformer

from .cache import Cache
from .interface import Pass, Scores


class NativeStep:
    device = torch.device("cpu")
    max_rows = MAX_ROWS

    def __init__(
        self, network: Transformer, kernels: NativeKernels, context: int, taps: Sequence[int] = ()
    ) -> None:
        """`taps` names the layers whose outputs a drafter reads."""
        spec = network.spec
        self.network = network
        self.vocab_rows = spec.vocab_rows
        self._capacity = cache_capacity(context)
        self.cache = Cache(network, self._capacity, MAX_ROWS, CACHE_LINE_SLOTS)
        self.rotations = rotation_tables(spec, self._capacity, kernels.store_vector)
        # The programs' inputs are filled through NumPy, whose small operations cost a tenth of PyTorch's.
        self._tokens = np.zeros(MAX_ROWS, np.int64)
        self._positions = np.zeros(MAX_ROWS, np.int64)
        self._slots = np.zeros(MAX_ROWS, np.int64)
        self._backlog = np.zeros(2, np.int64)
        self._masks = {window: np.zeros((MAX_ROWS, self._capacity), np.bool_) for window in spec.windows}
        self._head_input = np.zeros((MAX_ROWS, spec.hidden), np.float32)
        self._tapped = torch.zeros(MAX_ROWS, len(taps) * spec.hidden, dtype=torch.float32)
        self._rows = 0

        def tap(index: int, x: Tensor) -> None:
            for place in (place for place, layer in enumerate(taps) if layer == index):
                kernels.copy_into(self._tapped, place * spec.hidden, x)

        tokens, positions, slots, bounds = map(
            torch.from_numpy, (self._tokens, self._positions, self._slots, self._backlog)
        )
        placements = {
            window: Placement(positions, slots, torch.from_numpy(mask), Backlog(bounds, 0, 0))
            for window, mask in self._masks.items()
        }
        with kernels.recording() as self._body:
            hidden = network.hidden_states(
                tokens, placements, self.rotations, self.cache.layers, after_layer=tap
            )
        (head,) = network.head
        self._chosen_panels = np.zeros(1 + len(head.panels), np.int64)
        self._ceiling = np.full((len(head.panels), PANEL), np.inf, np.float32)
        self.restrict_head(self.vocab_rows)
        limited = replace(network, head=(head._replace(chosen=torch.from_numpy(self._chosen_panels)),))
        with kernels.recording() as self._head:
            logits = limited.logits(torch.from_numpy(self._head_input))
        self._hidden = hidden.numpy()
        self._logits = logits.numpy()

    @property
    def tapped(self) -> Tensor:
        return self._tapped[: self._rows].clone()

    def __call__(self, forward: Pass) -> Scores | None:
        self._rows = rows = len(forward.tokens)
        end = forward.start + rows
        self._fill_inputs(forward)
        if not forward.num_scored:
            self._body.run(rows, end, shortened=True)
            return None
        self._body.run(rows, end)
        hidden = self._hidden[rows - forward.num_scored : rows].copy()
        self._head_input[: len(hidden)] = hidden
        self._head.run(len(hidden))
        logits = np.minimum(self._logits[: len(hidden)], self._ceiling.ravel()[: self.vocab_rows])
        return Scores(torch.from_numpy(logits), torch.from_numpy(hidden))

    def commit(self, start: int, path: Sequence[int]) -> None:
        self.cache.keep_path(start, path)

    def restrict_head(self, count: int, extra_ids: Collection[int] = ()) -> None:
        """From now on only the ids below `count`, and `extra_ids`, are scored. That makes a draft cheaper.

        The head is read in panels of 16 ids, so their neighbours are scored too. The rest get minus infinity.
        """
        is_chosen = np.zeros(len(self._chosen_panels) - 1, np.bool_)
        is_chosen[: -(-max(count, 1) // PANEL)] = True
        ids = np.fromiter(extra_ids, np.int64, len(extra_ids))
        is_chosen[ids[ids < self.vocab_rows] // PANEL] = True  # a draft may lack some of the target's tokens
        panels = np.flatnonzero(is_chosen)
        self._chosen_panels[: 1 + len(panels)] = np.append(len(panels), panels)
        self._ceiling[is_chosen != (self._ceiling[:, 0] > 0)] *= -1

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
        self._backlog[:] = self.cache.begin_pass(forward.start, forward.num_final, rows)
        for window, mask in self._masks.items():
            mask[:rows, :end] = forward.attention_mask(window)
            mask[:rows, end : end + CACHE_LINE_SLOTS] = False  # the kernels read the mask in whole lines
