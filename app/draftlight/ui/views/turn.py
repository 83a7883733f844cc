"""This renders a turn as named lists of escaped HTML, so that only the changed pieces need be sent."""

import re
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from draftlight.chats.records import Turn
from draftlight.chats.storage.keeper import Mark
from draftlight.figures import reply_figures
from draftlight_backend.events import Token

from ..markup.render import ReplyRenderer
from .explanation import SHOWN_CHARACTERS
from .surroundings import note
from .timeline import Timeline

Pieces = dict[str, list[str]]

ENDINGS = {
    "cancelled": "Stopped",
    "length": "Reached the length limit",
    "interrupted": "Interrupted: the app closed during this reply",
}
TOKEN_SPAN = re.compile(r'<span data-origin="\w+" data-token="(\d+)">')


class Place(NamedTuple):
    """This says where a turn stands in its chat just now."""

    waiting_for: str = ""
    versions: tuple[str, ...] = ()  # the ids of the turn and its siblings
    is_last: bool = False
    is_left_out: bool = False


class MarkedText:
    """This renders blocks of Markdown, with each rejected draft before the first token shown after it."""

    def __init__(self, first_index: int) -> None:
        self._renderer = ReplyRenderer(first_index)
        self._first_index = first_index
        self._done: list[tuple[str, str, int]] = []  # a block, its marked form, and the first token after it

    def blocks(self, tokens: Sequence[Token], marks: Sequence[Mark]) -> list[str]:
        blocks = self._renderer.blocks(tokens)
        same = 0
        while same < min(len(blocks), len(self._done)) and blocks[same] == self._done[same][0]:
            same += 1
        del self._done[same:]
        following = self._done[-1][2] if self._done else self._first_index

        def with_rejected(span: re.Match[str]) -> str:
            nonlocal following
            passed = marks[following : int(span[1]) + 1]
            following = max(following, int(span[1]) + 1)
            texts = (escape(text.translate(SHOWN_CHARACTERS)) for _, text in passed if text)
            # The text is an attribute that CSS draws, so no selection can copy it.
            return "".join(f'<del data-rejected="{text}"></del>' for text in texts) + span[0]

        for block in blocks[same:]:
            marked = TOKEN_SPAN.sub(with_rejected, block)
            self._done.append((block, marked, following))
        return [marked for _, marked, _ in self._done]


class TurnView:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._thought = MarkedText(0)
        self._timeline = Timeline()
        self._answer: MarkedText | None = None
        self._answer_start = 0
        self._files = [
            f'<details class="dl-file"><summary>{escape(name)}</summary><pre>\n{escape(text)}</pre></details>'
            for name, text in turn.attachments
        ]

    def pieces(self, marks: Sequence[Mark], place: Place) -> Pieces:
        turn = self._turn
        tokens = self._turn.tokens[: len(marks)]
        while self._answer is None and self._answer_start < len(tokens):
            if tokens[self._answer_start].reasoning:
                self._answer_start += 1
            else:
                self._answer = MarkedText(self._answer_start)
        return {
            "files": self._files,
            "message": [escape(turn.message)] if turn.message else [],
            "asked": [_message_actions(turn, place)],
            "thought": self._thought.blocks(tokens[: self._answer_start], marks),
            "reply": self._answer.blocks(tokens[self._answer_start :], marks) if self._answer else [],
            "timeline": self._timeline.pieces(turn.rounds),
            "footer": [footer(turn, place.waiting_for)],
            "actions": [_reply_actions(turn, place)] if turn.ending else [],
        }


def footer(turn: Turn, waiting_for: str = "") -> str:
    stats = turn.stats
    figures = "".join(
        f'<span data-figure="{figure.name}" title="{escape(figure.meaning)}"'
        f"{' data-slower' if figure.name == 'speedup' and (stats.speedup or 1) < 1 else ''}>"
        f"<b>{escape(figure.value)}</b> {escape(figure.unit)}</span>"
        for figure in reply_figures(stats)
    )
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
