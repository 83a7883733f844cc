"""Text that users bring."""

import codecs
import json
from pathlib import Path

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


def read_prompts(path: Path) -> list[str]:
    """The first turns of a Spec-Bench .jsonl file, or the lines of any other."""
    try:
        lines = decode_text(path.read_bytes(), str(path)).split("\n")
    except OSError as error:
        raise DraftlightError(f"Cannot read {path}: {error.strerror}.") from error
    prompts = [
        _first_turn(line, f"Line {number} of {path}") if path.suffix.lower() == ".jsonl" else line.strip()
        for number, line in enumerate(lines, start=1)
        if line.strip()
    ]
    if not prompts:
        raise DraftlightError(f"{path} holds no prompts.")
    return prompts


def _first_turn(line: str, place: str) -> str:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise DraftlightError(f"{place} is not JSON: {error.msg}.") from error
    match row:
        case {"turns": [str(first), *_]}:
            return first
    raise DraftlightError(f'{place} has no "turns" list that starts with a text.')
