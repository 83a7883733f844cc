"""A chat and the engine's status as pieces of escaped HTML."""

from html import escape

from draftlight_backend.events import EngineInfo, Failed, Finished
from draftlight_backend.worker import Status
from draftlight_models.progress import Progress

from ..figures import describe_engine, progress_amount, reply_figures
from .chat import Turn

ENDINGS = {"cancelled": "Stopped", "length": "Reached the length limit"}
SKIP_COMPILING = (
    "<small>You can chat meanwhile, uncompiled.</small>"
    '<button type="button" id="skip-compiling">Skip</button>'
)


def turn_pieces(turn: Turn, status: Status) -> list[str]:
    """The message, the figures and notes, then the reply's blocks."""
    footer = _footer(turn, status)  # first, so that a reply is whole by the time it is shown as ended
    return [escape(turn.message), footer, *turn.renderer.blocks(turn.tokens)]


def _footer(turn: Turn, status: Status) -> str:
    ending, stats = turn.ending, turn.stats
    figures = "".join(
        f'<span data-figure="{figure.name}" title="{escape(figure.meaning)}"'
        f"{' data-slower' if figure.name == 'speedup' and (stats.speedup or 1) < 1 else ''}>"
        f"<b>{figure.value}</b> {figure.unit}</span>"
        for figure in reply_figures(stats)
    )
    if isinstance(ending, Finished) and ending.reason in ENDINGS:
        figures += f'<span class="dl-ending">{ENDINGS[ending.reason]}</span>'
    notes = [_note(notice) for notice in turn.notices]
    if isinstance(ending, Failed):
        notes.append(_note(ending.message, "dl-error"))
    elif ending is None and not turn.tokens:
        notes.append(f'<p class="dl-waiting">{_waiting_for(turn, status)}</p>')
    return f'<div class="dl-figures">{figures}</div>' + "".join(notes)


def _waiting_for(turn: Turn, status: Status) -> str:
    if turn.steering.cancelled:
        return "Stopping…"
    if isinstance(status, Progress):
        return "Waiting for the model to load…"
    if turn.prefill is None:
        return "Waiting for the model…"
    return f"Reading the chat… {turn.prefill.done / turn.prefill.total:.0%}"


def status_banner(status: Status) -> str:
    if isinstance(status, Failed):
        return _note(status.message, "dl-error")
    if isinstance(status, EngineInfo):
        compiling = _progress(status.compiling, SKIP_COMPILING) if status.compiling else ""
        return "".join(map(_note, status.notices)) + compiling
    return _progress(status)


def _progress(status: Progress, below: str = "") -> str:
    value = f'value="{status.done}" max="{status.total}"' if status.total else ""
    return (
        f'<div class="dl-loading"><span>{escape(status.label)}</span><span>{progress_amount(status)}</span>'
        f'<progress {value} aria-label="Loading"></progress>{below}</div>'
    )


def model_label(status: Status) -> str:
    if not isinstance(status, EngineInfo):
        return "No model" if isinstance(status, Failed) else "Getting ready…"
    draft = _short(status.draft_model) if status.draft_model else "context lookup"
    return (
        f'<span title="{escape(describe_engine(status))}"><b>{_short(status.model)}</b>'
        f"<small>draft: {draft} · {escape(status.path)}</small></span>"
    )


def _short(model: str) -> str:
    return escape(model.replace("\\", "/").rstrip("/").rpartition("/")[2])


def _note(text: str, kind: str = "") -> str:
    return f'<p class="dl-note {kind}">{escape(text)}</p>'
