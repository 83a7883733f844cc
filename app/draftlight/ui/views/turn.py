"""This renders a turn as named lists of escaped HTML, so that only the changed pieces need be sent."""

from html import escape
from typing import NamedTuple

from draftlight.chats.records import Attachment, Turn

from .reply_figures import figures_html
from .surroundings import note
from .timeline import Timeline
from .unsent import encoding_label

Pieces = dict[str, list[str]]

ENDINGS = {
    "cancelled": "Stopped",
    "length": "Reached the length limit",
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

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._timeline = Timeline(turn)
        self._files = list(map(_sent_file, turn.attachments))

    def pieces(self, place: Place) -> Pieces:
        turn = self._turn
        return {
            "files": self._files,
            "message": [escape(turn.message)] if turn.message else [],
            "asked": [_message_actions(turn, place)],
            **self._timeline.pieces(),
            "footer": [footer(turn, place.waiting_for)],
            "actions": [_reply_actions(turn, place)] if turn.ending else [],
        }


def _sent_file(file: Attachment) -> str:
    parts = file.parts and f' <small class="dl-caveat">{escape(file.parts)}</small>'
    return (
        f'<details class="dl-file"><summary>{escape(file.name)}{encoding_label(file.encoding)}{parts}'
        f"</summary><pre>\n{escape(file.text)}</pre></details>"
    )


def footer(turn: Turn, waiting_for: str = "") -> str:
    figures = figures_html(turn)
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
    again = ""
    if any(file.source and file.parts for file in turn.attachments):
        hint = "Attach the whole file to your next message, which gets the passages that match it"
        again = _button("attach-again", "Ask the file again", f' title="{hint}"')
    return left_out + again + _button("copy-message", "Copy") + _button("edit", "Edit")


def _reply_actions(turn: Turn, place: Place) -> str:
    actions = [_button("copy", "Copy"), _button("regenerate", "Regenerate")]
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
