"""This step runs a pass one operation at a time, in whatever shape it has."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from draftlight_backend.machine.budget import SPARE_SLOTS, prefill_rows
from draftlight_backend.machine.graphs import upload
from draftlight_models.kernels.kv_cache import Backlog
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.rope import rotation_tables
from draftlight_models.network.transformer import Transformer, run_layer

from .cache import Cache
from .interface import Pass, Scores

CPU_PREFILL_ROWS = 64  # Stop acts between passes, and a CPU takes seconds over what a GPU reads at once


class EagerStep:
    def __init__(
        self, network: Transformer, context: int, device: torch.device, taps: Sequence[int] = ()
    ) -> None:
        """`taps` names the layers whose outputs a drafter reads."""
        self.network = network
        self.context = context
        self.device = device
        self.taps = tuple(taps)
        self.tapped = torch.empty(0)
        spec = network.spec
        self.vocab_rows = spec.vocab_rows
        self.max_rows = prefill_rows(
            spec, CPU_PREFILL_ROWS if device.type == "cpu" else self.kernels.prefill_rows
        )
        self.rotations = rotation_tables(spec, context + SPARE_SLOTS, network.kernels.store_vector)
        self.cache = Cache(network, context + SPARE_SLOTS, self.max_rows)
        # A prefill needs no layer past the last one that caches or is tapped.
        caching = (index for index, mixer in enumerate(spec.mixers) if mixer.kv_source is None)
        self._prefill_depth = 1 + max((*caching, *taps))

    @property
    def kernels(self) -> TorchKernels:
        assert isinstance(self.network.kernels, TorchKernels)
        return self.network.kernels

    def __call__(self, forward: Pass) -> Scores | None:
        rows = len(forward.tokens)
        first, settled = self.cache.begin_pass(forward.start, forward.num_final, rows)
        layouts = upload([forward.layout(rows, window) for window in self.network.spec.windows], self.device)
        backlog = None
        if self.cache.is_recurrent:
            backlog = Backlog(upload([first, settled], self.device), settled - first, forward.start - settled)
        depth = None if forward.num_scored else self._prefill_depth
        hidden, tapped = self.run_layers(forward.tokens, layouts, forward.start + rows, backlog, depth=depth)
        if tapped:
            self.tapped = torch.cat(tapped, dim=1)
        if not forward.num_scored:
            return None
        scored = hidden[-forward.num_scored :]
        return Scores(self.network.logits(scored).float(), scored)

    def run_layers(
        self,
        tokens: Tensor,
        layouts: Tensor,
        length: int,
        backlog: Backlog | None,
        layer_function: Callable[..., Tensor] = run_layer,
        depth: int | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Takes a layout for each of the model's windows. Gives the last and the tapped outputs."""
        placements = {
            window: self.kernels.place(layouts[index], length, window, self.cache.rings.get(window), backlog)
            for index, window in enumerate(self.network.spec.windows)
        }
        outputs = {}

        def tap(index: int, x: Tensor) -> None:
            if index in self.taps:
                outputs[index] = x.clone()  # the next layer may overwrite it

        caches = self.cache.layers[:depth]
        hidden = self.network.hidden_states(tokens, placements, self.rotations, caches, layer_function, tap)
        return hidden, [outputs[index] for index in self.taps]

    def commit(self, start: int, path: Sequence[int]) -> None:
        self.cache.keep_path(start, path)

    def on_reference_kernels(self) -> "EagerStep":
        """Gives a step that shares these weights and this cache, but runs in plain PyTorch."""
        twin = copy(self)
        twin.network = replace(self.network, kernels=self.kernels.reference())
        twin.max_rows = min(self.max_rows, twin.kernels.prefill_rows)
        return twin
