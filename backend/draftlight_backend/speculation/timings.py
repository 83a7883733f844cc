"""This measures the costs of a loaded pair, for the cost model."""

import random
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial

from draftlight_backend.machine.timing import least_seconds
from draftlight_backend.planning.costs import DraftCosts, verify_curve
from draftlight_backend.requests import MAX_K
from draftlight_backend.running.runner import Runner

# A CPU's cost bends near 4 rows, and a GPU's steps up after 4, 8 and 16.
MEASURED_ROWS = (1, 2, 4, 5, 9, 16, MAX_K + 1)
COMMON_TOKENS = 4096  # the first of a vocabulary

BAND_TOKENS = 256  # contexts this close in length share their timings
KEPT_TIMINGS = 15
TRUSTED_TIMINGS = 3
STEADY_RATIO = 1.25  # the most between the quartiles of plain rounds on a machine that is not busy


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
