"""A Word file reads as it would be printed."""

import pytest

from draftlight.chats.documents.word_text import word_pages
from tests.support.documents import docx, paragraph, table

FORCED = '<w:p><w:r><w:br w:type="page"/></w:r></w:p>'
LAID_OUT = "</w:t><w:lastRenderedPageBreak/><w:t>"


def test_a_table_keeps_its_columns_under_a_merged_cell():
    merged = table(["Both", "C"], ["1", "a|b", "3"]).replace(
        "<w:tc>", '<w:tc><w:tcPr><w:gridSpan w:val="2"/></w:tcPr>', 1
    )
    assert word_pages(docx(paragraph("Before") + merged + paragraph("After"))) == [
        "Before\n\n| Both |  | C |\n| --- | --- | --- |\n| 1 | a\\|b | 3 |\n\nAfter"
    ]


def test_tracked_changes_are_accepted_and_nothing_is_read_twice():
    def run(text, within="w:ins", properties=""):
        return f"<{within}><w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r></{within}>"

    runs = [
        *(run("old ", "w:del"), run("new "), run("moved ", "w:moveFrom"), run("linked ", "w:hyperlink")),
        *(run("hidden ", properties="<w:vanish/>"), run("boxed", "w:Choice"), run("boxed", "w:Fallback")),
        '<w:r><w:instrText>PAGE</w:instrText><w:footnoteReference w:id="2"/></w:r>',
    ]
    note = f'<w:footnote w:id="2">{paragraph("See below.")}</w:footnote>'
    data = docx(f"<w:p>{''.join(runs)}</w:p>", footnotes=note, header=paragraph("Acme"))
    assert word_pages(data) == ["Acme\nnew linked boxed [Note: See below.]"]


def test_clauses_have_the_numbers_that_word_would_print():
    levels = [("decimal", "%1."), ("decimal", "%1.%2"), ("lowerRoman", "(%3)"), ("bullet", "\uf0b7")]
    scheme = "".join(
        f'<w:lvl w:ilvl="{level}"><w:numFmt w:val="{style}"/><w:lvlText w:val="{text}"/></w:lvl>'
        for level, (style, text) in enumerate(levels)
    )
    restart = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="7"/></w:lvlOverride>'
    numbering = f'<w:abstractNum w:abstractNumId="0">{scheme}</w:abstractNum>' + "".join(
        f'<w:num w:numId="{number}"><w:abstractNumId w:val="0"/>{more}</w:num>'
        for number, more in ((1, ""), (2, restart))
    )

    def listed(level, number=1):
        return f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="{number}"/></w:numPr>'

    style = f'<w:style w:styleId="T1"><w:name w:val="heading 1"/><w:pPr>{listed(0)}</w:pPr></w:style>'
    heading = '<w:pStyle w:val="T1"/>'
    kinds = [heading, listed(1), listed(2), listed(2), listed(3), heading, listed(1), listed(0, 2)]
    (text,) = word_pages(
        docx("".join(paragraph("x", kind) for kind in kinds), numbering=numbering, styles=style)
    )
    labels = [line.removesuffix(" x").strip() for line in text.splitlines()]
    assert labels == ["# 1.", "1.1", "(i)", "(ii)", "-", "# 2.", "2.1", "7."]


@pytest.mark.parametrize(
    ("body", "pages"),
    [
        (paragraph(f"a{LAID_OUT}b") + FORCED + paragraph(f"{LAID_OUT}c"), ["a", "b", "c"]),
        (paragraph("a") + paragraph("b", "<w:pageBreakBefore/>") + FORCED, ["a", "b"]),
        (
            paragraph("a") + FORCED + table([f"{LAID_OUT}b", f"{LAID_OUT}c"]),
            ["a", "| b | c |\n| --- | --- |"],
        ),
        (paragraph("Cover") + FORCED + paragraph("x" * 9000), ["Cover\n" + "x" * 9000]),
    ],
    ids=["noted twice", "before a paragraph", "in a row", "not all noted"],
)
def test_pages_are_those_that_the_file_notes(body, pages):
    assert word_pages(docx(body)) == pages


def test_a_power_is_marked_and_an_ordinal_is_not():
    raised = '</w:t></w:r><w:r><w:rPr><w:vertAlign w:val="superscript"/></w:rPr><w:t>'
    assert word_pages(docx(paragraph(f"10{raised}3") + paragraph(f"1{raised}st"))) == ["10^3\n1st"]
