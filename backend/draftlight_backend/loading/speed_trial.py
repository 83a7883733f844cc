"""These trials time a GPU and the CPU kernels: to choose between them, and to divide a model between them.

The results are kept, so that a close race cannot choose another device or plan at each start.
"""

import contextlib
import hashlib
import json
import platform
import shutil
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from draftlight_backend.backends.interface import AS_STORED, Backend, NetworkPlan
from draftlight_backend.backends.native import NativeBackend
from draftlight_backend.machine.device import release_memory
from draftlight_backend.machine.timing import least_seconds, time_in_turns
from draftlight_backend.planning.forecast import RATED_ROWS, HostRates, Rates
from draftlight_backend.planning.hardware import Machine
from draftlight_backend.running.selfcheck.probes import random_step
from draftlight_backend.steps.interface import Pass
from draftlight_backend.steps.stage import Shapes
from draftlight_models.config.shapes import shape
from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.tensors import weights_read_each_pass
from draftlight_models.config.usual_storage import stored_as, usual_matrices
from draftlight_models.folders import cache_folder
from draftlight_models.weights.random import RandomWeights

# Four of the default CPU model's layers are more than a processor's caches hold.
TRIAL_SPEC = shape("llama", 1024, 2048, 8192, 4, 32, 32, 64, 8192, tied=True)
TRIAL_ROWS = 4  # a usual verifying pass
TRIAL_START = 200
# These are almost all MLPs or experts, and too large for a processor's caches.
MLP_SPEC = shape("llama", 256, 4096, 14336, 4, 2, 1, 128, 64, tied=True)
EXPERTS = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
EXPERTS_SPEC = shape("qwen3_moe", 256, 2048, 768, 4, 2, 1, 128, 64, tied=True, **EXPERTS)
RATED_TYPE = "Q4_K_S"


class Speeds(NamedTuple):
    gpu_ms: float
    cpu_ms: float
    gpu_bytes_per_s: float  # of weights


def trial_speeds(gpu: Machine, cpu: Machine) -> Speeds:
    conditions = (torch.__version__, gpu.device.name, gpu.reason, str(gpu.backends[0].dtype), cpu.threads)

    def measure() -> list[float]:
        gpu_ms, weight_bytes = _time(gpu.backends[0], widest=True)
        return [gpu_ms, _time(cpu.backends[0], widest=True)[0], 1000 * weight_bytes / gpu_ms]

    return Speeds(*_remembered(conditions, measure, len(Speeds._fields)))


def measured_rates(card: Backend, host: Backend) -> Rates:
    def measure() -> list[float]:
        milliseconds, weight_bytes = _time(card, widest=False)
        return [1000 * weight_bytes / milliseconds]

    conditions = (torch.__version__, card.device.name, type(card).__name__, str(card.dtype))
    return Rates(_remembered(conditions, measure, 1)[0], host_rates(host))


def host_rates(host: Backend) -> HostRates:
    assert isinstance(host, NativeBackend)
    conditions = (platform.node(), host.pool.variant, host.pool.threads)
    dense, experts, *weight_s = _remembered(conditions, partial(measure_host, host), 2 + len(RATED_ROWS))
    return HostRates(dense, experts, weight_s)


def measure_host(host: Backend) -> list[float]:
    seconds, weight_bytes = _time_on_host(host, MLP_SPEC, RATED_ROWS)
    (expert_s,), expert_bytes = _time_on_host(host, EXPERTS_SPEC, [1])
    weight_s = [max(each - seconds[0], 0) / weights_read_each_pass(MLP_SPEC) for each in seconds]
    return [weight_bytes / seconds[0], expert_bytes / expert_s, *weight_s]


def _time_on_host(host: Backend, spec: ModelSpec, row_counts: Sequence[int]) -> tuple[list[float], int]:
    weights = RandomWeights(host.device.place, usual_matrices(spec, RATED_TYPE))
    step = random_step(host, NetworkPlan(stored_as(spec, RATED_TYPE), AS_STORED), spec.max_context, weights)
    generator = torch.Generator().manual_seed(0)

    def run(rows: int) -> None:
        step(Pass(torch.randint(spec.vocab_rows, [rows], generator=generator), 0, rows))

    timings = time_in_turns([partial(run, rows) for rows in row_counts], step.device, repeats=21)
    return list(map(statistics.median, timings)), step.network.bytes_read_each_pass()


def _remembered(conditions: object, measure: Callable[[], list[float]], count: int) -> list[float]:
    path = _results_folder() / hashlib.sha256(repr(conditions).encode()).hexdigest()[:16]
    with contextlib.suppress(OSError, ValueError, TypeError):
        if len(results := list(map(float, json.loads(path.read_bytes())))) == count:
            return results
    results = measure()
    release_memory()
    with contextlib.suppress(OSError):  # then the trial runs again next time
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results), encoding="utf-8")
    return results


def forget_trials() -> None:
    shutil.rmtree(_results_folder(), ignore_errors=True)


def _results_folder() -> Path:
    return cache_folder() / "trials"


def _time(backend: Backend, widest: bool) -> tuple[float, int]:
    device = backend.device
    plan = NetworkPlan(TRIAL_SPEC, backend.quants([TRIAL_SPEC])[0 if widest else -1])
    step = random_step(backend, plan, TRIAL_START + TRIAL_ROWS, RandomWeights(device.place))
    step = step.in_shapes(Shapes((TRIAL_ROWS,)), device.new_capture() if device.new_capture else None)
    forward = Pass(torch.arange(TRIAL_ROWS, device=step.device), TRIAL_START, TRIAL_ROWS)
    (seconds,) = least_seconds([partial(step, forward)], step.device)
    return 1000 * seconds, step.network.bytes_read_each_pass()
