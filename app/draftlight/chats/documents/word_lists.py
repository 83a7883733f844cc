"""This counts a Word file's lists and numbered headings, since the file holds only the rules for them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element

LEVELS = 9
LARGEST_SPELT = 400  # a larger number is written in digits
NUMERALS = {"c": 100, "xc": 90, "l": 50, "xl": 40, "x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}


def value_of(element: Element, path: str) -> str | None:
    found = element.find(path)
    return None if found is None else found.get("val")


class Numbering:
    def __init__(self, definitions: Sequence[Element]) -> None:
        self._schemes = {each.get("abstractNumId"): each for each in definitions if each.tag == "abstractNum"}
        self._lists = {each.get("numId"): each for each in definitions if each.tag == "num"}
        self._counts: dict[Element, dict[int, int]] = defaultdict(dict)  # lists of one scheme count on
        self._begun: set[Element] = set()

    def label(self, paragraph: Element, style: Element) -> str:
        """Counts a paragraph, and gives what stands before its text, such as "4.2. " or "- "."""
        list_id, level_name = (
            value_of(paragraph, path) or value_of(style, path)
            for path in ("pPr/numPr/numId", "pPr/numPr/ilvl")
        )
        numbered = self._lists.get(list_id)
        scheme = None if numbered is None else self._schemes.get(value_of(numbered, "abstractNumId"))
        if numbered is None or scheme is None:
            return ""
        level = min(int(level_name or 0), LEVELS - 1)
        counts = self._count(numbered, scheme, level)
        if _rule(scheme, level, "numFmt") == "bullet":
            return "  " * level + "- "

        def number(place: re.Match[str]) -> str:
            at = int(place[1]) - 1
            return _spelt(counts.get(at, _start(scheme, at)), _rule(scheme, at, "numFmt"))

        label = re.sub(r"%([1-9])", number, _rule(scheme, level, "lvlText"))
        return label and f"{'  ' * level}{label} "

    def _count(self, numbered: Element, scheme: Element, level: int) -> dict[int, int]:
        counts = self._counts[scheme]
        if numbered not in self._begun:
            self._begun.add(numbered)
            for override in numbered.findall("lvlOverride"):
                if start := value_of(override, "startOverride"):
                    counts[int(override.get("ilvl", 0))] = int(start) - 1
        counts[level] = counts.get(level, _start(scheme, level) - 1) + 1
        for deeper in range(level + 1, LEVELS):
            counts.pop(deeper, None)
        return counts


def _rule(scheme: Element, level: int, name: str) -> str:
    return value_of(scheme, f"lvl[@ilvl='{level}']/{name}") or ""


def _start(scheme: Element, level: int) -> int:
    return int(_rule(scheme, level, "start") or 1)


def _spelt(number: int, style: str) -> str:
    if not 0 < number < LARGEST_SPELT or not style.endswith(("Letter", "Roman")):
        return str(number)
    if style.endswith("Letter"):
        rounds, letter = divmod(number - 1, 26)
        text = chr(ord("a") + letter) * (rounds + 1)
    else:
        text = ""
        for numeral, value in NUMERALS.items():
            times, number = divmod(number, value)
            text += numeral * times
    return text.upper() if style.startswith("upper") else text
