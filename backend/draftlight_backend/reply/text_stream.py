"""This streams token ids as text. It gives only whole characters, and nothing of a stop string."""

import codecs
from collections.abc import Sequence
from dataclasses import replace

from draftlight_backend.events import Logprob, Origin, Token
from draftlight_backend.traces import Trace
from draftlight_models.text.tokenizer import Tokenizer


class TextStream:
    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), *, starts_text: bool = True) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stop = stop
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._space_to_strip = starts_text and tokenizer.strips_leading_space
        self._held: list[Token] = []

    def resume(self, tokens: Sequence[int]) -> str:
        """Reads tokens that were shown before, so that a character which they left unfinished comes whole."""
        text = self._utf8.decode(b"".join(map(self._tokenizer.token_bytes, tokens)))
        self._space_to_strip &= not text
        return text

    def push(
        self, token: int, origin: Origin, logprobs: tuple[Logprob, ...] = (), trace: Trace | None = None
    ) -> list[Token]:
        """Returns the tokens whose text is now final.

        Taking one at a time makes the cut the same for any k.
        """
        text = self._utf8.decode(self._tokenizer.token_bytes(token))
        if text and self._space_to_strip:
            text = text.removeprefix(" ")
            self._space_to_strip = False
        self._held.append(Token(token, text, origin, logprobs, trace))

        held = self._held_text()
        undecided = self._earliest_unfinished_stop(held)
        match = self._earliest_stop(held)
        # A longer stop string that began earlier may yet complete.
        if match is not None and match <= undecided:
            return self.finish()
        released = []
        while self._held and len(self._held[0].text) <= undecided:
            undecided -= len(self._held[0].text)
            released.append(self._held.pop(0))
        # A token without text may be the start of a stop string's first character.
        while released and self._stop and not released[-1].text:
            self._held.insert(0, released.pop())
        return released

    def finish(self) -> list[Token]:
        """Returns what was held back, up to any stop string. An unfinished character's bytes are dropped."""
        room = self._earliest_stop(self._held_text())
        held = self._held
        self._held = []
        if room is None:
            return held
        self.stopped = True
        released = []
        for token in held:
            if room > 0:
                released.append(replace(token, text=token.text[:room]))
                room -= len(token.text)
        return released

    def _held_text(self) -> str:
        return "".join(token.text for token in self._held)

    def _earliest_stop(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self._stop if stop in text), default=None)

    def _earliest_unfinished_stop(self, text: str) -> int:
        for start in range(len(text)):
            if any(len(stop) > len(text) - start and stop.startswith(text[start:]) for stop in self._stop):
                return start
        return len(text)
