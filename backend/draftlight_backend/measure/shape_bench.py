"""This times the passes and rounds of a model's shape, on random weights."""

import statistics
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch

from draftlight_backend.backends.native import NativeBackend
from draftlight_backend.events import Check
from draftlight_backend.loading.pipeline import load_random_pair
from draftlight_backend.loading.probe import probe_machine
from draftlight_backend.machine.findings import FastPath
from draftlight_backend.machine.timing import REPEATS, time_in_turns
from draftlight_backend.planning.costs import expected_tokens
from draftlight_backend.requests import MAX_K, LoadOptions, Sampling
from draftlight_backend.running.runner import Runner
from draftlight_backend.speculation.decode import fixed_rounds
from draftlight_backend.speculation.drafters.interface import Drafter
from draftlight_backend.speculation.drafters.model import NetworkDrafter
from draftlight_backend.speculation.pair import Pair
from draftlight_backend.steps.interface import Pass
from draftlight_backend.steps.step import Step
from draftlight_models.errors import DraftlightError
from draftlight_models.progress import Progress, Report

from .bench import SWEPT_LENGTHS
from .doctor import describe_software
from .memory import PeakMemory, measure_traffic

CONTEXTS = (128, 4096, 32768)
VERIFIED_ROWS = 8
PROMPT_SIZES = (32, 33, 512, 4096)  # 33 is the first that no CUDA graph serves
LONGEST_PREFILL_S = 30
REPEATED_BELOW_S = 2
WARM_UPS = 2
PROMPT_TOKENS = 128
ROWS = (1, 2, 3, 4, 5, 9, MAX_K + 1)
COMPARED_K = 4
ACCEPTANCES = (0.6, 0.7, 0.8)
CONTEXT_NEEDED = PROMPT_TOKENS + (REPEATS + 1) * (max(SWEPT_LENGTHS) + 1)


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


@dataclass(frozen=True)
class RoundCost:
    k: int
    ms: float
    break_even_acceptance: float | None  # None if not even a perfect draft would pay
    projected_speedup: dict[float, float]  # by acceptance


@dataclass(frozen=True)
class DrafterCost:
    name: str
    first_token_ms: float  # for a block drafter, that is the whole block's pass
    further_token_ms: float
    catch_up_ms: float  # for each token of the chat that it has yet to read
    round: RoundCost


@dataclass(frozen=True)
class ShapeReport:
    shape: str
    path: str
    reason: str
    software: str
    notices: list[str]
    checks: list[Check]
    plain_tok_s: float
    weights_gb: float
    bandwidth_gb_s: float
    bandwidth_share: float
    peak_gb: float
    estimated_gb: float
    one_row_ms: dict[str, float]  # by way of running
    verify_ms: dict[int, float]  # by rows
    draft_step_ms: float
    contexts: list[ContextCost]
    prefills: list[PrefillCost]
    rounds: list[RoundCost]
    drafters: list[DrafterCost]


def round_cost(k: int, ms: float, plain_ms: float) -> RoundCost:
    def speedup(acceptance: float) -> float:
        return expected_tokens([acceptance] * k)[-1] * plain_ms / ms

    break_even = next((percent / 100 for percent in range(101) if speedup(percent / 100) >= 1), None)
    return RoundCost(k, ms, break_even, {acceptance: speedup(acceptance) for acceptance in ACCEPTANCES})


