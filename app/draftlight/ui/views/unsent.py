"""This renders what goes with a chat's unsent messages: their files, and a message that waits for them."""

from functools import lru_cache
from html import escape
from typing import Any

from draftlight.chats.composer import Box, Composer
from draftlight.chats.documents.parts import PAGE_BREAK, Document, has_pages
from draftlight.chats.records import UnsentFile
from draftlight.inputs import encoding_name, is_regional

WAITING_SHOWN = 80
TOO_LONG = (
    ' <small class="dl-caveat" data-too-long>Too long for the context: the model will get the passages that '
    "match your message. <b>Other choices…</b></small>"
)


def boxes(composer: Composer) -> dict[str, Any]:
    return {
        place: _box(box, composer.room.too_long(box.read_files()))
        for place, box in list(composer.boxes.items())
    }


def size_label(file: UnsentFile) -> str:
    if has_pages(file):
        return f"{file.text.count(PAGE_BREAK) + 1:,} pages"
    return "1 character" if len(file.text) == 1 else f"{len(file.text):,} characters"


def encoding_label(encoding: str) -> str:
    return f' <small class="dl-encoding">{escape(encoding_name(encoding))}</small>' * is_regional(encoding)


def _box(box: Box, too_long: set[str]) -> dict[str, Any]:
    files = list(box.files.values())
    chips = [_chip(file, file.id in too_long) for file in files if not file.problem]
    refusals = [_refusal(file) for file in files if file.problem]
    held = box.held
    return {
        "files": "".join(refusals + chips),  # many files scroll, and a refusal must stay in sight
        "refused": [file.id for file in files if file.problem],
        "waiting": _waiting(held.text) if held else "",
        "returned": box.returned,
    }


def _chip(file: UnsentFile, is_too_long: bool) -> str:
    name = escape(file.name)
    if file.is_being_read():
        label = f'<span role="status">{name} <small class="dl-reading">reading…</small></span>'
    else:
        label = (
            f'<button type="button" data-preview title="Show the text that the model will get">{name} '
            f"{_details(file)}{TOO_LONG * is_too_long}</button>"
        )
    return f'<span class="dl-file" data-file="{escape(file.id)}">{label}{_remover(f"Remove {name}")}</span>'


@lru_cache(maxsize=8)  # the page asks at every frame
def _details(file: UnsentFile) -> str:
    document = Document(file)
    span = f"{document.named(document.wanted())} of {len(document.starts):,}" if file.span else ""
    skipped = document.skipped() and f' <small class="dl-caveat">{document.skipped()}</small>'
    return f"<small>{span or size_label(file)}</small>{encoding_label(file.encoding)}{skipped}"


def _refusal(file: UnsentFile) -> str:
    retry = ' <button type="button" data-preview>Choose an encoding</button>' * bool(file.data)
    return (
        f'<p class="dl-note dl-error dl-refused" role="alert" data-file="{escape(file.id)}">'
        f"<span>{escape(file.problem)}{retry}</span>{_remover(f'Dismiss {escape(file.name)}')}</p>"
    )


def _remover(label: str) -> str:
    return f'<button type="button" data-detach aria-label="{label}">×</button>'


def _waiting(text: str) -> str:
    start = " ".join(text[:WAITING_SHOWN].split()) + "…" * (len(text) > WAITING_SHOWN)
    subject = f"“{escape(start)}”" if start else "The message"
    return (
        f'<p class="dl-note"><span>{subject} will be sent once its files are read.</span>'
        '<button type="button" data-call-off>Cancel</button></p>'
    )
