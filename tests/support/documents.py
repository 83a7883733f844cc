"""PDF and Word files, written from their parts."""

import io
import random
import zipfile
import zlib

PICTURE = b"q 600 0 0 800 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID \x80 EI Q "
HELVETICA = b"/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding"
# None of these fonts has a ToUnicode map.
GLYPH_IDS = b"/Subtype/Type0/BaseFont/A+B/Encoding/Identity-H/DescendantFonts[<</Subtype/CIDFontType2>>]"
GLYPH_NAMES = b"/Subtype/Type1/BaseFont/A+B/Encoding<</Differences[1/g43/g72/g79/g82]>>"
SUBSET = b"/Subtype/TrueType/BaseFont/ABCDEF+Arial"
ADDRESS = "https://example.org/a"


def words(text):
    return b"BT /F 12 Tf 50 700 Td (%s) Tj ET " % text


def pdf(*pages, pack=zlib.compress, font=HELVETICA, annotations=b""):
    font = b"<</Font<</F<</Type/Font%s>>>>>>" % font
    kids = b" ".join(b"%d 0 R" % (3 + 2 * i) for i in range(len(pages)))
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b"<</Type/Pages/Kids[%s]/Count %d>>" % (kids, len(pages))]
    for stream in map(pack, pages):
        objects += [
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Resources%s/Annots[%s]/Contents %d 0 R>>"
            % (font, annotations, len(objects) + 2),
            b"<</Filter/FlateDecode/Length %d>>\nstream\n%s\nendstream" % (len(stream), stream),
        ]
    data, table = b"%PDF-1.4\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, body in enumerate(objects, start=1):
        table += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    trailer = b"trailer\n<</Root 1 0 R/Size %d>>\nstartxref\n%d\n%%%%EOF\n" % (len(objects) + 1, len(data))
    return data + table + trailer


def paragraph(text, properties=""):
    return f"<w:p><w:pPr>{properties}</w:pPr><w:r><w:t>{text}</w:t></w:r></w:p>"


def table(*rows):
    cells = ("".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in row) for row in rows)
    return f"<w:tbl>{''.join(f'<w:tr>{row}</w:tr>' for row in cells)}</w:tbl>"


def docx(body, **parts):
    """`parts` gives the contents of further parts by their kind, such as `styles`, which is their id too.

    The id `link` refers to `ADDRESS`.
    """
    kinds = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    names = f'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" xmlns:r="{kinds}"'

    def relations(targets):
        rows = (f'<Relationship Id="{id}" Type="{kinds}/{id}" Target="{to}"/>' for id, to in targets.items())
        link = f'<Relationship Id="link" Type="{kinds}/hyperlink" Target="{ADDRESS}" TargetMode="External"/>'
        return f"<Relationships>{''.join(rows)}{link}</Relationships>"

    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("_rels/.rels", relations({"officeDocument": "word/document.xml"}))
        archive.writestr("word/_rels/document.xml.rels", relations({kind: f"{kind}.xml" for kind in parts}))
        for kind, xml in (parts | {"document": f"<w:body>{body}</w:body>"}).items():
            archive.writestr(f"word/{kind}.xml", f"<w:{kind} {names}>{xml}</w:{kind}>")
    return output.getvalue()


FACT = "The spare key of the Harrow depot is kept in locker 5821."
QUESTION = "Where is the spare key of the Harrow depot kept?"
PLACES = ["Harrow", "Leyton", "Barnet", "Epping", "Putney", "Ealing"]
THINGS = ["spare van", "main gate", "key ledger", "fuel pump", "night roster", "loading bay", "locker room"]
STATES = ["was inspected", "is kept in order", "was repainted", "needs repair", "was audited", "is shared"]


def report(num_pages, lines=40):
    """Gives the lines of each page. Page 37 has the fact, and every page has most of the question's words."""
    rng = random.Random(0)

    def line():
        subject = f"The {rng.choice(THINGS)} of the {rng.choice(PLACES)} depot"
        return f"{subject} {rng.choice(STATES)} in week {rng.randrange(1, 53)}."

    pages = [[line() for _ in range(lines)] for _ in range(num_pages)]
    pages[36][lines // 2] = FACT
    return pages


def as_pdf(pages):
    shown = (b" ".join(b"(%s) '" % line.encode() for line in lines) for lines in pages)
    return pdf(*(b"BT /F 11 Tf 18 TL 50 780 Td %s ET" % lines for lines in shown))


def as_docx(pages):
    next_page = '<w:p><w:r><w:br w:type="page"/></w:r></w:p>'
    return docx(next_page.join("".join(map(paragraph, lines)) for lines in pages))
