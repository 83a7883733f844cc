"""This exports and imports a whole chat as JSON. Any chat that opens exports; an import is fully checked."""

import base64
import contextlib
import json
from typing import Any

from pydantic import ValidationError

from draftlight.inputs import parse_json
from draftlight.validation import first_fault
from draftlight_backend.traces import Candidate
from draftlight_models.errors import DraftlightError
from draftlight_models.images import Image, digest_of

from ..formats import FIELDS, FORMAT, VERSION, ChatFormat
from ..records import ChatRecord, Turn


def to_json(chat: ChatRecord) -> str:
    document = {"format": FORMAT, "version": VERSION, **_plain(chat)}
    document["turns"] = _plain(list(chat.turns.values()))
    for turn in document["turns"]:
        turn["ending"] = turn["ending"] or "interrupted"
    blobs = (
        blob for turn in chat.turns.values() for each in turn.attachments for blob in each.blobs().items()
    )
    document["blobs"] = {digest: base64.b64encode(data).decode() for digest, data in dict(blobs).items()}
    try:
        return json.dumps(document, ensure_ascii=False, allow_nan=False, separators=(",", ":")) + "\n"
    except ValueError as error:
        raise DraftlightError("The chat holds a number that is not finite, which JSON cannot.") from error


def _plain(value: Any) -> Any:
    if type(value) in FIELDS:
        return {name: _plain(getattr(value, name)) for name in FIELDS[type(value)]}
    if isinstance(value, Image):
        return value.digest
    if isinstance(value, bytes):
        return digest_of(value) if value else ""
    if isinstance(value, Candidate):
        return value[:2] if value.id is None else value
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return sorted(value) if isinstance(value, frozenset) else value


def from_json(data: bytes, source: str) -> ChatRecord:
    # Parsed JSON takes many times its size in memory, so a file must first show the format's name.
    document = parse_json(data, source) if FORMAT.encode() in data.replace(b"\0", b"") else None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise DraftlightError(f"{source} is not a chat that Draftlight exported as JSON.")
    if type(version := document.get("version")) is not int or version < 1:
        raise DraftlightError(f"{source} cannot be imported: version should be a whole number from 1.")
    if version > VERSION:
        raise DraftlightError(f"{source} comes from a newer version of Draftlight. Update Draftlight.")
    try:
        return _chat(ChatFormat.model_validate(document, context=_blobs(document.get("blobs", {}))))
    except ValueError as error:
        fault = " ".join(first_fault(error)) if isinstance(error, ValidationError) else error
        raise DraftlightError(f"{source} cannot be imported: {fault}.") from error


def _blobs(given: object) -> dict[str, bytes]:
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(given, dict):
            return {name: base64.b64decode(text, validate=True) for name, text in given.items()}
    raise ValueError("blobs should be an object of texts in base64")


def _chat(chat: ChatFormat) -> ChatRecord:
    turns: dict[str, Turn] = {}
    for turn in chat.turns:
        if turns.setdefault(turn.id, turn) is not turn:
            raise ValueError(f"two turns have the id {turn.id}")
    fields: dict[str, Any] = dict(chat, turns=turns)
    record = ChatRecord(**fields)
    record.check_tree()
    return record