@torch.inference_mode()
def time_shape(
    shape: str, options: LoadOptions, sampling: Sampling, report: Report, file_type: str | None = None
) -> ShapeReport:
    machine = probe_machine(options, report)
    peak = PeakMemory(machine.device.place)
    pair = load_random_pair(shape, machine, report, trained=True, file_type=file_type)
    peak.end_loading()
    paths = pair.fast_paths
    target = pair.target
    if target.context < CONTEXT_NEEDED:
        raise DraftlightError(f"This benchmark needs a context of at least {CONTEXT_NEEDED} tokens.")
    assert pair.draft

    report(Progress("Timing passes"))
    contexts = _time_contexts(target)
    verify_ms = {rows: _pass_ms(target.step, PROMPT_TOKENS, rows) for rows in ROWS}
    one_row = {"native": verify_ms[1]}
    if not isinstance(paths.plan.backend, NativeBackend):
        one_row = {"eager": _pass_ms(target.step.in_shapes(), PROMPT_TOKENS, 1)}
    one_row |= {path.value: verify_ms[1] for path in paths.active & {FastPath.GRAPHS, FastPath.COMPILED}}
    draft_ms = _pass_ms(pair.draft.step, PROMPT_TOKENS, 1)

    report(Progress("Timing prompts"))
    prefills = _time_prefills(target)

    report(Progress("Timing rounds"))
    draft, *trained = (each for each in pair.drafters if isinstance(each, NetworkDrafter))
    plain_ms = _round_ms(pair, draft, 0, sampling)
    rounds = [round_cost(k, _round_ms(pair, draft, k, sampling), plain_ms) for k in SWEPT_LENGTHS]
    drafters = [_drafter_cost(pair, each, sampling, plain_ms) for each in (draft, *trained)]
    peak_bytes = peak.bytes()  # before the buffer that the bandwidth is measured on
    traffic = measure_traffic(pair, 1000 / plain_ms)
    return ShapeReport(
        shape=shape,
        path=paths.describe(),
        reason=paths.plan.reason,
        software=describe_software(),
        notices=paths.findings.notices,
        checks=list(paths.findings.checks.values()),
        plain_tok_s=1000 / plain_ms,
        **traffic._asdict(),
        peak_gb=peak_bytes / 1e9,
        estimated_gb=paths.plan.needed_bytes / 1e9,
        one_row_ms=one_row,
        verify_ms=verify_ms,
        draft_step_ms=draft_ms,
        contexts=contexts,
        prefills=prefills,
        rounds=rounds,
        drafters=drafters,
    )


def _drafter_cost(pair: Pair, drafter: Drafter, sampling: Sampling, plain_ms: float) -> DrafterCost:
    pair.invalidate_caches()  # so that it hears the prompt's hidden states
    whole_round = round_cost(COMPARED_K, _round_ms(pair, drafter, COMPARED_K, sampling), plain_ms)
    costs = drafter.measure_costs()
    return DrafterCost(
        drafter.name, 1000 * costs.seconds(1), 1000 * costs.step_s, 1000 * costs.read_s, whole_round
    )


def _round_ms(pair: Pair, drafter: Drafter, k: int, sampling: Sampling) -> float:
    """Times the real decode loop, with drafting, sampling and the host read."""
    drafter.assume_usual_text()
    prompt = list(range(PROMPT_TOKENS))
    rounds = fixed_rounds(pair.with_only(drafter), prompt, k, pair.target.context, replace(sampling, seed=k))
    seconds = (each.timing.total_s for each in rounds if each.num_drafted == k)
    return _median_ms(list(islice(seconds, REPEATS)))


def _median_ms(seconds: list[float]) -> float:
    return 1000 * statistics.median(seconds[WARM_UPS:])


def _pass_ms(step: Step, start: int, rows: int) -> float:
    """A recurrent model's time includes absorbing as many rows from the round before."""
    forward = Pass(torch.arange(rows, device=step.device), start, rows)

    def run() -> None:
        step.cache.num_settled = max(start - rows, 0)
        step(forward)

    return _median_ms(*time_in_turns([run], step.device))


def _time_contexts(runner: Runner) -> list[ContextCost]:
    """The cache is filled directly, since a pass takes the same time whatever it holds."""
    cache = runner.step.cache
    for tensor in cache.tensors():
        tensor.fill_(1)  # pages that were never written would all be the same page
    runner.invalidate()
    network = runner.step.network
    return [
        ContextCost(
            context,
            one_row_ms=_pass_ms(runner.step, context - 1, 1),
            eight_rows_ms=_pass_ms(runner.step, context - VERIFIED_ROWS, VERIFIED_ROWS),
            read_gb=(network.bytes_read_each_pass() + cache.bytes_read(context)) / 1e9,
        )
        for context in _within(CONTEXTS, runner.context)
    ]


def _time_prefills(runner: Runner) -> list[PrefillCost]:
    def prefill(size: int) -> None:
        runner.invalidate()
        for _ in runner.prefill([token % runner.vocabulary for token in range(size + 1)]):
            pass

    costs = []
    ms_per_token = 0.0
    for size in _within(PROMPT_SIZES, runner.context):
        if size * ms_per_token > 1000 * LONGEST_PREFILL_S:
            costs.append(PrefillCost(size, None))
            continue
        (seconds,) = time_in_turns([partial(prefill, size)], runner.step.device, repeats=1)
        if seconds[0] < REPEATED_BELOW_S:
            (seconds,) = time_in_turns([partial(prefill, size)], runner.step.device, repeats=3)
        ms = 1000 * statistics.median(seconds)
        costs.append(PrefillCost(size, ms))
        ms_per_token = ms / size
    return costs


def _within(sizes: tuple[int, ...], context: int) -> list[int]:
    return sorted({min(size, context) for size in sizes})
