"""A Word file reads as it would be printed."""

import pytest

from draftlight.chats.documents.marks import NO_TEXT, TRACKED_CHANGES
from draftlight.chats.documents.word_text import word_pages
from tests.support.documents import ADDRESS, docx, paragraph, table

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
        *(run("hidden ", properties="<w:vanish/>"),),
        f"<w:AlternateContent>{run('boxed', 'w:Choice')}{run('boxed', 'w:Fallback')}</w:AlternateContent>",
        '<w:r><w:instrText>PAGE</w:instrText><w:footnoteReference w:id="2"/></w:r>',
    ]
    note = f'<w:footnote w:id="2">{paragraph("See below.")}</w:footnote>'
    data = docx(f"<w:p>{''.join(runs)}</w:p>", footnotes=note, header=paragraph("Acme"))
    assert word_pages(data) == [f"[Header: Acme]\nnew linked boxed [Note: See below.]\n{TRACKED_CHANGES}"]


@pytest.mark.parametrize(
    ("body", "pages"),
    [
        (paragraph(f"a{LAID_OUT}b") + FORCED + paragraph(f"{LAID_OUT}c"), ["a", "b", "c"]),
        (paragraph("a") + paragraph("b", "<w:pageBreakBefore/>") + FORCED, ["a", "b"]),
        (
            paragraph("a") + FORCED + table([f"{LAID_OUT}b", f"{LAID_OUT}c"]),
            ["a", "| b | c |\n| --- | --- |"],
        ),
        (paragraph("a") + FORCED * 2 + paragraph("b"), ["a", NO_TEXT, "b"]),
        (paragraph("Cover") + FORCED + paragraph("x" * 9000), ["Cover\n" + "x" * 9000]),
    ],
    ids=["noted twice", "before a paragraph", "in a row", "blank", "not all noted"],
)
def test_pages_are_those_that_the_file_notes(body, pages):
    assert word_pages(docx(body)) == pages


def run(content, properties=""):
    content = content if content.startswith("<") else f"<w:t>{content}</w:t>"
    return f"<w:r><w:rPr>{properties}</w:rPr>{content}</w:r>"


def symbol(font, code):
    return run(f'<w:sym w:font="{font}" w:char="{code}"/>')


def field(instruction, result=None, form="", inner=""):
    def boundary(kind, content=""):
        return run(f'<w:fldChar w:fldCharType="{kind}">{content}</w:fldChar>')

    start = boundary("begin", f"<w:ffData>{form}</w:ffData>") + run(
        f"<w:instrText>{instruction}</w:instrText>"
    )
    return start + inner + ("" if result is None else boundary("separate") + run(result)) + boundary("end")


def drawing(content):
    return run(f"<w:drawing><w:inline>{content}</w:inline></w:drawing>")


RAISED, LOWERED = (f'<w:vertAlign w:val="{way}script"/>' for way in ("super", "sub"))
TEXT_BOX = f"<w:wsp><w:txbxContent>{paragraph('20')}</w:txbxContent></w:wsp>"
CHOICES = '<w:ddList><w:result w:val="1"/><w:listEntry w:val="A"/><w:listEntry w:val="B"/></w:ddList>'
LINES = {
    "Age ≥18, −20": run("Age ")
    + symbol("Symbol", "F0B3")
    + run("18, ")
    + symbol("Symbol", "F02D")
    + run("20"),
    "☑☐☑": symbol("Wingdings", "F0FE") + symbol("Wingdings", "F0A8") + symbol("Wingdings 2", "0052"),
    "5 μg": run("5 ") + run("m", '<w:rFonts w:ascii="Symbol"/>') + run("g"),
    "a[Symbol not read]": run("a") + symbol("Unheard Of", "F041"),
    "~~100~~80": run("10", "<w:strike/>") + run("0", "<w:dstrike/>") + run("80", '<w:strike w:val="0"/>'),
    "10^3 1st": run("10") + run("3", RAISED) + run(" 1") + run("st", RAISED),
    "x^{n+1}, 2^{3}4": run("x")
    + run("n", RAISED)
    + run("+1", RAISED)
    + run(", 2")
    + run("3", RAISED)
    + run("4"),
    "H_{2}O": run("H") + run("2", LOWERED) + run("O"),
    f"here <{ADDRESS}#b>": f'<w:hyperlink r:id="link" w:anchor="b">{run("here")}</w:hyperlink>',
    ADDRESS: f'<w:hyperlink r:id="link">{run(ADDRESS)}</w:hyperlink>',
    f"there <{ADDRESS}>": field(f'HYPERLINK "{ADDRESS}"', "there"),
    "Sir": field("IF", "Sir", inner=field("MERGEFIELD Sex", "M")) + field('XE "Sir"'),
    "☒B": field("FORMCHECKBOX", form="<w:checkBox><w:checked/></w:checkBox>")
    + field("FORMDROPDOWN", form=CHOICES),
    r"a[Field not read: EQ \f(1,2)]": run("a") + field(r"EQ \f(1,2)"),
    "東(ひがし)": run(f"<w:ruby><w:rt>{run('ひがし')}</w:rt><w:rubyBase>{run('東')}</w:rubyBase></w:ruby>"),
    "1[Drawing not read]\n20\n3": run("1") + drawing(f"<w:wsp/>{TEXT_BOX}<w:wsp/>") + run("3"),
    "a[Chart not read]": run("a") + drawing("<w:chart/>"),
    "a[Unknown element not read: novelty 7]": run("a") + run("<w:novelty>7</w:novelty>"),
}


