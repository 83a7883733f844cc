"""Whatever a reader cannot turn into text leaves a mark in it, and the marks give the notes for the user."""

import re
from collections import defaultdict
from enum import StrEnum

MOST_PAGES_NAMED = 8
LONGEST_DETAIL = 300  # characters
STAMP_LENGTH = 40  # a scanner may add this much real text: its name, a date, a page number
NO_TEXT = "[No text could be read on this page]"
TRACKED_CHANGES = "[Tracked changes are accepted, and deleted text is left out]"


class Unread(StrEnum):
    PICTURE = "picture"
    SCAN = "full-page picture"
    DRAWING = "drawing"
    CHART = "chart"
    OBJECT = "embedded object"
    FILE = "attached file"
    ANNOTATION = "annotation"
    FIELD = "field"
    SYMBOL = "symbol"
    TEXT = "text fragment"
    UNKNOWN = "unknown element"

    def mark(self, detail: str = "") -> str:
        detail = " ".join(detail.replace("[", "(").replace("]", ")").split())
        if len(detail) > LONGEST_DETAIL:
            detail = f"{detail[:LONGEST_DETAIL]}…"
        return f"[{self.capitalize()} not read{detail and ': '}{detail}]"


KINDS = "|".join(kind.capitalize() for kind in Unread)
MARK = re.compile(rf"\[({KINDS}) not read(?:: [^][\n]*)?\]|{re.escape(NO_TEXT)}|{re.escape(TRACKED_CHANGES)}")


def has_text(text: str) -> bool:
    """Neither marks nor the Markdown around them count."""
    return bool(re.search(r"[^\s|#-]", MARK.sub("", text)))


def is_scanned(text: str) -> bool:
    """Says whether any page in it is mostly a picture, or gave no text."""
    return NO_TEXT in text or Unread.SCAN.mark() in text


def is_readable(page: str) -> bool:
    return len(MARK.sub("", page).strip()) >= (STAMP_LENGTH if Unread.SCAN.mark() in page else 1)


def notes_on(pages: list[str]) -> tuple[str, ...]:
    """Gives a sentence for each kind of mark."""
    places = defaultdict(list)
    for number, page in enumerate(pages, start=1):
        for found in MARK.finditer(page):
            places[found[1] or found[0]].append(number)
    return tuple(_note(kind, numbers, len(pages) > 1) for kind, numbers in places.items())


def _note(kind: str, numbers: list[int], names_pages: bool) -> str:
    if kind == TRACKED_CHANGES:
        return "Tracked changes were read as accepted."
    where = f" on {_pages_named(sorted(set(numbers)))}" if names_pages else ""
    if kind == NO_TEXT:
        return f"No text could be read{where}."
    if len(numbers) == 1:
        return f"1 {kind.lower()}{where} was not read."
    return f"{len(numbers):,} {kind.lower()}s{where} were not read."


def _pages_named(numbers: list[int]) -> str:
    *names, last = map(str, numbers[:MOST_PAGES_NAMED])
    if more := len(numbers[MOST_PAGES_NAMED:]):
        names, last = [*names, last], f"{more:,} more"
    return f"pages {', '.join(names)} and {last}" if names else f"page {last}"
