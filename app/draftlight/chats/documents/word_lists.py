"""This counts a Word file's lists and numbered headings, since the file holds only the rules for them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from .spans import in_unicode
from .word_package import is_on, value_of
from .word_styles import Format, Styles, own_format

LEVELS = 9
LARGEST_SPELT = 400  # a larger number is written in digits
NUMERALS = {"c": 100, "xc": 90, "l": 50, "xl": 40, "x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
TICKS = set("☐☑☒✓✔✗✘")  # these bullets say something
NO_RULE = Element("lvl")


class Numbering:
    def __init__(self, definitions: Sequence[Element], styles: Styles) -> None:
        self._schemes = {each.get("abstractNumId"): each for each in definitions if each.tag == "abstractNum"}
        self._lists = {each.get("numId"): each for each in definitions if each.tag == "num"}
        self._styles = styles
        self._counts: dict[Element, dict[int, int]] = defaultdict(dict)  # lists of one scheme count on
        self._restarted: set[tuple[Element, int]] = set()

    def label(self, style: Format, own: Format) -> str:
        """Counts a paragraph, and gives what stands before its text, such as "4.2. " or "- "."""
        numbered = self._lists.get((style | own).get("list"))
        if numbered is None or (scheme := self._scheme(numbered)) is None:
            return ""
        found = [*scheme.iterfind("lvl"), *numbered.iterfind("lvlOverride/lvl")]
        rules = defaultdict(lambda: NO_RULE, {int(rule.get("ilvl", 0)): rule for rule in found})
        linked = {value_of(rule, "pStyle"): at for at, rule in rules.items()}
        level = int(own.get("level") or linked.get(style.get("style", ""), style.get("level", 0)))
        level = max(0, min(level, LEVELS - 1))
        counts = self._count(numbered, scheme, rules, level)
        rule, indent = rules[level], "  " * level
        pattern = in_unicode(value_of(rule, "lvlText") or "", own_format(rule).get("font", ""))
        if value_of(rule, "numFmt") == "bullet":
            return (
                f"{indent}- {pattern} " if pattern in TICKS else indent + ("- " if pattern.strip() else "  ")
            )

        def number(place: re.Match[str]) -> str:
            at = int(place[1]) - 1
            form = value_of(rules[at], "numFmt") or ""
            in_digits = is_on(value_of(rule, "isLgl")) and form != "decimalZero"
            return _spelt(counts.get(at, _start(rules[at])), "decimal" if in_digits else form)

        label = re.sub(r"%([1-9])", number, pattern)
        return label and f"{indent}{label} "

    def _scheme(self, numbered: Element) -> Element | None:
        """A scheme may only name a list style, whose own list has the rules."""
        scheme = self._schemes.get(value_of(numbered, "abstractNumId"))
        style = self._styles.of_style(None if scheme is None else value_of(scheme, "numStyleLink"))
        linked = self._lists.get(style.get("list"))
        return scheme if linked is None else self._schemes.get(value_of(linked, "abstractNumId"))

    def _count(
        self, numbered: Element, scheme: Element, rules: dict[int, Element], level: int
    ) -> dict[int, int]:
        counts = self._counts[scheme]
        for at in range(level + 1):
            start = value_of(numbered, f"lvlOverride[@ilvl='{at}']/startOverride")
            if start and (at not in counts or (at == level and (numbered, at) not in self._restarted)):
                self._restarted.add((numbered, at))
                counts[at] = int(start)
            elif at not in counts:  # a level that was skipped counts as begun
                counts[at] = _start(rules[at])
            elif at == level:
                counts[at] += 1
        for deeper in range(level + 1, LEVELS):
            if level < int(value_of(rules[deeper], "lvlRestart") or deeper):
                counts.pop(deeper, None)
        return counts


def _start(rule: Element) -> int:
    return int(value_of(rule, "start") or 0)


def _spelt(number: int, form: str) -> str:
    if form == "none":
        return ""
    if form == "decimalZero":
        return f"{number:02}"
    if not 0 < number < LARGEST_SPELT or not form.endswith(("Letter", "Roman")):
        return str(number)
    if form.endswith("Letter"):
        rounds, letter = divmod(number - 1, 26)
        text = chr(ord("a") + letter) * (rounds + 1)
    else:
        text = ""
        for numeral, value in NUMERALS.items():
            times, number = divmod(number, value)
            text += numeral * times
    return text.upper() if form.startswith("upper") else text
