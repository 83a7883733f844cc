"""This reads the text and JSON that users bring."""

import codecs
import json
import re

from draftlight_models.errors import DraftlightError

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "UTF-8",
    codecs.BOM_UTF32_LE: "UTF-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}
CONTROL = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")  # not those that logs of a terminal hold


def decode_text(data: bytes, source: str) -> str:
    """Decodes UTF-8, UTF-16 or Windows-1252, and makes the line ends plain."""
    marked = next((name for mark, name in BYTE_ORDER_MARKS.items() if data.startswith(mark)), None)
    encoding = marked or _unmarked_encoding(data)
    binary = DraftlightError(f"{source} is not text: it holds binary data.")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if not marked and _is_binary(data.decode("latin-1")):
            raise binary from error
        raise DraftlightError(
            f"{source} is damaged, or in an encoding other than UTF-8, UTF-16 and Windows-1252 "
            f"(see byte {error.start}). Save it as UTF-8."
        ) from error
    if _is_binary(text):
        raise binary
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _is_binary(text: str) -> bool:
    return "\0" in text or CONTROL.subn("", text)[1] > max(1, len(text) // 20)


def _unmarked_encoding(data: bytes) -> str:
    if _is_binary(data.decode("latin-1")):
        return _utf16_byte_order(data) or "UTF-8"
    return "Windows-1252" if _is_western(data) else "UTF-8"


def _utf16_byte_order(data: bytes) -> str | None:
    """Almost any bytes decode as UTF-16, so it takes spaces, line ends or mostly ASCII to believe it."""
    scores = {}
    for encoding in ("UTF-16-LE", "UTF-16-BE"):
        text = data.decode(encoding, "replace")
        blanks = text.count(" ") + text.count("\n")
        plain = len(text.encode("ascii", "ignore"))
        if (blanks or plain > len(text) / 2) and not re.search("[\0\ufffd]", text):
            scores[encoding] = (blanks, plain)
    return max(scores, key=scores.__getitem__, default=None)


def _is_western(data: bytes) -> bool:
    """Almost any bytes decode as Windows-1252 too, but damaged UTF-8 and other scripts would be garbled."""
    high = len(data) - len(data.decode("ascii", "ignore"))
    not_utf8 = len(data) - len(data.decode("utf-8", "ignore").encode())
    in_long_runs = sum(len(run) for run in re.findall(rb"[\x80-\xff]{4,}", data) if len(set(run)) > 1)
    return not_utf8 > high / 2 and in_long_runs < high / 3


def parse_json(text: str, source: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        raise DraftlightError(
            f"{source} is not JSON, or is cut short: {error.msg} ({line}column {error.colno})."
        ) from error
    except ValueError as error:
        raise DraftlightError(f"{source} holds a number with too many digits.") from error
    except RecursionError as error:
        raise DraftlightError(f"{source} is nested too deeply.") from error
