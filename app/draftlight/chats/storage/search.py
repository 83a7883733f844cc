"""This is the search index.

Text is kept in short passages, so that a growing reply rewrites only its last one.
"""

import re
import string
import unicodedata
from bisect import bisect_left
from sqlite3 import Connection
from typing import NamedTuple

CHAT_BITS = 28  # a passage's id is its chat's number, then this many bits that count from the title's 0
PASSAGE_CHARS = 1000
OVERLAP_CHARS = 120  # so that a word cut by one passage's end is whole in the next
MAX_QUERY_WORDS = 32
SNIPPET_BEFORE = 30
SNIPPET_CHARS = 120

# Scripts written without spaces (Thai to Khmer, Hangul, kana, Han) have a term for each character.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u2e80-\ud7ff\uf900-\ufaff\U00020000-\U0003ffff"
_TERM = re.compile(rf"[^\W_{_UNSPACED}]+|[^\s\x00-\x1f\x7f\ud800-\udfff]")
# SQLite drops ASCII punctuation, or reads it as syntax. Its full-width twins are letters to it.
_WIDENED = {ord(mark): ord(mark) + 0xFEE0 for mark in string.punctuation}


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
    start = 0
    while len(text) - start > PASSAGE_CHARS:
        end = start + PASSAGE_CHARS
        _put(db, passage, text[start:end])
        passage = _next_passage(db, chat)
        start = max(text.find(" ", end - 2 * OVERLAP_CHARS, end - OVERLAP_CHARS), 0) or end - OVERLAP_CHARS
    _put(db, passage, text[start:])
    return passage


def forget(db: Connection, chats: list[int]) -> None:
    db.executemany("DELETE FROM passages WHERE id BETWEEN ? AND ?", map(_span, chats))
    db.execute("INSERT INTO search (search) VALUES ('optimize')")  # until then the index keeps the words


def find(db: Connection, query: str, limit: int) -> list[ChatSummary]:
    """Finds the chats in which every word of the query starts a word, newest first."""
    words = [word for word in dict.fromkeys(query.split()) if _terms(word)][:MAX_QUERY_WORDS]
    if not words:
        newest = db.execute(
            """SELECT id, title, updated, '' FROM chats WHERE deleted IS NULL
            ORDER BY updated DESC, number DESC LIMIT ?""",
            (limit,),
        )
        return [ChatSummary(*row) for row in newest]
    also = f" AND +number IN (SELECT rowid >> {CHAT_BITS} FROM search WHERE search MATCH ?)"
    # CROSS JOIN makes SQLite start from the matches, so that a rare word does not walk every chat.
    rows = db.execute(
        f"""SELECT id, title, updated, passage FROM (
            SELECT rowid >> {CHAT_BITS} AS chat, max(rowid) AS passage FROM search WHERE search MATCH ?
            GROUP BY chat
        ) CROSS JOIN chats ON number = chat WHERE deleted IS NULL {also * (len(words) - 1)}
        ORDER BY updated DESC, number DESC LIMIT ?""",
        (*(f'"{_terms(word)}"*' for word in words), limit),
    ).fetchall()
    return [
        ChatSummary(chat_id, title, updated, _snippet(db, passage, words[0]))
        for chat_id, title, updated, passage in rows
    ]


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("İ", "i").casefold()


def _terms(text: str) -> str:
    return " ".join(_TERM.findall(_fold(text))).translate(_WIDENED)


def _span(chat: int) -> tuple[int, int]:
    return chat << CHAT_BITS, ((chat + 1) << CHAT_BITS) - 1


def _next_passage(db: Connection, chat: int) -> int:
    (last,) = db.execute("SELECT max(id) FROM passages WHERE id BETWEEN ? AND ?", _span(chat)).fetchone()
    return int(last) + 1


def _put(db: Connection, passage: int, text: str) -> None:
    db.execute("DELETE FROM passages WHERE id = ?", (passage,))
    db.execute("INSERT INTO passages VALUES (?, ?, ?)", (passage, text, _terms(text)))


def _snippet(db: Connection, passage: int, word: str) -> str:
    (text,) = db.execute("SELECT text FROM passages WHERE id = ?", (passage,)).fetchone()
    text = " ".join(text.split())
    terms = _TERM.findall(_fold(word))
    pattern = " ?".join(map(re.escape, terms))
    folded = _fold(text)
    match = re.search(rf"(?<!\w){pattern}", folded) or re.search(pattern, folded)
    at = match.start() if match else 0
    if len(folded) != len(text):  # folding spells some characters out, as ß with ss
        at = bisect_left(range(len(text)), at, key=lambda length: len(_fold(text[:length])))
    start = max(at - SNIPPET_BEFORE, 0)
    end = start + SNIPPET_CHARS
    return "…" * (start > 0) + text[start:end].strip() + "…" * (end < len(text))
