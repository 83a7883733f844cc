"""This writes grammars in the dialect of Lark that llguidance reads."""

import json
from collections.abc import Callable, Iterable, Sequence

from .message import Schema

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'
# On one line, most of the punctuation is forced, and no tokens go on indenting.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
FREE_LAYOUT = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
NO_FORCING = '%llguidance {"no_forcing": true}\n'  # a grammar's first line
MOST_CHARACTERS = 2_000_000


class NoGrammar(Exception):
    """Its text says why."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_of(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def text_of_length(schema: Schema) -> str:
    return f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"


def possible(grammar: str | None) -> str:
    if grammar is None:
        raise NoGrammar("no value follows it.")
    return grammar


class Rules:
    """It collects a grammar's rules. Each method gives the name by which other rules can use the new one."""

    def __init__(self) -> None:
        self.fixes_order = False  # of some object's keys, though they were meant to be free
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._unwritten: list[tuple[str, Callable[[], str | None]]] = []
        self._count = 0
        self._size = 0

    def reserve(self) -> str:
        """Gives a name to `define` later, for a rule that refers to itself."""
        self._count += 1
        return f"rule_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._size += len(body)
        if self._size > MOST_CHARACTERS:
            raise NoGrammar(f"its grammar is longer than the limit of {MOST_CHARACTERS:,} characters.")

    def later(self, write: Callable[[], str | None]) -> str:
        """The rule is written at the end, so that a long chain of references needs no deep recursion."""
        self._unwritten.append((self.reserve(), write))
        return self._unwritten[-1][0]

    def add(self, body: str, options: str = "") -> str:
        if (body, options) not in self._names:
            self._names[body, options] = self.reserve()
            self.define(self._names[body, options] + options, body)
        return self._names[body, options]

    def shortest(self, pattern: str) -> str:
        """The rule ends as soon as the pattern is complete, as at the first closing tag."""
        return self.add(pattern, "[lazy]")

    def terminal(self, pattern: str, unless: Sequence[str] = ()) -> str:
        name = self.reserve().upper()
        self.define(name, f"{pattern} & ~{one_of(unless)}" if unless else pattern)
        return name

    def json(self, schema: Schema, on_one_line: bool = True) -> str:
        layout = ONE_LINE if on_one_line else FREE_LAYOUT
        return self.add("%json " + json.dumps(schema | {"x-guidance": layout}, ensure_ascii=False))

    def grammar(self, start: str) -> str:
        while self._unwritten:
            name, write = self._unwritten.pop()
            self.define(name, possible(write()))
        return "\n".join([f"start: {start}", *self._lines])
