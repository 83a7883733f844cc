"""This backend runs quantised weights on a CPU, in our C kernels."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import torch

from draftlight_backend.machine.device import CPU
from draftlight_backend.machine.findings import FastPath
from draftlight_backend.machine.graphs import Capture
from draftlight_backend.steps.interface import Executor
from draftlight_backend.steps.recorded import RecordedExecutor
from draftlight_backend.steps.static import StaticExecutor
from draftlight_models.config.drafters import DrafterSpec
from draftlight_models.config.layers import DeltaNetSpec, MatrixShape, MixerSpec
from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.tensors import vector_values
from draftlight_models.kernels.cpu.formats import network_matrix_bytes, packed_bytes, rounded_format
from draftlight_models.kernels.cpu.limits import MAX_ROWS, cache_capacity, logged_channels, unsupported_shape
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.cpu.pool import Pool
from draftlight_models.kernels.cpu.variants import best_variant
from draftlight_models.kernels.interface import Kernels
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.routine import Routine

from .interface import AS_STORED, Backend, NetworkPlan

DRAFT_BITS = 5  # at 4, the draft tokens that are lost cost about as much as the bytes that are saved
CPU_CACHE_BYTES = 32 << 20


def is_worth_shrinking(draft: ModelSpec, target: ModelSpec) -> bool:
    """Says whether a draft should give up a little acceptance to read fewer bytes.

    One that fits the CPU's cache would gain nothing, and one that is its own target should agree with it.
    """
    own = replace(draft, vocab_rows=0) if isinstance(draft, DrafterSpec) else draft
    return draft != target and network_matrix_bytes(own, 8) > CPU_CACHE_BYTES


def bits_for(plan: NetworkPlan) -> int:
    if plan.drafts_for:
        return DRAFT_BITS if is_worth_shrinking(plan.spec, plan.drafts_for) and not plan.spec.storage else 8
    return 4 if plan.quant == "int4" else 8


class NativeBackend(Backend):
    device = CPU
    dtype = torch.float32
    usual_prefill_rows = MAX_ROWS
    runs_blocks = True

    def __init__(self, threads: int, cache_quant: str = "none") -> None:
        self.cache_quant = cache_quant
        self._threads = threads

    @cached_property
    def pool(self) -> Pool:
        """It builds the kernels, which an estimate does not need."""
        return Pool(best_variant(), self._threads)

    @property
    def tower_dtype(self) -> torch.dtype:
        """Without instructions of its own, bfloat16 is several times slower than float32."""
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32

    def obstacle(self, spec: ModelSpec, quant: str) -> str | None:
        return "it is unquantised" if quant == "none" else unsupported_shape(spec)

    def quants(self, specs: Sequence[ModelSpec]) -> list[str]:
        return [AS_STORED] if specs[0].storage else ["int8", "int4"]

    def kernels(self, plan: NetworkPlan) -> NativeKernels:
        return NativeKernels(plan.spec, self.pool, bits_for(plan))

    def executor(
        self, routine: Routine, kernels: Kernels, capacity: int, capture: Capture | None
    ) -> Executor:
        assert isinstance(kernels, NativeKernels)
        if routine.in_pytorch:
            return StaticExecutor(routine, TorchKernels(kernels.spec, CPU.place, self.dtype), capacity, None)
        return RecordedExecutor(routine, kernels, capacity)

    def describe(self, active: Collection[FastPath]) -> list[str]:
        return [f"{self.pool.variant.upper().replace('PORTABLE', 'portable')} kernels"]

    def _capacity(self, context: int) -> int:
        return cache_capacity(context)

    def _slot_bytes(self, mixer: MixerSpec, slots: int, int8: bool) -> int:
        if isinstance(mixer, DeltaNetSpec):
            return 4 * logged_channels(mixer) * slots
        return (mixer.int8_slot_bytes if int8 else 2 * mixer.slot_values) * cache_capacity(slots)

    def _rounded_matrix_bytes(self, plan: NetworkPlan, shape: MatrixShape) -> int:
        return packed_bytes(shape.outputs, shape.inputs, rounded_format(bits_for(plan), shape.least_bits))

    def _rounded_bytes(self, plan: NetworkPlan) -> int:
        return network_matrix_bytes(plan.spec, bits_for(plan)) + 4 * vector_values(plan.spec)
