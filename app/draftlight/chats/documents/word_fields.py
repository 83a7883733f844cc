"""This follows a Word file's fields. Each has an instruction, and then mostly the result that Word shows."""

import re
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

from .marks import Unread
from .spans import address_after, in_unicode
from .word_package import is_on, value_of

# These show nothing: entries for an index or a table of contents, and settings.
INVISIBLE = {"", "XE", "TC", "TA", "RD", "SET", "ASK", "ADDIN", "PRIVATE", "ADVANCE", "NEXT", "SEQ"}
ADDRESS = re.compile(r'\s*HYPERLINK\s+(?:"([^"]*)"|([^\s\\]+))', re.IGNORECASE)
SYMBOL = re.compile(r'\s*SYMBOL\s+(\d{1,3})\s+\\f\s+"([^"]*)"', re.IGNORECASE)


@dataclass
class OpenField:
    start: Element
    instruction: list[str] = field(default_factory=list)
    result: list[str] | None = None


class Fields:
    """A field runs from one `fldChar` to another, across runs and paragraphs, and may hold further fields."""

    def __init__(self) -> None:
        self._open: list[OpenField] = []
        self._in_instruction = 0  # how many of them have not come to their result

    def instruct(self, text: str) -> None:
        if self._open:
            self._open[-1].instruction.append(text)

    def shown(self, text: str) -> str:
        """The result of a field within another's instruction is not shown."""
        if self._open and (result := self._open[-1].result) is not None:
            if self._in_instruction:
                return ""
            result.append(text)
        return text

    def step(self, boundary: Element) -> str:
        kind = boundary.get("fldCharType")
        if kind == "begin":
            self._open.append(OpenField(boundary))
            self._in_instruction += 1
            return ""
        if not self._open:
            return ""
        last = self._open[-1]
        if last.result is None:
            self._in_instruction -= 1
        if kind == "separate":
            last.result = []
            return ""
        self._open.pop()
        result = None if last.result is None else "".join(last.result)
        return self.shown(_choice(last.start) or after_result("".join(last.instruction), result))

    def unfinished(self) -> str:
        """An instruction that never ends has hidden the results of the fields after it."""
        return Unread.FIELD.mark() if self._in_instruction else ""


def after_result(instruction: str, result: str | None) -> str:
    """Gives what a field's result lacks: a link's address, a symbol, or a mark if it has no result."""
    if link := ADDRESS.match(instruction):
        return address_after(result or "", link[1] or link[2] or "")
    if not result and (symbol := SYMBOL.match(instruction)):
        return in_unicode(chr(int(symbol[1])), symbol[2])
    name = instruction.strip().partition(" ")[0].upper()
    return Unread.FIELD.mark(instruction) if result is None and name not in INVISIBLE else ""


def _choice(start: Element) -> str:
    """Gives the state of a form's check box or list."""
    if (box := start.find("ffData/checkBox")) is not None:
        return "☒" if is_on(value_of(box, "checked") or value_of(box, "default")) else "☐"
    if entries := start.findall("ffData/ddList/listEntry"):
        chosen = value_of(start, "ffData/ddList/result") or value_of(start, "ffData/ddList/default")
        return entries[int(chosen or 0)].get("val", "")
    return ""
