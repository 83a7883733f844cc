"""A PDF reads as it is drawn."""

import io

import pytest
from pypdf import PdfWriter

from draftlight.chats.documents.pdf_text import pdf_pages
from tests.support.documents import ADDRESS, GLYPH_NAMES, pdf, words


def at(x, y, text, size=12):
    return b"BT /F %d Tf %d %d Td (%s) Tj ET " % (size, x, y, text)


def drawing(*names):
    """Gives a font that draws these characters for the letters from A on."""
    return b"/Subtype/Type1/BaseFont/Helvetica/Encoding<</Differences[65/%s]>>" % b"/".join(names)


NUMBER = words(b"556")  # it ends at 70
PAGES = {
    "556^2 m": NUMBER + at(70, 704, b"2", 7) + at(78, 700, b"m"),
    "556 [^2]\n[^2] Estimate": NUMBER
    + at(70, 704, b"2", 7)
    + at(50, 104, b"2", 7)
    + at(57, 100, b"Estimate"),
    "556_2": NUMBER + at(70, 697, b"2", 7),
    "~~556~~80": NUMBER + at(70, 700, b"80") + b"50 703 20 0.7 re f",
    "556": NUMBER + b"50 698 20 0.7 re f 0 703 500 0.5 re f 0.9 g 40 690 60 30 re B",
    "a\tb\tc\n1\t\t3": b"".join(
        map(at, [50, 150, 250, 50, 250], [700] * 3 + [680] * 2, b"a b c 1 3".split())
    ),
    "556\n[Picture not read]\nBelow": NUMBER
    + b"q 99 0 0 99 50 500 cm BI /W 1 /H 1 /BPC 8 /CS /G ID \x80 EI Q "
    + at(50, 400, b"Below"),
    "556\n[Drawing not read]": NUMBER + b"50 400 m 90 480 l 130 420 l S 200 400 20 90 re f",
    "1\n2\n3\n4": b"".join(at(50, 600 - 30 * row, b"%d" % row) for row in range(1, 5)),
    "well-\nknown": words(b"well-") + at(50, 686, b"known"),
}


@pytest.mark.parametrize("turn", [b"", b"0 1 -1 0 800 0 cm "], ids=["upright", "turned"])
@pytest.mark.parametrize("text", PAGES)
def test_nothing_on_a_page_is_dropped_or_joined(text, turn):
    assert pdf_pages(pdf(turn + PAGES[text])) == [text]


HEBREW = drawing(b"uni05D0", b"uni05D1", b"uni05D2", b"uni05D3")


@pytest.mark.parametrize(
    ("font", "drawn", "text"),
    [
        (drawing(b"fi", b"uniFB04"), b"Ane waBe", "fine waffle"),
        (drawing(b"uniF041"), b"x A", "x [Symbol not read]"),
        (GLYPH_NAMES, b"so \1\2\3 on", "so [Text fragment not read] on"),
        (HEBREW, b"say DC BA now", "say אב גד now"),
        (HEBREW, b"DC 12 BA", "אב 12 גד"),
    ],
)
def test_characters_are_those_that_the_font_draws(font, drawn, text):
    widths = b"/FirstChar 0/LastChar 127/Widths[%s]" % (b"600 " * 128)
    assert pdf_pages(pdf(words(drawn), font=font + widths)) == [text]


def widget(entries, left=300):
    return b"<</Subtype/Widget/Rect[%d 698 %d 710]%s>>" % (left, left + 10, entries)


def test_a_form_gives_every_value():
    group = b"/Parent<</FT/Btn/Ff 32768/T(Size)/V/L>>"
    fields = [
        widget(b"/FT/Tx/T(t1)/TU(Name)/V(Anna)"),
        widget(b"/FT/Tx/T(Born)"),
        widget(b"/FT/Btn/T(Smoker)/V/Yes"),
        widget(b"/FT/Btn/T(Driver)/V/Off"),
        widget(group + b"/AP<</N<</S<<>>>>>>", left=35),
        widget(group + b"/AP<</N<</L<<>>>>>>", left=135),
        *(widget(b"/Parent<</FT/Btn/Ff 32768/T(Pay)>>/AS/" + state) for state in (b"Off", b"Cash")),
        *[widget(b"/Parent<</FT/Btn/Ff 32768/T(Post)>>/AS/Off")] * 2,
        widget(b"/FT/Ch/T(Lands)/V[(no)(Peru)]/Opt[[(no)(Norway)](Peru)]"),
        widget(b"/FT/Tx/T(Hidden)/V(x)/F 2"),
    ]
    (text,) = pdf_pages(pdf(words(b"Small") + at(150, 700, b"Large"), annotations=b"".join(fields)))
    assert text.splitlines() == [
        "☐ Small\t☒ Large",
        "Name: Anna",
        "Born: (empty)",
        "Smoker: ☒ ticked",
        "Driver: ☐ not ticked",
        "Size: L",
        "Pay: Cash",
        "Post: (none chosen)",
        "Lands: Norway, Peru",
    ]


@pytest.mark.parametrize(
    ("entries", "text"),
    [
        (b"/Link/A<</URI(%s)>>" % ADDRESS.encode(), f"556 <{ADDRESS}> m"),
        (b"/StrikeOut", "~~556~~ m"),
        (b"/Highlight/T(Legal)/Contents(Too low)", "556 [Comment by Legal: Too low] m"),
        (b"/Ink", "556 m\n[Annotation not read: Ink]"),
        (b"/FileAttachment/FS<</F(a.xls)>>", "556 m\n[Attached file not read: a.xls]"),
    ],
)
def test_an_annotation_is_read_or_marked(entries, text):
    annotation = b"<</Rect[50 698 70 710]/Subtype%s>>" % entries
    assert pdf_pages(pdf(words(b"556 m"), annotations=annotation)) == [text]


def test_a_file_within_the_file_is_marked():
    writer, output = PdfWriter(clone_from=io.BytesIO(pdf(NUMBER))), io.BytesIO()
    writer.add_attachment("invoice.xml", b"<a/>")
    writer.write(output)
    assert pdf_pages(output.getvalue()) == ["556\n[Attached file not read: invoice.xml]"]
