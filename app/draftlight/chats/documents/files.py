"""This turns a file's bytes into its text, or its image."""

import base64
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from draftlight.inputs import decode_text, media_type
from draftlight_models.errors import DraftlightError
from draftlight_models.images import Image, check_header, read_image

from ..records import UnsentFile
from .images import HEAD_BYTES, is_image
from .limits import MAX_DOCUMENT_BYTES, MAX_TEXT_BYTES, TOO_MUCH_TEXT
from .marks import Unread, is_scanned, notes_on
from .parts import PAGE_BREAK

READ_TIMEOUT_S = 120.0
READER = f"{__package__}.reader"

WORD_TYPE = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
FIRST_FRAME = "Only its first frame or page is shown to the model."
# The first that a file's media type matches says why it is refused.
OTHER_KINDS = {
    "audio/|video/": "a recording",
    "officedocument|opendocument": "an Office document other than Word's",
    "/zip": "a zip archive",
    "zip|xz|7z|rar|zstd|x-tar": "a compressed archive",
}
# A terminal's codes for colours and the like. Those that move its cursor part the text around them.
STYLE_CODE = re.compile(r"\x1b(?:\[[0-?]*[mKhl]|\(B)")
CURSOR_CODE = re.compile(r"\x1b\[[0-?]*[@-~]")
# Control characters, line separators, the marks that reverse the direction of text, and lone surrogates.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def base_name(name: str) -> str:
    return UNPRINTABLE.sub("", re.split(r"[/\\]", name)[-1]).strip() or "unnamed file"


def read_file(name: str, data: bytes, encoding: str | None = None) -> UnsentFile:
    """Gives the file with its whole text, which has a form feed between its pages, or raises. It has no id.

    It blocks for up to `READ_TIMEOUT_S`.
    """
    name = base_name(name)
    if data and is_image(name, data):
        _, has_frames = check_header(data, name)
        return UnsentFile("", name, image=read_image(data, name), notes=(FIRST_FRAME,) * has_frames)
    if kind := _document_kind(name, data):
        _check_size(name, len(data), MAX_DOCUMENT_BYTES, f"a {kind}")
        text = _document_text(name, kind, data)
        encoding = ""
        if len(text.encode()) > MAX_TEXT_BYTES:
            raise DraftlightError(f"{name} {TOO_MUCH_TEXT}")
        notes = notes_on(text.split(PAGE_BREAK))
    else:
        _check_size(name, len(data), MAX_TEXT_BYTES, "text")
        text, encoding = decode_text(data, name, encoding)
        text, notes = CURSOR_CODE.sub(" ", STYLE_CODE.sub("", text)), ()
    if not text.strip():
        raise DraftlightError(f"{name} is empty.")
    pdf = data if kind == "PDF" and is_scanned(text) else b""
    return UnsentFile("", name, data if encoding else b"", text.rstrip("\n"), encoding, notes=notes, pdf=pdf)


def draw_pages(file: UnsentFile, numbers: Sequence[int]) -> list[Image]:
    pages = _ask_reader(file.name, file.pdf, "PDF", *map(str, numbers))
    return [read_image(base64.b64decode(page), file.name) for page in pages]


def _document_kind(name: str, data: bytes) -> str | None:
    """Goes by the contents before the name. Gives None for what should be text."""
    if not data:
        return None
    media, suffix = media_type(data[:HEAD_BYTES], name), PurePath(name).suffix[1:].lower()
    if media == WORD_TYPE or (suffix == "docx" and media == "application/zip"):
        return "Word file"
    other = next((kind for pattern, kind in OTHER_KINDS.items() if re.search(pattern, media)), None)
    if data.startswith(b"{\\rtf"):  # to the detector, this is text
        other = "in Rich Text Format"
    elif media == "application/octet-stream" and re.fullmatch("(doc|xls|ppt)x?", suffix):
        other = "an Office document that is damaged, or has a password or an old format"
    if other:
        raise DraftlightError(f"{name} is {other}. Attach text, code, CSV, PDF, .docx or an image instead.")
    if media == "application/pdf" or suffix == "pdf":
        return "PDF"
    return "Word file" if suffix == "docx" else None


def _check_size(subject: str, size: int, limit: int, kind: str) -> None:
    if size > limit:
        raise DraftlightError(
            f"{subject} is too large: the limit for {kind} is {limit >> 20} MiB. Attach a part of it."
        )


def _ask_reader(name: str, data: bytes, *arguments: str) -> list[str]:
    try:
        reader = subprocess.run(
            [sys.executable, "-P", "-m", READER, *arguments],
            input=data,
            capture_output=True,
            timeout=READ_TIMEOUT_S,
            check=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
    except subprocess.TimeoutExpired as error:
        raise DraftlightError(
            f"{name} takes more than {READ_TIMEOUT_S:g} seconds to read. Attach fewer pages."
        ) from error
    except (subprocess.CalledProcessError, OSError) as error:
        raise DraftlightError(f"{name} could not be read: the reader stopped unexpectedly.") from error
    answer: dict[str, Any] = json.loads(reader.stdout)
    if "problem" in answer:
        raise DraftlightError(f"{name} {answer['problem']}")
    return list(answer["pages"])


def _document_text(name: str, kind: str, data: bytes) -> str:
    text = PAGE_BREAK.join(re.sub(r"\r\n?|\f", "\n", page) for page in _ask_reader(name, data, kind))
    # A font's table can map a letter to NUL or to half a surrogate pair, which cannot be stored.
    return re.sub(r"[\0\ud800-\udfff]", Unread.SYMBOL.mark(), text)
