"""This reads rows into records, and checks them, since SQLite does not notice a changed byte in a value."""

import contextlib
import json
import math
from sqlite3 import Connection, Row
from typing import Any, get_args

from pydantic import TypeAdapter

from draftlight_backend.events import Origin, Token
from draftlight_backend.traces import Trace
from draftlight_models.images import Image, digest_of

from ..formats import StatsFormat
from ..records import Attachment, ChatPreset, ChatRecord, Ending, Mark, Setup, Turn
from . import packing
from .database import UNDECODABLE
from .unsent import read_unsent

BLOB_LOST = "Its images were damaged in the saved chats, and are left out."
TRACES_LOST = "The traces of {} of this reply's tokens were damaged in the saved chats, and are left out."

_STATS = TypeAdapter(StatsFormat)  # a figure that an older reply lacks takes its default
_TOKENS = "SELECT data, NULL, NULL FROM tokens WHERE turn = ? ORDER BY start"
_TRACED_TOKENS = """
    SELECT tokens.data, outline, CAST(traces.data AS BLOB) FROM tokens LEFT JOIN traces USING (turn, start)
    WHERE turn = ? ORDER BY start"""


def read_chat(db: Connection, chat_id: str, traced: bool) -> ChatRecord | None:
    found = db.execute(
        """SELECT number, title, system, leaf, updated, chosen, preset, removed, set_aside, has_default
        FROM chats WHERE id = ? AND deleted IS NULL""",
        (chat_id,),
    ).fetchone()
    if found is None:
        return None
    number, title, system, leaf, updated, chosen, preset, removed, set_aside, has_default = found
    rows = db.execute(
        "SELECT * FROM turns JOIN replies ON turn = number WHERE chat = ? ORDER BY number", (number,)
    )
    shared = packing.SharedTokens()
    blobs = dict(db.execute("SELECT digest, CAST(data AS BLOB) FROM blobs WHERE chat = ?", (number,)))
    turns = [_turn(db, Row(rows, row), traced, shared, blobs) for row in rows.fetchall()]
    by_id = {turn.id: turn for turn in turns}
    chat = ChatRecord(title=title, system=system, leaf=leaf, turns=by_id, id=chat_id, updated=updated)
    chat.chosen = frozenset(json.loads(chosen))
    chat.preset = _preset(json.loads(preset))
    chat.removed = frozenset(json.loads(removed))
    aside = dict(json.loads(set_aside))
    chat.set_aside = {name: Setup(text, _preset(fields)) for name, (text, fields) in aside.items()}
    chat.has_default = bool(has_default)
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


def _preset(fields: list[Any] | None) -> ChatPreset | None:
    return ChatPreset(*fields) if fields else None


def _attachment(fields: list[Any], blobs: dict[str, bytes]) -> Attachment:
    """A blob that is missing or damaged costs its image, and not the chat."""
    file: Any = Attachment(*fields)
    wanted = [*(digest for digest, _, _ in file.images), *filter(None, [file.pdf])]
    is_whole = all(digest_of(blobs.get(digest, b"")) == digest for digest in wanted)
    read: Attachment = file._replace(
        notes=tuple(file.notes) + (BLOB_LOST,) * (not is_whole),
        stretches=tuple((a, b) for a, b in file.stretches),
        images=tuple(Image(key, width, height, blobs[key]) for key, width, height in file.images if is_whole),
        pages=tuple(file.pages) * is_whole,
        pdf=blobs[file.pdf] if file.pdf and is_whole else b"",
    )
    return read


def _turn(
    db: Connection, row: Row, traced: bool, shared: packing.SharedTokens, blobs: dict[str, bytes]
) -> Turn:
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
    round_runs = db.execute("SELECT data FROM rounds WHERE turn = ? ORDER BY start", (row["number"],))
    return Turn(
        **{name: row[name] for name in ("id", "parent", "created", "message", *packing.REPLY_COLUMNS)},
        attachments=tuple(_attachment(fields, blobs) for fields in json.loads(row["attachments"])),
        settings=json.loads(row["settings"]),
        tokens=tokens,
        rounds=[record for (run,) in round_runs for record in packing.unpack_rounds(run)],
        notices=json.loads(row["notices"]) + [TRACES_LOST.format(lost)] * bool(lost),
        stats=_STATS.validate_json(row["stats"]),
        ending=row["ending"] or "interrupted",
    )


def check_chat(chat: ChatRecord, tokens: list[Token]) -> None:
    """Raises a ValueError or a TypeError at what no save writes. `tokens` has each distinct one once."""
    chat.check_tree()
    _expect(str, chat.title, *chat.chosen, *chat.unsent, *chat.removed)
    _expect_finite(chat.updated)
    for system, preset in [chat.setup(), *chat.set_aside.values()]:
        _expect(str, system or "")
        if preset:
            _expect(str, preset.name)
            _expect(dict, preset.settings)
    for turn in chat.turns.values():
        _check_turn(turn)
    _expect(int, *(token.id for token in tokens))
    _expect(str, *(token.text for token in tokens))
    _expect_among(get_args(Origin), *(token.origin for token in tokens))
    for text, files in chat.unsent.values():
        _expect(str, text)
        for file in files:
            _expect(str, file.id, file.name, file.text, file.encoding, file.problem, file.span, *file.notes)
            _expect(bytes, file.data)


def _check_turn(turn: Turn) -> None:
    _expect(str, turn.id, turn.message, turn.model, turn.draft_model or "", turn.error, *turn.notices)
    for file in turn.attachments:
        _expect(str, file.name, file.text, file.encoding, file.source, file.span, file.parts, file.file)
        _expect(str, *file.notes)
        _expect(int, *file.pages, *(side for image in file.images for side in (image.width, image.height)))
        _expect(int, *(offset for stretch in file.stretches for offset in stretch))
    _expect(int, turn.prompt_tokens, turn.context, turn.left_out)
    _expect(dict, turn.settings)
    _expect_finite(turn.created)
    _expect_among(get_args(Ending), turn.ending)
    if turn.rounds:
        drafters, drafted, accepted, draft_s, verify_s, *_, k, origins, tokens, seconds, host_s = zip(
            *turn.rounds, strict=True
        )
        _expect(str, *set(drafters) - {None})
        _expect(int, *drafted, *accepted, *tokens, *set(k) - {None})
        _expect_among((None, *get_args(Origin)), *origins)
        _expect_finite(sum(draft_s) + sum(verify_s) + sum(seconds) + sum(host_s))


def _expect(kind: type, *values: object) -> None:
    if set(map(type, values)) - {kind}:
        raise TypeError(f"a stored value is not of the type {kind.__name__}")


def _expect_among(choices: tuple[object, ...], *values: object) -> None:
    if set(values) - set(choices):
        raise ValueError("a stored name is unknown")


def _expect_finite(number: float) -> None:
    if not math.isfinite(number):
        raise ValueError("a stored number is not finite")
