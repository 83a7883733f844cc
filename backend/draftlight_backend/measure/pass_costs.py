"""This times one model's passes: by rows, by the length of the chat, and over prompts of several sizes."""

import statistics
from dataclasses import dataclass
from functools import partial

import torch

from draftlight_backend.machine.timing import times_ms
from draftlight_backend.running.runner import Runner
from draftlight_backend.running.steps.cache import Cache
from draftlight_backend.running.steps.interface import Pass, Step

CONTEXTS = (128, 4096, 32768)
VERIFIED_ROWS = 8
PROMPT_SIZES = (32, 33, 512, 4096)  # 33 is the first that no CUDA graph serves
LONGEST_PREFILL_S = 30
REPEATED_BELOW_MS = 2000


@dataclass(frozen=True)
class ContextCost:
    context: int
    one_row_ms: float
    eight_rows_ms: float
    read_gb: float  # the weights and the filled cache


@dataclass(frozen=True)
class PrefillCost:
    tokens: int
    ms: float | None  # None if it would have taken too long


def pass_ms(step: Step, start: int, rows: int) -> float:
    """A recurrent model's time includes absorbing as many rows from the round before."""
    forward = Pass(torch.arange(rows, device=step.device), start, rows)

    def run() -> None:
        step.cache.num_settled = max(start - rows, 0)
        step(forward)

    return statistics.median(times_ms(run, step.device))


def time_contexts(runner: Runner, cache: Cache) -> list[ContextCost]:
    """The cache is filled directly, since a pass takes the same time whatever it holds."""
    for tensor in cache.tensors():
        tensor.fill_(1)  # pages that were never written would all be the same page
    runner.invalidate()
    network = runner.step.network
    return [
        ContextCost(
            context,
            one_row_ms=pass_ms(runner.step, context - 1, 1),
            eight_rows_ms=pass_ms(runner.step, context - VERIFIED_ROWS, VERIFIED_ROWS),
            read_gb=(network.bytes_read_each_pass() + cache.bytes_read(context)) / 1e9,
        )
        for context in _within(CONTEXTS, runner.context)
    ]


def time_prefills(runner: Runner) -> list[PrefillCost]:
    def prefill(size: int) -> None:
        runner.invalidate()
        for _ in runner.prefill([0] * (size + 1)):
            pass

    costs = []
    ms_per_token = 0.0
    for size in _within(PROMPT_SIZES, runner.context):
        if size * ms_per_token > 1000 * LONGEST_PREFILL_S:
            costs.append(PrefillCost(size, None))
            continue
        times = times_ms(partial(prefill, size), runner.step.device, repeats=1, warm_ups=0)
        if times[0] < REPEATED_BELOW_MS:
            times = times_ms(partial(prefill, size), runner.step.device, repeats=3, warm_ups=0)
        costs.append(PrefillCost(size, statistics.median(times)))
        ms_per_token = statistics.median(times) / size
    return costs


def _within(sizes: tuple[int, ...], context: int) -> list[int]:
    return sorted({min(size, context) for size in sizes})
