"""This renders what goes with a chat's unsent messages: their files, and a message that waits for them."""

import math
from collections.abc import Sequence
from functools import lru_cache
from html import escape
from typing import Any

from draftlight.chats.composer import Box
from draftlight.chats.conversation import Conversation
from draftlight.chats.documents.images import THUMBNAIL_SIDE, data_url
from draftlight.chats.documents.parts import PAGE_BREAK, Document, has_pages
from draftlight.chats.documents.scans import MOST_SCANS, has_only_scans
from draftlight.chats.records import MESSAGE_BOX, UnsentFile
from draftlight.chats.room import Room
from draftlight.inputs import encoding_name, is_regional
from draftlight_backend.events import EngineInfo
from draftlight_backend.serving.slot import Status
from draftlight_models.images import Image

WAITING_SHOWN = 80
CHOICES = "the model will get the passages that match your message. <b>Other choices…</b></small>"
TOO_LONG = f' <small class="dl-caveat" data-too-long>Too long for the context: {CHOICES}'
LONG = f' <small class="dl-caveat">Slow to read whole: for a question about a detail, {CHOICES}'
TOO_LARGE = ' <small class="dl-caveat">Too large for the context. Choose a larger one under Models.</small>'
SOME_SCANS = ' <small class="dl-parts">Name a scanned page, and the model gets it as an image.</small>'
SCANS = f' <small class="dl-parts">The model sees the pages that you name, or the first {MOST_SCANS}.</small>'
KEPT = " <small>· stays with this chat</small>"


class Boxes:
    """Measuring files is slow and the page asks at every frame, so this remembers their remarks."""

    def __init__(self) -> None:
        self._remarks: dict[object, dict[str, str]] = {}

    def of(self, conversation: Conversation, status: Status) -> dict[str, Any]:
        composer = conversation.composer
        model = (status.model, status.context, status.is_unloaded) if isinstance(status, EngineInfo) else None
        known = self._remarks
        self._remarks = {}
        drawn = {}
        for place, box in ({MESSAGE_BOX: Box()} | composer.boxes).items():
            files = [*box.read_files(), *box.images()]
            key = (model, conversation.record.system, *files)
            remarks = known[key] if key in known else _remarks(composer.room(), files)
            self._remarks[key] = remarks
            drawn[place] = _box(box, remarks, composer.kept(place) if place == MESSAGE_BOX else [])
        return drawn


def size_label(file: UnsentFile) -> str:
    if file.image:
        return f"{file.image.width:,} × {file.image.height:,}"
    if has_pages(file) or file.pdf:
        return f"{file.text.count(PAGE_BREAK) + 1:,} page{'s' * has_pages(file)}"
    return "1 character" if len(file.text) == 1 else f"{len(file.text):,} characters"


def image_tag(image: Image, name: str, side: int = THUMBNAIL_SIDE) -> str:
    size = f'width="{image.width}" height="{image.height}"'
    return f'<img src="{data_url(image, side)}" alt="{escape(name)}" {size}>'


def encoding_label(encoding: str) -> str:
    return f' <small class="dl-encoding">{escape(encoding_name(encoding))}</small>' * is_regional(encoding)


def notes_label(notes: Sequence[str]) -> str:
    return "".join(f' <small class="dl-caveat">{escape(note)}</small>' for note in notes)


def _remarks(room: Room | None, files: Sequence[UnsentFile]) -> dict[str, str]:
    if not room or not files:
        return {}
    texts = [file for file in files if not file.image]
    remarks = dict.fromkeys(room.long(texts), LONG) | dict.fromkeys(room.too_long(texts), TOO_LONG)
    for file in files:
        if refusal := room.refusal(file):
            remarks[file.id] = f' <small class="dl-caveat" data-unseen>{escape(refusal)}</small>'
        elif file.image:
            tokens = room.image_tokens(file)
            remarks[file.id] = TOO_LARGE if tokens == math.inf else f" <small>· {tokens:,} tokens</small>"
        elif file.pdf and room.can_see:
            remarks[file.id] = SCANS if has_only_scans(file) else remarks.get(file.id, "") + SOME_SCANS
    return remarks


def _box(box: Box, remarks: dict[str, str], kept: Sequence[UnsentFile]) -> dict[str, Any]:
    files = list(box.files.values())
    chips = [_chip(file, remarks.get(file.id, "")) for file in files if not file.problem]
    chips += [_chip(file, is_kept=True) for file in kept]
    refusals = [_refusal(file) for file in files if file.problem]
    held = box.held
    return {
        "files": "".join(refusals + chips),  # many files scroll, and a refusal must stay in sight
        "refused": [file.id for file in files if file.problem],
        "waiting": _waiting(held.text, any(file.is_being_read() for file in files)) if held else "",
        "returned": box.returned,
    }


def _chip(file: UnsentFile, remark: str = "", is_kept: bool = False) -> str:
    name = escape(file.name)
    if file.is_being_read():
        label = f'<span role="status">{name} <small class="dl-reading">reading…</small></span>'
    else:
        title, thumbnail = ("Show it", image_tag(file.image, "")) if file.image else ("Show its text", "")
        label = (
            f'<button type="button" data-preview title="{title}">{thumbnail}{name} '
            f"{_details(file)}{KEPT * is_kept}{notes_label(file.notes)}{remark}</button>"
        )
    return f'<span class="dl-file" data-file="{escape(file.id)}">{label}{_remover(f"Remove {name}")}</span>'


@lru_cache(maxsize=8)  # the page asks at every frame
def _details(file: UnsentFile) -> str:
    document = Document(file)
    span = document.placed(document.wanted()) if file.span else ""
    return f"<small>{span or size_label(file)}</small>{encoding_label(file.encoding)}"


def _refusal(file: UnsentFile) -> str:
    retry = ' <button type="button" data-preview>Choose an encoding</button>' * bool(file.data)
    return (
        f'<p class="dl-note dl-error dl-refused" role="alert" data-file="{escape(file.id)}">'
        f"<span>{escape(file.problem)}{retry}</span>{_remover(f'Dismiss {escape(file.name)}')}</p>"
    )


def _remover(label: str) -> str:
    return f'<button type="button" data-detach aria-label="{label}">×</button>'


def _waiting(text: str, is_reading: bool) -> str:
    start = " ".join(text[:WAITING_SHOWN].split()) + "…" * (len(text) > WAITING_SHOWN)
    subject = f"“{escape(start)}”" if start else "The message"
    event = "its files are read" if is_reading else "the model has loaded"
    return (
        f'<p class="dl-note"><span>{subject} will be sent once {event}.</span>'
        '<button type="button" data-call-off>Cancel</button></p>'
    )
