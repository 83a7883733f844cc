"""This checks a chat that was read, since SQLite does not notice a changed byte inside a value."""

import math
from typing import get_args

from draftlight_backend.events import Origin, Token

from ..records import ChatRecord, Ending, Turn


def check_chat(chat: ChatRecord, tokens: list[Token]) -> None:
    """Raises a ValueError or a TypeError at what no save writes. `tokens` has each distinct one once."""
    chat.check_tree()
    _expect(str, chat.title, chat.system or "", *chat.chosen, *chat.unsent)
    _expect_finite(chat.updated)
    if chat.preset:
        _expect(str, chat.preset.name)
        _expect(dict, chat.preset.settings)
    for turn in chat.turns.values():
        _check_turn(turn)
    _expect(int, *(token.id for token in tokens))
    _expect(str, *(token.text for token in tokens))
    _expect_among(get_args(Origin), *(token.origin for token in tokens))
    for text, files in chat.unsent.values():
        _expect(str, text)
        for file in files:
            _expect(str, file.id, file.name, file.text, file.encoding, file.problem, file.span)
            _expect(bytes, file.data)


def _check_turn(turn: Turn) -> None:
    _expect(str, turn.id, turn.message, turn.model, turn.draft_model or "", turn.error, *turn.notices)
    _expect(str, *(value for file in turn.attachments for value in file))
    _expect(int, turn.prompt_tokens, turn.context, turn.left_out)
    _expect(dict, turn.settings)
    _expect_finite(turn.created)
    _expect_among(get_args(Ending), turn.ending)
    if turn.rounds:
        drafters, drafted, accepted, draft_s, verify_s, *_ = zip(*turn.rounds, strict=True)
        _expect(str, *set(drafters) - {None})
        _expect(int, *drafted, *accepted)
        _expect_finite(sum(draft_s) + sum(verify_s))


def _expect(kind: type, *values: object) -> None:
    if set(map(type, values)) - {kind}:
        raise TypeError(f"a stored value is not of the type {kind.__name__}")


def _expect_among(choices: tuple[object, ...], *values: object) -> None:
    if set(values) - set(choices):
        raise ValueError("a stored name is unknown")


def _expect_finite(number: float) -> None:
    if not math.isfinite(number):
        raise ValueError("a stored number is not finite")
