"""`draftlight generate`: one reply in the terminal."""

import argparse
import json
import sys
from dataclasses import asdict

from draftlight_backend.events import Finished, Notice, Prefill, Round, Started, Token
from draftlight_backend.requests import Steering
from draftlight_models.errors import DraftlightError
from draftlight_models.message import Message
from draftlight_models.progress import Progress

from ..inputs import decode_text
from ..settings import load_options, reply_settings, speculation
from ..terminal import StatusPrinter, TokenPrinter
from . import load_in_terminal


def run(flags: argparse.Namespace) -> None:
    settings, steering = reply_settings(flags), Steering(speculation(flags))
    prompt = flags.prompt
    if prompt == "-":
        prompt = decode_text(sys.stdin.buffer.read(), "Standard input").removesuffix("\n")
    if not prompt.strip():
        raise DraftlightError("The prompt is empty.")
    status, printer = StatusPrinter(sys.stderr), TokenPrinter(sys.stdout)
    engine = load_in_terminal(load_options(flags), status)

    prompt_ids: tuple[int, ...] = ()
    tokens: list[Token] = []
    for event in engine.reply(settings.request([Message("user", prompt)], engine.info.sampling), steering):
        if isinstance(event, Started):
            prompt_ids = event.prompt_token_ids
        elif isinstance(event, Prefill):
            status.progress(Progress("Reading the prompt", event.done, event.total))
        elif isinstance(event, Notice):
            if sys.stdout.isatty():
                printer.end_line()
            status.line(event.text)
        elif isinstance(event, Round | Finished):
            status.clear()
            tokens += event.tokens
            if not flags.json:
                printer.write(event.tokens)
        if isinstance(event, Finished):
            if flags.json:
                print(json.dumps(_as_json(prompt_ids, tokens, event)))
            else:
                printer.end_line()
                status.summary(event.stats, with_legend=printer.coloured)


def _as_json(prompt_ids: tuple[int, ...], tokens: list[Token], finished: Finished) -> dict[str, object]:
    return {
        "text": "".join(token.text for token in tokens),
        "finish_reason": finished.reason,
        "prompt_token_ids": prompt_ids,
        "tokens": [asdict(token) for token in tokens],
        "stats": asdict(finished.stats),
    }
