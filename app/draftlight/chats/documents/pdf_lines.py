"""This joins a page's characters into lines, by their size and place. Distances are in font sizes."""

import math
import re
import unicodedata
from bisect import bisect
from collections.abc import Iterator
from itertools import groupby, pairwise
from operator import itemgetter

from .pdf_glyphs import UNMAPPED, Glyph
from .spans import LOWERED, RAISED, Span, written

WORD_GAP = 0.18
COLUMN_GAP = 1.2
SCRIPT_GAP = 0.4  # a raised or lowered character stands no further from its neighbour
LONGEST_SCRIPT = 30  # characters
PLAIN = (False, "")
DIRECTIONS = {"L": "L", "R": "R", "AL": "R", "EN": "1", "AN": "1", "ET": "%"}
# In a line's directions: what reads to the right within text that reads to the left, and the reverse.
RIGHTWARD = re.compile(r"[1%]*L(?:[^R]*[L1])?%?|%?1(?:\.?1)*%?")
LEFTWARD = re.compile(r"R(?:[^L]*R)?")
MIRRORED = str.maketrans("()[]{}<>«»", ")(][}{><»«")
UNMAPPED_RUN = re.compile(rf"{re.escape(UNMAPPED)}(?:\s*{re.escape(UNMAPPED)})+")


def page_text(glyphs: list[Glyph]) -> str:
    rows = [_in_reading_order(line) for line in _lines(glyphs)]
    for is_table, table in groupby(rows, key=lambda row: any(glyph.gap == "\t" for glyph in row[1:])):
        if is_table:
            _keep_columns(list(table))
    lines = [_spans(row) for row in rows]
    # A raised number is a footnote's mark, and no power, if a line of the page begins with it.
    footnotes = {line[0].text for line in lines if line[0].script == RAISED}
    text = "\n".join(written(_with_footnotes(line, footnotes)) for line in lines)
    return re.sub(r"\n[\n ]+", "\n", UNMAPPED_RUN.sub(UNMAPPED, text))


def _lines(glyphs: list[Glyph]) -> Iterator[list[Glyph]]:
    """PDFium also breaks a line at a raised or lowered character, which is mended here."""
    line = glyphs[:1]
    for first in line:
        first.gap = ""
    for last, glyph in pairwise(glyphs):
        size = max(last.size, glyph.size)
        distance = glyph.start - last.end
        is_level = abs(glyph.baseline - last.baseline) <= 0.7 * size
        if glyph.gap == "\n" or (not is_level and _are_stacked(last, glyph)):
            if not is_level or distance < -size:
                yield line
                line, glyph.gap = [], ""
            else:
                glyph.gap = _gap(distance, size)
        elif distance > COLUMN_GAP * size > 0 and _direction(glyph) != "R":
            glyph.gap = "\t"
        line.append(glyph)
    if line:
        yield line


def _are_stacked(last: Glyph, glyph: Glyph) -> bool:
    """PDFium joins a column of digits into one word, as is right only for Chinese and Japanese."""
    is_wide = any(unicodedata.east_asian_width(each.text[0]) in "WF" for each in (last, glyph))
    return not is_wide and math.dist((last.x, last.y), (glyph.x, glyph.y)) > 0.95 * glyph.size


def _gap(distance: float, size: float) -> str:
    return "\t" if distance > COLUMN_GAP * size else " " if distance > WORD_GAP * size else ""


def _keep_columns(rows: list[list[Glyph]]) -> None:
    """Gives an empty cell its tab, or the values after it would move into the wrong columns."""
    cells = [_cells(row) for row in rows]
    columns = max(cells, key=len)
    borders = [(left[-1].end + right[0].start) / 2 for left, right in pairwise(columns)]
    if borders != sorted(borders) or columns[0][0].start > columns[1][0].start:
        return  # it reads to the left
    for row in cells:
        last = 0
        for at, cell in enumerate(row):
            nearest = bisect(borders, (cell[0].start + cell[-1].end) / 2)
            column = max(min(nearest, len(columns) - len(row) + at), last + bool(at))
            cell[0].gap, last = "\t" * (column - last), column


def _cells(row: list[Glyph]) -> list[list[Glyph]]:
    starts = [0, *(at for at, glyph in enumerate(row) if at and glyph.gap == "\t"), len(row)]
    return [row[start:end] for start, end in pairwise(starts)]


def _spans(line: list[Glyph]) -> list[Span]:
    groups = groupby((piece for piece in _pieces(line) if piece[0]), key=itemgetter(1))
    return [Span("".join(text for text, _ in group), *look) for look, group in groups]


