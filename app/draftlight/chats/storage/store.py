"""The store holds saved chats and settings. Any thread may call it, and processes may share the file."""

import json
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from draftlight_backend.traces import Trace

from ..records import ChatRecord, Mark, Turn, new_id
from . import reading, search, writing
from .database import Database, StoreError
from .search import ChatSummary

__all__ = ["ChatGone", "ChatStore", "ChatSummary", "StoreError"]

UNDO_S = 24 * 60 * 60
_BARE = "(system IS NULL AND preset = 'null' AND number NOT IN (SELECT chat FROM unsent))"


class ChatGone(StoreError):
    pass


class ChatStore:
    def __init__(self, path: Path | None) -> None:
        """With no path, the store lives in memory."""
        self._database = Database(path)
        self._saving = threading.Lock()
        self._unsaved: dict[str, dict[str, Turn]] = {}  # by chat, the turns whose last save failed
        self._withdrawn: dict[str, list[Turn]] = {}  # by chat, the turns that its next save removes
        self.purge()

    def close(self) -> None:
        self._database.close()

    def save(self, chat: ChatRecord, turn: Turn | None = None) -> None:
        """A stored turn's message and attachments are fixed, and its tokens and rounds only grow."""
        with self._saving:
            behind = self._unsaved.get(chat.id, {})
            unsaved = {turn_id: each for turn_id, each in behind.items() if turn_id in chat.turns}
            if turn and turn.id in chat.turns:
                unsaved[turn.id] = turn
            self._unsaved[chat.id] = unsaved
            with self._database.writing() as db:
                if not _was_purged(db, chat.id):
                    for each in self._withdrawn.get(chat.id, []):
                        writing.remove_turn(db, chat, each)
                    _write(db, chat, list(unsaved.values()))
            del self._unsaved[chat.id]
            self._withdrawn.pop(chat.id, None)

    def withdraw(self, chat_id: str, turn: Turn) -> None:
        """Has the chat's next save remove this turn."""
        with self._saving:
            self._withdrawn.setdefault(chat_id, []).append(turn)

    def add_whole(self, chat: ChatRecord) -> ChatRecord:
        with self._database.writing() as db:
            if _is_taken(db, chat.id) or any(writing.has_turn(db, each) for each in chat.turns):
                chat = _with_fresh_ids(chat)
            number = writing.write_chat(db, chat, chat.leaf)
            for turn in chat.turns.values():
                writing.write_turn(db, number, turn)
        return chat

    def open(self, chat_id: str) -> ChatRecord:
        """Reads every branch of a chat, without its traces."""
        return self._read(chat_id, traced=False)

    def open_whole(self, chat_id: str) -> ChatRecord:
        return self._read(chat_id, traced=True)

    def outline(self, turn_id: str) -> list[Mark]:
        with self._database.reading() as db:
            return reading.read_outline(db, turn_id)

    def trace(self, turn_id: str, index: int) -> Trace | None:
        with self._database.reading() as db:
            return reading.read_trace(db, turn_id, index)

    def traces(self, turn_id: str) -> dict[int, Trace]:
        with self._database.reading() as db:
            return reading.read_traces(db, turn_id)

    def listing(self, query: str = "", limit: int = 50) -> list[ChatSummary]:
        with self._database.reading() as db:
            return search.find(db, query, limit)

    def is_taken(self, chat_id: str) -> bool:
        """Tells whether a chat has ever been stored under this id."""
        with self._database.reading() as db:
            return _is_taken(db, chat_id)

    def unstarted(self) -> list[str]:
        """Gives the ids of the chats that have only an unsent message or settings, newest first."""
        with self._database.reading() as db:
            rows = db.execute(
                f"""SELECT id FROM chats WHERE deleted IS NULL AND {search.UNSTARTED} AND NOT {_BARE}
                ORDER BY updated DESC"""
            )
            return [chat_id for (chat_id,) in rows]

    def chats_answered_by(self, model: str) -> list[str]:
        """Gives their ids, newest first."""
        with self._database.reading() as db:
            rows = db.execute(
                """SELECT id FROM chats WHERE deleted IS NULL AND number IN
                (SELECT chat FROM turns JOIN replies ON turn = turns.number WHERE model = ?)
                ORDER BY updated DESC""",
                (model,),
            )
            return [chat_id for (chat_id,) in rows]

    def deleted(self) -> list[ChatSummary]:
        """Lists the chats that can be brought back, the last deleted first, each with that time."""
        with self._database.reading() as db:
            rows = db.execute(
                "SELECT id, title, deleted FROM chats WHERE deleted >= ? ORDER BY deleted DESC",
                (time.time() - UNDO_S,),
            )
            return [search.summary(*row) for row in rows]

    def rename(self, chat_id: str, title: str) -> None:
        with self._database.writing() as db:
            if found := db.execute("SELECT number FROM chats WHERE id = ?", (chat_id,)).fetchone():
                db.execute("UPDATE chats SET title = ? WHERE id = ?", (title, chat_id))
                search.set_title(db, found[0], title)

    def delete(self, chat_id: str) -> None:
        with self._database.writing() as db:
            db.execute(
                "UPDATE chats SET deleted = ? WHERE id = ? AND deleted IS NULL", (time.time(), chat_id)
            )

    def undelete(self, chat_id: str) -> None:
        with self._database.writing() as db:
            if _was_purged(db, chat_id):
                raise StoreError("That chat was deleted over a day ago, and cannot be brought back.")
            db.execute("UPDATE chats SET deleted = NULL WHERE id = ?", (chat_id,))

    def settings(self) -> dict[str, Any]:
        with self._database.reading() as db:
            return {name: json.loads(value) for name, value in db.execute("SELECT name, value FROM settings")}

    def save_settings(self, values: dict[str, Any]) -> None:
        rows = [(name, json.dumps(value)) for name, value in values.items()]
        with self._database.writing() as db:
            db.executemany("REPLACE INTO settings (name, value) VALUES (?, ?)", rows)

    def _read(self, chat_id: str, traced: bool) -> ChatRecord:
        with self._database.reading() as db:
            chat = reading.read_chat(db, chat_id, traced)
        if chat is None:
            raise ChatGone("That chat was deleted, or was never saved.")
        return chat

    def purge(self) -> None:
        """Erases the chats that were deleted over a day ago. If the disk refuses, the next call tries."""
        overdue = "FROM chats WHERE deleted < ?"
        cutoff = (time.time() - UNDO_S,)
        with suppress(StoreError):
            with self._database.reading() as db:
                if not db.execute(f"SELECT 1 {overdue}", cutoff).fetchone():
                    return
            with self._database.writing() as db:
                search.forget(db, [number for (number,) in db.execute(f"SELECT number {overdue}", cutoff)])
                # The id stays, or a window that still has the chat open would save it again.
                db.execute(f"INSERT INTO purged SELECT id {overdue}", cutoff)
                db.execute(f"DELETE {overdue}", cutoff)


