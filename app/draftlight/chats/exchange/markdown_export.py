"""This writes the branch on show as a Markdown document."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from markdown_it import MarkdownIt

from ..documents.images import LARGE_SIDE, data_url
from ..prompting import fenced
from ..records import ChatRecord, Turn

_ENDINGS = {
    "edited": "Edited.",
    "length": "Cut off at the length limit.",
    "cancelled": "Stopped before its end.",
    "failed": "Failed.",
    "interrupted": "Interrupted before its end.",
}

_BLOCKS = MarkdownIt("commonmark", {"html": False}).disable(["reference", "inline"])
_VIEWERS = (MarkdownIt("commonmark"), MarkdownIt("commonmark").enable("table"))

# The start of a tag, the start of an image, and a link definition, which would reach into other messages.
_LIVE = r"(?P<live><(?=[A-Za-z/!?])|(?<=!)\[|(?<=\]):)"
_ESCAPED_OR_LINK = r"\\.|<https?://[^\s<>`]*>"
_CODE_SPAN = r"(?P<ticks>`+)(?!`).*?(?<!`)(?P=ticks)(?!`)|`+"
_IN_PROSE = re.compile(f"{_ESCAPED_OR_LINK}|{_CODE_SPAN}|{_LIVE}", re.DOTALL)
_ELSEWHERE = re.compile(rf"\\.|{_LIVE}")


def to_markdown(chat: ChatRecord) -> str:
    blocks = [f"# {literal(chat.title) or 'Chat'}"]
    if chat.system:
        blocks += ["## System prompt", as_typed(chat.system)]
    for turn in chat.branch(chat.leaf):
        blocks += [*_message(turn), *_reply(turn)]
    return "\n\n".join(block for block in blocks if block) + "\n"


def _message(turn: Turn) -> Iterator[str]:
    yield "## You"
    yield as_typed(turn.message)
    for file in turn.attachments:
        yield f"**Attachment:** {literal(file.name)}"
        yield literal(" ".join([file.parts, *file.notes]))
        yield file.text and fenced(file.text)
        yield from (f"![{literal(file.name)}]({data_url(image, LARGE_SIDE)})" for image in file.images)


def _reply(turn: Turn) -> Iterator[str]:
    yield f"## Assistant ({literal(turn.model)})" if turn.model else "## Assistant"
    if rule := turn.stats.lossy_rule:
        yield f"**Lossy:** the {literal(rule)} rule can change the distribution of the output."
    runs = groupby(turn.tokens, key=lambda token: token.origin == "chosen")
    if chosen := [f"“{literal(''.join(each.text for each in run))}”" for is_yours, run in runs if is_yours]:
        yield f"**Steered:** you chose {', '.join(chosen)}."
    if reasoning := turn.reasoning().strip():
        yield "**Reasoning**"
        yield inert(quoted(reasoning))
    yield inert(turn.answer())
    if ending := _ENDINGS.get(turn.ending or "interrupted"):
        yield f"*{ending}* {literal(turn.error)}".rstrip()


def literal(text: str) -> str:
    """Returns one line that shows as it is written."""
    return re.sub(r"[\\`*_\[\]<>&#~|$]", r"\\\g<0>", " ".join(text.split()))


def as_typed(text: str) -> str:
    """Returns plain paragraphs as they are, and anything that a viewer would change as a block of code."""
    is_plain = all(
        paragraph == literal(paragraph) and not re.match(r"[-+=]|\d+[.)]", paragraph)
        for paragraph in text.strip("\n").split("\n\n")
    )
    return text.strip("\n") if is_plain else fenced(text)


def quoted(text: str) -> str:
    return "\n".join(f"> {line}" if line else ">" for line in _lines(text))


def inert(text: str) -> str:
    lines = _lines(text)
    escaped = [_ELSEWHERE.sub(_escape, line) for line in lines]
    for block in _BLOCKS.parse("\n".join([*lines, "", "what follows"])):
        start, end = block.map or (0, 0)
        if start >= len(lines):
            break
        if block.type == "inline":
            escaped[start:end] = _IN_PROSE.sub(_escape, "\n".join(lines[start:end])).split("\n")
        elif block.type in ("fence", "code_block"):
            escaped[start:end] = lines[start:end]
            if end > len(lines) + 1:  # cut off inside its code
                escaped.append(block.markup)
    result = "\n".join(escaped)
    # Tables and links can pair backticks otherwise than the escaping did.
    return fenced(text) if any(_is_live(viewer, result) for viewer in _VIEWERS) else result


def _lines(text: str) -> list[str]:
    return re.split(r"\r\n?|\n", text.strip("\r\n"))


def _escape(match: re.Match[str]) -> str:
    return "\\" + match[0] if match["live"] else match[0]


def _is_live(viewer: MarkdownIt, text: str) -> bool:
    found: dict[str, Any] = {}
    blocks = viewer.parse(f"{text}\n\nwhat follows", found)
    kinds = {token.type for block in blocks for token in (block, *(block.children or ()))}
    left_open = blocks[-1].type != "paragraph_close"
    return left_open or bool(found.get("references") or kinds & {"html_block", "html_inline", "image"})
