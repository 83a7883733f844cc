"""This turns a file or standard input into text for a command, and names an encoding that was a guess."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from draftlight.chats.documents.files import read_file
from draftlight.chats.records import UnsentFile, new_id
from draftlight.inputs import Undecodable, decode_text, encoding_name, is_regional, parse_json
from draftlight_models.errors import DraftlightError
from draftlight_models.images import MAX_IMAGE_BYTES

from .terminal import printable


class Task(NamedTuple):
    prompt: str
    category: str = "all"


def read_tasks(path: Path, encoding: str | None = None) -> list[Task]:
    """Reads the first turns of a Spec-Bench .jsonl file, or the lines of any other."""
    try:
        lines = read_text(path.read_bytes(), str(path), encoding).split("\n")
    except OSError as error:
        raise DraftlightError(f"Cannot read {path}: {error.strerror}.") from error
    is_json = path.suffix.lower() == ".jsonl"
    tasks = [
        _first_turn(line, f"Line {number} of {path}") if is_json else Task(line.strip())
        for number, line in enumerate(lines, start=1)
        if line.strip()
    ]
    if not tasks:
        raise DraftlightError(f"{path} holds no prompts.")
    return tasks


def _first_turn(line: str, place: str) -> Task:
    match parse_json(line, place):
        case {"category": list() | dict()}:
            raise DraftlightError(f'{place} has a "category" that is not a text.')
        case {"turns": [str(first), *_], **others}:
            return Task(first, str(others.get("category") or "other"))
    raise DraftlightError(f'{place} has no "turns" list that starts with a text.')


def read_text(data: bytes, source: str, encoding: str | None) -> str:
    with _asking_for_an_encoding():
        decoded = decode_text(data, source, encoding)
    _name_guess(source, decoded.encoding, encoding)
    return decoded.text


def read_attachment(path: Path, encoding: str | None) -> UnsentFile:
    """Reads a file as the page does, and prints its notes."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)  # the largest limit, so any reader can name its own
    except OSError as error:
        raise DraftlightError(f"Cannot read {path}: {error.strerror}.") from error
    with _asking_for_an_encoding():
        read = read_file(path.name, data, encoding)
    _name_guess(read.name, read.encoding, encoding)
    for note in read.notes:
        print(printable(f"{read.name}: {note}"), file=sys.stderr)
    return replace(read, id=new_id())


@contextmanager
def _asking_for_an_encoding() -> Iterator[None]:
    try:
        yield
    except Undecodable as error:
        raise DraftlightError(f"{error} If it is text, name its encoding with --encoding.") from error


def _name_guess(source: str, used: str, named: str | None) -> None:
    if not named and is_regional(used):
        guess = f"{source} was read as {encoding_name(used)}. If that is wrong, use --encoding."
        print(printable(guess), file=sys.stderr)
