"""The tracker keeps the cost model up to date. It starts from the timings at load, and learns from rounds.

A busy machine only ever adds time. So a slow timing counts for little, and one far below its forecast is
believed at once: it shows that the forecast comes from a busy spell.
"""

from copy import deepcopy
from itertools import accumulate

import numpy as np

from draftlight_backend.planning.costs import CostModel
from draftlight_backend.requests import MAX_K

from ..timings import BAND_TOKENS, PlainSpeed

LARGEST_RATIO = 1.5  # of a timing to its forecast, since a stall says little about the next round
SURPRISING_RATIO = 0.75  # below this, a timing replaces its forecast
BUSY_RATIO = 0.5  # the same for drafts, whose short timings vary more
STALE_ROUNDS = 60

# A trial is a round that is planned as if some more rows were free, so that their real cost comes to light.
# The gap between trials doubles for as long as they bear the forecast out.
TRIAL_ROWS = 2
FIRST_TRIAL_GAP = 4
LONGEST_TRIAL_GAP = 128
SIZE_MEMORY = 4  # rounds

# These are fractions of a round's time.
TIMING_NOISE = 0.12
PACE_DRIFT = 0.03  # in each round
ROW_COST_DRIFT = 0.01

# These say how much of a forecast's error is taken on.
CURVE_LEARNING_RATE = 0.04
DRAFT_LEARNING_RATE = 0.25


class CostFilter:
    """This follows the costs in one band of context lengths.

    Verifying k tokens takes pace * curve[k] + row_cost * k, where the curve is the one measured at load.
    A Kalman filter tracks pace and row_cost, so that a timing at any k corrects the forecasts for all.
    """

    def __init__(self, measured: CostModel) -> None:
        self._drafts = dict(measured.drafts)
        self._features = np.stack([measured.verify, measured.verify[0] * np.arange(MAX_K + 1)], axis=1)
        self._state = np.array([1.0, 0.0])  # pace and row_cost
        self._covariance = np.diag([0.1, 0.02]) ** 2

    def forecast(self, plain_s: float | None) -> CostModel:
        """`plain_s` is the plain round's time, if enough have run. Until then the curve stands in."""
        one_row, *drafted = _plausible((self._features @ self._state).tolist())
        plain_s = plain_s or one_row
        # Without this floor, noise would make even a useless draft seem to pay.
        return CostModel([plain_s, *(max(seconds, plain_s) for seconds in drafted)], self._drafts)

    def record_verify(self, num_drafted: int, seconds: float) -> bool:
        """Returns whether the round was so much quicker than forecast that it replaced the forecast."""
        features = self._features[num_drafted]
        pace = self._state[0]
        expected = max(features @ self._state, features[0] * pace / 2)
        if seconds < SURPRISING_RATIO * expected:
            self._lower_curve(num_drafted, seconds)
            if not num_drafted and seconds < BUSY_RATIO * expected:  # the whole machine has sped up
                self._drafts = {name: each.scaled(seconds / expected) for name, each in self._drafts.items()}
            return True
        ratio = min(seconds / expected, LARGEST_RATIO)
        self._covariance += np.diag([PACE_DRIFT * pace, ROW_COST_DRIFT * pace]) ** 2
        cross_covariance = self._covariance @ features
        gain = cross_covariance / (features @ cross_covariance + (TIMING_NOISE * expected) ** 2)
        self._state += gain * (ratio - 1) * expected
        self._state[0] = max(self._state[0], pace / LARGEST_RATIO)
        self._covariance -= np.outer(gain, cross_covariance)
        features[0] *= ratio**CURVE_LEARNING_RATE
        return False

    def record_draft(self, name: str, k: int, num_uncached: int, seconds: float) -> None:
        costs = self._drafts[name]
        ratio = max(seconds, 1e-9) / max(costs.seconds(k, num_uncached), 1e-9)
        if ratio < BUSY_RATIO:
            self._drafts[name] = costs.scaled(ratio)
        # A draft model's step that took a backlog along says little about the cost of either.
        elif costs.reads_hidden_states or not costs.backlog_seconds(num_uncached):
            self._drafts[name] = costs.scaled(min(ratio, LARGEST_RATIO) ** DRAFT_LEARNING_RATE)

    def _lower_curve(self, num_drafted: int, seconds: float) -> None:
        """Makes the forecast the new curve, lowered to this timing. Longer passes keep their extra cost."""
        curve = np.array(_plausible((self._features @ self._state).tolist()))
        lowered = np.maximum(curve - curve[num_drafted] + seconds, np.minimum(curve, seconds))
        self._features[:, 0] = np.maximum(lowered, 1e-9)
        self._features[:, 1] = self._features[0, 0] * np.arange(MAX_K + 1)
        self._state = np.array([1.0, 0.0])


