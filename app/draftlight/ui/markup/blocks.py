"""This finds a reply's blocks a line at a time, by CommonMark's strategy, and reads each whole line once.

markdown-it reads only whole documents, and drops the text that it has no place for.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from .leaves import Code, Paragraph, Part, Prose, Verbatim
from .line import Line
from .maths_rules import CLOSERS, DISPLAY_START
from .source import Source
from .tables import RULE_LINE, Table

MAX_DEPTH = 10  # of quotes and list items; deeper ones would leave no room for their text in a small window
CODE_INDENT = 4

QUOTE = re.compile(r">")
ITEM = re.compile(r"(?:[-+*]|([0-9]{1,9})[.)])(?![^ \t])")
# A number with nothing but another after it is an answer or a count: "1945." and "1. 2. 3."
BARE_NUMBER = re.compile(r"[0-9]+[.)][ \t]*+(?:$|[0-9]+(?:[.)](?![^ \t])|$))")
HEADING = re.compile(r"#{1,6}(?![^ \t])")
UNDERLINE = re.compile(r"(={2,}+|-{2,}+)[ \t]*+$")
DIVIDER = re.compile(r"([-*_])(?:[ \t]*+\1){2,}+[ \t]*+$")
FENCE = re.compile(r"`{3,}+(?!.*`)|~{3,}")
CLOSING_FENCE = re.compile(r"(`++|~++)[ \t]*+$")


class Container(NamedTuple):
    tag: str  # blockquote, ul, ol or li
    sign: str = ""  # the last character of a list's markers
    indent: int = 0  # of an item's content


class BlockParser:
    def __init__(self) -> None:
        self._containers: list[Container] = []
        self._leaf: Paragraph | Code | Table | None = None
        self._matched = 0  # how many of the containers hold the line that is being read
        self._parts: list[Part] = []

    def feed(self, source: Source) -> list[Part]:
        """Reads a line, and returns the parts that no later line can change."""
        self._parts = []
        line = Line(source)
        self._matched = 0
        while self._matched < len(self._containers) and _continues(self._containers[self._matched], line):
            self._matched += 1
        if not (self._is_in_leaf() and self._continue_verbatim(line)):
            self._read_blocks(line)
        return self._parts

    def preview(self, unfinished: Source) -> list[Part]:
        """Returns the parts that would follow if the reply ended with this line, and changes nothing."""
        fork = BlockParser()
        fork._containers = list(self._containers)
        fork._leaf = self._leaf.copy() if self._leaf else None
        if unfinished:
            fork.feed(unfinished)
        fork._matched = 0
        fork._close_unmatched()
        return fork._parts

    def _is_in_leaf(self) -> bool:
        return self._leaf is not None and self._matched == len(self._containers)

    def _is_in_paragraph(self) -> bool:
        return self._is_in_leaf() and isinstance(self._leaf, Paragraph)

    def _continue_verbatim(self, line: Line) -> bool:
        """Code and displayed formulas keep even those lines that look like the start of a block."""
        leaf = self._leaf
        if isinstance(leaf, Code) and (leaf.fence or line.is_blank or line.indent >= CODE_INDENT):
            closing = line.indent < CODE_INDENT and line.match(CLOSING_FENCE)
            if closing and closing[1].startswith(leaf.fence):
                self._close_unmatched()
            else:
                line.skip_indent(leaf.indent)
                self._parts += leaf.add(line.rest())
            return True
        if isinstance(leaf, Paragraph) and leaf.closer and not line.is_blank:
            leaf.add(line.content())
            if leaf.closer in line.content().text:
                self._close_unmatched()
            return True
        return False

    def _read_blocks(self, line: Line) -> None:
        starts: tuple[Callable[[Line], bool], ...] = (
            self._table,
            self._underline,
            self._heading,
            self._fence,
            self._divider,
            self._formula,
        )
        while not line.is_blank and line.indent < CODE_INDENT:
            if any(start(line) for start in starts):
                return
            depth = sum(each.tag in ("blockquote", "li") for each in self._containers[: self._matched])
            if depth == MAX_DEPTH or not (self._quote(line) or self._item(line)):
                break
        if line.is_blank:
            self._close_unmatched()
        elif isinstance(self._leaf, Paragraph):  # even outside its containers, as a lazy continuation
            self._leaf.add(line.rest())  # with its indent, since it may be code that has no fence
        elif line.indent >= CODE_INDENT:
            self._begin_block()
            self._leaf = Code(0)
            self._parts += self._leaf.open(Source())
            self._continue_verbatim(line)
        elif isinstance(self._leaf, Table) and self._is_in_leaf():
            self._parts += self._leaf.row(line.content())
        else:
            self._begin_block()
            self._leaf = Paragraph()
            self._leaf.add(line.content())

    def _table(self, line: Line) -> bool:
        above = self._leaf
        if not (isinstance(above, Paragraph) and self._is_in_leaf() and (rule := line.match(RULE_LINE))):
            return False
        if not (table := Table.under(above.lines[-1], rule[0])):
            return False
        header = above.lines.pop()
        self._begin_block()
        self._leaf = table
        self._parts += table.open(header)
        return True

    def _underline(self, line: Line) -> bool:
        above = self._leaf
        if not (isinstance(above, Paragraph) and self._is_in_leaf() and (found := line.match(UNDERLINE))):
            return False
        self._parts += above.close("h1" if found[0].startswith("=") else "h2")
        self._leaf = None
        return True

    def _heading(self, line: Line) -> bool:
        if not (hashes := line.match(HEADING)):
            return False
        level = len(line.take(len(hashes[0])))
        title = line.content().stripped()
        unclosed = title.text.rstrip("#")
        if unclosed[-1:] in ("", " ", "\t"):
            title = title[: len(unclosed)].stripped()
        self._begin_block()
        self._parts += [f"<h{level}>", Prose(title), f"</h{level}>"]
        return True

    def _fence(self, line: Line) -> bool:
        if not (fence := line.match(FENCE)):
            return False
        indent = line.indent
        line.take(len(fence[0]))
        title = line.content().stripped()
        self._begin_block()
        self._leaf = Code(indent, fence[0], language="".join(title.text.split(maxsplit=1)[:1]))
        self._parts += self._leaf.open(title)
        return True

    def _divider(self, line: Line) -> bool:
        if not line.match(DIVIDER):
            return False
        self._begin_block()
        self._parts.append("<hr/>")
        return True

    def _formula(self, line: Line) -> bool:
        if not (opening := line.match(DISPLAY_START)):
            return False
        if opening[1] == "$$" and isinstance(self._leaf, Paragraph) and self._leaf.in_dollars:
            return False
        self._begin_block()
        self._leaf = Paragraph(closer=CLOSERS[opening[1]])
        self._leaf.add(line.content())
        if self._leaf.closer in opening[0][2:]:
            self._close_unmatched()
        return True

    def _quote(self, line: Line) -> bool:
        quote = Container("blockquote")
        if not _continues(quote, line):
            return False
        self._begin_block()
        self._open(quote, "<blockquote>")
        return True

    def _item(self, line: Line) -> bool:
        if not (marker := line.match(ITEM)):
            return False
        number = marker[1]
        its_list = Container("ol" if number else "ul", marker[0][-1])
        if self._containers[: self._matched][-1:] == [its_list]:
            self._close_unmatched()
        else:
            may_interrupt = number in (None, "1") and marker.string[marker.end() :].strip()
            if line.match(BARE_NUMBER) or (self._is_in_paragraph() and not may_interrupt):
                return False
            self._begin_block()
            self._open(its_list, f'<{its_list.tag} dir="auto">')
        indent = line.indent + len(marker[0])
        typed = line.take(len(marker[0]))
        gap = 1 if line.is_blank or line.indent > CODE_INDENT else line.indent
        self._open(Container("li", indent=indent + gap), "<li>")
        if number:  # the browser's own would have no token, and need not be the number that was written
            space = line.rest()[:1] if line.indent else Source()
            self._parts += ['<span class="dl-number">', Verbatim(typed + space), "</span>"]
        line.skip_indent(gap)
        return True

    def _open(self, container: Container, tag: str) -> None:
        self._containers.append(container)
        self._matched += 1
        self._parts.append(tag)

    def _begin_block(self) -> None:
        """Closes what cannot hold a new block other than a list's item."""
        if self._matched and self._containers[self._matched - 1].tag in ("ul", "ol"):
            self._matched -= 1
        self._close_unmatched()

    def _close_unmatched(self) -> None:
        """Closes the leaf, and the containers that do not hold the line."""
        if self._leaf:
            self._parts += self._leaf.close()
            self._leaf = None
        while len(self._containers) > self._matched:
            self._parts.append(f"</{self._containers.pop().tag}>")


def _continues(container: Container, line: Line) -> bool:
    """Takes the container's prefix off the line, if the line has it."""
    if container.tag == "blockquote":
        if line.indent >= CODE_INDENT or not line.match(QUOTE):
            return False
        line.take(1)
        line.skip_indent(1)
    elif container.tag == "li":
        if line.indent < container.indent and not line.is_blank:
            return False
        line.skip_indent(container.indent)
    return True
