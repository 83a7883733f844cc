"""This writes records as rows. It asks the database what is stored, so a failed write leaves no gap."""

from dataclasses import asdict
from sqlite3 import Connection

from draftlight.figures import text_of
from draftlight_backend.events import Token
from draftlight_models.images import digest_of

from ..matching import searched_text
from ..records import Attachment, ChatRecord, Turn
from . import packing, search
from .packing import compact
from .unsent import write_unsent

RUN_TOKENS = 32  # the traces that are unpacked to read one


def write_chat(db: Connection, chat: ChatRecord, leaf: str | None) -> int:
    """Stores the chat's own fields, and returns its number."""
    title = chat.title
    before = db.execute("SELECT title FROM chats WHERE id = ?", (chat.id,)).fetchone()
    row = {
        "title": title,
        "system": chat.system,
        "leaf": leaf,
        "updated": chat.updated,
        "chosen": compact(sorted(chat.chosen)),
        "preset": compact(chat.preset),
        "removed": compact(sorted(chat.removed)),
        "set_aside": compact(chat.set_aside),
        "has_default": chat.has_default,
    }
    columns = ", ".join(row)
    values = ", ".join(f":{name}" for name in row)
    db.execute(
        f"""INSERT INTO chats (id, {columns}) VALUES (:id, {values})
        ON CONFLICT (id) DO UPDATE SET ({columns}) = ({values})""",
        row | {"id": chat.id},
    )
    number: int = db.execute("SELECT number FROM chats WHERE id = ?", (chat.id,)).fetchone()[0]
    if before != (title,):
        search.set_title(db, number, title)
    write_unsent(db, number, chat.unsent)
    return number


def has_turn(db: Connection, turn_id: str) -> bool:
    return db.execute("SELECT 1 FROM turns WHERE id = ?", (turn_id,)).fetchone() is not None


def unstored_branch(db: Connection, chat: ChatRecord, leaf: str | None) -> list[Turn]:
    """Lists the turns down to this one that the database lacks."""
    turns = []
    while leaf is not None and not has_turn(db, leaf):
        turns.append(chat.turns[leaf])
        leaf = turns[-1].parent
    return turns[::-1]


def write_turn(db: Connection, chat: int, turn: Turn) -> None:
    ending = turn.ending  # first, so that a reply is never stored as ended without its last tokens
    token_count = len(turn.tokens)
    round_count = len(turn.rounds)
    number, stored_tokens, stored_rounds, passage = db.execute(
        """SELECT number, token_count, round_count, last_passage FROM turns JOIN replies ON turn = number
        WHERE id = ?""",
        (turn.id,),
    ).fetchone() or (_add_message(db, chat, turn), 0, 0, None)
    if token_count < stored_tokens:
        return  # an old copy of a reply that has gone on elsewhere
    tokens = turn.tokens[stored_tokens:token_count]
    for offset in range(0, len(tokens), RUN_TOKENS):
        _add_tokens(db, number, stored_tokens + offset, tokens[offset : offset + RUN_TOKENS])
    if rounds := turn.rounds[stored_rounds:round_count]:
        packed = compact(rounds)
        db.execute("INSERT INTO rounds (turn, start, data) VALUES (?, ?, ?)", (number, stored_rounds, packed))
    if answer := "".join(token.text for token in tokens if not token.reasoning):
        passage = search.add_text(db, chat, answer, after=passage)
    reply = {
        "turn": number,
        **{name: getattr(turn, name) for name in packing.REPLY_COLUMNS},
        "settings": compact(turn.settings),
        "notices": compact(turn.notices[:]),
        "stats": compact(asdict(turn.stats)),
        "ending": ending,
        "token_count": token_count,
        "round_count": stored_rounds + len(rounds),
        "last_passage": passage,
    }
    db.execute(f"REPLACE INTO replies ({', '.join(reply)}) VALUES (:{', :'.join(reply)})", reply)


def remove_turn(db: Connection, chat: ChatRecord, turn: Turn) -> None:
    """The turns that followed it now follow its parent. The chat is indexed again, without its words."""
    if not (found := db.execute("SELECT chat, parent FROM turns WHERE id = ?", (turn.id,)).fetchone()):
        return
    number, parent = found
    db.execute("DELETE FROM turns WHERE id = ?", (turn.id,))
    db.execute("UPDATE turns SET parent = ? WHERE chat = ? AND parent = ?", (parent, number, turn.id))
    db.execute(
        """DELETE FROM blobs WHERE chat = ?1
        AND NOT EXISTS (SELECT 1 FROM turns WHERE chat = ?1 AND instr(attachments, digest))""",
        (number,),
    )
    search.forget(db, [number])
    search.set_title(db, number, chat.title)
    rows = db.execute(
        "SELECT id, number, token_count FROM turns JOIN replies ON turn = number WHERE chat = ?", (number,)
    )
    for turn_id, turn_number, token_count in rows.fetchall():
        if kept := chat.turns.get(turn_id):
            search.add_text(db, number, searched_text(kept))
            answer = text_of(kept.tokens[:token_count])
            passage = search.add_text(db, number, answer) if answer else None
            db.execute("UPDATE replies SET last_passage = ? WHERE turn = ?", (passage, turn_number))


def _add_message(db: Connection, chat: int, turn: Turn) -> int:
    search.add_text(db, chat, searched_text(turn))
    blobs = [(chat, *blob) for each in turn.attachments for blob in each.blobs().items()]
    db.executemany("INSERT OR IGNORE INTO blobs VALUES (?, ?, ?)", blobs)
    attachments = compact(list(map(_attachment_row, turn.attachments)))
    number = db.execute(
        "INSERT INTO turns (id, chat, parent, created, message, attachments) VALUES (?, ?, ?, ?, ?, ?)",
        (turn.id, chat, turn.parent, turn.created, turn.message, attachments),
    ).lastrowid
    assert number is not None
    return number


def _attachment_row(file: Attachment) -> list[object]:
    *fields, images, pages, pdf = file
    return [
        *fields,
        [[each.digest, each.width, each.height] for each in images],
        pages,
        digest_of(pdf) if pdf else "",
    ]


def _add_tokens(db: Connection, turn: int, start: int, tokens: list[Token]) -> None:
    db.execute(
        "INSERT INTO tokens (turn, start, data, outline) VALUES (?, ?, ?, ?)",
        (turn, start, packing.pack_tokens(tokens), packing.pack_outline(tokens)),
    )
    if any(token.trace for token in tokens):
        packed = packing.pack_traces(tokens)
        db.execute("INSERT INTO traces (turn, start, data) VALUES (?, ?, ?)", (turn, start, packed))
