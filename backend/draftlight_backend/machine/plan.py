"""A plan fixes the device, precision, context and kernels that one pair runs with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from draftlight_backend.requests import DEFAULT_CONTEXT
from draftlight_models.config.spec import ModelSpec
from draftlight_models.kernels.cpu.build import KernelBuildError
from draftlight_models.kernels.cpu.native import unsupported_shape
from draftlight_models.kernels.cpu.pool import Pool

from .budget import Setting
from .device import Device
from .findings import FastPath, Findings
from .hardware import Machine

WhenToCompile = Literal["never", "first", "in background"]


@dataclass(frozen=True)
class Plan:
    device: Device
    dtype: torch.dtype
    setting: Setting
    threads: int
    pool: Pool | None  # set for the native CPU kernels
    compile: WhenToCompile
    memory_advice: str  # what to try if memory runs out all the same


def make_plan(machine: Machine, specs: Sequence[ModelSpec], findings: Findings) -> Plan:
    """Follows `machine.fit`, and tells the user wherever the result is not what was asked for."""
    options = machine.options
    setting = machine.fit(specs).setting
    longest = specs[0].max_context
    if options.context and options.context > longest:
        findings.tell(f"The context is {longest} tokens, the most that the model allows.")
    was_quantised = options.quant == "auto" and setting.quant != "none"
    was_shortened = setting.context < min(options.context or DEFAULT_CONTEXT, longest)
    if machine.device.is_gpu and (was_quantised or was_shortened):
        findings.tell(
            f"Running with {setting.flags()}, to fit the GPU's free {machine.free_bytes / 1e9:.1f} GB."
        )

    pool = machine.pool
    reason = next(filter(None, map(unsupported_shape, specs)), None)
    if pool and reason:
        findings.failed(FastPath.CPU_KERNELS, KernelBuildError(f"they cannot run a model when {reason}"))
        pool = None

    when = _when_to_compile(machine, pool is not None, findings)
    advice = machine.budget(specs).advice(setting)
    return Plan(machine.device, machine.dtype, setting, machine.threads, pool, when, advice)


def _when_to_compile(machine: Machine, is_native: bool, findings: Findings) -> WhenToCompile:
    asked = machine.options.compile
    if asked is False or not (asked or machine.device.is_gpu):
        findings.skip(FastPath.COMPILED, "not asked for")
    elif is_native:
        reason = "the CPU kernels are native code; --compile is for --quant none"
        findings.skip(FastPath.COMPILED, reason, tell=True)
    elif machine.device.no_triton:
        findings.skip(FastPath.COMPILED, machine.device.no_triton, tell=True)
    else:
        return "first" if asked else "in background"
    return "never"
