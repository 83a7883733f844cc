"""This measures how fast memory is read, which bounds plain decoding, and how much of it a pair takes."""

import sys
from functools import partial
from typing import NamedTuple

import psutil
import torch

from draftlight_backend.backends.native import NativeBackend
from draftlight_backend.machine.timing import least_seconds
from draftlight_backend.planning.plan import Plan
from draftlight_backend.speculation.pair import Pair
from draftlight_models.kernels.cpu.pool import Pool
from draftlight_models.network.transformer import Transformer

STREAM_COUNTS = (1, 2, 4, 8)


class Traffic(NamedTuple):
    weights_gb: float  # what plain decoding reads for each token
    bandwidth_gb_s: float
    bandwidth_share: float


def measure_traffic(pair: Pair, plain_tok_s: float) -> Traffic:
    plan = pair.fast_paths.plan
    network = pair.target.step.network
    weights_gb = network.bytes_read_each_pass() / 1e9
    bandwidth = _pytorch_gb_s(plan)
    if isinstance(plan.backend, NativeBackend):  # our kernels read faster than PyTorch does
        bandwidth = max(bandwidth, weights_gb / _native_read_seconds(plan.backend.pool, network))
    return Traffic(weights_gb, bandwidth, weights_gb * plain_tok_s / bandwidth)


def _pytorch_gb_s(plan: Plan) -> float:
    """Takes the best of three ways in which PyTorch reads, over a buffer far larger than any cache."""
    device = plan.backend.device.place
    room = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else 1 << 30
    buffer = torch.ones(min(room, 4 << 30) // (4 * 4096), 4096, device=device)
    halves = buffer.flatten().chunk(2)
    ways = (buffer.sum, lambda: buffer @ buffer[0], lambda: halves[0] @ halves[1])
    threads_before = torch.get_num_threads()
    torch.set_num_threads(plan.threads)
    seconds = min(least_seconds(ways, device))
    torch.set_num_threads(threads_before)
    return buffer.nbytes / seconds / 1e9


def _native_read_seconds(pool: Pool, network: Transformer) -> float:
    """Reads the model's own weights without the arithmetic, so pages and caches help both alike."""
    sums = torch.zeros(pool.threads, 8, dtype=torch.int64)
    times = []
    for streams in STREAM_COUNTS:
        program = pool.new_program()
        for tensor in network.tensors_read_each_pass():
            program.add("read_memory", sums, tensor, tensor.nbytes, streams)
        times += least_seconds([partial(program.run, 1)], sums.device)
    return min(times)


class PeakMemory:
    """Make it before the pair loads. On a CPU, what the process holds by then is left out."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held_before = psutil.Process().memory_info().rss

    def end_loading(self) -> None:
        """Random weights are made on the card, where real ones arrive a few rows at a time."""
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self._device)

    def bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_reserved(self._device)
        if self._device.type == "mps":  # it keeps what it has once allocated
            return torch.mps.driver_allocated_memory()
        return int(_peak_resident_bytes() - self._held_before)


def _peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
