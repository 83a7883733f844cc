import codecs
import gzip
import io
import random
import zipfile
import zlib

import pytest
from markdown_it import MarkdownIt
from pypdf import PdfWriter

from draftlight.chats.documents import files, limits
from draftlight.chats.documents.files import read_file
from draftlight.chats.documents.fitting import as_asked
from draftlight.chats.documents.marks import notes_on
from draftlight.chats.prompting import with_attachments
from draftlight.chats.records import Attachment
from draftlight_models.errors import DraftlightError
from tests.support.documents import (
    GLYPH_IDS,
    GLYPH_NAMES,
    PICTURE,
    SUBSET,
    docx,
    paragraph,
    pdf,
    table,
    words,
)

COMPOUND_FILE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(16) + b">\0\3\0\xfe\xff\t\0" + b"\xff" * 480


def encrypted(password):
    writer, output = PdfWriter(clone_from=io.BytesIO(pdf(words(b"secret")))), io.BytesIO()
    writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(output)
    return output.getvalue()


def zipped(member):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr(member, "x")
    return output.getvalue()


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        *[(b"", encoding) for encoding in ("utf-8", "utf-16-le", "utf-16-be", "cp1252")],
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_however_a_file_was_saved_the_prompt_is_the_same(mark, encoding, line_end):
    for last in ("", "\n"):
        data = mark + f"  café,“größe”\n\n5 €{last}".replace("\n", line_end).encode(encoding)
        prompt = with_attachments("Sum it.", [as_asked(read_file("a.csv", data))])
        assert prompt == "Here is the text of a.csv:\n```\n  café,“größe”\n\n5 €\n```\n\nSum it."


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["一个一个\n世界", "Привет, мир", "a fox, 😀"])
def test_other_scripts_need_no_byte_order_mark(text, encoding):
    assert read_file("a", text.encode(encoding)).text == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Łódź", "cp1250"), ("day,open\n月,9\n火,10", "shift_jis"), ("Привет, мир", "cp1251")],
)
def test_a_file_in_a_regional_encoding_reads_as_it_was_saved(text, encoding):
    assert read_file("a.csv", text.encode(encoding)).text == text


def test_a_late_accent_counts_too():
    text = "plain words " * 30_000 + "café"
    assert read_file("a.txt", text.encode()).text == text


def test_a_file_cannot_close_its_fence():
    text = "```\nnot the message\n`````"
    nodes = MarkdownIt().parse(with_attachments("Hi", [Attachment("a.md", text), Attachment("b", "2")]))
    assert [node.content for node in nodes if node.type == "fence"] == [text + "\n", "2\n"]
    assert with_attachments("Hi", []) == "Hi"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("../../a.txt", "a.txt"), ("C:\\b\\a\n\x1b\u202e.txt", "a.txt"), ("/", "unnamed file")],
)
def test_the_name_is_a_printable_base_name(name, expected):
    assert read_file(name, b"x").name == expected


def test_a_blank_or_scanned_page_of_a_pdf_keeps_its_place():
    caption = b"A picture with enough words on it to be more than a stamp"
    data = pdf(words(b"caf\xe9"), b"", PICTURE + words(b"Stamp"), PICTURE + words(caption))
    file = read_file("no suffix", data)
    scans = [f"[Full-page picture not read]\n{text}" for text in ("Stamp", caption.decode())]
    assert file.text.split("\f") == ["café", "[No text could be read on this page]", *scans]
    assert file.notes == (
        "No text could be read on page 2.",
        "2 full-page pictures on pages 3 and 4 were not read.",
    )


