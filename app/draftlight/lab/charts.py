"""This draws small charts as SVG. Their colours come from the page's style sheet."""

import math
from collections.abc import Mapping, Sequence
from html import escape

BARS_WIDTH = 200  # four such charts are in view at once
BARS_TOP = 0.75
HEIGHT = 210
LEFT = 38
RIGHT_MARGIN = 8
TOP = 18  # room for the label of a full bar
BOTTOM = 186
BAR_LABEL_ROOM = 22
WIDE = 800


def series_chart(series: Sequence[Mapping[int, float]]) -> str:
    """Draws a line of speedups for each drafter. Each line's best point is larger."""
    ticks = _ticks([1, *(value for points in series for value in points.values())])
    top = ticks[-1]
    right = WIDE - RIGHT_MARGIN
    lengths = sorted({k for points in series for k in points})
    xs = {k: LEFT + (k - 0.5) / lengths[-1] * (right - LEFT) for k in lengths}
    parts = [_grid({tick: f"{tick:g}×" for tick in ticks}, top, right)]
    parts += [_text(x, HEIGHT - 8, str(k)) for k, x in xs.items()]
    parts.append(f'<g class="dl-level"><path d="M{LEFT} {_y(1, top):.1f}H{right}"/></g>')
    for number, points in reversed(list(enumerate(series))):
        best = max(points, key=lambda k: points[k])
        line = " ".join(f"{xs[k]:.1f},{_y(value, top):.1f}" for k, value in points.items())
        dots = "".join(
            f'<circle cx="{xs[k]:.1f}" cy="{_y(value, top):.1f}" r="{6 if k == best else 3}">'
            f"<title>k = {k}: {value:.2f}×</title></circle>"
            for k, value in points.items()
        )
        parts.append(f'<g data-series="{number}"><polyline points="{line}"/>{dots}</g>')
    return _svg(parts, WIDE)


def bar_chart(
    labels: Sequence[str], fractions: Sequence[float], goals: Sequence[float], notes: Sequence[str]
) -> str:
    """A goal is a line across its bar. The bar's label stands on the bar, or on a goal that is in its way."""
    top = BARS_TOP
    right = BARS_WIDTH - RIGHT_MARGIN
    parts = [_grid({quarter / 4: f"{25 * quarter}%" for quarter in range(round(4 * top) + 1)}, top, right)]
    pitch = (right - LEFT) / max(len(labels), 4)
    for index, (label, fraction) in enumerate(zip(labels, fractions, strict=True)):
        x = LEFT + (index + 0.5) * pitch
        y = _y(min(fraction, top), top)
        note = f"<title>{escape(notes[index])}</title>"
        goal_y = _y(goals[index], top)
        goal = f'<path class="dl-goal" d="M{x - pitch * 0.42:.1f} {goal_y:.1f}h{pitch * 0.84:.1f}"/>'
        is_in_the_way = 0 < y - goal_y < BAR_LABEL_ROOM
        value = _text(x, (goal_y if is_in_the_way else y) - 6, f"{fraction:.1%}")
        parts.append(
            f'<g data-bar>{note}<rect x="{x - pitch * 0.32:.1f}" y="{y:.1f}" width="{pitch * 0.64:.1f}" '
            f'height="{BOTTOM - y:.1f}" rx="2"/>{goal}{value}</g>'
        )
        parts.append(_text(x, HEIGHT - 8, label))
    return _svg(parts, BARS_WIDTH)


def _ticks(values: Sequence[float]) -> list[float]:
    highest = max(values) * 1.12
    size = 10 ** math.floor(math.log10(highest / 4))
    step = next(size * factor for factor in (1, 2, 5, 10) if highest / (size * factor) <= 5)
    return [step * count for count in range(math.ceil(highest / step) + 1)]


def _y(value: float, top: float) -> float:
    return BOTTOM - value / top * (BOTTOM - TOP)


def _grid(ticks: Mapping[float, str], top: float, right: float) -> str:
    return "".join(
        f'<path class="dl-grid" d="M{LEFT} {_y(tick, top):.1f}H{right}"/>'
        + _text(LEFT - 6, _y(tick, top) + 4, label, "end")
        for tick, label in ticks.items()
    )


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(parts: Sequence[str], width: int) -> str:
    return f'<svg viewBox="0 0 {width} {HEIGHT}">{"".join(parts)}</svg>'
