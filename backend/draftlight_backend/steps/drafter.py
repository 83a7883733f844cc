"""This step runs a trained drafter's routines, on the same executors as a model's stages."""

from dataclasses import replace

import torch
from torch import Tensor

from draftlight_backend.machine.graphs import Capture
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.drafters.interface import DrafterNetwork

from .cache import slots_of
from .head import HeadFilter
from .interface import Executor, NewExecutor, Pass
from .static import SPARE_SLOTS


class DrafterStep:
    def __init__(
        self, network: DrafterNetwork, context: int, device: torch.device, new_executor: NewExecutor
    ) -> None:
        self.context = context
        self.device = device
        self.vocab_rows = network.spec.vocab_rows
        self.head_filter = HeadFilter(network)
        self.network = self.head_filter.installed(network)
        self._new_executor = new_executor
        self.executors = self.new_executors(None)

    def run(self, name: str, tokens: Tensor | None, states: Tensor | None, position: int = 0) -> list[Tensor]:
        return self.executors[name](Pass(tokens, position, embeddings=states))

    def logits(self, normed: Tensor) -> Tensor:
        return self.head_filter.finish(self.run("head", None, normed)[0])

    def new_executors(self, capture: Capture | None) -> dict[str, Executor]:
        routines = self.network.routines() | {"head": self.network.head_routine()}
        return {
            name: self._new_executor(routine, self.network.kernels, self.context + SPARE_SLOTS, capture)
            for name, routine in routines.items()
        }

    def use_reference_kernels(self) -> None:
        if isinstance(kernels := self.network.kernels, TorchKernels):
            self.network = replace(self.network, kernels=kernels.reference())

    def clear(self) -> None:
        for tensor in self._own_tensors():
            tensor.zero_()

    def cached_slots(self, count: int) -> list[Tensor]:
        slots_per_line = self.network.kernels.slots_per_line
        return [view for tensor in self._own_tensors() for view in slots_of(tensor, 0, count, slots_per_line)]

    def _own_tensors(self) -> list[Tensor]:
        """Leaves out the caches that are the target's."""
        caches = zip(self.network.spec.mixers, self.network.caches, strict=True)
        return [tensor for mixer, cache in caches if mixer.kv_source is None for tensor in cache.slotted()]
