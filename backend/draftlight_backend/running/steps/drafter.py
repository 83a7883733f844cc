"""This step runs a trained drafter's routines, in the way that its kernels and the fast paths allow."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from draftlight_backend.machine.budget import SPARE_SLOTS
from draftlight_backend.machine.graphs import Capture
from draftlight_models.kernels.cpu.formats import PANEL
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.drafters.interface import DrafterNetwork, Routine

from .routines import NativeRoutine, RunRoutine, StaticRoutine


class DrafterStep:
    def __init__(self, network: DrafterNetwork, context: int, device: torch.device) -> None:
        self.context = context
        self.device = device
        self.vocab_rows = network.spec.vocab_rows
        self.routines: dict[str, RunRoutine] = {}
        self._unscored: Tensor | None = None
        self.can_restrict_head = isinstance(network.kernels, NativeKernels) and network.head is not None
        if self.can_restrict_head:
            (head,) = network.head
            self._chosen_panels = torch.zeros(1 + len(head.panels), dtype=torch.int64)
            network = replace(network, head=(head._replace(chosen=self._chosen_panels),))
            self.restrict_head(self.vocab_rows)
        self.network = network
        self.use_graphs(None)

    def run(self, name: str, tokens: Tensor | None, states: Tensor | None, position: int = 0) -> Tensor:
        return self.routines[name](tokens, states, position)

    def logits(self, normed: Tensor) -> Tensor:
        logits = self.run("head", None, normed).float()
        if self._unscored is not None:
            logits.view(len(logits), -1, PANEL).numpy()[:, self._unscored.numpy()] = -torch.inf
        return logits

    def restrict_head(self, count: int, extra_ids: Collection[int] = ()) -> None:
        """From now on only the panels with the ids below `count`, or with `extra_ids`, are scored."""
        self._unscored = torch.arange(len(self._chosen_panels) - 1) * PANEL >= count
        self._unscored[[token // PANEL for token in extra_ids]] = False
        (panels,) = torch.where(~self._unscored)
        self._chosen_panels[0] = len(panels)
        self._chosen_panels[1 : 1 + len(panels)] = panels

    def use_graphs(self, capture: Capture | None) -> None:
        self.routines = {
            name: self.runner_of(each, capture) for name, each in self.network.routines().items()
        }

    def use_reference_kernels(self) -> None:
        if isinstance(kernels := self.network.kernels, TorchKernels):
            self.network = replace(self.network, kernels=kernels.reference())

    def clear(self) -> None:
        """Zeroes the cache, unless it is the target's."""
        for mixer, cache in zip(self.network.spec.mixers, self.network.caches, strict=True):
            for tensor in cache if mixer.kv_source is None else ():
                tensor.zero_()

    def runner_of(self, routine: Routine, capture: Capture | None) -> RunRoutine:
        kernels = self.network.kernels
        if isinstance(kernels, NativeKernels) and not routine.in_pytorch:
            return NativeRoutine(routine, kernels, self.context + SPARE_SLOTS)
        if not isinstance(kernels, TorchKernels):
            kernels = TorchKernels(self.network.spec, self.device, torch.float32)
        return StaticRoutine(routine, kernels, self.context, capture)
