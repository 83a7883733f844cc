"""This turns the files that go with a message into text for the model."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence

from draftlight.inputs import decode_text
from draftlight_models.errors import DraftlightError

from .documents.limits import MAX_DOCUMENT_BYTES, MAX_TEXT_BYTES, TOO_MUCH_TEXT
from .documents.parts import PAGE_BREAK
from .exchange.inert_markdown import fenced
from .records import Attachment

READ_TIMEOUT_S = 120.0
READER = f"{__package__}.documents.reader"

OTHER_FORMATS = {
    "an image": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}|\0...ftyp(hei|avif)",
    "an Office document that has a password or an old format": rb"\xd0\xcf\x11\xe0",
    "an Office document other than Word's": rb"PK\x03\x04.{26}(\[Content_T|_rels/|docProps/|xl/|ppt/)"
    rb"|PK\x03\x04.{26}mimetypeapplication/vnd\.oasis",
    "in Rich Text Format": rb"\{\\rtf1",
    "a zip archive": rb"PK\x03\x04|PK\x05\x06",
    "a compressed archive": rb"\x1f\x8b|7z\xbc\xaf|Rar!\x1a|\xfd7zXZ",
}
# Control characters, line separators, the marks that reverse the direction of text, and lone surrogates.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def base_name(name: str) -> str:
    return UNPRINTABLE.sub("", re.split(r"[/\\]", name)[-1]).strip() or "unnamed file"


def read_attachment(name: str, data: bytes, encoding: str | None = None) -> Attachment:
    """Returns the whole text of the file, with a form feed between its pages, or raises.

    It blocks for up to `READ_TIMEOUT_S`.
    """
    name = base_name(name)
    if kind := _document_kind(name, data):
        _check_size(name, len(data), MAX_DOCUMENT_BYTES, f"a {kind}")
        text = _document_text(name, kind, data)
        encoding = ""
        if len(text.encode()) > MAX_TEXT_BYTES:
            raise DraftlightError(f"{name} {TOO_MUCH_TEXT}")
    else:
        _check_size(name, len(data), MAX_TEXT_BYTES, "text")
        text, encoding = decode_text(data, name, encoding)
    if not text.strip():
        raise DraftlightError(f"{name} is empty.")
    return Attachment(name, text.rstrip("\n"), encoding)


def _document_kind(name: str, data: bytes) -> str | None:
    """Goes by the contents before the name. Gives None for what should be text."""
    is_named_word = name.lower().endswith(".docx")
    if data.startswith(b"PK\x03\x04") and (is_named_word or b"word/_rels/document" in data):
        return "Word file"
    for kind, signature in OTHER_FORMATS.items():
        if re.match(signature, data, re.DOTALL):
            raise DraftlightError(f"{name} is {kind}. Attach text, code, CSV, PDF or .docx instead.")
    if data.startswith(b"%PDF-") or (data and name.lower().endswith(".pdf")):
        return "PDF"
    return "Word file" if data and is_named_word else None


def with_attachments(message: str, attachments: Sequence[Attachment]) -> str:
    """Returns the text that the model is given: the files, and then the message."""
    return "\n\n".join(filter(None, [*map(_headed, attachments), message]))


def _headed(attachment: Attachment) -> str:
    # Under a bare "File:", a small model often answers that it cannot open files.
    return f"Here is the text of {attachment.name}:\n{fenced(attachment.text)}"


def _check_size(subject: str, size: int, limit: int, kind: str) -> None:
    if size > limit:
        raise DraftlightError(
            f"{subject} is too large: the limit for {kind} is {limit >> 20} MiB. Attach a part of it."
        )


def _document_text(name: str, kind: str, data: bytes) -> str:
    try:
        reader = subprocess.run(
            [sys.executable, "-P", "-m", READER, kind],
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
    answer = json.loads(reader.stdout)
    if "problem" in answer:
        raise DraftlightError(f"{name} {answer['problem']}")
    text = PAGE_BREAK.join(re.sub(r"\r\n?|\f", "\n", page) for page in answer["pages"])
    # A font's table can map a letter to NUL or to half a surrogate pair, which cannot be stored.
    return re.sub(r"[\0\ud800-\udfff]", "\ufffd", text)