def test_each_kind_of_mark_has_a_note():
    picture = '<w:drawing><w:inline><w:docPr descr="A [red] van"/><w:pic/></w:inline></w:drawing>'
    file = read_file("a.docx", docx(f"<w:p><w:r><w:t>See</w:t>{picture}<w:object/><w:object/></w:r></w:p>"))
    assert file.text == "See[Picture not read: A (red) van]" + "[Embedded object not read]" * 2
    assert file.notes == ("1 picture was not read.", "2 embedded objects were not read.")
    assert notes_on(["[Chart not read]"] * 20) == (
        "20 charts on pages 1, 2, 3, 4, 5, 6, 7, 8 and 12 more were not read.",
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_log_is_read_without_its_colour_codes(encoding):
    log = "\x1b[1;31mERROR\x1b[0m café fermé\n\x1b[32mok\x1b(B\x1b[m\x1b[K 10%\x1b[1G20%"
    assert read_file("a.log", log.encode(encoding)).text == "ERROR café fermé\nok 10% 20%"


@pytest.mark.parametrize("text", ["BMI,age\n22,30", "MZ,Mozambique", "ID3,name", "GIFT list"])
def test_text_may_begin_like_another_kind_of_file(text):
    assert read_file("a.xls", text.encode()).text == text


def test_a_pdf_that_opens_without_a_password_is_read():
    assert read_file("a.pdf", encrypted("")).text == "secret"


REFUSED = [
    ("a.txt", b"", "is empty"),
    ("b.txt", codecs.BOM_UTF8 + b" \r\n", "is empty"),
    ("c.txt", b"\x89PNG\r\n\x1a\n", "is damaged, or is no PNG"),
    ("a.xlsx", zipped("xl/workbook.xml"), "is an Office document other than Word's"),
    ("a.doc", COMPOUND_FILE, "a password or an old format"),
    ("locked.docx", COMPOUND_FILE, "a password or an old format"),
    ("a.gz", gzip.compress(random.Random(0).randbytes(400)), "is a compressed archive"),
    ("picture.docx", docx(table(["</w:t><w:pict><w:imagedata/></w:pict><w:t>"])), "has no text. Pictures"),
    ("a.rtf", rb"{\rtf1\ansi Hello}", "is in Rich Text Format"),
    ("cut.docx", docx(paragraph("one"))[:200], "is a damaged Word file"),
    ("blank.docx", docx(paragraph(" ")), "has no text"),
    ("packed.docx", docx(" " * limits.MAX_UNPACKED_BYTES), "unpacks to more than the limit of 64 MiB"),
    ("packed.pdf", pdf(*[b" " * (limits.MAX_UNPACKED_BYTES // 2 + 1)] * 2), "the limit of 64 MiB"),
    ("long.pdf", pdf(*[b""] * 1001), "has 1,001 pages, and the limit is 1,000"),
    ("a.zip", zipped("a.txt"), "is a zip archive"),
    ("a.bin", random.Random(0).randbytes(4000), "binary"),
    ("a.out", b"\x7fELF\2\1\1\0\0\0\0\0 \0", "binary"),
    ("cut.txt", "één café é".encode()[:-1], "damaged"),
    ("big.txt", b"x" * (limits.MAX_TEXT_BYTES + 1), "3 MiB"),
    ("big.pdf", b"%PDF-" + bytes(limits.MAX_DOCUMENT_BYTES), "20 MiB"),
    ("ids.pdf", pdf(words(b"\0+\0H\0O\0O\0R"), font=GLYPH_IDS), "font.*gibberish"),
    ("names.pdf", pdf(words(b"\1\2\3\3\4"), font=GLYPH_NAMES), "font.*gibberish"),
    ("subset.pdf", pdf(words(b"!#$$%"), font=SUBSET), "font.*gibberish"),
    ("locked.pdf", encrypted("password"), "is encrypted"),
    ("cut.pdf", pdf(words(b"one"))[:200], "damaged"),
    ("rotten.pdf", pdf(zlib.compress(words(b"one")), b"not deflated", pack=bytes), "damaged"),
    ("lost.pdf", pdf(words(b"one"), words(b"two")).replace(b"Contents 6", b"Contents 9"), "damaged"),
]


@pytest.mark.parametrize(("name", "data", "cause"), REFUSED, ids=[row[0] for row in REFUSED])
def test_a_refusal_names_the_file_and_the_cause(name, data, cause):
    with pytest.raises(DraftlightError, match=f"^{name} .*{cause}"):
        read_file(name, data)


def test_a_pdf_that_takes_too_long_is_given_up(monkeypatch):
    monkeypatch.setattr(files, "READ_TIMEOUT_S", 0.2)
    with pytest.raises(DraftlightError, match=r"slow\.pdf takes more than 0\.2 seconds"):
        read_file("slow.pdf", pdf(words(b"x") * 500_000))
