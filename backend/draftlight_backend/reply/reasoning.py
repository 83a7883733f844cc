"""This tells a streamed reply's reasoning, between tags at its start, from its answer."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from draftlight_backend.events import Token
from draftlight_models.text.markers import THINK, ReasoningTags

LINE_BREAKS = "\r\n"


class Layout(NamedTuple):
    """These are offsets into a reply's text."""

    settled: int  # no later text can change the meaning of what lies before this
    reasoning_start: int = 0
    reasoning_end: int = 0
    block_end: int = 0  # just after the closing tag
    answer_start: int = 0


class ReasoningSplitter:
    """Gives back every token once and in order, marked, and without the tags and their line breaks."""

    def __init__(self, prompt_tail: str, tags: ReasoningTags = THINK, so_far: str = "") -> None:
        """`so_far` is the text of a reply that is being continued, with its tags."""
        self._tags = tags
        self._opening = re.compile(rf"\s*{re.escape(tags.open)}({re.escape(tags.label)})?")
        self._prompt_opened = tags.are_open_after(prompt_tail)
        self._prompt_closed = tags.are_closed_after(prompt_tail)
        self._text = so_far
        self._held: list[Token] = []
        self._released = len(so_far)  # characters in the tokens given back
        self._answered = len(so_far)  # where the answer's text given back ends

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
        tags = self._tags
        opening = self._opening.match(text)
        if not is_final and tags.opening[:-1].startswith(text.lstrip()):
            return Layout(settled=-1)  # not even a token without text can be placed yet
        if not opening and not self._prompt_opened:
            return Layout(len(text))

        start = _after_breaks(text, opening.end() if opening else 0)
        if opening and tags.opening.startswith(text.lstrip()):
            start = len(text)  # the reply ended within the label
        if (close := text.find(tags.close, start)) >= 0:
            end = _before_breaks(text, close)
            block_end = close + len(tags.close)
            return Layout(len(text), start, end, block_end, _after_breaks(text, block_end))
        end = len(text) if is_final else _before_breaks(text, _unfinished_tag(text, tags.close))
        return Layout(max(start, end), start, end, len(text) + 1, len(text) + 1)


def _after_breaks(text: str, offset: int) -> int:
    while offset < len(text) and text[offset] in LINE_BREAKS:
        offset += 1
    return offset


def _before_breaks(text: str, offset: int) -> int:
    while offset and text[offset - 1] in LINE_BREAKS:
        offset -= 1
    return offset


def _unfinished_tag(text: str, tag: str) -> int:
    """Returns where the text's end could be the start of the tag, or else its length."""
    return len(text) - max(size for size in range(len(tag)) if text.endswith(tag[:size]))
