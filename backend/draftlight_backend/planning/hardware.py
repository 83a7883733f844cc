"""A `Machine` holds what was found to work here, and says how a pair would be loaded on it."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from draftlight_backend.backends.interface import Backend
from draftlight_backend.machine.device import Device
from draftlight_backend.machine.findings import Findings
from draftlight_backend.machine.host import HostMemory, prompt_cache_budget
from draftlight_backend.requests import DEFAULT_CONTEXT, LoadOptions
from draftlight_models.config.spec import ModelSpec

from .budget import Budget, Setting

ROOMY_FRACTION = 0.8  # of a GPU's memory; the rest is for the desktop, the browser and fragmentation
COMFORTABLE_FRACTION = 0.5  # of free main memory; a context that nobody asked for grows no further
# The context that counts for more than precision, by the least bytes that a GPU reports.
CONTEXT_BY_MEMORY = ((22e9, 32768), (15e9, 16384), (7.5e9, 8192), (0, DEFAULT_CONTEXT))


class Fit(NamedTuple):
    setting: Setting
    needed: int  # in bytes


@dataclass(frozen=True)
class Machine:
    """It is measured while no model is loaded, since a switch frees the old pair first."""

    options: LoadOptions
    backends: Sequence[Backend]  # of one device: those that have not failed a check, the best first
    memory: HostMemory
    threads: int = 1
    findings: Findings = field(default_factory=Findings)
    reason: str = ""  # why it is this device with these kernels
    gpu_bytes_per_s: float | None = None  # how fast it decodes, if the GPU had to be timed against the CPU

    @property
    def device(self) -> Device:
        return self.backends[0].device

    @property
    def free_bytes(self) -> int:
        return self.device.free_bytes if self.device.is_gpu else self.memory.free

    def budget(self, specs: Sequence[ModelSpec]) -> Budget:
        if not self.device.is_gpu:
            usable = [
                each for each in self.backends if not any(each.obstacle(spec, "int8") for spec in specs)
            ]
            return Budget(specs, usable, self.free_bytes)
        total = self.device.total_bytes
        context = next(context for least, context in CONTEXT_BY_MEMORY if total >= least)
        context = min(context, self.backends[0].longest_default_context)
        backend = copy(self.backends[0])
        if any(spec.overflows_float16 for spec in specs):
            backend.dtype = dtypes_for(self.options, self.device)[-1]
        return Budget(specs, [backend], self.free_bytes, context, ROOMY_FRACTION * total)

    def fit(self, specs: Sequence[ModelSpec]) -> Fit:
        """Says what a load would choose, and the most that it would take of the device's memory."""
        budget = self.budget(specs)
        setting = self.least_fit(specs).setting
        if not self.options.context:
            setting = budget.lengthened(setting, self._comfortable_bytes)
        prompt_cache = 0 if self._has_own_memory else self.prompt_cache_bytes(budget, setting)
        return Fit(setting, budget.needed(setting) + prompt_cache)

    def prompt_cache_bytes(self, budget: Budget, setting: Setting) -> int:
        """The prompt cache lies in main memory."""
        spare = self.memory.free if self._has_own_memory else self.free_bytes - budget.needed(setting)
        return int(min(prompt_cache_budget(spare), budget.largest_prompt_cache(setting)))

    @property
    def _has_own_memory(self) -> bool:
        return self.device.is_gpu and not self.device.shares_memory

    @property
    def _comfortable_bytes(self) -> float:
        if self._has_own_memory:
            return ROOMY_FRACTION * self.free_bytes
        return COMFORTABLE_FRACTION * min(self.free_bytes, self.memory.total)

    def least_fit(self, specs: Sequence[ModelSpec]) -> Fit:
        """Leaves out all that only spare memory brings. If even that is too much, the error gives advice."""
        budget = self.budget(specs)
        quant = self.options.quant
        context = self.options.context
        if not self.device.is_gpu:
            # A CPU gives up neither precision nor context unasked.
            is_native = "none" not in budget.quants and wants_cpu_kernels(self.options)
            quant = quant.replace("auto", budget.quants[0]) if is_native else "none"
            context = context or DEFAULT_CONTEXT
        setting = budget.choose(quant, context)
        return Fit(setting, budget.needed(setting))


def dtypes_for(options: LoadOptions, device: Device) -> list[torch.dtype]:
    """Gives the usual one, and then any that takes its place for a model that would overflow it."""
    if options.dtype != "auto":
        return [getattr(torch, options.dtype)]
    return [device.dtype, device.wide_dtype] if device.dtype == torch.float16 else [device.dtype]


def wants_cpu_kernels(options: LoadOptions) -> bool:
    return options.quant.startswith("int") or options.quant == options.dtype == "auto"
