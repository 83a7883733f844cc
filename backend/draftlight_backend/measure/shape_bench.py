"""This times the passes and rounds of a model's shape, on random weights."""

import statistics
from dataclasses import dataclass, replace

import torch

from draftlight_backend.events import Check
from draftlight_backend.loading.pipeline import load_random_pair
from draftlight_backend.loading.probe import probe_machine
from draftlight_backend.machine.findings import FastPath
from draftlight_backend.machine.timing import REPEATS, WARM_UPS
from draftlight_backend.requests import MAX_K, LoadOptions, Sampling, Speculation, Steering
from draftlight_backend.running.steps.eager import EagerStep
from draftlight_backend.running.steps.native import NativeStep
from draftlight_backend.speculation.decode import decode
from draftlight_backend.speculation.drafters.interface import Drafter
from draftlight_backend.speculation.outcome import Outcome
from draftlight_backend.speculation.pair import Pair
from draftlight_models.errors import DraftlightError
from draftlight_models.progress import Progress, Report

from .bandwidth import measure_traffic
from .bench import SWEPT_LENGTHS
from .doctor import describe_software
from .pass_costs import ContextCost, PrefillCost, pass_ms, time_contexts, time_prefills
from .peak_memory import PeakMemory

PROMPT_TOKENS = 128
ROWS = (1, 2, 3, 4, 5, 9, MAX_K + 1)
COMPARED_K = 4
ACCEPTANCES = (0.6, 0.7, 0.8)
CONTEXT_NEEDED = PROMPT_TOKENS + (WARM_UPS + REPEATS + 1) * (max(SWEPT_LENGTHS) + 1)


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


def tokens_per_round(k: int, acceptance: float) -> float:
    """Assumes that each draft token is accepted with this chance, whatever became of the ones before."""
    return sum(acceptance**kept for kept in range(k + 1))


def round_cost(k: int, ms: float, plain_ms: float) -> RoundCost:
    needed = ms / plain_ms
    break_even = next((a / 100 for a in range(101) if tokens_per_round(k, a / 100) >= needed), None)
    return RoundCost(k, ms, break_even, {a: tokens_per_round(k, a) / needed for a in ACCEPTANCES})


@torch.inference_mode()
def time_shape(shape: str, options: LoadOptions, sampling: Sampling, report: Report) -> ShapeReport:
    machine = probe_machine(options, report)
    peak = PeakMemory(machine.device.place)
    pair = load_random_pair(shape, machine, report, trained=True)
    peak.end_loading()
    paths = pair.fast_paths
    target = pair.target
    if target.context < CONTEXT_NEEDED:
        raise DraftlightError(f"This benchmark needs a context of at least {CONTEXT_NEEDED} tokens.")
    assert pair.draft

    report(Progress("Timing passes"))
    eager = paths.eager.get(target)
    owner = eager or target.step
    assert isinstance(owner, EagerStep | NativeStep)
    contexts = time_contexts(target, owner.cache)
    verify_ms = {rows: pass_ms(target.step, PROMPT_TOKENS, rows) for rows in ROWS}
    one_row = {"eager": pass_ms(eager, PROMPT_TOKENS, 1)} if eager else {"native": verify_ms[1]}
    one_row |= {path.value: verify_ms[1] for path in paths.active & {FastPath.GRAPHS, FastPath.COMPILED}}
    draft_ms = pass_ms(pair.draft.step, PROMPT_TOKENS, 1)

    report(Progress("Timing prompts"))
    prefills = time_prefills(target)

    report(Progress("Timing rounds"))
    _, draft, *trained = pair.drafters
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
        weights_gb=traffic.weights_gb,
        bandwidth_gb_s=traffic.bandwidth_gb_s,
        bandwidth_share=traffic.bandwidth_share,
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
    """Times the real decode loop, with drafting, sampling and the host read. It leaves no other drafter."""
    pair.drafters[:] = [drafter]
    drafter.assume_usual_text()
    prompt = list(range(PROMPT_TOKENS))
    times = []
    limit = pair.target.context - PROMPT_TOKENS
    for event in decode(pair, prompt, limit, replace(sampling, seed=k), Steering(Speculation(k))):
        if isinstance(event, Outcome) and event.num_drafted == k:
            times.append(1000 * event.timing.total_s)
        if len(times) == WARM_UPS + REPEATS:
            break
    return statistics.median(times[WARM_UPS:])
