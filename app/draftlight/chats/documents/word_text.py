"""This gives the text of a Word file, with headings, lists and tables written as in Markdown.

It reads the document as it would be printed with its tracked changes accepted.
"""

import re
from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element

from .limits import Unreadable, check_pages
from .marks import NO_TEXT, TRACKED_CHANGES, Unread, has_text
from .spans import LOWERED, RAISED, Span, address_after, comment, in_unicode, written
from .word_drawings import Drawings
from .word_fields import Fields, after_result
from .word_lists import Numbering
from .word_math import Equations
from .word_package import Package, is_on, value_of
from .word_styles import Format, Styles, own_format

LONGEST_PAGE = 8000  # characters; past this, the file's page breaks cannot be all of its pages
FORCED_BREAK = "\f"
LAID_OUT_BREAK = "\v"  # where a page began when Word last saved the file
# Word notes the start of a page after a forced break too.
PAGE_BREAK = re.compile(r"\f(?:[\n#| ]*\v)?|\v")
INNER_RULE = re.compile(r"(?m)^\|( --- \|)+$")  # of a table within a cell
CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
SCRIPTS = {"superscript": RAISED, "subscript": LOWERED}
# These hold formatting, or only name a place.
NOT_CONTENT = re.compile(
    r".*(?:Pr|PrEx|Start|End|Ref)|tblGrid|proofErr|softHyphen|background|(?:continuationS|s)eparator"
)
# These hold content, and may be empty. Any other element that is empty, or has text of its own, is unknown.
CONTAINERS = re.compile(
    r"body|tc|hdr|ftr|footnote|endnote|comment|ins|moveTo|sdt|sdtContent|txbxContent|smartTag|customXml|dir|bdo"
)


def word_pages(data: bytes) -> list[str]:
    """A file that does not say where its pages begin comes as one page."""
    text = WordFile(data).text()
    if not has_text(text):
        raise Unreadable("has no text. Pictures, charts and embedded objects in it are not read.")
    pages = [page.strip("\n") for page in PAGE_BREAK.split(text)]
    if max(map(len, pages)) > LONGEST_PAGE:
        return ["\n".join(filter(None, pages))]
    check_pages(len(pages))
    return [page if page.strip() else NO_TEXT for page in pages]


