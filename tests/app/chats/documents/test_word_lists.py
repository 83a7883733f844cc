"""Lists and headings have the numbers that Word shows."""

import pytest

from draftlight.chats.documents.word_text import word_pages
from tests.support.documents import docx, paragraph


def rule(level, text, form="decimal", more=""):
    settings = f'<w:start w:val="1"/><w:numFmt w:val="{form}"/>{more}<w:lvlText w:val="{text}"/>'
    return f'<w:lvl w:ilvl="{level}">{settings}</w:lvl>'


def scheme(number, *rules):
    return f'<w:abstractNum w:abstractNumId="{number}">{"".join(rules)}</w:abstractNum>'


def listing(number, scheme_number, override=""):
    override = override and f'<w:lvlOverride w:ilvl="0">{override}</w:lvlOverride>'
    return f'<w:num w:numId="{number}"><w:abstractNumId w:val="{scheme_number}"/>{override}</w:num>'


def item(level=None, number=1):
    level = "" if level is None else f'<w:ilvl w:val="{level}"/>'
    number = "" if number is None else f'<w:numId w:val="{number}"/>'
    return f"<w:numPr>{level}{number}</w:numPr>"


def style(name, base, properties, kind="paragraph"):
    names = f'<w:name w:val="{name}"/><w:basedOn w:val="{base}"/>'
    return f'<w:style w:type="{kind}" w:styleId="{name}">{names}<w:pPr>{properties}</w:pPr></w:style>'


def heading(level):
    return f'<w:pStyle w:val="heading {level}"/>'


NUMBERING = "".join(
    [
        scheme(1, rule(0, "%1."), rule(1, "%1.%2"), rule(2, "%1.%2.%3"), rule(3, "(%4)", "lowerRoman")),
        scheme(2, rule(0, "%1", "upperRoman"), rule(1, "%1.%2", "decimalZero", "<w:isLgl/>")),
        scheme(3, rule(0, "%1."), rule(1, "%2)", more='<w:lvlRestart w:val="0"/>')),
        scheme(4, *(rule(at, sign, "bullet") for at, sign in enumerate("\uf0b7☐☒"))),
        scheme(5, '<w:numStyleLink w:val="Legal"/>'),
        *(listing(number, number) for number in range(1, 6)),
        listing(6, 1, '<w:startOverride w:val="7"/>'),
        listing(7, 1, rule(0, "%1)", "upperLetter")),
    ]
)
STYLES = (
    style("heading 1", "Normal", item())
    + style("heading 2", "heading 1", item(1, None))
    + style("heading 3", "heading 2", item(2))
    + style("Legal", "", item(None, 2), "numbering")
)
CASES = {
    "inherited": ([heading(1), heading(2), heading(2), heading(3)], "# 1.|## 1.1|## 1.2|### 1.2.1"),
    "switched off": ([heading(1) + item(0, 0), heading(1)], "#|# 1."),
    "restarted": ([item(0), item(1), item(0), item(1), item(0, 6), item(0, 6)], "1.|1.1|2.|2.1|7.|8."),
    "levels skipped": ([item(3), item(3), item(0)], "(i)|(ii)|2."),
    "overridden": ([item(0, 7), item(0, 7)], "A)|B)"),
    "legal": ([item(0, 2), item(1, 2)], "I|1.01"),
    "never restarted": ([item(0, 3), item(1, 3), item(0, 3), item(1, 3)], "1.|1)|2.|2)"),
    "tasks": ([item(0, 4), item(1, 4), item(2, 4)], "-|- ☐|- ☒"),
    "list style": ([item(0, 5), item(0, 5)], "I|II"),
}


@pytest.mark.parametrize(("items", "labels"), CASES.values(), ids=CASES)
def test_labels(items, labels):
    body = "".join(paragraph("x", each) for each in items)
    (text,) = word_pages(docx(body, numbering=NUMBERING, styles=STYLES))
    assert [line.removesuffix("x").strip() for line in text.splitlines()] == labels.split("|")
