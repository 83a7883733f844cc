"""This tells a streamed reply's reasoning, between <think> tags at its start, from its answer."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from draftlight_backend.events import Token
from draftlight_models.text.tokenizer import THINK_TAGS

OPEN, CLOSE = THINK_TAGS
LINE_BREAKS = "\r\n"
OPENING = re.compile(rf"\s*{OPEN}")


class Layout(NamedTuple):
    """These are offsets into a reply's text."""

    settled: int  # no later text can change the meaning of what lies before this
    reasoning_start: int = 0
    reasoning_end: int = 0
    block_end: int = 0  # just after the closing tag
    answer_start: int = 0


class ReasoningSplitter:
    """Gives back every token once and in order, marked, and without the tags and their line breaks."""

    def __init__(self, prompt_tail: str) -> None:
        # Only the very end counts: an earlier tag belongs to an old turn, or the user typed it.
        self._prompt_opened = prompt_tail.rstrip().endswith(OPEN)
        self._prompt_closed = prompt_tail.rstrip().endswith(CLOSE)
        self._text = ""
        self._held: list[Token] = []
        self._released = 0  # characters in the tokens given back
        self._answered = 0  # where the answer's text given back ends

    def push(self, tokens: Sequence[Token]) -> list[Token]:
        """Returns the tokens whose meaning is now certain.

        What may be part of a tag comes with a later call.
        """
        self._held += tokens
        self._text += "".join(token.text for token in tokens)
        return self._release(is_final=False)

    def finish(self) -> list[Token]:
        """Returns what was held back. An unfinished tag is text."""
        return self._release(is_final=True)

    def _release(self, is_final: bool) -> list[Token]:
        layout = self._layout(is_final)
        released = []
        for index, token in enumerate(self._held):
            start = self._released
            end = self._released + len(token.text)
            if end > layout.settled:
                break
            thought = self._text[max(start, layout.reasoning_start) : min(end, layout.reasoning_end)]
            answer = self._text[max(self._answered, layout.answer_start) : end]
            has_next = index + 1 < len(self._held)
            # A token with text on both sides of the closing tag leaves its answer to the next, if one comes.
            if thought and answer and not has_next and not is_final:
                break
            if start < layout.block_end and (not answer or (thought and has_next)):
                released.append(replace(token, text=thought, reasoning=True))
            else:
                released.append(replace(token, text=thought + answer))
                self._answered = end
            self._released = end
        del self._held[: len(released)]
        return released

    def _layout(self, is_final: bool) -> Layout:
        text = self._text
        if self._prompt_closed:
            return Layout(len(text))
        opening = OPENING.match(text)
        if not opening and not is_final and OPEN.startswith(text.lstrip()):
            return Layout(settled=-1)  # not even a token without text can be placed yet
        if not opening and not self._prompt_opened:
            return Layout(len(text))

        start = _after_breaks(text, opening.end() if opening else 0)
        if (close := text.find(CLOSE, start)) >= 0:
            end = _before_breaks(text, close)
            block_end = close + len(CLOSE)
            return Layout(len(text), start, end, block_end, _after_breaks(text, block_end))
        end = len(text) if is_final else _before_breaks(text, _unfinished_close(text))
        return Layout(max(start, end), start, end, len(text) + 1, len(text) + 1)


def _after_breaks(text: str, offset: int) -> int:
    while offset < len(text) and text[offset] in LINE_BREAKS:
        offset += 1
    return offset


def _before_breaks(text: str, offset: int) -> int:
    while offset and text[offset - 1] in LINE_BREAKS:
        offset -= 1
    return offset


def _unfinished_close(text: str) -> int:
    """Returns where the text's end could be the start of a closing tag, or else its length."""
    return len(text) - max(size for size in range(len(CLOSE)) if text.endswith(CLOSE[:size]))
