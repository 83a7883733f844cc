"""This takes the tool calls out of an answer as it streams. What is no well-formed call stays text."""

import contextlib
from typing import NamedTuple

from draftlight_backend.structure import BadSchema, Structure, checked_json
from draftlight_models.text.calls.interface import CallFormat


class CallPiece(NamedTuple):
    number: int  # of the call, within the reply
    name: str | None  # only in a call's first piece
    arguments: str  # the pieces of one call join to JSON


Part = str | CallPiece


class CallReader:
    def __init__(self, calls: CallFormat, structure: Structure) -> None:
        self.num_calls = 0
        self._format = calls
        self._tools = {tool.name: tool for tool in structure.callable}
        # A call that the grammar holds cannot turn out malformed, so it is given out as it grows.
        self._is_held = structure.must_call
        self._pending = ""
        self._follows_call = False
        self._has_text = False
        self._num_sent: int | None = None  # characters of the arguments of a call that is still growing
        self._searched = 0  # no closer before this place ends the pending call

    def push(self, text: str) -> list[Part]:
        self._pending += text
        return self._read(is_final=False)

    def finish(self) -> list[Part]:
        return self._read(is_final=True)

    def _read(self, is_final: bool) -> list[Part]:
        opener = self._format.opener
        parts: list[Part] = []
        if self._format.starts_reply and (
            self._has_text or not opener.startswith(self._pending[: len(opener)])
        ):
            self._has_text = True
            return self._take_text(len(self._pending))
        while found := self._first_opener():
            start, opener = found
            # White space before a call belongs to the call, unless that turns out to be text.
            parts += self._take_text(len(self._pending[:start].rstrip()))
            body_start = self._pending.index(opener) + len(opener)
            pieces, end = self._read_call(opener, body_start, is_final)
            parts += pieces
            if end is not None:
                self._pending = self._pending[end:]
                self._follows_call = True
            elif is_final:
                parts += self._take_text(len(self._pending) if self._format.starts_reply else body_start)
            else:
                return parts
            self._searched = 0
        if is_final:
            return parts + self._take_text(len(self._pending))
        starts = (each[:size] for each in self._format.openers for size in range(len(each)))
        begun = max(len(start) for start in starts if self._pending.endswith(start))
        return parts + self._take_text(len(self._pending[: len(self._pending) - begun].rstrip()))

    def _first_opener(self) -> tuple[int, str] | None:
        places = ((self._pending.find(each), each) for each in self._format.openers)
        return min((place for place in places if place[0] >= 0), default=None)

    def _take_text(self, length: int) -> list[Part]:
        text = self._pending[:length].lstrip() if self._follows_call else self._pending[:length]
        self._pending = self._pending[length:]
        self._follows_call &= not text
        return [text] if text else []

    def _read_call(self, opener: str, start: int, is_final: bool) -> tuple[list[CallPiece], int | None]:
        """Gives what is new of the call whose body starts there, and where it ends once that is known."""
        closer = self._format.closer
        if self._is_held and (begun := self._format.read_begun(self._pending[start:])):
            return self._read_growing(*begun, is_final)
        # A closer may also stand within a string, so each is tried in turn.
        ending = closer or opener
        while (end := self._pending.find(ending, max(start, self._searched))) >= 0:
            self._searched = end + len(ending)
            if pieces := self._whole(self._pending[start:end]):
                return pieces, end + len(closer)
        # Small models often end their turn without the closer.
        pieces = self._whole(self._pending[start:]) if is_final else []
        return pieces, len(self._pending) if pieces else None

    def _read_growing(self, name: str, arguments: str, is_final: bool) -> tuple[list[CallPiece], int | None]:
        pieces = []
        if self._num_sent is None:
            pieces.append(CallPiece(self.num_calls, name, ""))
            self.num_calls += 1
        if new := arguments[self._num_sent :]:
            pieces.append(CallPiece(self.num_calls - 1, None, new))
        self._num_sent = len(arguments)
        ending = "\n" + self._format.closer  # the arguments hold no line break
        if ending in self._pending:
            self._num_sent = None
            return pieces, self._pending.index(ending) + len(ending)
        return pieces, len(self._pending) if is_final else None

    def _whole(self, body: str) -> list[CallPiece]:
        calls = []
        with contextlib.suppress(ValueError, RecursionError, BadSchema):
            read = self._format.read(body, self._tools)
            calls = [(call.name, checked_json(call.arguments, "The call")) for call in read]
        pieces = []
        for name, arguments in calls:
            pieces += [CallPiece(self.num_calls, name, ""), CallPiece(self.num_calls, None, arguments)]
            self.num_calls += 1
        return pieces
