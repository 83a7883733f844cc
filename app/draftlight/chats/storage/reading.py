"""This reads the database's rows into records."""

import contextlib
import json
from sqlite3 import Connection, Row

from draftlight_backend.events import Token
from draftlight_backend.traces import Trace

from ..records import Attachment, ChatPreset, ChatRecord, Mark, Turn
from ..stats_format import read_stats
from . import packing
from .database import UNDECODABLE
from .soundness import check_chat
from .unsent import read_unsent

TRACES_LOST = "The traces of {} of this reply's tokens were damaged in the saved chats, and are left out."

_TOKENS = "SELECT data, NULL, NULL FROM tokens WHERE turn = ? ORDER BY start"
_TRACED_TOKENS = """
    SELECT tokens.data, outline, CAST(traces.data AS BLOB) FROM tokens LEFT JOIN traces USING (turn, start)
    WHERE turn = ? ORDER BY start"""


def read_chat(db: Connection, chat_id: str, traced: bool) -> ChatRecord | None:
    found = db.execute(
        """SELECT number, title, system, leaf, updated, chosen, preset FROM chats
        WHERE id = ? AND deleted IS NULL""",
        (chat_id,),
    ).fetchone()
    if found is None:
        return None
    number, title, system, leaf, updated, chosen, preset = found
    rows = db.execute(
        "SELECT * FROM turns JOIN replies ON turn = number WHERE chat = ? ORDER BY number", (number,)
    )
    shared = packing.SharedTokens()
    turns = [_turn(db, Row(rows, row), traced, shared) for row in rows.fetchall()]
    by_id = {turn.id: turn for turn in turns}
    chat = ChatRecord(title=title, system=system, leaf=leaf, turns=by_id, id=chat_id, updated=updated)
    chat.chosen = frozenset(json.loads(chosen))
    chat.preset = ChatPreset(*fields) if (fields := json.loads(preset)) else None
    chat.unsent = read_unsent(db, number)
    check_chat(chat, list(shared.values()))
    return chat


def read_outline(db: Connection, turn_id: str) -> list[Mark]:
    runs = db.execute(
        "SELECT start, outline FROM turns JOIN tokens ON turn = number WHERE id = ? ORDER BY start",
        (turn_id,),
    ).fetchall()
    marks = [mark for _, run in runs for mark in packing.unpack_outline(run)]
    if any(packing.lacks_doubts(run) for _, run in runs):  # an earlier version left them in the traces
        for index, trace in read_traces(db, turn_id).items():
            marks[index] = Mark.of(trace)
    return marks


def read_traces(db: Connection, turn_id: str) -> dict[int, Trace]:
    """Gives a turn's traces by the place of their token, without any that are damaged."""
    runs = db.execute(
        "SELECT start, CAST(data AS BLOB) FROM turns JOIN traces ON turn = number WHERE id = ?", (turn_id,)
    )
    traces: dict[int, Trace] = {}
    for start, data in runs:
        with contextlib.suppress(*UNDECODABLE):
            traces |= {at: trace for at, trace in enumerate(packing.unpack_traces(data), start) if trace}
    return traces


def read_trace(db: Connection, turn_id: str, index: int) -> Trace | None:
    found = db.execute(
        """SELECT start, data FROM traces WHERE turn = (SELECT number FROM turns WHERE id = ?) AND start <= ?
        ORDER BY start DESC LIMIT 1""",
        (turn_id, float(index)),  # an int may be too wide for SQLite
    ).fetchone()
    if found is None:
        return None
    start = found[0]
    traces = packing.unpack_traces(found[1])
    return traces[index - start] if index - start < len(traces) else None


def _turn(db: Connection, row: Row, traced: bool, shared: packing.SharedTokens) -> Turn:
    token_runs = db.execute(_TRACED_TOKENS if traced else _TOKENS, (row["number"],)).fetchall()
    tokens: list[Token] = []
    lost = 0
    for data, outline, traces in token_runs:
        run = packing.unpack_tokens(data, shared)
        if traced and (count := sum(mark != Mark() for mark in packing.unpack_outline(outline))):
            try:
                run = packing.with_traces(run, traces)
            except UNDECODABLE:
                lost += count
        tokens += run
    if len(tokens) != row["token_count"]:
        raise ValueError("a run of tokens is missing")
    round_runs = db.execute(
        "SELECT data FROM rounds WHERE turn = ? ORDER BY start", (row["number"],)
    ).fetchall()
    return Turn(
        message=row["message"],
        parent=row["parent"],
        attachments=tuple(Attachment(*file) for file in json.loads(row["attachments"])),
        model=row["model"],
        draft_model=row["draft_model"],
        settings=json.loads(row["settings"]),
        tokens=tokens,
        rounds=[record for (run,) in round_runs for record in packing.unpack_rounds(run)],
        notices=json.loads(row["notices"]) + [TRACES_LOST.format(lost)] * bool(lost),
        stats=read_stats(row["stats"]),
        prompt_tokens=row["prompt_tokens"],
        context=row["context"],
        left_out=row["left_out"],
        ending=row["ending"] or "interrupted",
        error=row["error"],
        id=row["id"],
        created=row["created"],
    )
