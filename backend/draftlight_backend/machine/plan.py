"""Options and machine to a choice of device, precision, context and kernels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from draftlight_backend.requests import DEFAULT_CONTEXT, LoadOptions
from draftlight_backend.running.selfcheck import Mismatch, check_device, check_native_kernels
from draftlight_models.config.spec import ModelSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.folders import cache_folder
from draftlight_models.kernels.cpu.build import KernelBuildError
from draftlight_models.kernels.cpu.native import unsupported_shape
from draftlight_models.kernels.cpu.pool import Pool
from draftlight_models.kernels.cpu.variants import best_variant
from draftlight_models.kernels.gpu.quantised import can_quantise

from .budget import Budget, Setting
from .device import CPU, Device, open_device, unused_card
from .findings import Findings
from .host_memory import HostBudget, host_memory
from .threads import automatic_threads


@dataclass(frozen=True)
class Plan:
    device: Device
    dtype: torch.dtype
    setting: Setting
    threads: int
    pool: Pool | None  # set for the native CPU kernels
    compile: Literal["never", "first", "in background"]
    memory_advice: str  # what to try if memory runs out all the same


def make_plan(options: LoadOptions, specs: Sequence[ModelSpec], findings: Findings) -> Plan:
    # PyTorch's own choice is the temporary folder, which a restart empties.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "compiled"))
    device = working_device(options, findings)
    dtype = dtype_for(options, device)
    threads = options.threads or automatic_threads()
    if options.context and options.context > specs[0].max_context:
        findings.tell(f"The context is {specs[0].max_context} tokens, the most that the model allows.")

    pool = None
    if device.is_gpu:
        setting, advice = _fit_gpu(
            options, specs, Budget(specs, dtype.itemsize, device.free_bytes or 0), findings
        )
    else:
        pool = _native_pool(options, specs, threads, findings)
        setting = Setting(
            options.quant.replace("auto", "int8") if pool else "none", options.context or DEFAULT_CONTEXT
        )
        host = HostBudget(specs, dtype.itemsize, host_memory().free)
        host.check(setting)
        advice = host.advice(setting)

    if options.compile is False or not (options.compile or device.is_gpu):
        findings.skip("compiled", "not asked for")
    elif pool:
        findings.skip("compiled", "the CPU kernels are native code; --compile is for --quant none", tell=True)
    elif device.no_triton:
        findings.skip("compiled", device.no_triton, tell=True)
    else:
        return Plan(
            device, dtype, setting, threads, pool, "first" if options.compile else "in background", advice
        )
    return Plan(device, dtype, setting, threads, pool, "never", advice)


def dtype_for(options: LoadOptions, device: Device) -> torch.dtype:
    return device.dtype if options.dtype == "auto" else getattr(torch, options.dtype)


def working_device(options: LoadOptions, findings: Findings) -> Device:
    try:
        device = open_device(options.device)
        if device.is_gpu:
            findings.passed("device", check_device(device.place, dtype_for(options, device)))
    except Exception as error:  # a driver or a build that does not suit the card
        findings.failed("device", error)
        return CPU
    if options.device == "auto" and not device.is_gpu and (card := unused_card()):
        findings.tell(card)
    return device


def _fit_gpu(
    options: LoadOptions, specs: Sequence[ModelSpec], budget: Budget, findings: Findings
) -> tuple[Setting, str]:
    if options.quant.startswith("int") and not all(map(can_quantise, specs)):
        raise DraftlightError(
            f"{options.quant} on a GPU needs layer sizes that are multiples of 64. Use --quant none."
        )
    setting = budget.choose(options.quant, options.context)
    quantised = options.quant == "auto" and setting.quant != "none"
    if quantised or setting.context < min(options.context or DEFAULT_CONTEXT, specs[0].max_context):
        findings.tell(
            f"Running with {setting.flags()}, to fit the GPU's free {budget.free_bytes / 1e9:.1f} GB."
        )
    return setting, budget.advice(setting)


def wants_native_kernels(options: LoadOptions) -> bool:
    return options.quant.startswith("int") or options.quant == options.dtype == "auto"


def _native_pool(
    options: LoadOptions, specs: Sequence[ModelSpec], threads: int, findings: Findings
) -> Pool | None:
    if not wants_native_kernels(options):
        return None
    if options.dtype != "auto":
        findings.tell("--dtype has no effect on the CPU's quantised kernels; it applies to --quant none.")
    try:
        if reason := next(filter(None, map(unsupported_shape, specs)), None):
            raise KernelBuildError(f"they cannot run a model when {reason}")
        pool = Pool(best_variant(), threads)
        findings.passed("CPU kernels", check_native_kernels(pool, 4 if options.quant == "int4" else 8))
    except (KernelBuildError, Mismatch, OSError) as error:
        findings.failed("CPU kernels", error)
        return None
    return pool
