"""This ends a stream of tokens at the earliest stop string, and lets nothing of one through."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from draftlight_backend.events import Token


class StopStrings:
    def __init__(self, stop: Sequence[str], controls: Mapping[str, int]) -> None:
        """A control token has no text, but it matches its name if a stop string holds that name."""
        self.found: str | None = None
        self._stop = stop
        self._names = {token: name for name, token in controls.items() if any(name in each for each in stop)}
        self._held: list[Token] = []

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def push(self, token: Token) -> list[Token]:
        """Returns the tokens whose text is now final.

        Taking one at a time makes the cut the same for any k.
        """
        if self.stopped:
            return []
        self._held.append(token)
        held = self._held_text()
        undecided = self._earliest_unfinished_stop(held)
        match = self._earliest_stop(held)
        # A longer stop string that began earlier may yet complete.
        if match is not None and match <= undecided:
            return self.finish()
        released = []
        while self._held and len(self._spelt(self._held[0])) <= undecided:
            undecided -= len(self._spelt(self._held[0]))
            released.append(self._held.pop(0))
        # A token without text may be the start of a stop string's first character.
        while released and self._stop and not self._spelt(released[-1]):
            self._held.insert(0, released.pop())
        return released

    def finish(self) -> list[Token]:
        """Returns what was held back, up to any stop string."""
        text = self._held_text()
        room = self._earliest_stop(text)
        held = self._held
        self._held = []
        if room is None:
            return held
        self.found = next(stop for stop in self._stop if text.startswith(stop, room))
        released = []
        for token in held:
            if room > 0:
                released.append(replace(token, text=token.text[:room]))
                room -= len(self._spelt(token))
        return released

    def _spelt(self, token: Token) -> str:
        return token.text or self._names.get(token.id, "")

    def _held_text(self) -> str:
        return "".join(map(self._spelt, self._held))

    def _earliest_stop(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self._stop if stop in text), default=None)

    def _earliest_unfinished_stop(self, text: str) -> int:
        for start in range(len(text)):
            if any(len(stop) > len(text) - start and stop.startswith(text[start:]) for stop in self._stop):
                return start
        return len(text)
