"""This gives the text of each page of a PDF.

PDFium says what a page draws. pypdf reads the file's structure: its sizes, its damage and its annotations.
"""

import io
import logging
import sys
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from typing import Any, cast

import pypdfium2 as pdfium
from pypdf import PageObject, PdfReader
from pypdf.errors import FileNotDecryptedError, LimitReachedError
from pypdf.generic import BooleanObject, DictionaryObject, NumberObject

from .limits import (
    MAX_TEXT_BYTES,
    MAX_UNPACKED_BYTES,
    TOO_MUCH_TEXT,
    UNPACKS_TOO_FAR,
    Unreadable,
    check_pages,
)
from .marks import NO_TEXT, Unread, has_text, is_readable
from .pdf_annotations import annotate, entry
from .pdf_glyphs import UNMAPPED, Glyphs
from .pdf_lines import page_text
from .pdf_shapes import PageShapes

DAMAGED = "is a damaged PDF. Save or download it again."
GIBBERISH = (
    "has a font that does not say which letters it draws, so its text would be gibberish. "
    "Export it again from its source, or run it through text recognition (OCR)."
)


def pdf_pages(data: bytes) -> list[str]:
    try:
        reader = PdfReader(io.BytesIO(data))
        _check_streams(reader)
        return _pages(reader, pdfium.PdfDocument(data))
    except FileNotDecryptedError:
        raise Unreadable("is encrypted. Save a copy without the password, and attach that.") from None
    except LimitReachedError:
        raise Unreadable(f"is damaged, or {UNPACKS_TOO_FAR}") from None


def _pages(reader: PdfReader, document: pdfium.PdfDocument) -> list[str]:
    if entry(reader.root_object, "/NeedsRendering") == BooleanObject(True):
        raise Unreadable("is an XFA form, which only Adobe's reader draws. Print it to a PDF from there.")
    pages = []
    length = 0
    has_gibberish = False
    for page, drawn in zip(reader.pages, document, strict=True):
        glyphs = Glyphs(drawn, _unmapped_fonts(page))
        shapes = PageShapes(drawn, glyphs)
        annotations = annotate(page, glyphs)
        text = "\n".join([*map(str.strip, shapes.leading), page_text(glyphs.all)]).strip("\n")
        is_scan = shapes.picture_area > drawn.get_width() * drawn.get_height() / 2
        drawn.close()
        has_gibberish |= UNMAPPED in text
        if not has_text(text):
            text = NO_TEXT
        elif is_scan:
            text = text.replace(Unread.PICTURE.mark(), Unread.SCAN.mark(), 1)
        pages.append("\n".join([text, *annotations]))
        if (length := length + len(pages[-1])) > MAX_TEXT_BYTES:
            raise Unreadable(TOO_MUCH_TEXT)
    if has_gibberish and not any(map(is_readable, pages)):
        raise Unreadable(GIBBERISH)
    pages[-1] = "\n".join([pages[-1], *map(Unread.FILE.mark, reader.attachments)])
    return pages


def _check_streams(reader: PdfReader) -> None:
    """Unpacking the pages takes a small part of the time that reading their text does."""
    page_tree = cast(DictionaryObject, reader.root_object["/Pages"])
    declared = page_tree.get("/Count", NumberObject(0)).get_object()
    check_pages(declared)
    check_pages(len(reader.pages))
    if len(reader.pages) < declared:
        raise Unreadable(DAMAGED)
    # Both parsers go on without the text of a stream that they cannot unpack, but pypdf logs it.
    lost_streams = BufferingHandler(sys.maxsize)
    logging.getLogger("pypdf.filters").addHandler(lost_streams)
    unpacked = 0
    seen: set[int] = set()
    for page in reader.pages:
        contents = page.get_contents()
        if contents is None and "/Contents" in page:
            raise Unreadable(DAMAGED)
        for stream in [*([] if contents is None else [contents]), *_groups(page, seen)]:
            if (unpacked := unpacked + len(stream.get_data())) > MAX_UNPACKED_BYTES:
                raise Unreadable(UNPACKS_TOO_FAR)
    if lost_streams.buffer:
        raise Unreadable(DAMAGED)


def _resources(owner: Any, kind: str) -> list[Any]:
    return [each.get_object() for each in (entry(entry(owner, "/Resources"), kind) or {}).values()]


def _groups(owner: Any, seen: set[int]) -> Iterator[Any]:
    """Finds the form XObjects, which are streams that a page draws as a part of its own."""
    for each in _resources(owner, "/XObject"):
        if entry(each, "/Subtype") == "/Form" and id(each) not in seen:
            seen.add(id(each))
            yield each
            yield from _groups(each, seen)


def _unmapped_fonts(page: PageObject) -> set[str]:
    """A TrueType subset with no encoding numbers its shapes freely, and PDFium takes those for letters."""
    return {
        str(font["/BaseFont"]).rpartition("+")[2]
        for owner in [page, *_groups(page, set())]
        for font in _resources(owner, "/Font")
        if entry(font, "/Subtype") == "/TrueType"
        and "+" in str(entry(font, "/BaseFont"))
        and not {"/ToUnicode", "/Encoding"} & set(font)
    }
