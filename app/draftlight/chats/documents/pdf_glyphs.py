"""This asks PDFium for what a page draws: each character with its size and place, and the shapes between."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from ctypes import addressof, c_double, c_int, c_ubyte, c_uint, c_ulong, create_string_buffer
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pypdfium2 as pdfium
from pypdf.generic import create_string_object
from pypdfium2 import raw

from .marks import Unread
from .spans import SYMBOL_FONTS, SYMBOL_PAGE, in_unicode

UNMAPPED = Unread.TEXT.mark()
MIDDLE = 0.3  # of a character's size: how far above its baseline a line strikes it out
LINE_END_HYPHEN = "\x02"  # PDFium gives this for both the hyphen and the line break
MAX_NESTING = 64


class Rect(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float

    @property
    def sides(self) -> list[float]:
        """The shorter comes first."""
        return sorted([self.right - self.left, self.top - self.bottom])

    def grown(self, by: float) -> "Rect":
        return Rect(self.left - by, self.bottom - by, self.right + by, self.top + by)


@dataclass(slots=True)
class Glyph:
    text: str
    gap: str  # the space or line break that PDFium sees before it
    size: float
    start: float  # these three are measured along and across its own line, which may be turned
    end: float
    baseline: float
    x: float  # its middle, on the page
    y: float
    is_struck: bool = False
    before: str = ""  # what is written beside it, such as a tick, a link's address or a mark
    after: str = ""


class Typeface(NamedTuple):
    """The characters of one text object share this."""

    font: str
    size: float
    cos: float
    sin: float


class Glyphs:
    def __init__(self, page: pdfium.PdfPage, unmapped_fonts: set[str]) -> None:
        self.all: list[Glyph] = []
        self.last_of: dict[int, Glyph] = {}  # by the address of its text object
        text_page = page.get_textpage()
        self._read(text_page.raw, unmapped_fonts)
        text_page.close()

    def within(self, box: Rect) -> list[Glyph]:
        """Gives those whose middle is in the box, in reading order."""
        heights, order = self._by_height
        level = order[bisect_left(heights, box.bottom) : bisect_right(heights, box.top)]
        return [self.all[at] for at in sorted(at for at in level if box.left <= self.all[at].x <= box.right)]

    @cached_property
    def _by_height(self) -> tuple[list[float], list[int]]:
        order = sorted(range(len(self.all)), key=lambda at: self.all[at].y)
        return [self.all[at].y for at in order], order

    def _read(self, text_page: Any, unmapped_fonts: set[str]) -> None:
        typefaces: dict[int, Typeface] = {}
        x, y, box = c_double(), c_double(), raw.FS_RECTF()
        gap = ""
        for index in range(raw.FPDFText_CountChars(text_page)):
            text = chr(raw.FPDFText_GetUnicode(text_page, index))
            is_unmapped = raw.FPDFText_HasUnicodeMapError(text_page, index) and text != " "
            if text.isspace() and not is_unmapped:
                gap = "\n" if text in "\r\n" else gap or " "
                continue
            owner = address(raw.FPDFText_GetTextObject(text_page, index))
            if owner not in typefaces:
                typefaces[owner] = _typeface(text_page, index)
            font, size, cos, sin = typefaces[owner]
            raw.FPDFText_GetCharOrigin(text_page, index, x, y)
            raw.FPDFText_GetLooseCharBox(text_page, index, box)
            start, baseline = x.value * cos + y.value * sin, y.value * cos - x.value * sin
            end = max(box.left * cos, box.right * cos) + max(box.bottom * sin, box.top * sin)
            along, across = (start + end) / 2, baseline + MIDDLE * size
            middle = along * cos - across * sin, along * sin + across * cos
            is_hyphen = text == LINE_END_HYPHEN and raw.FPDFText_IsHyphen(text_page, index)
            text = "-" if is_hyphen else _meaning(text, font, is_unmapped or font in unmapped_fonts)
            self.all.append(Glyph(text, gap, size, start, end, baseline, *middle))
            self.last_of[owner] = self.all[-1]
            gap = "\n" if is_hyphen else ""


def address(handle: Any) -> int:
    return addressof(handle.contents) if handle else 0


def _typeface(text_page: Any, index: int) -> Typeface:
    name, matrix = create_string_buffer(256), raw.FS_MATRIX()
    raw.FPDFText_GetFontInfo(text_page, index, name, len(name), c_int())
    raw.FPDFText_GetMatrix(text_page, index, matrix)
    size = raw.FPDFText_GetFontSize(text_page, index)
    angle = math.atan2(matrix.b * size, matrix.a * size)
    cos, sin = math.cos(angle), math.sin(angle)
    font = name.value.decode("latin-1").rpartition("+")[2]
    return Typeface(font, abs(size * (matrix.d * cos - matrix.c * sin)), cos, sin)


def _meaning(character: str, font: str, is_unmapped: bool) -> str:
    if is_unmapped or character < " " or character == "\ufffd":
        return UNMAPPED
    if character.isascii():
        return character
    # Unlike Word, a PDF gives a symbol font's own code only as a private character.
    name = re.sub(r"-?(Regular|MT)$", "", font).replace("dings2", "dings 2").replace("dings3", "dings 3")
    return in_unicode(character, name if name in SYMBOL_FONTS and ord(character) >= SYMBOL_PAGE else "")


def drawn_objects(page: pdfium.PdfPage) -> Iterator[tuple[pdfium.PdfObject, Rect]]:
    """Gives every text, path and image in the order of drawing, with its box on the page."""
    matrices = [pdfium.PdfMatrix()]
    for each in page.get_objects(max_depth=MAX_NESTING):
        del matrices[each.level + 1 :]
        if each.type == raw.FPDF_PAGEOBJ_FORM:
            matrices.append(each.get_matrix().multiply(matrices[-1]))
        else:
            yield each, Rect(*matrices[-1].on_rect(*each.get_bounds()))


def actual_text(text_object: pdfium.PdfObject) -> str | None:
    """Gives the text that the file says these shapes stand for, as it does for an emoji."""
    value, length = create_string_buffer(1024), c_ulong()
    buffer = (c_ubyte * len(value)).from_buffer(value)
    for index in range(raw.FPDFPageObj_CountMarks(text_object)):
        mark = raw.FPDFPageObj_GetMark(text_object, index)
        if raw.FPDFPageObjMark_GetParamBlobValue(mark, b"ActualText", buffer, len(value), length):
            return str(create_string_object(value.raw[: length.value]))
    return None


def is_coloured(path: pdfium.PdfObject) -> bool:
    """Tells whether a path is filled, and not with white."""
    fill, colour = c_int(), [c_uint() for _ in "rgba"]
    raw.FPDFPath_GetDrawMode(path, fill, c_int())
    raw.FPDFPageObj_GetFillColor(path, *colour)
    *shades, opacity = (each.value for each in colour)
    return bool(fill.value and opacity) and min(shades) < 255
