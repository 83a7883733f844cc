"""This reads the text and JSON that users bring."""

import codecs
import json
import re
from typing import TYPE_CHECKING, NamedTuple

from draftlight_models.errors import DraftlightError

if TYPE_CHECKING:
    from chardet import DetectionDict

# A log's colour codes begin with a control character, which the detector would take for binary data.
TERMINAL_CODE = re.compile(rb"\x1b(?=\[|\(B\x1b\[)")
# These are offered on the page, by Python's name for each. Any other that Python knows can be read too.
ENCODINGS = {
    "utf-8": ("UTF-8", "Unicode"),
    "utf-16": ("UTF-16", "Unicode, with a byte order mark"),
    "utf-16-le": ("UTF-16 LE", "Unicode"),
    "utf-16-be": ("UTF-16 BE", "Unicode"),
    "cp1252": ("Windows-1252", "Western European"),
    "mac-roman": ("Mac Roman", "Western European"),
    "cp850": ("DOS 850", "Western European"),
    "cp1250": ("Windows-1250", "Central European"),
    "iso8859-2": ("ISO-8859-2", "Central European"),
    "cp1257": ("Windows-1257", "Baltic"),
    "cp1251": ("Windows-1251", "Cyrillic"),
    "koi8-r": ("KOI8-R", "Russian"),
    "koi8-u": ("KOI8-U", "Ukrainian"),
    "cp866": ("DOS 866", "Cyrillic"),
    "cp1253": ("Windows-1253", "Greek"),
    "cp1254": ("Windows-1254", "Turkish"),
    "cp1255": ("Windows-1255", "Hebrew"),
    "cp1256": ("Windows-1256", "Arabic"),
    "cp874": ("Windows-874", "Thai"),
    "cp1258": ("Windows-1258", "Vietnamese"),
    "cp932": ("Shift-JIS", "Japanese"),
    "euc_jis_2004": ("EUC-JP", "Japanese"),
    "gb18030": ("GB18030", "Simplified Chinese"),
    "big5hkscs": ("Big5", "Traditional Chinese"),
    "cp949": ("Windows-949", "Korean"),
}


class Undecodable(DraftlightError):
    """These bytes gave no text, though they may in another encoding."""


class Decoded(NamedTuple):
    text: str
    encoding: str  # Python's name for it


def decode_text(data: bytes, source: str, encoding: str | None = None) -> Decoded:
    """Decodes the bytes in this encoding, or else in the one detected, and makes the line ends plain."""
    if not (encoding := encoding or _detect(data, source)["encoding"]):
        raise Undecodable(f"{source} does not look like text: it seems to hold binary data.")
    try:
        encoding = codecs.lookup(encoding).name
        text = data.decode(encoding)
        text.encode()  # some codecs can give half of a surrogate pair
    except UnicodeError as error:
        raise Undecodable(f"{source} is damaged, or is not in {encoding_name(encoding)}.") from error
    except (LookupError, ValueError) as error:
        raise DraftlightError(f"{encoding!r} is not an encoding. Try utf-8 or windows-1252.") from error
    if "\0" in text:
        raise Undecodable(f"{source} holds binary data, or is not in {encoding_name(encoding)}.")
    if encoding in ("ascii", "utf-8-sig"):  # users know both as UTF-8
        encoding = "utf-8"
    return Decoded(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), encoding)


def encoding_name(encoding: str) -> str:
    return ENCODINGS[encoding][0] if encoding in ENCODINGS else encoding.upper()


def is_regional(encoding: str) -> bool:
    """Any encoding but Unicode can only be guessed, so the user is told of it."""
    return bool(encoding) and not encoding.startswith("utf-")


def media_type(data: bytes, source: str) -> str:
    """Tells a file's kind from its first bytes, such as "image/png"."""
    return _detect(data, source)["mime_type"] or ""


def _detect(data: bytes, source: str) -> "DetectionDict":
    try:
        import chardet  # only now, since the terminal commands must start without it
    except ImportError as error:
        raise DraftlightError(f"{source} needs --encoding, since chardet is not installed.") from error
    data = TERMINAL_CODE.sub(b" ", data)
    era = chardet.EncodingEra.MODERN_WEB
    return chardet.detect(data, encoding_era=era, max_bytes=len(data) + 1, compat_names=False)


def parse_json(text: str | bytes, source: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in error.doc else ""
        raise DraftlightError(
            f"{source} is not JSON, or is cut short: {error.msg} ({line}column {error.colno})."
        ) from error
    except UnicodeDecodeError as error:
        raise DraftlightError(f"{source} is damaged, or is not in UTF-8. Save it as UTF-8.") from error
    except ValueError as error:
        raise DraftlightError(f"{source} holds a number with too many digits.") from error
    except RecursionError as error:
        raise DraftlightError(f"{source} is nested too deeply.") from error
