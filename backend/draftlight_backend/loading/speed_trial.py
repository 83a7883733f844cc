"""The trial times a GPU against the CPU kernels, where it is not clear which is faster.

Its result is kept, so that a close race cannot choose another device, and another download, at each start.
"""

import contextlib
import hashlib
import json
import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from draftlight_backend.machine.device import release_memory
from draftlight_backend.machine.hardware import Machine
from draftlight_backend.machine.timing import times_ms
from draftlight_backend.running.steps.eager import EagerStep
from draftlight_backend.running.steps.interface import Pass, Step
from draftlight_backend.running.steps.native import NativeStep
from draftlight_backend.running.steps.static import Shapes, StaticStep
from draftlight_models.config.shapes import shape
from draftlight_models.folders import cache_folder
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.weights.assembly import load_transformer
from draftlight_models.weights.checkpoint import RandomWeights

# Four of the default CPU model's layers are more than a processor's caches hold.
TRIAL_SPEC = shape("llama", 1024, 2048, 8192, 4, 32, 32, 64, 8192, tied=True)
TRIAL_ROWS = 4  # a usual verifying pass
TRIAL_START = 200


class Speeds(NamedTuple):
    gpu_ms: float
    cpu_ms: float
    gpu_bytes_per_s: float  # of weights


def trial_speeds(gpu: Machine, cpu: Machine) -> Speeds:
    conditions = (torch.__version__, gpu.device.name, gpu.reason, str(gpu.dtype), cpu.threads)
    path = _results_folder() / hashlib.sha256(repr(conditions).encode()).hexdigest()[:16]
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Speeds(*map(float, json.loads(path.read_bytes())))

    gpu_ms, weight_bytes = _time(_gpu_step(gpu))
    cpu_ms, _ = _time(_cpu_step(cpu))
    release_memory()
    speeds = Speeds(gpu_ms, cpu_ms, 1000 * weight_bytes / gpu_ms)
    with contextlib.suppress(OSError):  # then the trial runs again next time
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(speeds), encoding="utf-8")
    return speeds


def forget_trials() -> None:
    shutil.rmtree(_results_folder(), ignore_errors=True)


def _results_folder() -> Path:
    return cache_folder() / "trials"


def _gpu_step(gpu: Machine) -> Step:
    assert gpu.gpu_kernels
    device = gpu.device
    formats = gpu.gpu_kernels.formats_for(gpu.budget([TRIAL_SPEC]).quants[0], is_draft=False)
    kernels = gpu.gpu_kernels.build(TRIAL_SPEC, device.place, gpu.dtype, formats)
    network = load_transformer(RandomWeights(device.place), TRIAL_SPEC, kernels)
    eager = EagerStep(network, TRIAL_START + TRIAL_ROWS, device.place)
    return StaticStep(eager, Shapes((TRIAL_ROWS,)), device.new_capture() if device.new_capture else None)


def _cpu_step(cpu: Machine) -> Step:
    assert cpu.pool
    kernels = NativeKernels(TRIAL_SPEC, cpu.pool, 8)
    network = load_transformer(RandomWeights(cpu.device.place), TRIAL_SPEC, kernels)
    return NativeStep(network, kernels, TRIAL_START + TRIAL_ROWS)


def _time(step: Step) -> tuple[float, int]:
    forward = Pass(torch.arange(TRIAL_ROWS, device=step.device), TRIAL_START, TRIAL_ROWS)
    return min(times_ms(partial(step, forward), step.device)), step.network.bytes_read_each_pass()
