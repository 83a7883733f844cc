"""This holds the chat as a draft with another vocabulary reads it: in its own template and tokens."""

import contextlib
from typing import NamedTuple

from draftlight_models.errors import DraftlightError
from draftlight_models.text.template import ChatTemplate

from .interface import ChatView
from .spelling import LOOK_BACK, Speller

OPEN_TOKENS = 8  # this many of the last tokens are spelt again as the text grows, since they may merge
OPENING_TOKENS = 20  # a template that starts the reasoning does so within the prompt's last tokens
# How a run of white space is split depends on what follows it, which is usually a word.
A_WORD = b"A"


class Language(NamedTuple):
    """This is how one model reads and writes."""

    speller: Speller
    template: ChatTemplate


Languages = tuple[Language, Language]  # the target's and the draft's, where their vocabularies differ


class RetokenizedChat:
    def __init__(self, target: Language, draft: Language, tokens: list[int], chat: ChatView) -> None:
        self._target = target.speller
        self._draft = draft.speller
        self._settled, self._open_text = _opening(target, draft, tokens[: chat.reply_start], chat)
        self._before = self._draft.text(self._settled[-LOOK_BACK:])
        self._num_read = chat.reply_start
        self._open = self._spell_open_text()

    def follow(self, tokens: list[int]) -> list[int]:
        """Takes the target's tokens, which only grow, and gives the draft's."""
        if len(tokens) > self._num_read:
            self._open_text += self._target.text(tokens[self._num_read :])
            self._num_read = len(tokens)
            self._open = self._spell_open_text()
            self.settle(len(self._settled) + len(self._open) - OPEN_TOKENS)
        return self._settled + self._open

    def settle(self, length: int) -> None:
        """From now on the draft's first `length` tokens stay as they are spelt."""
        settled = self._open[: max(length - len(self._settled), 0)]
        self._open = self._open[len(settled) :]
        self._settled += settled
        self._before = (self._before + self._draft.text(settled))[-LOOK_BACK:]
        self._open_text = self._draft.text(self._open)

    @property
    def ends_in_white_space(self) -> bool:
        """If so, the draft's last token may be only the start of one, as a line break is before an indent."""
        return bool(self._open) and self._draft.bytes_of[self._open[-1]].isspace()

    def _spell_open_text(self) -> list[int]:
        if self._open_text.endswith(b"\n"):
            *tokens, last = self._draft.tokens(self._before, self._open_text + A_WORD) or [0]
            if self._draft.bytes_of[last] == A_WORD:
                return tokens
        return self._draft.tokens(self._before, self._open_text)


def _opening(target: Language, draft: Language, prompt: list[int], chat: ChatView) -> tuple[list[int], bytes]:
    """Gives the draft's prompt, and any text that it must read as the reply's start."""
    if chat.messages:
        thinking = chat.thinking if target.template.reasoning_tags else False
        with contextlib.suppress(DraftlightError):  # its template may refuse what the target's takes
            ids = draft.template.prompt_ids(
                chat.messages, thinking if draft.template.can_switch_thinking else None, chat.tools
            )
            ids = [token for token in ids if token < len(draft.speller.bytes_of)]
            opened = _open_reasoning(target, prompt)
            return ids, b"" if _open_reasoning(draft, ids) else opened
    return draft.template.raw_ids(""), target.speller.text(prompt)


def _open_reasoning(language: Language, prompt: list[int]) -> bytes:
    """Gives the prompt's end from the tag on, if the template has begun the reasoning."""
    tags = language.template.reasoning_tags
    ending = language.speller.text(prompt[-OPENING_TOKENS:]).decode(errors="ignore")
    return ending[ending.rindex(tags.open) :].encode() if tags and tags.are_open_after(ending) else b""
