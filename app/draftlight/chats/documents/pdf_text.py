"""This gives the text of each page of a PDF."""

import io
import logging
import re
import sys
from logging.handlers import BufferingHandler
from typing import Any, cast

from pypdf import PageObject, PdfReader
from pypdf.errors import FileNotDecryptedError, LimitReachedError
from pypdf.generic import DictionaryObject, NumberObject

from .limits import (
    MAX_TEXT_BYTES,
    MAX_UNPACKED_BYTES,
    TOO_MUCH_TEXT,
    UNPACKS_TOO_FAR,
    Unreadable,
    check_pages,
)

STAMP_LENGTH = 40  # a scanner may add this much real text: its name, a date, a page number
MOST_UNMAPPED_IN_A_ROW = 3  # a bullet or a lone symbol is no reason to skip a page
NUMBERED_GLYPH = re.compile(r"/(?:[A-Za-z]|cid|glyph|index|gid)?\d[0-9A-Fa-f]*")
DAMAGED = "is a damaged PDF. Save or download it again."
UNMAPPED = (
    "has a font that does not say which letters it draws, so its text would be gibberish. "
    "Export it again from its source, or run it through text recognition (OCR)."
)
SCANNED = (
    "is scanned or holds only pictures: there is no text to read on any page. "
    "Run it through text recognition (OCR)."
)


def pdf_pages(data: bytes) -> list[str]:
    """A page with no text that can be read is empty."""
    try:
        return _pages(PdfReader(io.BytesIO(data)))
    except FileNotDecryptedError:
        raise Unreadable("is encrypted. Save a copy without the password, and attach that.") from None
    except LimitReachedError:
        raise Unreadable(f"is damaged, or {UNPACKS_TOO_FAR}") from None


def _pages(reader: PdfReader) -> list[str]:
    # The parser only logs a stream that it cannot unpack, and goes on without its text.
    lost_streams = BufferingHandler(sys.maxsize)
    logging.getLogger("pypdf.filters").addHandler(lost_streams)
    _check_size(reader)
    read = []
    length = 0
    for page in reader.pages:
        read.append(text := _page_text(page))
        if (length := length + len(text or "")) > MAX_TEXT_BYTES:
            raise Unreadable(TOO_MUCH_TEXT)
    if lost_streams.buffer:
        raise Unreadable(DAMAGED)
    filled_in = [f"{name}: {value}" for name, value in reader.get_form_text_fields().items() if value]
    if not length and not filled_in:
        raise Unreadable(UNMAPPED if None in read else SCANNED)
    pages = [text or "" for text in read]
    last = max((number for number, text in enumerate(pages) if text), default=0)
    pages[last] = "\n".join([pages[last], "", *filled_in]).strip()
    return pages


def _check_size(reader: PdfReader) -> None:
    """Unpacking the pages takes a small part of the time that reading their text does."""
    page_tree = cast(DictionaryObject, reader.root_object["/Pages"])
    declared = page_tree.get("/Count", NumberObject(0)).get_object()
    check_pages(declared)
    check_pages(len(reader.pages))
    if len(reader.pages) < declared:
        raise Unreadable(DAMAGED)
    unpacked = 0
    for page in reader.pages:
        contents = page.get_contents()
        if contents is None and "/Contents" in page:
            raise Unreadable(DAMAGED)
        unpacked += 0 if contents is None else len(contents.get_data())
        if unpacked > MAX_UNPACKED_BYTES:
            raise Unreadable(UNPACKS_TOO_FAR)


def _page_text(page: PageObject) -> str | None:
    """Returns None for a page whose font would give gibberish."""
    drawn_areas = []
    unmapped_in_a_row = [0]

    def note_drawing(operator: bytes, _operands: Any, matrix: Any, _text_matrix: Any) -> None:
        if operator in (b"Do", b"INLINE IMAGE"):
            drawn_areas.append(abs(matrix[0] * matrix[3] - matrix[1] * matrix[2]))

    def note_text(text: str, _matrix: Any, _text_matrix: Any, font: Any, _size: Any) -> None:
        if glyphs := len("".join(NUMBERED_GLYPH.sub("?", text).split())):
            unmapped_in_a_row.append(unmapped_in_a_row[-1] + glyphs if font and _is_unmapped(font) else 0)

    text = page.extract_text(visitor_operand_before=note_drawing, visitor_text=note_text).strip()
    if max(unmapped_in_a_row) > MOST_UNMAPPED_IN_A_ROW:
        return None
    mostly_picture = sum(drawn_areas) > abs(page.mediabox.width * page.mediabox.height) / 2
    return "" if mostly_picture and len(text) < STAMP_LENGTH else text


def _is_unmapped(font: Any) -> bool:
    """Tells whether a font's codes are only numbers for shapes, which the parser takes for letters."""
    if "/ToUnicode" in font:
        return False
    if "/Encoding" not in font:
        is_subset = "+" in str(font.get("/BaseFont"))
        return is_subset and font.get("/Subtype") == "/TrueType"
    encoding = font["/Encoding"]
    if font.get("/Subtype") == "/Type0":
        return not isinstance(encoding, str) or encoding.startswith("/Identity")
    if not isinstance(encoding, dict) or "/Differences" not in encoding:
        return False
    names = [name for name in encoding["/Differences"] if isinstance(name, str) and name != "/.notdef"]
    return sum(bool(NUMBERED_GLYPH.fullmatch(name)) for name in names) > len(names) / 2
