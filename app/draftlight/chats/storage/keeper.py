"""The keeper saves chats while they stream, and tries again for as long as the disk refuses."""

import contextlib
import threading
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from draftlight_backend.events import Token
from draftlight_backend.traces import Trace

from ..records import ChatRecord, Mark, Turn
from .store import ChatStore, ChatSummary, StoreError

SAVE_EVERY_S = 0.25  # leaves a slow disk time to have all but the last second
SAVES_BETWEEN_PURGES = 240  # a minute's worth, since the app may stay open for weeks


class Keeper:
    def __init__(self, path: Path | None) -> None:
        """With no path, or one that cannot be opened, chats last until the app exits."""
        self.changes = 0  # counts what may have changed the list of chats
        self._unopened = self._unsaved = ""
        try:
            self.store = ChatStore(path)
        except StoreError as error:
            self.store = ChatStore(None)
            self._unopened = f"{error} New chats last only until the app exits."
        self._waiting: dict[tuple[ChatRecord, Turn | None], None] = {}
        self._settings: dict[str, Any] = {}
        self._marks: WeakKeyDictionary[Turn, list[Mark]] = WeakKeyDictionary()
        self._saving = threading.RLock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_saving, name="draftlight-saving", daemon=True).start()

    @property
    def problem(self) -> str:
        return self._unopened or self._unsaved

    def save(self, record: ChatRecord, turn: Turn | None = None) -> None:
        self.save_soon(record, turn)
        self.flush()
        self.changes += 1

    def save_soon(self, record: ChatRecord, turn: Turn | None = None) -> None:
        self._waiting[record, turn] = None

    def withdraw(self, record: ChatRecord, turn: Turn) -> None:
        self.store.withdraw(record.id, turn)
        self.save(record)

    def settings(self) -> dict[str, Any]:
        try:
            return self.store.settings()
        except StoreError as error:
            self._unopened = f"Your settings are back at their defaults. {error}"
            return {}

    def save_settings(self, values: Mapping[str, Any]) -> None:
        with self._saving:
            self._settings |= values

    def flush(self) -> None:
        with self._saving:
            problem = ""
            try:
                if self._settings:
                    self.store.save_settings(self._settings)
                self._settings = {}
            except StoreError as error:
                problem = f"Your settings are not being saved. {error} Draftlight keeps trying."
            for key in list(self._waiting):
                del self._waiting[key]  # first, so that what arrives meanwhile waits for the next time
                try:
                    self._write(*key)
                except StoreError as error:
                    self._waiting[key] = None
                    problem = (
                        f"A chat is not being saved. {error} Draftlight keeps trying; an export still works."
                    )
            self.changes += problem != self._unsaved
            self._unsaved = problem

    def losses(self) -> str:
        """Says what quitting now would lose."""
        titles = ", ".join(f"“{record.title or 'New chat'}”" for record in self._refused().values())
        return f"The disk did not take the latest changes to {titles}." if titles else ""

    def unsaved(self, chat_id: str) -> ChatRecord | None:
        return self._behind().get(chat_id)

    def unstarted(self) -> list[str]:
        """Gives the ids of the chats that may have only an unsent message or a system prompt."""
        waiting = [record.id for record in self._behind().values() if not record.turns]
        with contextlib.suppress(StoreError):  # a new chat must open all the same
            return waiting + self.store.unstarted()
        return waiting

    def listing(self, query: str, limit: int) -> list[ChatSummary]:
        """Chats that the disk refuses come first, so that they can be opened and exported."""
        refused = {
            record.id: ChatSummary(record.id, record.title, record.updated, "Not saved")
            for record in self._refused().values()
            if record.turns and query.strip().casefold() in record.title.casefold()
        }
        stored = [chat for chat in self.store.listing(query, limit) if chat.id not in refused]
        return [*refused.values(), *stored][:limit]

    def delete(self, chat_id: str) -> None:
        if chat_id in self._refused():  # the next try would bring it back
            raise StoreError("This chat can be deleted once the disk takes changes again.")
        self.store.delete(chat_id)
        self.changes += 1

    def trace(self, turn: Turn, index: int) -> Trace | None:
        return turn.tokens[index].trace or self.store.trace(turn.id, index)

    def traced_tokens(self, turn: Turn) -> list[Token]:
        tokens = turn.tokens[:]  # first, since a save drops the traces that it has stored
        stored = self.store.traces(turn.id)
        return [replace(token, trace=token.trace or stored.get(at)) for at, token in enumerate(tokens)]

    def with_traces(self, record: ChatRecord) -> tuple[ChatRecord, str]:
        """Gives the chat with its traces, and says which could not be read. It works on a full disk too."""
        stored: dict[str, Turn] = {}
        loss = ""
        try:
            if self.store.is_taken(record.id):
                stored = self.store.open_whole(record.id).turns
        except StoreError as error:
            loss = f"The traces are left out. {error}"
        turns = {}
        for turn in list(record.turns.values()):
            saved = stored.get(turn.id, turn)
            lost = [notice for notice in saved.notices if notice not in turn.notices]
            if lost:
                loss = "Some traces were damaged in the saved chats, and are left out. Each reply says so."
            tokens = saved.tokens + turn.tokens[len(saved.tokens) :]
            turns[turn.id] = replace(turn, tokens=tokens, notices=turn.notices + lost)
        return replace(record, turns=turns), loss

    def marks(self, turn: Turn) -> list[Mark]:
        """Gives a mark for each of the turn's tokens so far."""
        marks = list(self._marks.get(turn, []))
        if traces := [token.trace for token in turn.tokens[len(marks) :]]:
            stored = []
            with contextlib.suppress(StoreError):  # the text is worth showing without them
                stored = [] if all(traces) else self.store.outline(turn.id)[len(marks) :]
            for trace, mark in zip(traces, chain(stored, repeat(Mark())), strict=False):
                marks.append(Mark.of(trace) if trace else mark)
            self._marks[turn] = marks
        return marks

    def close(self) -> None:
        self._closed.set()
        self.flush()

    def _behind(self) -> dict[str, ChatRecord]:
        with self._saving:  # or one that is being tried would be missed
            return {record.id: record for record, _ in list(self._waiting)}

    def _refused(self) -> dict[str, ChatRecord]:
        return self._behind() if self._unsaved else {}

    def _write(self, record: ChatRecord, turn: Turn | None) -> None:
        whole = len(turn.tokens) if turn and turn.ending else 0
        self.store.save(record, turn)
        if turn and whole:  # traces are bulky, and the store has them now
            turn.tokens[:whole] = [replace(token, trace=None) for token in turn.tokens[:whole]]

    def _keep_saving(self) -> None:
        saves = 0
        while not self._closed.wait(SAVE_EVERY_S):
            self.flush()
            saves += 1
            if saves % SAVES_BETWEEN_PURGES == 0:
                self.store.purge()
