"""This finds where each node of parsed Markdown stood in its source. markdown-it does not say."""

import re
from collections.abc import Iterator, Sequence

from markdown_it.token import Token as Node

LONGEST_WORD = 260
WORD = re.compile(r"\S+")
PATH = re.compile(r"\\\w(?<!_)|[A-Za-z]:\\")


def with_places(nodes: Sequence[Node], source: str) -> Iterator[tuple[Node, slice]]:
    """Yields each node with the part of the source that it shows.
    A link's end shows its address, and a line break the next line's indent.
    """
    spaced = source.replace("\n", " ")  # as inline code shows it
    place = 0
    for node in nodes:
        if node.type in ("text", "maths"):
            start = source.index(node.content, place)
            end = place = start + len(node.content)
        elif node.type == "text_special":  # an escape
            end = place = source.index(node.markup, place) + len(node.markup)
            start = end - len(node.markup if _is_in_path(source, end) else node.content)
        elif node.type == "code_inline":
            start = spaced.index(node.content, source.index(node.markup, place) + len(node.markup))
            end = start + len(node.content)
            place = source.index(node.markup, end) + len(node.markup)
        elif node.type in ("softbreak", "hardbreak"):
            start = end = source.index("\n", place) + 1
            while source[end : end + 1] in (" ", "\t"):
                end += 1
            place = end
        elif node.type == "link_close":
            end = node.meta["end"]
            start = end if node.markup == "autolink" else source.index("]", place) + 1
            place = end
        else:
            markup = {"autolink": "<", "": "["}.get(node.markup, node.markup)
            start = end = place = source.index(markup, place) + len(markup)
        yield node, slice(start, end)


def _is_in_path(source: str, place: int) -> bool:
    """In a word such as C:\\temp\\*.txt or \\d+\\.\\d+, a backslash is text and escapes nothing."""
    before = source[max(place - LONGEST_WORD, 0) : place].split()[-1]
    after = WORD.match(source, place, place + LONGEST_WORD)
    return bool(PATH.search(before + (after[0] if after else "")))
