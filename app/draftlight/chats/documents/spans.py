"""This writes out the formatting that changes what text means: struck out, raised, lowered, a symbol font."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from mammoth.docx.dingbats import dingbats

from .marks import Unread

RAISED, LOWERED = "^", "_"
CLEAR_WHEN_RAISED = re.compile(r"st|nd|rd|th|[®™©°*†‡′″]+")
SYMBOL_FONTS = {font for font, _ in dingbats}
SYMBOL_PAGE = 0xF000  # Windows keeps a symbol font's 256 codes here, among the private characters
# Few models or fonts know the exact characters for Wingdings' boxes and ticks.
COMMON_SIGNS = str.maketrans("🗹🗷⌧⮽🞎🞏🗆□❑❒🗸🗶🗴", "☑☒☒☒☐☐☐☐☐☐✓✗✗")
PRIVATE = re.compile("[\ue000-\uf8ff\U000f0000-\U0010ffff]")
LIGATURES = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]+")  # with the joined forms of Arabic letters


class Span(NamedTuple):
    text: str
    is_struck: bool = False
    script: str = ""  # RAISED or LOWERED


def written(spans: Iterable[Span]) -> str:
    """Gives "~~100~~80", "10^3" and "H_{2}O", where the bare text would read 10080, 103 and H2O."""
    pieces = []
    for is_struck, group in groupby((span for span in spans if span.text), key=lambda span: span.is_struck):
        text = _with_scripts(group)
        words = text.strip()
        pieces.append(text.replace(words, f"~~{words}~~", 1) if is_struck and words else text)
    return "".join(pieces)


def _with_scripts(spans: Iterable[Span]) -> str:
    groups = groupby(spans, key=lambda span: span.script)
    runs = [(script, "".join(span.text for span in group)) for script, group in groups]
    pieces = []
    for at, (script, text) in enumerate(runs):
        words = text.strip()
        if script and words and not (script == RAISED and CLEAR_WHEN_RAISED.fullmatch(words)):
            following = runs[at + 1][1] if at + 1 < len(runs) else ""
            runs_on = text.endswith(words) and re.match(r"[.,]?\w", following)
            is_plain = re.fullmatch(r"[-+−]?\d+|\w", words) and not runs_on
            text = text.replace(words, f"{script}{words}" if is_plain else f"{script}{{{words}}}", 1)
        pieces.append(text)
    return "".join(pieces)


def in_unicode(text: str, font: str = "") -> str:
    """Gives the characters that this font draws for the text, and marks those that only the font knows."""
    if font in SYMBOL_FONTS:
        text = "".join(_symbol(each, font) for each in text)
    text = LIGATURES.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    return PRIVATE.sub(Unread.SYMBOL.mark(), text)


def _symbol(character: str, font: str) -> str:
    code = ord(character)
    sign = dingbats.get((font, code - SYMBOL_PAGE if code >= SYMBOL_PAGE else code))
    return chr(sign).translate(COMMON_SIGNS) if sign else character


def address_after(text: str, address: str) -> str:
    """Gives what follows a link's text, which is nothing if that text is the address."""
    is_shown = text.strip().rstrip("/") in (address.rstrip("/"), address.removeprefix("mailto:"))
    return f" <{address}>" if address and not is_shown else ""


def comment(author: str, text: str) -> str:
    return f"[Comment{author and ' by '}{author}: {' '.join(text.split())}]"
