"""This renders a token's trace as the inspector's escaped HTML."""

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape

from draftlight.chats.branching import Option, is_same, options
from draftlight.figures import drafter_name
from draftlight_backend.events import Token
from draftlight_backend.requests import LOSSY_RULES
from draftlight_backend.traces import Candidate, Trace

from .explanation import explain, in_one_line, kept_guess, percent, percent_for, visible

CLOSE = '<button type="button" id="close-inspector" aria-label="Close" tabindex="-1">×</button>'
RANKS = {2: "the second guess", 3: "the third guess", 4: "the fourth guess"}


CONTINUE = "Continue from here"
HINT = "↳ continues from here with that token, as a new version. Or use ↑, ↓ and Enter."
NO_TRACE = "No odds were saved for this token, as happens from an edit on."
SHADING = (
    '<button type="button" id="shade-unsure" tabindex="-1" title="Or press U">'
    "<span>Shade unsure tokens</span><span>Back to highlights</span></button>"
)
OWN_TOKEN = (
    '<form id="own-token"><input aria-label="Your own token" placeholder="Or type your own" required '
    'autocomplete="off" maxlength="200" tabindex="-1"><button tabindex="-1">↳ Continue</button></form>'
)

# This wraps a token's HTML in the button that continues from it, where there can be one.
Offer = Callable[[Option, str], str]


def inspect(token: Token, trace: Trace | None, cannot_branch: str = "") -> str:
    spelling = trace.spelling if trace else token.text
    heading = (
        f'<code>{escape(visible(spelling))}</code><span data-mark="{token.origin}">{token.origin}</span>'
    )
    own = OWN_TOKEN * (not cannot_branch)
    if trace is None:
        words = in_one_line(token, None) if token.origin == "chosen" else NO_TRACE
        return f"<header>{heading}{CLOSE}</header><p>{words}</p>{own}"
    # At temperature 0 every rule keeps the target's likeliest token and no other.
    is_lossy = trace.rule in LOSSY_RULES and trace.guess is not None and not trace.greedy
    lossy = '<span class="dl-lossy">lossy</span>' * is_lossy
    rule = "temperature 0" if trace.greedy else f"{escape(trace.rule)} rule"
    source = f"Round {trace.round + 1} · {escape(drafter_name(trace.drafter))} · {rule}"
    if token.origin == "chosen":
        source = "Your choice"
    guessed = trace.guess.text if trace.guess else None

    def offer(option: Option, html: str) -> str:
        if cannot_branch or is_same(option, token, trace):
            return f"<span>{html}</span>"
        label = escape(f"{CONTINUE} with “{visible(option.text)}”")
        return (
            f'<button type="button" tabindex="-1" data-option="{options(trace).index(option)}" '
            f'title="{label}" aria-label="{label}">{html}</button>'
        )

    bars = [
        _bars("draft", "Draft, p", trace.draft_top, guessed, offer),
        _bars("target", "Target, q", trace.target_top, spelling, offer),
        _bars("leftover", "Leftover, scaled", trace.leftover_top, spelling, offer),
    ]
    has_choice = not all(is_same(option, token, trace) for option in options(trace))
    hint = cannot_branch or HINT * has_choice
    steps = "".join(f"<div><dt>{name}</dt><dd>{escape(value)}</dd></div>" for name, value in _steps(trace))
    notes = "".join(f"<small>{note}</small>" for note in _notes(trace))
    return (
        f'<header>{heading}{_winner(trace)}{lossy}<small data-field="source">{source}</small>{CLOSE}</header>'
        f'<p data-field="sentence">{escape(explain(token.origin, trace))}</p>'
        f"{_table(token, trace, offer) * (token.origin != 'chosen')}<dl>{steps}</dl>"
        f'{_alternatives(trace, offer)}<div class="dl-bars">{"".join(bars)}</div>{notes}'
        f'{own}<div class="dl-steering"><small>{escape(hint)}</small>{SHADING}</div>'
    )


