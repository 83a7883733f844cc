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
            return self._with_header(Layout(len(text)), is_final)

        start = _after_breaks(text, opening.end() if opening else 0)
        if opening and tags.opening.startswith(text.lstrip()):
            start = len(text)  # the reply ended within the label
        if (close := text.find(tags.close, start)) >= 0:
            end = _before_breaks(text, close)
            block_end = close + len(tags.close)
            return self._with_header(
                Layout(len(text), start, end, block_end, _after_breaks(text, block_end)), is_final
            )
        unfinished = _unfinished_tag(text, tags.close)
        # A tag of several control tokens can be cut between them, and what came of it is no text.
        is_text = is_final and not (tags.headers and ">" in text[unfinished:])
        end = len(text) if is_text else _before_breaks(text, unfinished)
        return Layout(len(text) if is_final else max(start, end), start, end, len(text) + 1, len(text) + 1)

    def _with_header(self, layout: Layout, is_final: bool) -> Layout:
        """An answer's header belongs to the block before it. A call's stays in the answer, for its reader."""
        headers = self._tags.headers
        start = layout.block_end
        rest = self._text[start : start + max(map(len, headers), default=0)]
        header = next(filter(rest.startswith, headers), None)
        if header is None and headers and any(each.startswith(rest) for each in (*headers, self._tags.open)):
            if not is_final:
                return layout._replace(settled=start)
            header = rest  # the reply ended within it
        end = start + len(header or "")
        return layout._replace(block_end=end, answer_start=end) if header else layout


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
