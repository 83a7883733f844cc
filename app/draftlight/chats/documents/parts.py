"""This finds a file's pages or lines, writes out stretches of it for the model, and names them."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from draftlight_models.errors import DraftlightError

from ..records import UnsentFile

PAGE_BREAK = "\f"
LONGEST_SPAN = 200  # characters
MOST_RUNS_NAMED = 12
RANGE = re.compile(r"(\d{1,9})(?:(-)(\d{0,9}))?")


class Stretch(NamedTuple):
    """These are offsets into a file's text."""

    start: int
    end: int


def has_pages(file: UnsentFile) -> bool:
    return not file.encoding and PAGE_BREAK in file.text


class Document:
    """A PDF is counted in pages, and so is a Word file that notes them. Any other is counted in lines."""

    def __init__(self, file: UnsentFile) -> None:
        self.file = file
        self.text = file.text
        self.unit = "page" if has_pages(file) else "line"

    @cached_property
    def starts(self) -> list[int]:
        separator = PAGE_BREAK if self.unit == "page" else "\n"
        return [0, *(found.end() for found in re.finditer(separator, self.text))]

    def stretch(self, first: int, last: int) -> Stretch:
        """Takes numbers of pages or lines, which start at 1."""
        end = self.starts[last] - 1 if last < len(self.starts) else len(self.text)
        return Stretch(self.starts[first - 1], end)

    def wanted(self) -> list[Stretch]:
        """Gives the stretches that the user asked for, or else the whole text."""
        span = self.file.span
        if not span:
            return [Stretch(0, len(self.text))]
        stretches = merged(self.stretch(*each) for each in self._ranges(span))
        if not self.with_text(stretches):
            raise DraftlightError(f"There is no text on {self.named(stretches)}.")
        return stretches

    def written(self, stretches: Sequence[Stretch]) -> str:
        """Labels each piece with its place, so that the model can be asked about a page and can cite one."""
        if self.unit == "line" and list(stretches) == [(0, len(self.text))]:
            return self.text
        pieces = []
        for stretch in stretches:
            texts = self.text[stretch.start : stretch.end]
            if self.unit == "line":
                pieces.append((self.named([stretch]), texts))
            else:
                pages = enumerate(texts.split(PAGE_BREAK), self._number_at(stretch.start))
                pieces += [(f"page {number}", text) for number, text in pages]
        texts_by_label = [(label.capitalize(), text.strip("\n")) for label, text in pieces if text.strip()]
        return "\n\n".join(f"[{label}]\n{text}" for label, text in texts_by_label)

    def named(self, stretches: Iterable[Stretch]) -> str:
        """Gives words such as "pages 3, 5 and 9"."""
        return in_words(self.numbers(stretches), self.unit)

    def placed(self, stretches: Iterable[Stretch]) -> str:
        return f"{self.named(stretches)} of {len(self.starts):,}"

    def pages_of(self, stretches: Iterable[Stretch]) -> list[Stretch]:
        """Gives the whole of each page that the stretches touch."""
        return [self.stretch(number, number) for number in self.numbers(stretches) if self.unit == "page"]

    def with_text(self, stretches: Iterable[Stretch]) -> list[Stretch]:
        return [each for each in stretches if self.text[each.start : each.end].strip()]

    def numbers(self, stretches: Iterable[Stretch]) -> list[int]:
        runs = [(self._number_at(start), self._number_at(max(start, end - 1))) for start, end in stretches]
        return sorted({number for first, last in runs for number in range(first, last + 1)})

    def _number_at(self, offset: int) -> int:
        return bisect_right(self.starts, offset)

    def _ranges(self, span: str) -> Iterable[tuple[int, int]]:
        """Reads ranges as people type them: "3-7, 10", "pages 3 to 7" or "45-"."""
        count = len(self.starts)
        text = unicodedata.normalize("NFKC", span[: LONGEST_SPAN + 1]).lower()
        text = re.sub(r"\s*(?:[-‐‑–—−]|\bto\b|\.\.)\s*", "-", text)
        words = re.sub(r"\b(?:pages?|pp?|lines?|and)\b\.?|[,;]", " ", text).split()
        for found in map(RANGE.fullmatch, words or [""]):
            if not found or len(text) > LONGEST_SPAN:
                raise DraftlightError(f"Give the {self.unit}s as numbers, such as 3-7, 10.")
            first = int(found[1])
            last = int(found[3] or count) if found[2] else first
            if not 1 <= first <= min(last, count):
                raise DraftlightError(f"{found[0]} is not within {self.unit}s 1–{count}, in that order.")
            yield first, min(last, count)


def in_words(numbers: Sequence[int], unit: str) -> str:
    grouped = groupby(enumerate(numbers), key=lambda each: each[1] - each[0])
    runs = [[number for _, number in run] for _, run in grouped]
    names = [f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:MOST_RUNS_NAMED]]
    if more := sum(map(len, runs[MOST_RUNS_NAMED:])):
        names.append(f"{more:,} more")
    listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    return f"{unit}{'s' * (len(numbers) > 1)} {listed}"


def merged(stretches: Iterable[Stretch]) -> list[Stretch]:
    """Puts stretches in order, and joins those that overlap or touch."""
    joined: list[Stretch] = []
    for each in sorted(stretches):
        if joined and each.start <= joined[-1].end + 1:
            joined[-1] = Stretch(joined[-1].start, max(joined[-1].end, each.end))
        else:
            joined.append(each)
    return joined


def without(stretches: Iterable[Stretch], others: Iterable[Stretch]) -> list[Stretch]:
    holes = merged(others)
    rest = []
    for start, end in stretches:
        for hole in holes[bisect_right(holes, start, key=lambda hole: hole.end) :]:
            if hole.start >= end:
                break
            rest.append(Stretch(start, hole.start))
            start = hole.end
        rest.append(Stretch(start, end))
    return [each for each in rest if each.start < each.end]
