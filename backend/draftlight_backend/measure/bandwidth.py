"""How fast this machine reads memory, which is what bounds plain decoding."""

import time
from collections.abc import Callable

import torch

from draftlight_backend.machine.plan import Plan

WARM_UPS, REPEATS = 2, 9


def times_ms(work: Callable[[], object], device: torch.device) -> list[float]:
    times = []
    for _ in range(WARM_UPS + REPEATS):
        began = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(1000 * (time.perf_counter() - began))
    return times[WARM_UPS:]


def bandwidth_gb_s(plan: Plan) -> float:
    """The best of three ways in which PyTorch reads, over a buffer far larger than any cache."""
    place, threads_before = plan.device.place, torch.get_num_threads()
    room = torch.cuda.mem_get_info(place)[0] // 2 if place.type == "cuda" else 1 << 30
    buffer = torch.ones(min(room, 4 << 30) // (4 * 4096), 4096, device=place)
    torch.set_num_threads(plan.threads)
    halves = buffer.flatten().chunk(2)
    ways = (buffer.sum, lambda: buffer @ buffer[0], lambda: halves[0] @ halves[1])
    best_ms = min(ms for way in ways for ms in times_ms(way, place))
    torch.set_num_threads(threads_before)
    return buffer.nbytes / best_ms / 1e6