def _pieces(line: list[Glyph]) -> Iterator[tuple[str, tuple[bool, str]]]:
    """Gives each bit of text with its look: whether it is struck out, and its script."""
    runs = [list(run) for _, run in groupby(line, key=lambda each: (round(each.size), round(each.baseline)))]
    base = last = None
    last_look = PLAIN
    for run in runs:
        if base and last:
            script = _script(run, base) if run[0].start - last.end < SCRIPT_GAP * base.size else ""
        else:  # a footnote begins with its mark
            script = RAISED if len(runs) > 1 and len(run) < 4 and _is_mark(run, runs[1][0]) else ""
        base, last = base if script else run[0], run[-1]
        for glyph in run:
            look = glyph.is_struck, script
            if glyph.gap or glyph.before:
                yield glyph.gap + glyph.before, look if look == last_look else PLAIN
            yield glyph.text, look
            if glyph.after:
                yield glyph.after, PLAIN
            last_look = look


def _script(run: list[Glyph], base: Glyph) -> str:
    """The text beside a drop cap is raised too, but is far smaller."""
    size, rise = run[0].size, run[0].baseline - base.baseline
    if len(run) > LONGEST_SCRIPT or not 0.45 * base.size < size < 1.05 * base.size:
        return ""
    least = base.size * (0.08 if size < 0.9 * base.size else 0.25)
    return RAISED if rise > least else LOWERED if rise < -least else ""


def _is_mark(run: list[Glyph], following: Glyph) -> bool:
    return run[0].size < 0.9 * following.size and _script(run, following) == RAISED


def _with_footnotes(line: list[Span], footnotes: set[str]) -> Iterator[Span]:
    for at, span in enumerate(line):
        is_footnote = span.script == RAISED and span.text in footnotes
        yield Span(f"{' ' * bool(at)}[^{span.text}]", span.is_struck) if is_footnote else span


def _direction(glyph: Glyph) -> str:
    if glyph.text.isascii() and not glyph.text.isalnum():
        return "%" if glyph.text in "%$#" else "."
    return DIRECTIONS.get(unicodedata.bidirectional(glyph.text[0]), ".")


def _in_reading_order(line: list[Glyph]) -> list[Glyph]:
    """Orders a line that has Arabic or Hebrew by place, since PDFium turns some of its words around."""
    if all(glyph.text.isascii() or _direction(glyph) != "R" for glyph in line):
        return line
    drawn = _from_the_left(line)
    directions = "".join(" " if isinstance(each, str) else _direction(each) for each in drawn)
    is_leftward = directions.count("R") > directions.count("L")
    stretches = [(0, len(drawn))] if is_leftward else [each.span() for each in LEFTWARD.finditer(directions)]
    for start, end in stretches:
        for inner in RIGHTWARD.finditer(directions, start, end):
            _turn(drawn, *inner.span())  # turned twice, it keeps its order
        _turn(drawn, start, end)
    for before, each in pairwise(["", *drawn]):
        if isinstance(each, Glyph):
            each.gap = before if isinstance(before, str) else ""
    return [each for each in drawn if isinstance(each, Glyph)]


def _from_the_left(line: list[Glyph]) -> list[Glyph | str]:
    """Gives the characters as they stand on the page, with the gaps between them."""
    pieces: list[list[Glyph]] = []
    for last, glyph in pairwise([line[0], *line]):
        if pieces and not glyph.gap and _direction(last) == _direction(glyph) == "L":
            pieces[-1].append(glyph)
        else:
            pieces.append([glyph])
    drawn: list[Glyph | str] = []
    edge = min(glyph.start for glyph in line)
    for piece in sorted(pieces, key=lambda piece: piece[0].start):
        first, neighbour = piece[0], drawn[-1] if drawn else ""
        if unicodedata.combining(first.text[0]) and isinstance(neighbour, Glyph):
            # A vowel sign is drawn within its letter, and is read after it.
            drawn.insert(len(drawn) - (first.start > neighbour.start), first)
            continue
        gap = _gap(first.start - edge, first.size)
        if isinstance(neighbour, Glyph) and {_direction(neighbour), _direction(first)} == {"L", "R"}:
            gap = gap or " "
        drawn += [gap, *piece] if gap else piece
        edge = max(edge, piece[-1].end)
    return drawn


def _turn(drawn: list[Glyph | str], start: int, end: int) -> None:
    drawn[start:end] = reversed(drawn[start:end])
    for each in drawn[start:end]:
        if isinstance(each, Glyph) and len(each.text) == 1:
            each.text = each.text.translate(MIRRORED)
