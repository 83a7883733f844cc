"""A plan fixes the device, precision, context and kernels that one pair runs with."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from draftlight_models.config.spec import ModelSpec
from draftlight_models.kernels.cpu.build import KernelBuildError
from draftlight_models.kernels.cpu.limits import unsupported_shape
from draftlight_models.kernels.cpu.pool import Pool
from draftlight_models.kernels.gpu.kernel_set import BITS, KernelSet

from .budget import Budget, Setting, keeps_blocks
from .device import Device
from .findings import FastPath, Findings
from .hardware import Machine


@dataclass(frozen=True)
class Plan:
    device: Device
    dtype: torch.dtype
    setting: Setting
    threads: int
    memory_advice: str  # what to try if memory runs out all the same
    pool: Pool | None = None  # set for the native CPU kernels
    gpu_kernels: KernelSet | None = None  # set on a GPU
    compile: bool = False  # with torch.compile
    reason: str = ""  # for the device, the kernels and the setting
    needed_bytes: int = 0  # by the estimate
    file_type: str = ""  # such as Q4_K_M, if the target runs with its file's own numbers


def make_plan(machine: Machine, specs: Sequence[ModelSpec], findings: Findings) -> Plan:
    """Follows `machine.fit`, and tells the user wherever the result is not what was asked for."""
    options = machine.options
    setting, needed = machine.fit(specs)
    budget = machine.budget(specs)
    longest = specs[0].max_context
    if options.context and options.context > longest:
        findings.tell(f"The context is {longest} tokens, the most that the model allows.")

    reason = machine.reason
    if machine.gpu_kernels:
        _tell_of_drawbacks(machine, machine.gpu_kernels, budget, setting, findings)
        reason += (
            f" The models take about {needed / 1e9:.1f} GB of its {machine.device.total_bytes / 1e9:.1f} GB "
            f"with {setting.flags()}."
        )

    pool = machine.pool
    fault = next(filter(None, map(unsupported_shape, specs)), None)
    if pool and fault:
        findings.failed(FastPath.CPU_KERNELS, KernelBuildError(f"they cannot run a model when {fault}"))
        pool = None

    storage = specs[0].storage
    is_kept = keeps_blocks(specs[0], setting.quant, False, machine.gpu_kernels)
    return Plan(
        device=machine.device,
        dtype=machine.dtype,
        setting=setting,
        threads=machine.threads,
        memory_advice=budget.advice(setting),
        pool=pool,
        gpu_kernels=machine.gpu_kernels,
        compile=_will_compile(machine, pool is not None, findings),
        reason=reason,
        needed_bytes=needed,
        file_type=storage.label if storage and is_kept else "",
    )


def _tell_of_drawbacks(
    machine: Machine, kernels: KernelSet, budget: Budget, setting: Setting, findings: Findings
) -> None:
    options = machine.options
    roomy = budget.roomy(options.quant, options.context)
    was_narrowed = setting.quant != (
        roomy[0].quant if roomy else options.quant.replace("auto", budget.quants[0])
    )
    if was_narrowed or setting.context < budget.longest_context(options.context):
        findings.tell(
            f"Running with {setting.flags()}, to fit the GPU's free {machine.free_bytes / 1e9:.1f} GB."
        )
    if setting.quant in ("none", "auto", *kernels.fast_quants):
        return
    if BITS[setting.quant] in kernels.formats:
        drawback = "its kernel reads the weights again for each drafted token, so speculation will not pay"
    else:
        drawback = "it has no kernel for that, so every pass widens the weights, which is very slow"
    findings.tell(f"--quant {setting.quant} does not suit this GPU: {drawback}.")


def _will_compile(machine: Machine, is_native: bool, findings: Findings) -> bool:
    if not machine.options.compile:
        findings.skip(FastPath.COMPILED, "not asked for")
    elif machine.device.is_gpu:
        findings.skip(FastPath.COMPILED, "a GPU has kernels of its own; --compile is for a CPU", tell=True)
    elif is_native:
        reason = "the CPU kernels are native code; --compile is for --quant none"
        findings.skip(FastPath.COMPILED, reason, tell=True)
    else:
        return True
    return False
