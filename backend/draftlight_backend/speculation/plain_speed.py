"""This is the one estimate of plain decoding's speed. A reply's speedup and `auto`'s choices both use it."""

import statistics
from collections import defaultdict, deque

BAND_TOKENS = 256  # contexts this close in length share their timings
KEPT_TIMINGS = 15
TRUSTED_TIMINGS = 3


class PlainSpeed:
    """It counts only plain rounds that really ran, so that slow verifying cannot pass for a slow machine."""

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
        for band in range(context // BAND_TOKENS, -1, -1):
            timings = self._timings[band]
            if len(timings) >= TRUSTED_TIMINGS:
                return min(statistics.median(timings), timings[-1])
        return None
