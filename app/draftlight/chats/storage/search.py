"""This is the search index.

Text is kept in short passages, so that a growing reply rewrites only its last one.
"""

import math
from collections.abc import Iterator
from sqlite3 import Connection
from typing import NamedTuple

from ..matching import QueryPart, query_parts, search_terms

CHAT_BITS = 28  # a passage's id is its chat's number, then this many bits that count from the title's 0
PASSAGE_CHARS = 1000
OVERLAP_CHARS = 120  # so that a word or phrase cut by one passage's end is whole in the next
SNIPPET_BEFORE = 30
SNIPPET_CHARS = 120
# Such a chat is stored only for its unsent message or its system prompt.
UNSTARTED = "(title = '' AND NOT EXISTS (SELECT 1 FROM turns WHERE turns.chat = chats.number))"


class ChatSummary(NamedTuple):
    id: str
    title: str
    updated: float
    snippet: str


def set_title(db: Connection, chat: int, title: str) -> None:
    _put(db, chat << CHAT_BITS, title)


def add_text(db: Connection, chat: int, text: str, after: int | None = None) -> int:
    """Indexes a text, or the continuation of the passage `after`. Returns the passage that it ends in."""
    if after is None:
        passage = _next_passage(db, chat)
    else:
        passage = after
        text = db.execute("SELECT text FROM passages WHERE id = ?", (after,)).fetchone()[0] + text
    for number, piece in enumerate(_pieces(text)):
        if number:
            passage = _next_passage(db, chat)
        _put(db, passage, piece)
    return passage


def forget(db: Connection, chats: list[int]) -> None:
    db.executemany("DELETE FROM passages WHERE id BETWEEN ? AND ?", map(_span, chats))
    db.execute("INSERT INTO search (search) VALUES ('optimize')")  # until then the index keeps the words


def find(db: Connection, query: str, limit: int) -> list[ChatSummary]:
    """Finds the chats in which every part of the query is found, newest first."""
    if not (parts := query_parts(query)):
        newest = db.execute(
            f"""SELECT id, title, updated FROM chats WHERE deleted IS NULL AND NOT {UNSTARTED}
            ORDER BY updated DESC, number DESC LIMIT ?""",
            (limit,),
        )
        return [summary(*row) for row in newest]
    also = f" AND +number IN (SELECT rowid >> {CHAT_BITS} FROM search WHERE search MATCH ?)"
    # CROSS JOIN makes SQLite start from the matches, so that a rare word does not walk every chat.
    rows = db.execute(
        f"""SELECT id, title, updated, passage FROM (
            SELECT rowid >> {CHAT_BITS} AS chat, max(rowid) AS passage FROM search WHERE search MATCH ?
            GROUP BY chat
        ) CROSS JOIN chats ON number = chat WHERE deleted IS NULL {also * (len(parts) - 1)}
        ORDER BY updated DESC, number DESC LIMIT ?""",
        (*(f'"{search_terms(part.text)}"' + "*" * (not part.is_whole) for part in parts), limit),
    ).fetchall()
    return [
        summary(chat_id, title, updated, _snippet(db, passage, parts[0]))
        for chat_id, title, updated, passage in rows
    ]


def summary(chat_id: str, title: str, updated: float, snippet: str = "") -> ChatSummary:
    if not (isinstance(chat_id, str) and isinstance(title, str) and math.isfinite(updated)):
        raise ValueError("a chat's row is damaged")
    return ChatSummary(chat_id, title, updated, snippet)


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > PASSAGE_CHARS:
        end = start + PASSAGE_CHARS
        yield text[start:end]
        start = max(text.find(" ", end - 2 * OVERLAP_CHARS, end - OVERLAP_CHARS), 0) or end - OVERLAP_CHARS
    yield text[start:]


def _span(chat: int) -> tuple[int, int]:
    return chat << CHAT_BITS, ((chat + 1) << CHAT_BITS) - 1


def _next_passage(db: Connection, chat: int) -> int:
    (last,) = db.execute("SELECT max(id) FROM passages WHERE id BETWEEN ? AND ?", _span(chat)).fetchone()
    return int(last) + 1


def _put(db: Connection, passage: int, text: str) -> None:
    db.execute("DELETE FROM passages WHERE id = ?", (passage,))
    db.execute("INSERT INTO passages VALUES (?, ?, ?)", (passage, text, search_terms(text)))


def _snippet(db: Connection, passage: int, part: QueryPart) -> str:
    (text,) = db.execute("SELECT text FROM passages WHERE id = ?", (passage,)).fetchone()
    text = " ".join(text.split())
    at, _ = part.span_in(text) or (0, 0)
    start = max(at - SNIPPET_BEFORE, 0)
    end = start + SNIPPET_CHARS
    return "…" * (start > 0) + text[start:end].strip() + "…" * (end < len(text))
