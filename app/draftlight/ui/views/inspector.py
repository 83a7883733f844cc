"""This renders a token's trace as the inspector's escaped HTML."""

from collections.abc import Sequence
from html import escape

from draftlight.figures import DRAFTER_NAMES
from draftlight_backend.events import Candidate, Token, Trace
from draftlight_backend.requests import LOSSY_RULES

from .explanation import explain, percent, visible

AT_TEMPERATURE_1 = "<small>Probabilities are as at temperature 1; at 0 the likeliest token takes all.</small>"


def inspect(token: Token, trace: Trace | None) -> str:
    spelling = trace.spelling if trace else token.text
    heading = (
        f'<code>{escape(visible(spelling))}</code><span data-mark="{token.origin}">{token.origin}</span>'
    )
    if trace is None:
        return f"<header>{heading}</header><p>No trace was saved for this token.</p>"
    lossy = '<span class="dl-lossy">lossy</span>' * (trace.rule in LOSSY_RULES and trace.guess is not None)
    source = f"Round {trace.round + 1} · {DRAFTER_NAMES.get(trace.drafter, '')} · {escape(trace.rule)} rule"
    guessed = trace.guess.text if trace.guess else None
    bars = [
        _bars("draft", "Draft, p", trace.draft_top, guessed),
        _bars("target", "Target, q", trace.target_top, spelling),
        _bars("leftover", "Leftover, q − p", trace.leftover_top, spelling),
    ]
    return (
        f'<header>{heading}{lossy}<small data-field="source">{source}</small></header>'
        f'<p data-field="sentence">{escape(explain(token.origin, trace))}</p>{_numbers(token, trace)}'
        f'<div class="dl-bars">{"".join(bars)}</div>{AT_TEMPERATURE_1 * trace.greedy}'
    )


def _numbers(token: Token, trace: Trace) -> str:
    """Makes a row for the guess, and one for the target's own token if that took its place."""

    def share(value: float | None) -> str:
        return "–" if value is None else escape(percent(value))

    def row(
        name: str, text: str, p: float | None, q: float, chance: float | None, number: float | None
    ) -> str:
        shown = f"<code>{escape(visible(text))}</code>"
        cells = [share(p), share(q), share(chance), "–" if number is None else f"{number:.3f}"]
        label = f"<del>{shown}</del>" if name == "replaced" else shown
        return f'<tr data-row="{name}"><th>{label}</th>{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'

    rows = [row("guess" if token.origin == "accepted" else "replaced", *trace.guess)] if trace.guess else []
    if token.origin != "accepted":
        chance = 1 if trace.greedy else trace.leftover_share
        if chance is None and not (trace.guess and trace.rule == "coupled"):
            chance = trace.q
        rows.append(row("own", trace.spelling, trace.p, trace.q, chance, trace.number))
    drawn = "Noise" if trace.rule == "coupled" and not trace.greedy else "Drawn"
    head = "".join(f"<th>{name}</th>" for name in ("", "Draft p", "Target q", "Chance", drawn))
    return f"<table><tr>{head}</tr>{''.join(rows)}</table>"


def _bars(name: str, title: str, candidates: Sequence[Candidate], chosen: str | None) -> str:
    rows = "".join(
        f'<li style="--share:{share:.3f}"{" data-chosen" * (text == chosen)}>'
        f"<code>{escape(visible(text))}</code><span>{escape(percent(share))}</span></li>"
        for text, share in candidates
    )
    return f'<section data-bars="{name}"><h4>{title}</h4><ol>{rows}</ol></section>' if rows else ""
