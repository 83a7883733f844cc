"""Describes the public surface as plain data, so that a release's description can be kept and compared.

To pin a release, run `python -m tests.release.surface NAME` in its checkout.
"""

import argparse
import dataclasses
import inspect
import json
import os
import sys
import tempfile
from pathlib import Path

import httpx

import draftlight
from draftlight.cli import build_parser
from tests.support.checkpoints import write_checkpoint
from tests.support.processes import run, running_app

FOLDER = Path(__file__).parent
JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "text", list: "list", dict: "object"}
# The fields that docs/python.md lists. The classes' other fields are internal.
EVENT_FIELDS = {
    "Round": ["tokens", "drafted", "accepted", "drafter", "draft_s", "verify_s", "stats"],
    "Notice": ["text"],
    "Finished": ["reason", "tokens", "stats"],
    "Token": ["id", "text", "origin", "reasoning"],
}


def arguments_of(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from arguments_of(command)
        else:
            yield parser, action


def flags():
    """Gives a line for each spelling, default and choice of each command's arguments."""
    for parser, action in arguments_of(build_parser()):
        for name in action.option_strings or [action.metavar]:
            yield f"{parser.prog} {name}: nargs {action.nargs}, default {action.default!r}"
            for choice in action.choices or ():
                yield f"{parser.prog} {name} {choice}"


def required_arguments():
    for parser, action in arguments_of(build_parser()):
        if action.required:
            yield f"{parser.prog} {action.option_strings or action.metavar}"


def python_names():
    """Gives a line for each exported name, and for each argument and field that it has."""
    yield from draftlight.__all__
    yield from (f"Engine.{name}" for name in vars(draftlight.Engine) if not name.startswith("_"))
    for name in ("__init__", "__enter__", "__exit__", "reply", "close"):
        parameters = inspect.signature(getattr(draftlight.Engine, name)).parameters.values()
        for place, parameter in enumerate(parameters):
            where = "by keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"at {place}"
            default = "required" if parameter.default is parameter.empty else repr(parameter.default)
            yield f"Engine.{name}({parameter.name}) {where}: {default}"
    for name in (*EVENT_FIELDS, "Stats"):
        for field in dataclasses.fields(getattr(draftlight, name)):
            if name == "Stats" or field.name in EVENT_FIELDS[name]:
                yield f"{name}.{field.name}"


def fields_in(value, place):
    """Gives a line for each field of a JSON value, and one more for its type unless it is null."""
    yield place
    if value is not None:
        yield f"{place}: {JSON_TYPES[type(value)]}"
    if isinstance(value, list):
        for item in value:
            yield from fields_in(item, f"{place}[]")
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from fields_in(item, f"{place}.{name}")


def command_fields(pair, scratch):
    models = ["--model", pair[0], "--draft-model", pair[1], "--device=cpu"]
    prompts = scratch / "prompts.txt"
    prompts.write_text("the quick brown fox")
    commands = {
        "generate": ["generate", "the fox", "-k3", "--max-tokens=9", "--temperature=0", *models],
        "bench": ["bench", "-k2", "--max-tokens=9", "--prompts", prompts, *models],
        "bench --random-weights": ["bench", "--random-weights", "tiny", "--device=cpu"],
        "doctor": ["doctor", *models],
        "models list": ["models", "list"],
    }
    for name, words in commands.items():
        result = run(*words, "--json", HF_HUB_CACHE=str(scratch / "hub"))
        assert result.returncode == 0, result.stderr
        for line in fields_in(json.loads(result.stdout), name):
            # Whether these are null depends on the machine.
            if not (": " in line and ("doctor.machine." in line or "break_even_acceptance" in line)):
                yield line


def route_fields(pair):
    """Sends every documented field, so that a refusal of one shows as another status."""
    shared = {
        "model": "default",
        "max_tokens": 6,
        "stop": ["never"],
        "temperature": 0,
        "top_p": 0.9,
        "top_k": -1,
        "min_p": 0.01,
        "seed": 1,
        "presence_penalty": 0.1,
        "frequency_penalty": 0.1,
        "repetition_penalty": 1.1,
        "speculation": {"k": 2, "drafter": "model", "rule": "exact", "threshold": 0.2},
        "token_trace": True,
        "a_field_that_nobody_knows": 1,
    }
    chat = shared | {
        "messages": [
            {"role": "developer", "content": "be brief"},
            {"role": "user", "content": [{"type": "text", "text": "the fox"}]},
        ],
        "max_completion_tokens": 6,
        "logprobs": True,
        "top_logprobs": 2,
        "reasoning_effort": "none",
        "chat_template_kwargs": {"enable_thinking": False},
    }
    text = shared | {"prompt": "the fox", "logprobs": 2}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    calls = {
        "health": ("/health", None),
        "models": ("/v1/models", None),
        "chat": ("/v1/chat/completions", chat),
        "chat stream": ("/v1/chat/completions", chat | streamed),
        "text": ("/v1/completions", text),
        "text stream": ("/v1/completions", text | streamed),
        "text from ids": ("/v1/completions", {"prompt": [5, 6], "temperature": 0, "speculation": {"k": 0}}),
        "bad field": ("/v1/chat/completions", chat | {"temperature": -1}),
        "other model": ("/v1/chat/completions", chat | {"model": "other"}),
        "long prompt": ("/v1/completions", {"prompt": "x" * 999}),
    }
    with (
        running_app("--model", pair[0], "--draft-model", pair[1], "--device=cpu") as app,
        httpx.Client(base_url=app.address, trust_env=False, timeout=60) as http,
    ):
        for name, (route, body) in calls.items():
            response = http.post(route, json=body) if body else http.get(route)
            yield f"{name}: {route} gives {response.status_code}"
            for document in _documents_in(response):
                for choice in document.get("choices", []):
                    # In a text completion these are keyed by tokens, not by names.
                    if "top_logprobs" in (choice["logprobs"] or {}):
                        choice["logprobs"]["top_logprobs"] = [{}]
                yield from fields_in(document, name)
                if error := document.get("error"):
                    yield f"{name}: {error['type']}, param {error['param']}, code {error['code']}"


def _documents_in(response):
    if response.headers["content-type"].startswith("text/event-stream"):
        return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    return [response.json()]


def record(release):
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["DRAFTLIGHT_HOME"] = str(scratch / "home")
        pair = write_checkpoint(scratch / "target"), write_checkpoint(scratch / "draft", noise=0.08)
        parts = {
            "flags": flags(),
            "required_arguments": required_arguments(),
            "python": python_names(),
            "commands": command_fields(pair, scratch),
            "routes": route_fields(pair),
        }
        (FOLDER / release).mkdir(exist_ok=True)
        for part, lines in parts.items():
            text = "".join(f"{line}\n" for line in sorted(set(lines)))
            (FOLDER / release / f"{part}.txt").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    record(sys.argv[1])
