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

from draftlight_backend.backends.interface import NetworkPlan
from draftlight_backend.machine.device import release_memory
from draftlight_backend.machine.timing import least_seconds
from draftlight_backend.planning.hardware import Machine
from draftlight_backend.running.selfcheck.probes import random_step
from draftlight_backend.steps.interface import Pass
from draftlight_backend.steps.stage import Shapes
from draftlight_models.config.shapes import shape
from draftlight_models.folders import cache_folder
from draftlight_models.weights.random import RandomWeights

# Four of the default CPU model's layers are more than a processor's caches hold.
TRIAL_SPEC = shape("llama", 1024, 2048, 8192, 4, 32, 32, 64, 8192, tied=True)
TRIAL_ROWS = 4  # a usual verifying pass
TRIAL_START = 200


class Speeds(NamedTuple):
    gpu_ms: float
    cpu_ms: float
    gpu_bytes_per_s: float  # of weights


def trial_speeds(gpu: Machine, cpu: Machine) -> Speeds:
    conditions = (torch.__version__, gpu.device.name, gpu.reason, str(gpu.backends[0].dtype), cpu.threads)
    path = _results_folder() / hashlib.sha256(repr(conditions).encode()).hexdigest()[:16]
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Speeds(*map(float, json.loads(path.read_bytes())))

    gpu_ms, weight_bytes = _time(gpu)
    cpu_ms, _ = _time(cpu)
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


def _time(machine: Machine) -> tuple[float, int]:
    backend = machine.backends[0]
    device = backend.device
    plan = NetworkPlan(TRIAL_SPEC, backend.quants([TRIAL_SPEC])[0])
    step = random_step(backend, plan, TRIAL_START + TRIAL_ROWS, RandomWeights(device.place))
    step = step.in_shapes(Shapes((TRIAL_ROWS,)), device.new_capture() if device.new_capture else None)
    forward = Pass(torch.arange(TRIAL_ROWS, device=step.device), TRIAL_START, TRIAL_ROWS)
    (seconds,) = least_seconds([partial(step, forward)], step.device)
    return 1000 * seconds, step.network.bytes_read_each_pass()
