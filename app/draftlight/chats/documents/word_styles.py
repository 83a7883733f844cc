"""This finds the formatting of a Word file's paragraphs and runs, most of which they inherit from styles."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element

from .word_package import is_on, value_of

Format = dict[str, str]
PATHS = {
    "list": "pPr/numPr/numId",
    "level": "pPr/numPr/ilvl",
    **{name: f"rPr/{name}" for name in ("vanish", "strike", "dstrike", "vertAlign", "position")},
}
ATTRIBUTES = {"font": ("rPr/rFonts", "ascii"), "dropCap": ("pPr/framePr", "dropCap")}
TOGGLES = ("vanish", "strike")  # set by both a paragraph's style and a run's, these cancel out


def own_format(element: Element) -> Format:
    """Takes a style, a paragraph, a run or a list's level."""
    values = {name: value_of(element, path) for name, path in PATHS.items()}
    for name, (path, attribute) in ATTRIBUTES.items():
        if (found := element.find(path)) is not None:
            values[name] = found.get(attribute)
    return {name: value for name, value in values.items() if value is not None}


class Styles:
    def __init__(self, definitions: Iterable[Element]) -> None:
        self._styles = {each.get("styleId", ""): each for each in definitions if each.tag == "style"}
        self._formats: dict[str, Format] = {}
        defaults = (
            name
            for name, style in self._styles.items()
            if style.get("type") == "paragraph" and is_on(style.get("default"))
        )
        self._default = next(defaults, "")

    def of_style(self, style_id: str | None) -> Format:
        if style_id is None or style_id not in self._styles:
            return {}
        if style_id not in self._formats:
            self._formats[style_id] = {}  # ends a circle of styles that are based on each other
            style = self._styles[style_id]
            names = {"style": style_id, "name": value_of(style, "name") or ""}
            self._formats[style_id] = self.of_style(value_of(style, "basedOn")) | own_format(style) | names
        return self._formats[style_id]

    def of_paragraph(self, paragraph: Element) -> Format:
        """Gives what its style says, without its own formatting."""
        return self.of_style(value_of(paragraph, "pPr/pStyle") or self._default)

    def of_run(self, run: Element, inherited: Format) -> Format:
        if run.find("rPr") is None:
            return inherited
        style = self.of_style(value_of(run, "rPr/rStyle"))
        toggled = {name: str(int(is_on(inherited.get(name)) != is_on(style.get(name)))) for name in TOGGLES}
        return inherited | style | toggled | own_format(run)
