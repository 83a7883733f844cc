"""Text that users bring."""

import codecs
import json
from pathlib import Path
from typing import NamedTuple

from draftlight_models.errors import DraftlightError


def decode_text(data: bytes, source: str) -> str:
    # Windows PowerShell redirects as UTF-16.
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise DraftlightError(
            f"{source} is not UTF-8 text (see byte {error.start}). Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise DraftlightError(f"{source} is not UTF-8 text: it holds NUL bytes.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


class Task(NamedTuple):
    prompt: str
    category: str = "all"


def read_tasks(path: Path) -> list[Task]:
    """The first turns of a Spec-Bench .jsonl file, or the lines of any other."""
    try:
        lines = decode_text(path.read_bytes(), str(path)).split("\n")
    except OSError as error:
        raise DraftlightError(f"Cannot read {path}: {error.strerror}.") from error
    tasks = [
        _first_turn(line, f"Line {number} of {path}")
        if path.suffix.lower() == ".jsonl"
        else Task(line.strip())
        for number, line in enumerate(lines, start=1)
        if line.strip()
    ]
    if not tasks:
        raise DraftlightError(f"{path} holds no prompts.")
    return tasks


def _first_turn(line: str, place: str) -> Task:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise DraftlightError(f"{place} is not JSON: {error.msg}.") from error
    match row:
        case {"turns": [str(first), *_]}:
            return Task(first, str(row.get("category") or "other"))
    raise DraftlightError(f'{place} has no "turns" list that starts with a text.')
