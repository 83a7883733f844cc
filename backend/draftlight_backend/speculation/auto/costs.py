"""What drafting and verifying cost on this machine, by rows and context. Measured at load, then in use."""

import time
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from draftlight_backend.requests import MAX_K
from draftlight_backend.running.runner import Runner

# A CPU's cost bends near 4 rows, and a GPU's steps up after 5 and 9.
MEASURED_ROWS = (1, 2, 4, 5, 6, 9, MAX_K + 1)
REPEATS, ENOUGH_S = 3, 0.1
LARGEST_SURPRISE = 1.5  # a stall says little about the next round
STALE_ROUNDS = 60
# As shares of a round's time: the noise of one timing, and how far pace and cost per row drift in a round.
NOISE, PACE_DRIFT, ROW_DRIFT = 0.12, 0.03, 0.01
CURVE_STEP, DRAFT_STEP = 0.04, 0.25  # how much of a surprise each takes on


@dataclass
class Prices:
    """In seconds."""

    verify: list[float]  # by the number of draft tokens
    draft_step: float
    draft_catch_up: float  # for each token that the draft model has yet to read


class Estimate:
    """For one band of context lengths. Verifying costs pace * curve[k] + extra * k; the curve is from load.

    A Kalman filter follows pace and extra, so that a timing at any k corrects the prices of all.
    """

    def __init__(self, measured: Prices) -> None:
        self._measured = measured
        self._draft_pace = 1.0
        self._terms = np.stack([measured.verify, measured.verify[0] * np.arange(MAX_K + 1)], axis=1)
        self._weights = np.array([1.0, 0.0])
        self._doubt = np.diag([0.1, 0.02]) ** 2

    def prices(self) -> Prices:
        plain, *drafted = (self._terms @ self._weights).tolist()
        # Fewer rows cannot cost more. Or a price that a stall has raised would never be tried again, and
        # noise would make even a useless draft seem to pay.
        drafted = [max(seconds, plain) for seconds in accumulate(reversed(drafted), min)][::-1]
        step, catch_up = self._measured.draft_step, self._measured.draft_catch_up
        return Prices([plain, *drafted], self._draft_pace * step, self._draft_pace * catch_up)

    def record_verify(self, drafted: int, seconds: float) -> None:
        terms, pace = self._terms[drafted], self._weights[0]
        expected = max(terms @ self._weights, terms[0] * pace / 2)
        surprise = _bounded(seconds / expected)
        self._doubt += np.diag([PACE_DRIFT * pace, ROW_DRIFT * pace]) ** 2
        spread = self._doubt @ terms
        gain = spread / (terms @ spread + (NOISE * expected) ** 2)
        self._weights += gain * (surprise - 1) * expected
        self._weights[0] = max(self._weights[0], pace / LARGEST_SURPRISE)
        self._doubt -= np.outer(gain, spread)
        terms[0] *= surprise**CURVE_STEP

    def record_draft_step(self, seconds: float) -> None:
        self._draft_pace *= _bounded(seconds / (self._measured.draft_step * self._draft_pace)) ** DRAFT_STEP


class Costs:
    def __init__(self, measured: Prices) -> None:
        self._by_band = {0: Estimate(measured)}
        self._since_plain = 0

    def at(self, context: int) -> Estimate:
        band = (context // 256).bit_length()
        if band not in self._by_band:
            nearest = min(self._by_band, key=lambda known: abs(known - band))
            self._by_band[band] = deepcopy(self._by_band[nearest])
        return self._by_band[band]

    def record_verify(self, context: int, drafted: int, seconds: float) -> None:
        self._since_plain = self._since_plain + 1 if drafted else 0
        self.at(context).record_verify(drafted, seconds)

    def plain_is_stale(self) -> bool:
        """Without a plain round now and then, slow verifying could pass for a slow machine."""
        return self._since_plain >= STALE_ROUNDS


def _bounded(surprise: float) -> float:
    return min(max(surprise, 1 / LARGEST_SURPRISE), LARGEST_SURPRISE)


def measure_prices(target: Runner, draft: Runner | None) -> Prices:
    """Overwrites both caches."""
    verify = np.interp(range(1, MAX_K + 2), MEASURED_ROWS, _pass_seconds(target, MEASURED_ROWS)).tolist()
    if not draft:
        return Prices(verify, 0, 0)
    step, many = _pass_seconds(draft, (1, MAX_K))
    return Prices(verify, step, many / MAX_K)


def _pass_seconds(runner: Runner, row_counts: Sequence[int]) -> list[float]:
    """The counts take turns, so that one stall cannot spoil all the timings of one."""
    prefix = min(2, runner.context - 1)
    runner.logits([0] * (prefix + 1))
    times: dict[int, list[float]] = {rows: [] for rows in row_counts}
    for rows in (rows for _ in range(REPEATS) for rows in row_counts if sum(times[rows]) < ENOUGH_S):
        fitting, began = min(rows, runner.context - prefix), time.perf_counter()
        runner.logits([0] * (prefix + fitting), fitting)[0, :1].tolist()  # the read waits for a GPU
        times[rows].append(time.perf_counter() - began)
    return [max(min(each), 1e-9) for each in times.values()]
