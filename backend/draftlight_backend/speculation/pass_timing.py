"""Passes are timed as a pair loads, which gives `auto` its first costs."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from draftlight_backend.running.runner import Runner

REPEATS = 3
ENOUGH_S = 0.1  # work that has taken this long is not timed again


def least_seconds(works: Sequence[Callable[[], Tensor]]) -> list[float]:
    """Times each piece of work. They take turns, so that one stall cannot spoil all the timings of one."""
    timings: list[list[float]] = [[] for _ in works]
    for _ in range(REPEATS):
        for work, seconds in zip(works, timings, strict=True):
            if sum(seconds) < ENOUGH_S:
                began = time.perf_counter()
                work().flatten()[:1].tolist()  # waits for a GPU
                seconds.append(time.perf_counter() - began)
    return [max(min(seconds), 1e-9) for seconds in timings]


def pass_seconds(runner: Runner, row_counts: Sequence[int]) -> list[float]:
    """Times a pass of each length, which overwrites the cache."""
    prefix = min(2, runner.context - 1)
    runner.score([0] * (prefix + 1))

    def run(rows: int) -> Tensor:
        return runner.score([0] * (prefix + rows), rows).logits[0]

    return least_seconds([partial(run, min(rows, runner.context - prefix)) for rows in row_counts])