class CostTracker:
    """This keeps a filter for each doubling of the context."""

    def __init__(self, measured: CostModel, plain_speed: PlainSpeed) -> None:
        self._filters = {0: CostFilter(measured)}
        self._plain_speed = plain_speed
        self._rounds_since_plain = 0
        self._latest_sizes: list[int] = []  # of the rounds that had a draft
        self._trial_gap = FIRST_TRIAL_GAP
        self._rounds_to_trial = FIRST_TRIAL_GAP
        self._timed_in_use: set[str] = set()

    def forecast(self, context: int) -> CostModel:
        costs = self._filter(context).forecast(self._plain_speed.round_seconds(context))
        if self._rounds_to_trial <= 0:
            usual = max(self._latest_sizes)
            for size in range(usual + 1, min(usual + TRIAL_ROWS, MAX_K) + 1):
                costs.verify[size] = costs.verify[usual]
        return costs

    def record_verify(self, context: int, num_drafted: int, seconds: float) -> None:
        self._rounds_since_plain = self._rounds_since_plain + 1 if num_drafted else 0
        was_surprising = self._filter(context).record_verify(num_drafted, seconds)
        if was_surprising:
            self._timed_in_use.clear()
        if num_drafted:
            self._latest_sizes = [*self._latest_sizes, num_drafted][-SIZE_MEMORY:]
            self._plan_trial(was_surprising)

    def record_draft(self, context: int, name: str, k: int, num_uncached: int, seconds: float) -> None:
        self._timed_in_use.add(name)
        self._filter(context).record_draft(name, k, num_uncached, seconds)

    def begin_reply(self) -> None:
        """The machine may be less busy than it was during the last reply, so the costs are tried early."""
        self._timed_in_use.clear()
        self._rounds_to_trial = min(self._rounds_to_trial, FIRST_TRIAL_GAP)

    def is_in_doubt(self, name: str) -> bool:
        """Says whether the drafter's costs may come from a busy spell."""
        return name not in self._timed_in_use

    def plain_is_stale(self) -> bool:
        """Without a plain round now and then, slow verifying could pass for a slow machine."""
        return self._rounds_since_plain >= STALE_ROUNDS

    def _plan_trial(self, was_surprising: bool) -> None:
        if was_surprising:
            self._trial_gap = 1
            self._rounds_to_trial = 0
        elif self._rounds_to_trial <= 0:
            self._trial_gap = min(2 * self._trial_gap, LONGEST_TRIAL_GAP)
            self._rounds_to_trial = self._trial_gap
        else:
            self._rounds_to_trial -= 1

    def _filter(self, context: int) -> CostFilter:
        band = (context // BAND_TOKENS).bit_length()
        if band not in self._filters:
            nearest = min(self._filters, key=lambda known: abs(known - band))
            self._filters[band] = deepcopy(self._filters[nearest])
        return self._filters[band]


def _plausible(curve: list[float]) -> list[float]:
    """Fewer rows cannot cost more. Otherwise a cost that a stall has raised would never be tried again."""
    return [curve[0], *reversed(list(accumulate(reversed(curve[1:]), min)))]
