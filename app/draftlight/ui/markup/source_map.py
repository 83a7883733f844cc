"""This finds where each character of parsed Markdown stood in its source. markdown-it does not say."""

from collections.abc import Sequence
from itertools import accumulate

from markdown_it.token import Token


def add_offsets(blocks: Sequence[Token], source: str, base: int) -> None:
    """Gives every token that shows text `meta["offsets"]`: for each character, `base` plus its place."""
    lines = source.split("\n")
    starts = list(accumulate((len(line) + 1 for line in lines), initial=base))

    def line_ends(content: str, first_line: int, trimmed: bool) -> list[int]:
        """Quotes and lists take only from the left of a line, so the right ends match."""
        offsets: list[int] = []
        for number, text in enumerate(content.split("\n"), start=first_line):
            number = min(number, len(lines) - 1)
            line = lines[number]
            start = starts[number]
            cut = len(line.rstrip()) - len(text.rstrip()) if trimmed else len(line) - len(text)
            offsets += [start + min(max(cut + i, 0), len(line)) for i in range(len(text) + 1)]
        return offsets[: len(content)]

    row = _Cursor("")
    for previous, block in zip([None, *blocks], blocks, strict=False):
        if block.map is None:
            continue
        line = block.map[0]
        if block.type in ("fence", "code_block"):
            block.meta["offsets"] = line_ends(block.content, line + (block.type == "fence"), trimmed=False)
        elif block.type in ("tr_open", "heading_open"):
            row = _Cursor(lines[line])
            row.follow(block.markup if block.markup.startswith("#") else "")
        elif block.type == "inline" and previous:
            if previous.tag in ("th", "td") or previous.markup.startswith("#"):
                offsets = [starts[line] + place for place in row.follow(block.content)]
            else:
                offsets = line_ends(block.content, line, trimmed=True)
            _add_inline_offsets(block, offsets)


def _add_inline_offsets(inline: Token, offsets: list[int]) -> None:
    cursor = _Cursor(inline.content)
    for child in inline.children or []:
        places: list[int] = []
        if child.type in ("text", "maths"):
            places = cursor.follow(child.content)
        elif child.type == "text_special":  # an escape or an entity
            places = cursor.follow(child.markup)[-len(child.content) :]
        elif child.type == "code_inline":
            places = cursor.follow(child.markup + child.content + child.markup)[len(child.markup) :]
        elif child.type in ("softbreak", "hardbreak"):
            cursor.place = inline.content.find("\n", cursor.place) + 1 or cursor.place
        elif child.type == "link_open":
            cursor.follow("<" if child.markup == "autolink" else "[")
        elif child.type == "link_close":
            cursor.place = child.meta["end"]
        else:
            cursor.follow(child.markup)
        child.meta["offsets"] = [offsets[place] for place in places[: len(child.content)]]


class _Cursor:
    def __init__(self, source: str) -> None:
        self.place = 0
        self._source = source.replace("\n", " ")  # as inline code shows it

    def follow(self, text: str) -> list[int]:
        """Finds the places of the text's characters, skipping whatever the parser dropped between them."""
        places = []
        for character in text.replace("\n", " "):
            self.place = self._source.find(character, self.place) + 1 or self.place
            places.append(max(self.place - 1, 0))
        return places