class WordFile:
    def __init__(self, data: bytes) -> None:
        self._package = package = Package(data)
        self._styles = Styles(package.items("styles"))
        self._numbering = Numbering(list(package.items("numbering")), self._styles)
        self._drawings = Drawings(package, self._text_of)
        self._fields = Fields()
        notes = package.items("footnotes", "endnotes", "comments")
        self._notes = {(f"{note.tag}Reference", note.get("id")): note for note in notes}
        self._has_deletions = False

    def text(self) -> str:
        """Gives each distinct header and footer once, before the body."""
        margins = dict.fromkeys(self._margin(self._package.part(name)) for name in self._margins())
        text = "".join(margins) + self._text_of(self._package.document).rstrip()
        text += self._fields.unfinished()
        return f"{text}\n{TRACKED_CHANGES}" if self._has_deletions else text

    def _margins(self) -> list[str]:
        """A file keeps its headers for first and for even pages while they are switched off."""
        settings = {each.tag: each.get("val", "1") for each in self._package.items("settings")}
        shown, named = set(), set()
        current: dict[
            tuple[str, str | None], str | None
        ] = {}  # a section goes on with those of the one before
        for section in self._package.document.iter("sectPr"):
            current |= {
                (each.tag, each.get("type")): each.get("id") for each in section if "id" in each.attrib
            }
            switches = {"first": value_of(section, "titlePg"), "even": settings.get("evenAndOddHeaders")}
            shown |= {name for (_, pages), name in current.items() if is_on(switches.get(pages or "", "1"))}
            named |= set(current.values())
        return [name for name in self._package.names("header", "footer") if name not in named - shown]

    def _margin(self, part: Element) -> str:
        text = " ".join(self._text_of(part).split())
        if has_text(text):
            text = f"[{'Footer' if part.tag == 'ftr' else 'Header'}: {text}]"
        return text and f"{text}\n"

    def _text_of(self, element: Element) -> str:
        return written(self._within(element, {}))

    def _within(self, element: Element, style: Format) -> Iterator[Span]:
        carried: list[Span] = []  # the start of a paragraph that runs on into the next
        for child in element:
            if child.tag != "p":
                spans = [span for span in self._spans(child, style) if span.text]
                if spans:
                    yield from carried + spans
                    carried = []
            elif self._runs_on(child):
                carried += self._within(child, self._styles.of_paragraph(child))
            else:
                yield Span(self._paragraph(child, carried))
                carried = []
        if text := written(carried):
            yield Span(f"{text}\n")

    def _spans(self, element: Element, style: Format) -> Iterable[Span]:
        match tag := element.tag:
            case "r":
                style = self._styles.of_run(element, style)
                if not is_on(style.get("vanish")):
                    return self._within(element, style)
                for boundary in element.iterfind("fldChar"):
                    self._fields.step(boundary)
                return ()
            case "t":
                return [self._styled(in_unicode(element.text or "", style.get("font", "")), style)]
            case "sym" | "symEx":
                character = chr(int(element.get("char", "F000"), 16))
                return [self._styled(in_unicode(character, element.get("font", "")), style)]
            case "hyperlink" | "fldSimple":
                spans = list(self._within(element, style))
                text = "".join(span.text for span in spans)
                if tag == "fldSimple":
                    return [*spans, Span(after_result(element.get("instr", ""), text if spans else None))]
                return [*spans, Span(address_after(text, _address(element)) if text else "")]
            case "AlternateContent":  # each alternative holds the same content
                return self._within(element[0], style)
            case "ruby":  # a reading aid, printed above its word
                aid, word = (written(self._within(part, style)) for part in element if part.tag != "rubyPr")
                return [Span(f"{word}({aid})")]
        if (plain := self._plain(element, style)) is not None:
            return [Span(plain)]
        if (element.text or "").strip() or not (len(element) or CONTAINERS.fullmatch(tag)):
            return [Span(Unread.UNKNOWN.mark(f"{tag} {element.text or ''}")), *self._within(element, style)]
        return self._within(element, style)

    def _plain(self, element: Element, style: Format) -> str | None:
        """Gives the text of an element that a run's formatting does not reach, or None for any other."""
        match tag := element.tag:
            case "tbl":
                return self._table(element)
            case "oMath":
                latex = Equations(lambda run: self._spans(run, style)).latex(element).strip()
                return latex and f"${latex}$"
            case "oMathPara":
                return "\n".join(filter(None, (written(self._spans(each, style)) for each in element)))
            case "drawing" | "pict" | "object":
                return self._drawings.text(element)
            case "altChunk" | "subDoc" | "contentPart":
                return f"{Unread.OBJECT.mark(element.get('id', ''))}\n"
            case "footnoteReference" | "endnoteReference" | "commentReference":
                return self._note(element)
            case "fldChar":
                return self._fields.step(element)
            case "instrText":
                self._fields.instruct(element.text or "")
                return ""
            case "del" | "moveFrom":
                self._has_deletions = True
                return ""
            case "lastRenderedPageBreak":
                return LAID_OUT_BREAK
            case "br" if element.get("type") == "page":
                return FORCED_BREAK
        return "" if NOT_CONTENT.fullmatch(tag) else CHARACTERS.get(tag)

    def _styled(self, text: str, style: Format) -> Span:
        is_struck = is_on(style.get("strike")) or is_on(style.get("dstrike"))
        is_lifted = re.fullmatch(r"[4-9]|\d\d", style.get("position", ""))  # in half points
        script = SCRIPTS.get(style.get("vertAlign", ""), RAISED if is_lifted else "")
        return Span(self._fields.shown(text), is_struck, script)

    def _note(self, reference: Element) -> str:
        note = self._notes.pop((reference.tag, reference.get("id")), None)
        if note is None:
            return Unread.UNKNOWN.mark(reference.tag)
        text = " ".join(self._text_of(note).split())
        return f" {comment(note.get('author', ''), text)}" if note.tag == "comment" else f" [Note: {text}]"

    def _runs_on(self, paragraph: Element) -> bool:
        """A drop cap is a paragraph of its own, and a tracked deletion can take a paragraph's end away."""
        drop_cap = (self._styles.of_paragraph(paragraph) | own_format(paragraph)).get("dropCap", "none")
        ends = (paragraph.find(f"pPr/rPr/{change}") for change in ("del", "moveFrom"))
        return drop_cap != "none" or any(end is not None for end in ends)

    def _paragraph(self, paragraph: Element, carried: list[Span]) -> str:
        style, own = self._styles.of_paragraph(paragraph), own_format(paragraph)
        text = written([*carried, *self._within(paragraph, style)])
        words = text.lstrip(FORCED_BREAK + LAID_OUT_BREAK)
        properties = paragraph.find("pPr")
        end = style if properties is None else self._styles.of_run(properties, style)
        if not words and is_on(end.get("vanish")):
            return text  # a hidden paragraph takes neither a line nor a number
        breaks = text.removesuffix(words)
        if is_on(value_of(paragraph, "pPr/pageBreakBefore")) and not breaks:
            breaks = FORCED_BREAK
        label = self._numbering.label(style, own)
        heading = re.fullmatch(r"heading ([1-6])", style.get("name", ""), re.IGNORECASE)
        prefix = f"{'#' * int(heading[1])} {label.lstrip()}" if heading else label
        is_shown = words.strip() or label.strip(" -")
        return f"{breaks}{prefix if is_shown else ''}{words}\n"

    def _table(self, table: Element) -> str:
        lines = []
        for row in _children(table, "tr"):
            if row.find("trPr/del") is not None:
                self._has_deletions = True
                continue
            cells = [""] * _columns(row, "trPr/gridBefore", 0)
            for cell in _children(row, "tc"):
                cells += [self._text_of(cell), *[""] * (_columns(cell, "tcPr/gridSpan", 1) - 1)]
            # Each cell of a row that runs onto the next page notes that page.
            breaks = max((len(PAGE_BREAK.findall(cell)) for cell in cells), default=0)
            lines.append(f"{LAID_OUT_BREAK * breaks}| {' | '.join(map(_on_one_line, cells))} |\n")
            if len(lines) == 1:
                lines.append(f"|{' --- |' * len(cells)}\n")
        return f"\n{''.join(lines)}\n"


def _address(link: Element) -> str:
    """A link to a place in the document itself has none."""
    address, place = link.get("id", ""), link.get("anchor")
    return f"{address}#{place}" if address and place else address


def _on_one_line(cell: str) -> str:
    lines = (" ".join(line.split()) for line in INNER_RULE.sub("", cell).split("\n"))
    return "<br>".join(filter(None, lines)).replace("|", r"\|")


def _children(element: Element, tag: str) -> Iterator[Element]:
    """Finds rows or cells, which a content control may wrap, but not those of a table within."""
    for child in element:
        yield from [child] if child.tag == tag else _children(child, tag)


def _columns(element: Element, path: str, default: int) -> int:
    return min(int(value_of(element, path) or default), 63)  # the most that Word allows
