"""This gives the text in a Word file's shapes and SmartArt, and marks whatever else is drawn there."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from xml.etree.ElementTree import Element

from .marks import MARK, Unread
from .word_package import Package

SHAPES = {"wsp", "shape", "rect", "roundrect", "oval", "line", "polyline", "curve", "arc"}
KINDS = {"pic": Unread.PICTURE, "imagedata": Unread.PICTURE, "chart": Unread.CHART}
TEXT = {"t", "p", "br"}  # of SmartArt: its words, and what parts them


class Drawings:
    def __init__(self, package: Package, read: Callable[[Element], str]) -> None:
        """`read` gives the text of a text box."""
        self._package = package
        self._read = read

    def text(self, drawing: Element) -> str:
        if (embedded := drawing.find("OLEObject")) is not None or drawing.tag == "object":
            return Unread.OBJECT.mark("" if embedded is None else embedded.get("ProgID", ""))
        label = drawing.find("*/docPr")
        description = "" if label is None else label.get("descr") or label.get("title", "")
        pieces = list(self._pieces(drawing, description)) or [Unread.DRAWING.mark(description)]
        marks = dict.fromkeys(filter(MARK.fullmatch, pieces))  # one for all of a flow chart's arrows
        return "".join([*marks, *(piece for piece in pieces if piece not in marks)])

    def _pieces(self, element: Element, description: str) -> Iterator[str]:
        tag = element.tag
        if tag in KINDS:
            yield KINDS[tag].mark(description)
        elif tag == "txbxContent":
            yield f"\n{self._read(element)}"
        elif tag == "textpath" and element.get("string"):  # WordArt, or a watermark
            yield f"\n{element.get('string')}\n"
        elif tag == "relIds":
            yield f"\n{''.join(_outline(self._package.part(element.attrib['dm'])))}"
        elif element.get("hr") == "t":
            yield "---"
        else:
            pieces = [piece for child in element for piece in self._pieces(child, description)]
            yield from pieces or [Unread.DRAWING.mark(description)] * (tag in SHAPES)


def _outline(diagram: Element) -> Iterator[str]:
    """Writes SmartArt as the nested list in which Word lets one edit it."""
    texts = {point.get("modelId"): _point_text(point) for point in diagram.iterfind("ptLst/pt")}
    links = [link for link in diagram.iterfind("cxnLst/cxn") if link.get("type", "parOf") == "parOf"]
    children = defaultdict(list)
    for link in sorted(links, key=lambda link: int(link.get("srcOrd", 0))):
        children[link.get("srcId")].append(link.get("destId"))

    def branch(point: str | None, depth: int) -> Iterator[str]:
        if point in texts:
            if text := texts.pop(point):
                yield f"{'  ' * depth}- {text}\n"
            for child in children[point]:
                yield from branch(child, depth + bool(text))

    has_parent = {link.get("destId") for link in links}
    for point in sorted(texts, key=has_parent.__contains__):
        yield from branch(point, 0)


def _point_text(point: Element) -> str:
    pieces = ((each.text or "") if each.tag == "t" else " " for each in point.iter() if each.tag in TEXT)
    return " ".join("".join(pieces).split())
