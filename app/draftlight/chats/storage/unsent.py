"""This reads and writes a chat's unsent messages. A file is written only when it has changed."""

import json
from collections.abc import Mapping
from dataclasses import replace
from sqlite3 import Connection

from ..records import Unsent, UnsentFile


def write_unsent(db: Connection, chat: int, unsent: Mapping[str, Unsent]) -> None:
    texts = {place: each.text for place, each in unsent.items()}
    if texts != dict(db.execute("SELECT place, text FROM unsent WHERE chat = ?", (chat,))):
        db.execute("DELETE FROM unsent WHERE chat = ?", (chat,))
        db.executemany("INSERT INTO unsent VALUES (?, ?, ?)", [(chat, *row) for row in texts.items()])

    files = {(place, file.id): file for place, each in unsent.items() for file in each.files}
    rows = db.execute(
        "SELECT place, id, encoding, problem, is_being_read, span FROM unsent_files WHERE chat = ?", (chat,)
    )
    stored = {row[:2]: row[2:] for row in rows}
    for key in stored.keys() - files.keys():
        db.execute("DELETE FROM unsent_files WHERE chat = ? AND place = ? AND id = ?", (chat, *key))
    for key, file in files.items():
        data = file.image.data if file.image else file.pdf or file.data  # an image is simply read again
        state = (file.encoding, file.problem, not (file.text or file.problem), file.span)
        if stored.get(key) != state:
            # An update keeps the row's number, which is the order of the files.
            db.execute(
                """INSERT INTO unsent_files
                (chat, place, id, name, encoding, problem, is_being_read, span, text, data, notes)
                VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
                ON CONFLICT (chat, place, id) DO UPDATE SET
                encoding = excluded.encoding, problem = excluded.problem, span = excluded.span,
                is_being_read = excluded.is_being_read, text = excluded.text, data = excluded.data,
                notes = excluded.notes""",
                (chat, *key, file.name, *state, file.text, data, json.dumps(file.notes)),
            )


def read_unsent(db: Connection, chat: int) -> dict[str, Unsent]:
    def files(place: str) -> tuple[UnsentFile, ...]:
        rows = db.execute(
            """SELECT id, name, data, text, encoding, problem, span, notes FROM unsent_files
            WHERE chat = ? AND place = ? ORDER BY rowid""",
            (chat, place),
        )
        read = (replace(UnsentFile(*fields), notes=tuple(json.loads(notes))) for *fields, notes in rows)
        return tuple(replace(f, data=b"", pdf=f.data) if f.text and not f.encoding else f for f in read)

    texts = db.execute("SELECT place, text FROM unsent WHERE chat = ?", (chat,)).fetchall()
    return {place: Unsent(text, files(place)) for place, text in texts}
