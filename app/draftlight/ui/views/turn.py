"""This renders a turn as named lists of escaped HTML, so that only the changed pieces need be sent."""

from collections.abc import Iterable
from dataclasses import replace
from html import escape
from typing import NamedTuple

from draftlight.chats.documents.images import THUMBNAIL_SIDE
from draftlight.chats.records import Attachment, Turn
from draftlight.figures import Figure, further_figures, main_figures

from .surroundings import note
from .timeline import SpeedStretch, Timeline
from .unsent import encoding_label, image_tag, notes_label

Pieces = dict[str, list[str]]

ENDINGS = {
    "cancelled": "Stopped",
    "length": "Reached the length limit",
    "edited": "Edited",
    "interrupted": "Interrupted: the app closed during this reply",
}


class Place(NamedTuple):
    """This says where a turn stands in its chat just now."""

    waiting_for: str = ""
    versions: tuple[str, ...] = ()  # the ids of the turn and its siblings
    is_last: bool = False
    is_left_out: bool = False


class TurnView:
    """This renders all of a turn but its reply's text, which a ReplyText follows."""

    def __init__(self, turn: Turn, image_side: int = THUMBNAIL_SIDE) -> None:
        self._turn = turn
        self.timeline = Timeline(turn)
        self._files = [_sent_file(file, image_side) for file in turn.attachments]

    def pieces(self, place: Place) -> Pieces:
        turn = self._turn
        return {
            "files": self._files,
            "message": [escape(turn.message)] if turn.message else [],
            "asked": [_message_actions(turn, place)],
            **self.timeline.pieces(),
            "footer": [_footer(turn, self.timeline.stretches, place.waiting_for)],
            "further": [_figures(further_figures(turn.stats))],
            "actions": [_reply_actions(turn, place)] if turn.ending else [],
        }


def _sent_file(file: Attachment, image_side: int) -> str:
    parts = file.parts and f' <small class="dl-parts">{escape(file.parts)}</small>'
    label = f"{escape(file.name)}{encoding_label(file.encoding)}{parts}{notes_label(file.notes)}"
    tags = {image.digest: image_tag(image, file.name, image_side) for image in file.images}
    images = "".join(f'<button type="button" data-image="{key}">{tag}</button>' for key, tag in tags.items())
    images = images and f'<div class="dl-images">{images}</div>'
    if not file.text:
        return f'<div class="dl-file">{images}{label}</div>'
    text = f"<pre>\n{escape(file.text)}</pre>"
    return f'<details class="dl-file"><summary>{label}</summary>{text}</details>{images}'


def _figures(figures: Iterable[Figure]) -> str:
    return "".join(
        f'<span data-figure="{figure.name}" title="{escape(figure.meaning)}"'
        f"{' data-slower' * (figure.name == 'speedup' and figure.value.startswith('0'))}>"
        f"<b>{escape(figure.value)}</b> {escape(figure.unit)}</span>"
        for figure in figures
    )


def _headline(turn: Turn, stretches: list[SpeedStretch]) -> list[Figure]:
    """If the setting has changed, a running reply shows its present stretch, and an ended one no speedup."""
    stats = turn.stats
    if len(stretches) < 2:
        return main_figures(stats)
    now = stretches[-1]
    speedup = None
    if not turn.ending:
        speedup = now.tok_s / stats.plain_tok_s if now.tok_s and now.drafted and stats.plain_tok_s else None
        stats = replace(stats, decode_tok_s=now.tok_s)
    unit = "tok/s overall" if turn.ending else f"tok/s now ({now.setting})"
    figures = main_figures(replace(stats, speedup=speedup))
    return [each._replace(unit=unit) if each.name == "speed" else each for each in figures]


def _footer(turn: Turn, stretches: list[SpeedStretch], waiting_for: str) -> str:
    figures = _figures(_headline(turn, stretches))
    if turn.ending in ENDINGS:
        figures += f'<span class="dl-ending">{ENDINGS[turn.ending]}</span>'
    notes = [note(notice) for notice in turn.notices]
    if turn.error:
        notes.append(note(turn.error, "dl-error"))
    elif turn.ending is None and not turn.tokens:
        notes.append(f'<p class="dl-waiting">{waiting_for}</p>')
    return f'<div class="dl-figures">{figures}</div>' + "".join(notes)


def _button(action: str, label: str, attributes: str = "") -> str:
    return f'<button type="button" data-action="{action}"{attributes}>{label}</button>'


def _message_actions(turn: Turn, place: Place) -> str:
    left_out = '<span class="dl-left-out">Left out of the context</span>' * place.is_left_out
    return left_out + _button("copy-message", "Copy") + _button("edit", "Edit")


def _reply_actions(turn: Turn, place: Place) -> str:
    edit = _button("edit-reply", "Edit", ' aria-label="Edit the reply"') * bool(turn.answer())
    delete = _button("delete", "Delete", ' title="Delete this message and its reply"')
    actions = [_button("copy", "Copy"), edit, _button("regenerate", "Regenerate"), delete]
    if place.is_last and turn.was_cut_off():
        actions.append(_button("continue", "Continue"))
    if len(ids := place.versions) > 1:
        at = ids.index(turn.id)

        def step(label: str, name: str, to: int) -> str:
            goal = f'data-to="{ids[to]}"' if 0 <= to < len(ids) else "disabled"
            return _button("version", label, f' aria-label="{name} version" {goal}')

        count = f'<span class="dl-version">{at + 1} / {len(ids)}</span>'
        actions.insert(0, step("‹", "Previous", at - 1) + count + step("›", "Next", at + 1))
    return "".join(actions) + f"<small>{escape(turn.model)}</small>"
