"""This writes grammars in the dialect of Lark that llguidance reads."""

import json
from collections.abc import Iterable

from .message import Schema
from .schemas import with_objects_closed

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'
# On one line, most of the punctuation is forced, and no tokens go on indenting.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
FREE_LAYOUT = {"whitespace_pattern": r" |\n[ \t]{0,32}"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_of(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


class Rules:
    """It collects a grammar's rules. Each method gives the name by which other rules can use the new one."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def reserve(self) -> str:
        """Gives a name to `define` later, for a rule that refers to itself."""
        self._count += 1
        return f"rule_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def add(self, body: str, options: str = "") -> str:
        if (body, options) not in self._names:
            self._names[body, options] = self.reserve()
            self.define(self._names[body, options] + options, body)
        return self._names[body, options]

    def shortest(self, pattern: str) -> str:
        """The rule ends as soon as the pattern is complete, as at the first closing tag."""
        return self.add(pattern, "[lazy]")

    def terminal(self, pattern: str) -> str:
        name = self.reserve().upper()
        self.define(name, pattern)
        return name

    def json(self, schema: Schema, on_one_line: bool = True) -> str:
        layout = ONE_LINE if on_one_line else FREE_LAYOUT
        return self.add("%json " + json.dumps(with_objects_closed(schema) | {"x-guidance": layout}))

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])
