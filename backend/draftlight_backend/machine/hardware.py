"""A `Machine` holds what was found to work here, and says how a pair would be loaded on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from draftlight_backend.requests import DEFAULT_CONTEXT, LoadOptions
from draftlight_models.config.spec import ModelSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.kernels.cpu.limits import unsupported_shape
from draftlight_models.kernels.cpu.pool import Pool
from draftlight_models.kernels.gpu.kernel_set import KernelSet
from draftlight_models.kernels.gpu.quantised import can_quantise

from .budget import Budget, Setting
from .device import Device
from .findings import FastPath, Findings
from .host_memory import HostMemory

ROOMY_FRACTION = 0.8  # of a GPU's memory; the rest is for the desktop, the browser and fragmentation
# The usual context, by the least memory in bytes that a GPU reports. Cards are sold by the gibibyte.
CONTEXT_BY_MEMORY = ((22e9, 32768), (15e9, 16384), (7.5e9, 8192), (0, DEFAULT_CONTEXT))
LONGEST_WITHOUT_TRITON = 8192  # PyTorch's attention leaves most of a card idle, which a long chat shows


class Fit(NamedTuple):
    setting: Setting
    needed: int  # in bytes


@dataclass(frozen=True)
class Machine:
    """It is measured while no model is loaded, since a switch frees the old pair first."""

    options: LoadOptions
    device: Device
    memory: HostMemory
    threads: int = 1
    pool: Pool | None = None  # set if the CPU kernels were wanted and have passed their check
    findings: Findings = field(default_factory=Findings)
    gpu_kernels: KernelSet | None = None  # set on a GPU: those that have passed their check
    reason: str = ""  # why it is this device with these kernels
    gpu_bytes_per_s: float | None = None  # how fast it decodes, if the GPU had to be timed against the CPU

    @property
    def dtype(self) -> torch.dtype:
        return dtype_for(self.options, self.device)

    @property
    def free_bytes(self) -> int:
        return self.device.free_bytes if self.device.is_gpu else self.memory.free

    def budget(self, specs: Sequence[ModelSpec]) -> Budget:
        if not self.gpu_kernels:
            kernels_failed = FastPath.CPU_KERNELS in self.findings.paths_that("failed")
            is_native = not kernels_failed and not any(map(unsupported_shape, specs))
            quants = ["auto"] if specs[0].storage else ["int8", "int4"]
            return Budget(specs, self.dtype.itemsize, self.free_bytes, quants if is_native else ["none"])

        quants = list(self.gpu_kernels.fast_quants) if all(map(can_quantise, specs)) else []
        if quants and specs[0].storage and self.gpu_kernels.block_bytes:
            quants = ["auto"]
        elif not (quants and self.device.shares_memory):  # main memory is slow: 16 bits would halve the speed
            quants.insert(0, "none")
        total = self.device.total_bytes
        context = next(context for least, context in CONTEXT_BY_MEMORY if total >= least)
        if not self.gpu_kernels.is_triton:
            context = min(context, LONGEST_WITHOUT_TRITON)
        return Budget(
            specs,
            self.dtype.itemsize,
            self.free_bytes,
            quants,
            self.gpu_kernels,
            context,
            ROOMY_FRACTION * total,
        )

    def fit(self, specs: Sequence[ModelSpec]) -> Fit:
        """Says what a load would choose. If the pair does not fit, the error names a setting that would."""
        budget = self.budget(specs)
        quant = self.options.quant
        context = self.options.context
        if not self.device.is_gpu:
            # A CPU gives up neither precision nor context unasked.
            is_native = "none" not in budget.quants and wants_cpu_kernels(self.options)
            quant = quant.replace("auto", budget.quants[0]) if is_native else "none"
            context = context or DEFAULT_CONTEXT
        elif quant.startswith("int") and not all(map(can_quantise, specs)):
            raise DraftlightError(
                f"{quant} on a GPU needs layer sizes that are multiples of 64. Use --quant none."
            )
        setting = budget.choose(quant, context)
        return Fit(setting, budget.needed(setting))


def dtype_for(options: LoadOptions, device: Device) -> torch.dtype:
    return device.dtype if options.dtype == "auto" else getattr(torch, options.dtype)


def wants_cpu_kernels(options: LoadOptions) -> bool:
    return options.quant.startswith("int") or options.quant == options.dtype == "auto"