def _winner(trace: Trace) -> str:
    """Ranks the alternative that won among all the guesses at its position, of which the chain's is first."""
    ranked = enumerate(trace.alternatives, start=2 if trace.guess else 1)
    return "".join(
        f'<span class="dl-won">{RANKS.get(rank, "an alternative")} won</span>'
        for rank, each in ranked
        if each.won
    )


def _alternatives(trace: Trace, offer: Offer) -> str:
    items = ""
    for each in trace.alternatives:
        source = f"<small>{f'from {each.drafter}' * (each.drafter in ('lookup', 'history'))}</small>"
        html = f"<code>{escape(visible(each.text))}</code>{source}{'<b>won</b>' * each.won}"
        items += f"<li{' data-won' * each.won}>{offer(each, html)}</li>"
    return f'<div class="dl-alternatives"><h4>Alternatives tried</h4><ol>{items}</ol></div>' if items else ""


def _has_noise(trace: Trace) -> bool:
    return trace.rule == "coupled" and not trace.greedy


def _table(token: Token, trace: Trace, offer: Offer) -> str:
    """Makes a row for the guess, and one for the target's own token if that took its place."""
    share = percent_for(trace)

    def row(name: str, text: str, p: float | None, q: float, noise: float | None) -> str:
        cells = ["–" if p is None else escape(share(p)) if p else "not tried", escape(share(q))]
        if _has_noise(trace) and noise is not None:
            cells += [f"{noise:.3f}", f"{math.log(q) + noise:.3f}" if q else "−∞"]
        shown = f"<code>{escape(visible(text))}</code>"
        label = f"<del>{shown}</del>" if name == "replaced" else shown
        return f'<tr data-row="{name}"><th>{label}</th>{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'

    rows = []
    kept = kept_guess(token.origin, trace)
    if guess := trace.guess:
        name = "guess" if kept else "replaced"
        rows.append(row(name, guess.text, guess.p, guess.q, guess.number))
    if not kept:
        rows.append(row("own", trace.spelling, trace.p, trace.q, trace.number))
    names = ["Token", "Draft p", "Target q", *(["Noise g", "ln q + g"] if _has_noise(trace) else [])]
    table = f"<table><tr>{''.join(f'<th>{name}</th>' for name in names)}</tr>{''.join(rows)}</table>"
    return table + (f'<div class="dl-overrule">{offer(guess, "")}</div>' if guess and not kept else "")


def _steps(trace: Trace) -> Iterator[tuple[str, str]]:
    """Names each number that stood between the table and the verdict."""
    guess = trace.guess
    if guess is None or trace.greedy:
        return
    share = percent_for(trace)
    if trace.rule == "threshold":
        yield "Threshold that the guess's q must reach", share(trace.threshold)
    elif trace.rule == "coupled":
        yield "Chance that the target would draw the guess too", share(guess.chance)
    elif trace.rule == "exact":
        yield "Chance of keeping the guess, min(1, q / p)", share(guess.chance)
        if guess.chance < 1:
            yield "Random number, from 0 to 100%", share(guess.number or 0)
        if trace.leftover_share is not None:
            yield "The replacement's share of the leftover", percent(trace.leftover_share)


def _notes(trace: Trace) -> Iterator[str]:
    if trace.greedy:
        yield "Probabilities are as at temperature 1; at 0 the likeliest token takes all, under every rule."
    if _has_noise(trace):
        yield (
            "The noise g is a random number for each token, which both models share. "
            "The target draws the token with the highest ln q + g."
        )
    if trace.p == 0:
        yield "“Not tried” means outside the drafter's shortlist, or cut off by the sampling settings."
    if trace.leftover_top:
        yield "The leftover is q − p where that is above 0, scaled to add up to 100%."


def _bars(name: str, title: str, candidates: Sequence[Candidate], chosen: str | None, offer: Offer) -> str:
    rows = ""
    for each in candidates:
        html = f"<code>{escape(visible(each.text))}</code><span>{escape(percent(each.probability))}</span>"
        marks = f'style="--share:{each.probability:.3f}"{" data-chosen" * (each.text == chosen)}'
        rows += f"<li {marks}>{offer(each, html)}</li>"
    return f'<section data-bars="{name}"><h4>{title}</h4><ol>{rows}</ol></section>' if rows else ""
