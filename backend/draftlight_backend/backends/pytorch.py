"""This backend runs unquantised weights in plain PyTorch. It is the CPU's fallback, and the GPUs' base."""

from collections.abc import Callable, Collection, Sequence

import torch

from draftlight_backend.machine.device import Device
from draftlight_backend.machine.findings import FastPath
from draftlight_backend.machine.graphs import Capture
from draftlight_backend.steps.interface import Executor
from draftlight_backend.steps.static import SPARE_SLOTS, StaticExecutor
from draftlight_models.config.layers import AttentionSpec, MatrixShape, MixerSpec
from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.tensors import all_stacks, vector_values, vocabulary_tables
from draftlight_models.kernels.interface import Kernels
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.routine import Routine

from .interface import Backend, NetworkPlan

MatrixBytes = Callable[[int, int], int]  # from the numbers of outputs and inputs


def network_bytes(
    spec: ModelSpec,
    float_bytes: int,
    layers: MatrixBytes | None = None,
    vocabulary: MatrixBytes | None = None,
) -> int:
    """Matrices that have no format of their own are floats, like the vectors."""

    def as_floats(outputs: int, inputs: int) -> int:
        return outputs * inputs * float_bytes

    stacks = [(sum(each.outputs for each in stack), stack[0].inputs) for stack in all_stacks(spec)]
    return (
        sum((layers or as_floats)(*shape) for shape in stacks)
        + sum((vocabulary or as_floats)(table.outputs, table.inputs) for table in vocabulary_tables(spec))
        + vector_values(spec) * float_bytes
    )


class TorchBackend(Backend):
    usual_prefill_rows = 64  # Stop acts between passes, and a CPU takes seconds over what a GPU reads at once

    def __init__(self, device: Device, dtype: torch.dtype, cache_quant: str = "none") -> None:
        self.cache_quant = cache_quant
        self.device = device
        self.dtype = dtype

    def quants(self, specs: Sequence[ModelSpec]) -> list[str]:
        return ["none"]

    def kernels(self, plan: NetworkPlan) -> TorchKernels:
        return TorchKernels(plan.spec, self.device.place, self.dtype)

    def executor(
        self, routine: Routine, kernels: Kernels, capacity: int, capture: Capture | None
    ) -> Executor:
        assert isinstance(kernels, TorchKernels)
        return StaticExecutor(routine, kernels, capacity, capture)

    def describe(self, active: Collection[FastPath]) -> list[str]:
        return ["compiled" if FastPath.COMPILED in active else "eager"]

    def _capacity(self, context: int) -> int:
        return context + SPARE_SLOTS

    def _slot_bytes(self, mixer: MixerSpec, slots: int, int8: bool) -> int:
        if int8 and isinstance(mixer, AttentionSpec):
            return mixer.int8_slot_bytes * slots
        return self.dtype.itemsize * mixer.slot_values * slots

    def _rounded_matrix_bytes(self, plan: NetworkPlan, shape: MatrixShape) -> int:
        return shape.outputs * shape.inputs * self.dtype.itemsize

    def _rounded_bytes(self, plan: NetworkPlan) -> int:
        return network_bytes(plan.spec, self.dtype.itemsize)
