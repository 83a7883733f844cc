"""Options and machine to a choice of device, precision and kernels."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from draftlight_models.config import ModelSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.kernels.build import KernelBuildError
from draftlight_models.kernels.native import unsupported_shape
from draftlight_models.kernels.pool import Pool, best_variant

from .requests import LoadOptions

MOST_AUTOMATIC_THREADS = 16  # decoding is bound by memory, which fewer cores than this saturate


@dataclass(frozen=True)
class Plan:
    device: torch.device
    dtype: torch.dtype
    threads: int
    pool: Pool | None  # set for the int8 kernels
    compile: bool

    def describe(self, compiled: bool) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        if self.pool:
            return f"CPU, int8, {self.pool.variant.replace('avx', 'AVX')} kernels, {threads}"
        precision = f"{str(self.dtype).removeprefix('torch.')}, {'compiled' if compiled else 'eager'}"
        if self.device.type == "cpu":
            return f"CPU, {precision}, {threads}"
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "Apple GPU"
        return f"{name}, {precision}"


def choose_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", name):
        raise DraftlightError(f"device must be auto, cpu, mps, cuda or cuda:N, not {name!r}.")
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (cards := torch.cuda.device_count()):
        raise DraftlightError(
            f"There is no device {name}: torch {torch.__version__} sees {cards} CUDA cards."
        )
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise DraftlightError("There is no device mps: it needs a Mac with an Apple GPU.")
    return device


def make_plan(
    options: LoadOptions, device: torch.device, specs: Sequence[ModelSpec], notices: list[str]
) -> Plan:
    on_cpu = device.type == "cpu"
    if options.quant == "int8" and not on_cpu:
        raise DraftlightError("int8 runs on the CPU only. Use --quant none, or --device cpu.")
    if options.quant == "int8" and options.dtype != "auto":
        notices.append("--dtype has no effect on int8; it applies to --quant none.")
    threads = options.threads or automatic_threads()
    wants_int8 = options.quant == "int8" or (on_cpu and options.quant == options.dtype == "auto")
    pool = _native_pool(specs, threads, notices) if wants_int8 else None

    compiles = device.type == "cuda" if options.compile is None else options.compile
    if compiles and (pool or device.type == "mps"):
        compiles = False
        notices.append(
            "Not compiled: the int8 kernels are native code already. --compile applies to --quant none."
            if pool
            else "Not compiled: mps runs eagerly."
        )
    return Plan(device, _choose_dtype(options.dtype, device), threads, pool, compiles)


def automatic_threads() -> int:
    """Physical cores, as far as this process may use them."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(_TORCH_THREADS, allowed, MOST_AUTOMATIC_THREADS)


_TORCH_THREADS = torch.get_num_threads()  # torch's count of physical cores, read before a load changes it


def _native_pool(specs: Sequence[ModelSpec], threads: int, notices: list[str]) -> Pool | None:
    reason = next(filter(None, map(unsupported_shape, specs)), None)
    if reason:
        reason = f"cannot run a model when {reason}"
    else:
        try:
            return Pool(best_variant(), threads)
        except (KernelBuildError, OSError) as error:
            reason = f"could not be built ({error})"
    notices.append(f"Running unquantised, where speculation rarely pays: the int8 kernels {reason}.")
    return None


def _choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cpu":
        return torch.float32  # most CPUs emulate the 16-bit types, slowly
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bfloat16 else torch.float16