@pytest.mark.parametrize("text", LINES)
def test_nothing_in_a_line_is_dropped_or_joined(text):
    assert word_pages(docx(f"<w:p>{LINES[text]}</w:p>")) == [text]


def math(tag, settings="", **parts):
    inner = (f"<w:{name}>{run(part) if '<' not in part else part}</w:{name}>" for name, part in parts.items())
    return f"<w:{tag}><w:{tag}Pr>{settings}</w:{tag}Pr>{''.join(inner)}</w:{tag}>"


ROW = f"<w:mr><w:e>{run('1')}</w:e><w:e>{run('2')}</w:e></w:mr>"
EQUATIONS = {
    r"\frac{a+b}{2+t}": math("f", num="a+b", den="2+t"),
    r"10^{3}": math("sSup", e="10", sup="3"),
    r"{ab}_{i}^{2}": math("sSubSup", e="ab", sub="i", sup="2"),
    r"{}_{6}^{14}C": math("sPre", sub="6", sup="14", e="C"),
    r"\sqrt{2}\sqrt[3]{x}": math("rad", "<w:degHide/>", deg="9", e="2") + math("rad", deg="3", e="x"),
    r"\sum_{i=1}^{n}{i}": math("nary", '<w:chr w:val="∑"/>', sub="i=1", sup="n", e="i"),
    r"\int{\sin{x}}": math("nary", sub="", e=math("func", fName="sin", e="x")),
    r"\left({n \atop k}\right)": math("d", e=math("f", '<w:type w:val="noBar"/>', num="n", den="k")),
    r"\left\{5\%\right.": math("d", '<w:begChr w:val="{"/><w:endChr w:val=""/>', e="5%"),
    r"\begin{matrix}1 & 2 \\ 1 & 2\end{matrix}": f"<w:m>{ROW * 2}</w:m>",
    r"\hat{x}\overline{y}": math("acc", e="x") + math("bar", '<w:pos w:val="top"/>', e="y"),
    r"\underset{n→∞}{\lim}": math("limLow", e="lim", lim="n→∞"),
    r"\cancel{1}2": run("1", "<w:strike/>") + run("2") + run("3", "<w:vanish/>"),
}


@pytest.mark.parametrize("latex", EQUATIONS)
def test_an_equation_keeps_its_structure(latex):
    assert word_pages(docx(f"<w:p><w:oMath>{EQUATIONS[latex]}</w:oMath></w:p>")) == [f"${latex}$"]


def test_text_that_a_style_hides_is_left_out():
    styles = (
        '<w:style w:styleId="Secret"><w:rPr><w:vanish/></w:rPr></w:style>'
        '<w:style w:styleId="Answer"><w:basedOn w:val="Secret"/></w:style>'
    )
    answer = '<w:rStyle w:val="Answer"/>'
    runs = run("a") + run("hidden", answer) + run("b", f'{answer}<w:vanish w:val="0"/>')
    body = f"<w:p>{runs}</w:p>" + paragraph("hidden", '<w:pStyle w:val="Answer"/>') + paragraph("c")
    assert word_pages(docx(body, styles=styles)) == ["ab\nc"]


@pytest.mark.parametrize("properties", ['<w:framePr w:dropCap="drop"/>', "<w:rPr><w:del/></w:rPr>"])
def test_a_drop_cap_or_a_deleted_paragraph_end_parts_no_word(properties):
    assert word_pages(docx(paragraph("D", properties) + paragraph("rop cap"))) == ["Drop cap"]


def test_smartart_is_a_nested_list():
    texts = {"root": "", "b": "Sales", "c": "Stores", "a": "Board"}
    points = "".join(
        f'<w:pt modelId="{id}"><w:t>{paragraph(text)}</w:t></w:pt>' for id, text in texts.items()
    )
    links = "".join(
        f'<w:cxn srcId="{source}" destId="{target}" srcOrd="{order}"/>'
        for source, target, order in [("root", "a", 0), ("a", "b", 1), ("a", "c", 0)]
    )
    body = "<w:p>" + drawing('<w:relIds r:dm="diagramData"/>') + "</w:p>"
    data = docx(body, diagramData=f"<w:ptLst>{points}</w:ptLst><w:cxnLst>{links}</w:cxnLst>")
    assert word_pages(data) == ["- Board\n  - Stores\n  - Sales"]


def test_a_comment_stands_where_it_was_made():
    comment = f'<w:comment w:id="0" w:author="Legal">{paragraph("Too low.")}</w:comment>'
    body = "<w:p>" + run("Pay 5") + run('<w:commentReference w:id="0"/>') + "</w:p>"
    assert word_pages(docx(body, comments=comment)) == ["Pay 5 [Comment by Legal: Too low.]"]


@pytest.mark.parametrize(("switch", "text"), [("<w:titlePg/>", "[Header: Draft]\na"), ("", "a")])
def test_a_header_that_is_switched_off_is_not_read(switch, text):
    section = f'<w:sectPr><w:headerReference w:type="first" r:id="header"/>{switch}</w:sectPr>'
    assert word_pages(docx(paragraph("a") + section, header=paragraph("Draft"))) == [text]
