"""This gives the text of a Word file, with headings, lists and tables written as in Markdown.

It reads the document as it would be printed with its tracked changes accepted.
"""

import io
import posixpath
import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, fromstring
from zipfile import ZipFile

from .limits import MAX_UNPACKED_BYTES, UNPACKS_TOO_FAR, Unreadable, check_pages
from .word_lists import Numbering, value_of

LONGEST_PAGE = 8000  # characters; past this, the file's page breaks cannot be all of its pages
CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# These hold formatting, deleted text, reading aids, or a second copy for older programs.
NOT_TEXT = {"pPr", "rPr", "sdtPr", "del", "moveFrom", "rt", "Fallback"}
FORCED_BREAK = "\f"
LAID_OUT_BREAK = "\v"  # where a page began when Word last saved the file
# Word notes the start of a page after a forced break too.
PAGE_BREAK = re.compile(r"\f(?:[\n#| ]*\v)?|\v")
POWER = re.compile(r"[-+−]?\d")  # without a mark, ten to the third would read as 103
INNER_RULE = re.compile(r"(?m)^\|( --- \|)+$")  # of a table within a cell


def word_pages(data: bytes) -> list[str]:
    """A file that does not say where its pages begin comes as one page."""
    text = WordFile(data).text()
    if not text.strip():
        raise Unreadable("has no text. Pictures in it are not read.")
    pages = [page.strip("\n") for page in PAGE_BREAK.split(text.rstrip())]
    if max(map(len, pages)) > LONGEST_PAGE:
        return ["\n".join(filter(None, pages))]
    check_pages(len(pages))
    return pages


class WordFile:
    def __init__(self, data: bytes) -> None:
        self._archive = ZipFile(io.BytesIO(data))
        self._unpacked = 0
        (main,) = self._related("")["officeDocument"]
        self._document = self._part(main)
        self._parts = self._related(main)
        self._styles = {style.get("styleId"): style for style in self._items("styles")}
        self._numbering = Numbering(list(self._items("numbering")))
        self._notes = {
            (f"{note.tag}Reference", note.get("id")): note for note in self._items("footnotes", "endnotes")
        }

    def text(self) -> str:
        """Gives each distinct header and footer once, before the body."""
        margins = dict.fromkeys(map(self._text_of, self._items("header", "footer")))
        return "".join(filter(str.strip, margins)) + self._text_of(self._document)

    def _part(self, name: str) -> Element:
        """Drops the namespaces, which differ between the two editions of the format."""
        self._unpacked += self._archive.getinfo(name).file_size  # the archive yields no more than it declares
        if self._unpacked > MAX_UNPACKED_BYTES:
            raise Unreadable(UNPACKS_TOO_FAR)
        xml = self._archive.read(name)
        if b"<!DOCTYPE" in xml[:1000]:
            raise ValueError("the format allows no entities, which could expand without end")
        root = fromstring(xml)
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
            element.attrib = {key.rpartition("}")[2]: value for key, value in element.items()}
        return root

    def _related(self, name: str) -> dict[str, list[str]]:
        """Lists the parts that this one refers to, by their kind."""
        folder, file = posixpath.split(name)
        listing = posixpath.join(folder, "_rels", f"{file}.rels")
        names = set(self._archive.namelist())
        parts: dict[str, list[str]] = {}
        for relation in self._part(listing) if listing in names else ():
            target = posixpath.normpath(posixpath.join(folder, relation.get("Target", ""))).lstrip("/")
            if target in names:
                parts.setdefault(relation.get("Type", "").rpartition("/")[2], []).append(target)
        return parts

    def _items(self, *kinds: str) -> Iterator[Element]:
        for kind in kinds:
            for name in self._parts.get(kind, ()):
                yield from self._part(name)

    def _text_of(self, element: Element) -> str:
        tag = element.tag
        if tag in NOT_TEXT or (tag == "r" and _is_on(element.find("rPr/vanish"))):
            return ""
        if tag == "t":
            return element.text or ""
        if tag == "lastRenderedPageBreak":
            return LAID_OUT_BREAK
        if tag == "br" and element.get("type") == "page":
            return FORCED_BREAK
        if tag in CHARACTERS:
            return CHARACTERS[tag]
        if tag == "p":
            return self._paragraph(element)
        if tag == "tbl":
            return self._table(element)
        if (note := self._notes.pop((tag, element.get("id")), None)) is not None:
            return f" [Note: {' '.join(self._text_of(note).split())}]"
        text = "".join(map(self._text_of, element))
        is_power = tag == "r" and value_of(element, "rPr/vertAlign") == "superscript" and POWER.match(text)
        return f"^{text}" if is_power else text

    def _paragraph(self, paragraph: Element) -> str:
        style = self._styles.get(value_of(paragraph, "pPr/pStyle"), Element("style"))
        heading = re.fullmatch(r"heading ([1-6])", value_of(style, "name") or "", re.IGNORECASE)
        label = self._numbering.label(paragraph, style)
        text = "".join(map(self._text_of, paragraph))
        words = text.lstrip(FORCED_BREAK + LAID_OUT_BREAK)
        breaks = text.removesuffix(words)
        if _is_on(paragraph.find("pPr/pageBreakBefore")) and not breaks:
            breaks = FORCED_BREAK
        prefix = f"{'#' * int(heading[1])} {label.lstrip()}" if heading else label
        return f"{breaks}{prefix if words.strip() else ''}{words}\n"

    def _table(self, table: Element) -> str:
        lines = []
        for row in _children(table, "tr"):
            if row.find("trPr/del") is not None:
                continue
            cells = [""] * _columns(row, "trPr/gridBefore", 0)
            for cell in _children(row, "tc"):
                cells += [self._text_of(cell), *[""] * (_columns(cell, "tcPr/gridSpan", 1) - 1)]
            # Each cell of a row that runs onto the next page notes that page.
            breaks = max((len(PAGE_BREAK.findall(cell)) for cell in cells), default=0)
            words = [" ".join(INNER_RULE.sub("", cell).split()).replace("|", r"\|") for cell in cells]
            lines.append(f"{LAID_OUT_BREAK * breaks}| {' | '.join(words)} |\n")
            if len(lines) == 1:
                lines.append(f"|{' --- |' * len(cells)}\n")
        return f"\n{''.join(lines)}\n"


def _children(element: Element, tag: str) -> Iterator[Element]:
    """Finds rows or cells, which a content control may wrap, but not those of a table within."""
    for child in element:
        yield from [child] if child.tag == tag else _children(child, tag)


def _columns(element: Element, path: str, default: int) -> int:
    return min(int(value_of(element, path) or default), 63)  # the most that Word allows


def _is_on(switch: Element | None) -> bool:
    return switch is not None and switch.get("val") not in ("0", "false", "off")
