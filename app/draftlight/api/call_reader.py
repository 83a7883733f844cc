"""This takes the tool calls out of an answer as it streams. What is no well-formed call stays text."""

import contextlib
import math
from typing import NamedTuple

from draftlight_backend.structure import BadSchema, Structure, checked_json
from draftlight_models.text.calls.interface import CallFormat

LONG_CALL = 200  # characters; a shorter call comes whole, unless it is required
REREAD_SHARE = 64  # a call is read again once it has grown by this part, so that time grows with its length


class CallPiece(NamedTuple):
    number: int  # of the call, within the reply
    name: str | None  # only in a call's first piece
    arguments: str  # the pieces of one call join to JSON


Part = str | CallPiece


class CallReader:
    def __init__(self, calls: CallFormat, structure: Structure, is_streamed: bool = False) -> None:
        self.num_calls = 0
        self._format = calls
        self._tools = {tool.name: tool for tool in structure.callable}
        # The grammar holds every call, so one that is given out as it grows can only be cut short.
        self._least_growing = 0 if structure.must_call else LONG_CALL if is_streamed else math.inf
        self._pending = ""
        self._follows_call = False
        self._has_text = False
        self._num_sent: list[int] = []  # characters of the arguments of each call in the pending body
        self._num_read = 0  # characters of that body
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
            self._searched = self._num_read = 0
            self._num_sent = []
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
        # A closer may also stand within a string, so each is tried in turn.
        ending = closer or opener
        while (end := self._pending.find(ending, max(start, self._searched))) >= 0:
            self._searched = end + len(ending)
            if calls := self._whole(self._pending[start:end]):
                return self._news(calls), end + len(closer)
        length = len(self._pending) - start
        if is_final:  # small models often end their turn without the closer
            pieces = self._news(self._whole(self._pending[start:]) or self._begun(self._pending[start:]))
            return pieces, len(self._pending) if self._num_sent else None
        if length - self._num_read <= length // REREAD_SHARE:
            return [], None
        self._num_read = length
        return self._news(self._begun(self._pending[start:])), None

    def _whole(self, body: str) -> list[tuple[str, str]]:
        """A call that has begun to go out must keep its spelling."""
        try:
            read = self._format.read(body, self._tools)
            calls = [(call.name, checked_json(call.arguments, "The call")) for call in read]
        except (ValueError, RecursionError, BadSchema):
            return []
        return self._begun(body) if self._num_sent else calls

    def _begun(self, body: str) -> list[tuple[str, str]]:
        if self._num_sent or len(body) >= self._least_growing:
            with contextlib.suppress(ValueError, RecursionError):
                return list(self._format.read_begun(body, self._tools))
        return []

    def _news(self, calls: list[tuple[str, str]]) -> list[CallPiece]:
        pieces = []
        for index, (name, arguments) in enumerate(calls):
            if index == len(self._num_sent):
                pieces.append(CallPiece(self.num_calls, name, ""))
                self.num_calls += 1
                self._num_sent.append(0)
            if new := arguments[self._num_sent[index] :]:
                pieces.append(CallPiece(self.num_calls - 1, None, new))
                self._num_sent[index] = len(arguments)
        return pieces
