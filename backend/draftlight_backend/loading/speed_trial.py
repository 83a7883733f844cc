"""These trials time a GPU and the CPU kernels: to choose between them, and to divide a model between them.

The results are kept, so that a close race cannot choose another device or plan at each start.
"""

import contextlib
import hashlib
import json
import platform
import shutil
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from draftlight_backend.backends.interface import AS_STORED, Backend, NetworkPlan
from draftlight_backend.backends.native import NativeBackend
from draftlight_backend.machine.device import release_memory
from draftlight_backend.machine.timing import REPEATS, least_seconds
from draftlight_backend.planning.forecast import RATED_ROWS, HostRates, Rates
from draftlight_backend.planning.hardware import Machine
from draftlight_backend.running.selfcheck.probes import random_step
from draftlight_backend.steps.interface import Pass
from draftlight_backend.steps.offload import Offload
from draftlight_backend.steps.stage import Shapes
from draftlight_backend.steps.step import Step
from draftlight_models.config.shapes import shape
from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.tensors import weights_read_each_pass
from draftlight_models.config.usual_storage import stored_as, usual_matrices
from draftlight_models.folders import cache_folder
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.weights.assembly import load_transformer
from draftlight_models.weights.random import RandomWeights

# Four of the default CPU model's layers are more than a processor's caches hold.
TRIAL_SPEC = shape("llama", 1024, 2048, 8192, 4, 32, 32, 64, 8192, tied=True)
TRIAL_ROWS = 4  # a usual verifying pass
TRIAL_START = 200
# These are almost all MLPs or experts. Among fewer weights, the processor would find more in its caches.
MLP_SPEC = shape("llama", 256, 4096, 14336, 8, 2, 1, 128, 64, tied=True)
EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "norm_topk_prob": True}
EXPERTS_SPEC = shape("qwen3_moe", 256, 2048, 512, 2, 2, 1, 128, 64, tied=True, **EXPERTS)
RATED_TYPE = "Q4_K_M"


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
    dense, experts, *weight_s = _remembered(
        conditions, lambda: HostTrial(host).measure(), 2 + len(RATED_ROWS)
    )
    return HostRates(dense, experts, weight_s)


class HostTrial:
    """This times the CPU's share of two models that are split. Its kernels stand in for the card too."""

    def __init__(self, host: Backend) -> None:
        self._mlps, self._mlp_bytes = _offloaded(host, MLP_SPEC)
        self._experts, self._expert_bytes = _offloaded(host, EXPERTS_SPEC)
        self._generator = torch.Generator().manual_seed(0)

    def measure(self, repeats: int = REPEATS) -> list[float]:
        """Gives the fields of HostRates, one number after another."""
        passes = [(self._experts, 1), *((self._mlps, rows) for rows in RATED_ROWS)]
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # as in a split, since PyTorch's idle threads spin on the kernels' cores
        turns = [[self._host_seconds(*each) for each in passes] for _ in range(repeats)]
        torch.set_num_threads(threads)
        expert_s, *seconds = map(statistics.median, zip(*turns, strict=True))
        return [
            self._mlp_bytes / seconds[0],
            self._expert_bytes / expert_s,
            *(max(each - seconds[0], 0) / weights_read_each_pass(MLP_SPEC) for each in seconds),
        ]

    def _host_seconds(self, step: Step, rows: int) -> float:
        step(Pass(torch.randint(step.vocab_rows, [rows], generator=self._generator), 0, rows))
        return step.host_s


def _offloaded(host: Backend, spec: ModelSpec) -> tuple[Step, float]:
    """Gives the bytes too that the CPU's share reads for one row."""
    plan = NetworkPlan(stored_as(spec, RATED_TYPE), AS_STORED)
    weights = RandomWeights(host.device.place, usual_matrices(spec, RATED_TYPE))
    kernels = host.kernels(plan)
    assert isinstance(kernels, NativeKernels)
    offload = Offload(kernels, is_pinned=False)
    network = load_transformer(weights, plan.spec, host.kernels(plan), keep_blocks=True)
    stage = host.stage(offload.attach(network, range(len(spec.layers)), cached=0), spec.max_context)
    share = spec.experts.active / spec.experts.count if spec.experts else 1
    read = share * sum(large.bytes for _, large in host.layer_amounts(plan))
    return Step([stage], spec.max_context, offload=offload), read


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
