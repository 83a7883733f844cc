"""`draftlight generate` streams one reply in the terminal."""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from draftlight.api.traces import logprob_json, traced_json
from draftlight.chats.prompting import with_turns
from draftlight.chats.records import Turn
from draftlight.chats.room import Room
from draftlight.figures import stats_json, text_of
from draftlight.inputs import parse_json
from draftlight.settings import load_options, reply_settings, speculation
from draftlight_backend.events import Token
from draftlight_backend.requests import Steering
from draftlight_backend.structure import MAX_SCHEMA_CHARACTERS, Structure
from draftlight_models.errors import DraftlightError

from . import load_in_terminal
from .terminal import StatusPrinter, TokenPrinter, show_reply
from .text_input import read_attachment, read_text

MAX_SCHEMA_BYTES = 16 * MAX_SCHEMA_CHARACTERS  # a file may be indented, or in UTF-16


def run(flags: argparse.Namespace) -> None:
    settings = reply_settings(flags)
    steering = Steering(speculation(flags))
    prompt = flags.prompt
    if prompt == "-":
        prompt = read_text(sys.stdin.buffer.read(), "Standard input", flags.encoding).removesuffix("\n")
    if not prompt.strip() and not flags.attach:
        raise DraftlightError("The prompt is empty.")
    structure = Structure() if flags.schema is None else Structure(_read_schema(Path(flags.schema)))
    files = [read_attachment(Path(name), flags.encoding) for name in flags.attach]
    options = replace(settings.request([]), structure=structure, trace=flags.trace, logprobs=flags.logprobs)
    request = with_turns(options, [], Turn(prompt))  # which checks it before any model loads
    as_json = flags.json or flags.trace or flags.logprobs is not None
    status = StatusPrinter(sys.stderr)
    engine = load_in_terminal(load_options(flags), status)
    attachments = Room(engine, options).attachments(prompt, files) if files else ()
    for each in attachments:
        if each.parts:
            status.line(f"{each.name}: {each.parts}")
    if attachments:
        request = with_turns(options, [], Turn(prompt, attachments=attachments))
    reply = show_reply(engine.reply(request, steering), status, None if as_json else TokenPrinter(sys.stdout))
    if structure.schema is not None and reply.finished.reason == "length":
        status.line("The reply reached its limit of tokens, so its JSON may be unfinished.")
    if as_json:
        result = {
            "text": reply.text(),
            "finish_reason": reply.finished.reason,
            "prompt_token_ids": reply.prompt_ids,
            "tokens": [_token_json(token) for token in reply.tokens if not token.reasoning],
            "stats": stats_json(reply.finished.stats),
        }
        if attachments:
            result["attachments"] = [
                {"name": each.name, "text": each.text, "notes": each.notes, "parts": each.parts}
                for each in attachments
            ]
        if thought := [_token_json(token) for token in reply.tokens if token.reasoning]:
            result["reasoning"] = {"text": text_of(reply.tokens, reasoning=True), "tokens": thought}
        print(json.dumps(result))


def _token_json(token: Token) -> dict[str, Any]:
    logprobs = logprob_json(token) if token.logprobs else {}
    return traced_json(token) | {name: logprobs[name] for name in ("logprob", "top_logprobs") if logprobs}


def _read_schema(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SCHEMA_BYTES + 1)
    except OSError as error:
        raise DraftlightError(f"Cannot read the schema {path}: {error.strerror}.") from error
    if len(data) > MAX_SCHEMA_BYTES:
        raise DraftlightError(f"{path} is larger than the limit of {MAX_SCHEMA_CHARACTERS:,} characters.")
    match parse_json(data, f"The schema {path}"):
        # A file may hold the schema as OpenAI's requests wrap it. Read whole, that would allow any JSON.
        case {"json_schema": {"schema": dict(inner)}} | {"name": str(), "schema": dict(inner)}:
            return inner
        case dict(schema):
            return schema
    raise DraftlightError(f"The schema {path} must be a JSON object.")
