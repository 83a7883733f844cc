"""The cost model says how many tokens a round is expected to give, and how long it takes.

A chain's `chances` are always each token's chance of being accepted, once those before it have been.
"""

import random
import statistics
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

import numpy as np

from draftlight_backend.machine.timing import least_seconds
from draftlight_backend.requests import MAX_K
from draftlight_backend.running.runner import Runner

# A CPU's cost bends near 4 rows, and a GPU's steps up after 4, 8 and 16.
MEASURED_ROWS = (1, 2, 4, 5, 9, 16, MAX_K + 1)
COMMON_TOKENS = 4096  # the first of a vocabulary
USUAL_UNCACHED = 2  # after a fully accepted round, a draft model is two tokens behind

BAND_TOKENS = 256  # contexts this close in length share their timings
KEPT_TIMINGS = 15
TRUSTED_TIMINGS = 3
STEADY_RATIO = 1.25  # the most between the quartiles of plain rounds on a machine that is not busy


class DraftCosts(NamedTuple):
    """What a drafter's work takes, in seconds."""

    step_s: float = 0.0  # for each token that it drafts
    read_s: float = 0.0  # for each token that it has yet to read
    block_s: float = 0.0  # once a round, however many tokens it drafts
    reads_hidden_states: bool = False  # if so, it must read even its own accepted tokens afterwards

    def seconds(self, k: int, num_uncached: float = 0) -> float:
        return self.block_s + k * self.step_s + self.backlog_seconds(num_uncached)

    def backlog_seconds(self, num_uncached: float) -> float:
        """A draft model's first step takes its usual backlog along at no cost."""
        return self.read_s * max(num_uncached - (0 if self.reads_hidden_states else USUAL_UNCACHED), 0)

    def scaled(self, ratio: float) -> "DraftCosts":
        return self._replace(
            step_s=self.step_s * ratio, read_s=self.read_s * ratio, block_s=self.block_s * ratio
        )


class Prospect(NamedTuple):
    """What a round of k draft tokens is expected to give, and to take."""

    k: int
    tokens: float
    seconds: float

    @property
    def tok_s(self) -> float:
        return self.tokens / self.seconds


@dataclass
class CostModel:
    verify: list[float]  # in seconds, by the number of draft tokens, so the first is a plain round
    drafts: Mapping[str, DraftCosts] = field(default_factory=dict)  # by the drafter's name

    @property
    def plain(self) -> Prospect:
        return Prospect(0, 1, self.verify[0])

    def round_seconds(self, draft: DraftCosts, k: int, num_uncached: float = 0) -> float:
        return draft.seconds(k, num_uncached) + self.verify[k]

    def prospects(self, draft: DraftCosts, chances: Sequence[float]) -> Iterator[Prospect]:
        """Gives the plain round, and then a round for each length of the chain."""
        yield self.plain
        for k, tokens in enumerate(expected_tokens(chances), 1):
            yield Prospect(k, tokens, self.round_seconds(draft, k, tokens * draft.reads_hidden_states))


def expected_tokens(chances: Sequence[float]) -> list[float]:
    """Gives a round's expected tokens for each k from 1. The target always adds one of its own."""
    return [1 + accepted for accepted in accumulate(accumulate(chances, mul))]


def stop_chances(chances: Sequence[float]) -> list[float]:
    """Gives the chance that exactly n of the chain's tokens are accepted, for each n from 0."""
    reached = accumulate(chances, mul, initial=1.0)
    return [here - further for here, further in pairwise([*reached, 0.0])]


def verify_curve(lengths: Sequence[int], seconds: Sequence[float]) -> list[float]:
    """Fills in the cost of verifying every number of draft tokens, from the costs at a few."""
    return list(map(float, np.interp(range(MAX_K + 1), lengths, seconds)))


# A load waits for these timings, so there are few of them.
quick_seconds = partial(least_seconds, repeats=3, enough_s=0.1)


def pass_seconds(runner: Runner, row_counts: Sequence[int]) -> list[float]:
    """Times a pass of each length, which overwrites the cache.

    Its tokens differ, since a row of a mixture costs the experts that it adds to those of the other rows.
    """
    prefix = min(2, runner.context - 1)
    tokens = random.Random(0).choices(
        range(min(runner.vocabulary, COMMON_TOKENS)), k=prefix + max(row_counts)
    )
    runner.score(tokens[: prefix + 1])
    fitting = [min(rows, runner.context - prefix) for rows in row_counts]
    passes = [partial(runner.score, tokens[: prefix + rows], rows) for rows in fitting]
    return quick_seconds(passes, runner.step.device)


def measure_verify(target: Runner) -> list[float]:
    return verify_curve([rows - 1 for rows in MEASURED_ROWS], pass_seconds(target, MEASURED_ROWS))


def measure_draft_model(draft: Runner) -> DraftCosts:
    one_row, many_rows = pass_seconds(draft, (1, MAX_K))
    return DraftCosts(step_s=one_row, read_s=min(many_rows / MAX_K, one_row))


class PlainSpeed:
    """The baseline of every speedup. It counts only plain rounds, so slow verifying cannot lower it."""

    def __init__(self) -> None:
        self._timings: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=KEPT_TIMINGS))

    def record(self, context: int, seconds: float) -> None:
        self._timings[context // BAND_TOKENS].append(seconds)

    def clear(self) -> None:
        self._timings.clear()

    def round_seconds(self, context: int) -> float | None:
        """Says how long a plain round takes, or None if too few have run.

        It errs short, so that the speedup errs low. It falls back on shorter contexts only, and the latest
        round overrules slower ones from a busy spell, such as a first start.
        """
        timings = self._nearest(context)
        return min(statistics.median(timings), timings[-1]) if timings else None

    def is_rough(self, context: int) -> bool:
        ordered = sorted(self._nearest(context))
        quarter = len(ordered) // 4
        return bool(ordered) and ordered[-1 - quarter] > STEADY_RATIO * ordered[quarter]

    def _nearest(self, context: int) -> Sequence[float]:
        bands = (self._timings[band] for band in range(context // BAND_TOKENS, -1, -1))
        return next((timings for timings in bands if len(timings) >= TRUSTED_TIMINGS), ())
