"""This renders what surrounds a chat: the engine's status and the context meter."""

from collections.abc import Sequence
from html import escape

from draftlight.chats.conversation import Running
from draftlight.chats.records import Turn
from draftlight.figures import describe_engine, progress_amount
from draftlight_backend.events import EngineInfo, Failed
from draftlight_backend.serving.slot import Status
from draftlight_models.hub.identity import short_title
from draftlight_models.progress import Progress


def waiting_for(running: Running, status: Status) -> str:
    if running.steering.cancelled:
        return "Stopping…"
    if isinstance(status, Progress):
        return "Waiting for the model to load…"
    if running.prefill is None:
        return "Waiting for the model…"
    if running.prefill.image_share is not None:
        return f"Looking at an image… {running.prefill.image_share:.0%}"
    return f"Reading the chat… {running.prefill.done / running.prefill.total:.0%}"


def context_meter(turns: Sequence[Turn], status: Status) -> str:
    last = next((turn for turn in reversed(turns) if turn.prompt_tokens), None)
    if not (context := status.context if isinstance(status, EngineInfo) else last.context if last else 0):
        return ""
    used = min(last.prompt_tokens + len(last.tokens), context) if last else 0
    left_out = (
        f" · {last.left_out} oldest {'turn' if last.left_out == 1 else 'turns'} left out"
        if last and last.left_out
        else ""
    )
    return (
        f'<i style="--share:{used / context:.2f}"></i>'
        f"<span>{context - used:,} of {context:,} tokens left{left_out}</span>"
    )


def status_banner(status: Status) -> str:
    if isinstance(status, Failed):
        return note(status.message, "dl-error")
    if isinstance(status, EngineInfo):
        return "".join(map(note, status.notices))
    return _progress(status)


def _progress(status: Progress) -> str:
    value = f'value="{status.done}" max="{status.total}"' if status.total else ""
    return (
        f'<div class="dl-loading"><span>{escape(status.label)}</span><span>{progress_amount(status)}</span>'
        f'<progress {value} aria-label="Loading"></progress></div>'
    )


def model_label(status: Status) -> str:
    if not isinstance(status, EngineInfo):
        return "No model" if isinstance(status, Failed) else "Getting ready…"
    built_in = "its MTP head" if "mtp" in status.drafters else "context lookup"
    draft = _short(status.draft_model) if status.draft_model else built_in
    path = "unloaded until the next message" if status.is_unloaded else status.path
    details = f"{describe_engine(status)}\n{status.reason}"
    return (
        f'<span title="{escape(details)}"><b>{_short(status.model)}</b>'
        f"<small>draft: {draft} · {escape(path)}</small></span>"
    )


def _short(model: str) -> str:
    return escape(short_title(model))


def note(text: str, kind: str = "") -> str:
    return f'<p class="dl-note {kind}">{escape(text)}</p>'