def _write(db: Connection, chat: ChatRecord, turns: list[Turn]) -> None:
    """Writes the turns with any ancestors that are missing, so that the stored tree is always whole."""
    leaf = chat.leaf
    number = writing.write_chat(db, chat, leaf)
    for turn in turns:
        for each in [*writing.unstored_branch(db, chat, turn.parent), turn]:
            writing.write_turn(db, number, each)
    for each in writing.unstored_branch(db, chat, leaf):
        writing.write_turn(db, number, each)


def _is_taken(db: Connection, chat_id: str) -> bool:
    known = db.execute("SELECT 1 FROM chats WHERE id = ?", (chat_id,)).fetchone()
    return bool(known) or _was_purged(db, chat_id)


def _was_purged(db: Connection, chat_id: str) -> bool:
    return db.execute("SELECT 1 FROM purged WHERE id = ?", (chat_id,)).fetchone() is not None


def _with_fresh_ids(chat: ChatRecord) -> ChatRecord:
    fresh = {turn_id: new_id() for turn_id in chat.turns}
    turns = {
        fresh[turn.id]: replace(
            turn,
            id=fresh[turn.id],
            parent=turn.parent and fresh[turn.parent],
            tokens=turn.tokens[:],
            rounds=turn.rounds[:],
            notices=turn.notices[:],
        )
        for turn in chat.turns.values()
    }
    chosen = frozenset(fresh[turn_id] for turn_id in chat.chosen & fresh.keys())
    return replace(chat, id=new_id(), leaf=chat.leaf and fresh[chat.leaf], turns=turns, chosen=chosen)
