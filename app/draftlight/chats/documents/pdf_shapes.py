"""This marks the pictures and drawings of a PDF's page, and finds the text that a line strikes out."""

from ctypes import c_float
from itertools import pairwise

import pypdfium2 as pdfium
from pypdfium2 import raw

from .marks import Unread
from .pdf_glyphs import Glyph, Glyphs, Rect, actual_text, address, drawn_objects, is_coloured

# In points. Anything thinner is a rule or a bullet.
THICKEST_RULE = 3.0
SMALLEST_FIGURE = 6.0
MOST_FRAME_POINTS = 20  # a frame with rounded corners has fewer


class PageShapes:
    """A mark follows the text that was drawn before it, or else is among the `leading` ones."""

    def __init__(self, page: pdfium.PdfPage, glyphs: Glyphs) -> None:
        self.leading: list[str] = []
        self.picture_area = 0.0
        self._glyphs = glyphs
        self._last: Glyph | None = None
        self._has_drawing = False
        last_text = None
        for each, box in drawn_objects(page):
            if glyph := glyphs.last_of.get(address(each.raw)):
                self._last, last_text = glyph, each
            elif each.type == raw.FPDF_PAGEOBJ_TEXT:
                self._skipped_text(each, last_text, box)
                last_text = each
            elif each.type == raw.FPDF_PAGEOBJ_IMAGE:
                self._picture(box)
            elif each.type == raw.FPDF_PAGEOBJ_PATH:
                self._path(each, box)

    def _add(self, text: str) -> None:
        """A figure is often drawn in many pieces, which share a mark."""
        if self._last is None:
            self.leading += [text] * (text not in self.leading[-1:])
        elif not self._last.after.endswith(text):
            self._last.after += text

    def _skipped_text(self, text: pdfium.PdfObject, previous: pdfium.PdfObject | None, box: Rect) -> None:
        """PDFium gives no characters for spaces, for text printed twice to look bold, or for some emoji."""
        if box.sides[0] <= 0:
            return
        if (actual := actual_text(text)) is None:
            if not self._glyphs.within(box.grown(box.sides[0] / 2)):
                self._add(f" {Unread.SYMBOL.mark()}")
        elif actual.strip() and (previous is None or actual != actual_text(previous)):
            self._add(f" {actual}")

    def _picture(self, box: Rect) -> None:
        short, long = box.sides
        self.picture_area += short * long
        if short > THICKEST_RULE:
            self._add(f"\n{Unread.PICTURE.mark()}\n")

    def _path(self, path: pdfium.PdfObject, box: Rect) -> None:
        short, long = box.sides
        if short <= THICKEST_RULE < long:
            self._strike(box)
        elif short >= SMALLEST_FIGURE and not self._has_drawing and self._is_figure(path, box):
            self._has_drawing = True  # one mark for a page, since a chart's labels come between its shapes
            self._add(f"\n{Unread.DRAWING.mark()}\n")

    def _strike(self, rule: Rect) -> None:
        crossed = self._glyphs.within(rule.grown(1))
        if crossed:
            length = max(each.end for each in crossed) - min(each.start for each in crossed)
            # A chart's grid line runs on past the labels that it crosses.
            if 0.7 * length < rule.sides[1] < length + 1.5 * crossed[0].size:
                for glyph in crossed:
                    glyph.is_struck = True

    def _is_figure(self, path: pdfium.PdfObject, box: Rect) -> bool:
        """A table's grid, an empty box to write in, and a frame or shading around text are no figures."""
        points = []
        x, y = c_float(), c_float()
        for index in range(raw.FPDFPath_CountSegments(path)):
            segment = raw.FPDFPath_GetPathSegment(path, index)
            raw.FPDFPathSegment_GetPoint(segment, x, y)
            points.append((x.value, y.value, raw.FPDFPathSegment_GetType(segment) != raw.FPDF_SEGMENT_MOVETO))
        is_square = all(
            not is_drawn or min(abs(x1 - x0), abs(y1 - y0)) < 0.01
            for (x0, y0, _), (x1, y1, is_drawn) in pairwise(points)
        )
        if is_square:
            return is_coloured(path) and not self._glyphs.within(box)
        return len(points) > MOST_FRAME_POINTS or not self._glyphs.within(box)
