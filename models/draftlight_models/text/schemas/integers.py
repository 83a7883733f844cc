"""This writes a pattern for a range of integers of any size."""

import math

from ..message import Schema

OPEN_END = 10**60  # stands in for a bound that is not given


def integer_pattern(schema: Schema) -> str | None:
    """Gives None if no integer lies within the schema's bounds."""
    lows = [math.ceil(schema["minimum"])] if "minimum" in schema else []
    lows += [math.floor(schema["exclusiveMinimum"]) + 1] if "exclusiveMinimum" in schema else []
    highs = [math.floor(schema["maximum"])] if "maximum" in schema else []
    highs += [math.ceil(schema["exclusiveMaximum"]) - 1] if "exclusiveMaximum" in schema else []
    low, high = max(lows, default=-OPEN_END), min(highs, default=OPEN_END)
    negative = ["-" + each for each in _runs(max(-high, 1), -low)]
    return "|".join(negative + _runs(max(low, 0), high)) or None


def _runs(low: int, high: int) -> list[str]:
    """Each run is some fixed digits, one digit from a range, and then any digits."""
    runs = []
    while low <= high:
        free = 0
        while low and low % 10 ** (free + 1) == 0 and low + 10 ** (free + 1) - 1 <= high:
            free += 1
        head, first = divmod(low // 10**free, 10)
        count = min(10 - first, (high - low + 1) // 10**free)
        runs.append(f"{head or ''}[{first}-{first + count - 1}][0-9]{{{free}}}")
        low += count * 10**free
    return runs
