"""This reads what lies on top of a PDF's page: a form's fields, links, comments and other annotations."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from pypdf import PageObject
from pypdf.generic import DictionaryObject, NameObject, NullObject, StreamObject, create_string_object

from .marks import Unread
from .pdf_glyphs import Glyphs, Rect
from .spans import address_after, comment

HIDDEN = 0b100010  # the flags Hidden and NoView
RADIO, PUSH_BUTTON = 1 << 15, 1 << 16
NONE_CHOSEN = ": (none chosen)"
MAX_FIELD_DEPTH = 32
LABEL_REACH = 24  # points, from a check box to the text on its right
# These show no more than their comment.
COMMENTS = {"/Text", "/FreeText", "/Highlight", "/Underline", "/Squiggly", "/StrikeOut", "/Caret"}


def annotate(page: PageObject, glyphs: Glyphs) -> list[str]:
    """Writes addresses, ticks and strike-outs into the page's text, and gives the lines that follow it."""
    lines: list[str] = []
    for reference in entry(page, "/Annots") or ():
        annotation = reference.get_object()
        if isinstance(annotation, DictionaryObject) and not (entry(annotation, "/F") or 0) & HIDDEN:
            lines += _read(annotation, glyphs)
    # Each button of a group that is off has said that none is chosen.
    chosen = {line[: line.rfind(": ")] + NONE_CHOSEN for line in lines if not line.endswith(NONE_CHOSEN)}
    return [line for line, _ in groupby(lines) if line not in chosen]


def _read(annotation: DictionaryObject, glyphs: Glyphs) -> Iterator[str]:
    kind, contents = entry(annotation, "/Subtype"), _text(entry(annotation, "/Contents"))
    if kind == "/Widget":
        yield from _field(annotation, glyphs)
    elif kind == "/Link":
        address = _text(entry(entry(annotation, "/A"), "/URI"))
        if covered := [glyph for box in _boxes(annotation) for glyph in glyphs.within(box)]:
            text = "".join(glyph.text for glyph in covered)
            covered[-1].after = address_after(text, address) + covered[-1].after
        elif address:
            yield f"<{address}>"
    elif kind == "/FileAttachment":
        yield Unread.FILE.mark(_text(entry(entry(annotation, "/FS"), "/F")) or contents)
    elif kind in COMMENTS and (contents or kind != "/FreeText"):
        covered = [glyph for box in _boxes(annotation) for glyph in glyphs.within(box)]
        for glyph in covered if kind == "/StrikeOut" else ():
            glyph.is_struck = True
        remark = contents and comment(_text(entry(annotation, "/T")), contents)
        if remark and covered:
            covered[-1].after += f" {remark}"
        elif remark:
            yield remark
    elif kind != "/Popup":  # the window of another annotation's comment
        yield Unread.ANNOTATION.mark(", ".join(filter(None, [_text(kind), contents])))


def _field(widget: DictionaryObject, glyphs: Glyphs) -> Iterator[str]:
    family: list[Any] = [widget]
    while len(family) < MAX_FIELD_DEPTH and (parent := entry(family[-1], "/Parent")):
        family.append(parent)

    def inherited(key: str) -> Any:
        return next((value for each in family if (value := entry(each, key)) is not None), None)

    names = [_text(entry(each, "/T")) for each in reversed(family)]
    name = _text(inherited("/TU")) or ".".join(filter(None, names)) or "Field"
    kind, flags, value = inherited("/FT"), inherited("/Ff") or 0, inherited("/V")
    options = [each.get_object() for each in inherited("/Opt") or ()]
    if kind == "/Sig":
        yield f"{name}: {'signed' if value else 'not signed'}"
    elif kind != "/Btn":
        # A list may store a code for the text that it shows.
        shown = {_text(each[0]): _text(each[-1]) for each in options if isinstance(each, list) and each}
        values = map(_text, value if isinstance(value, list) else [value])
        yield f"{name}: {', '.join(shown.get(each, each) for each in values) or '(empty)'}"
    elif not flags & PUSH_BUTTON:
        state = _state(widget, _text(value))
        _tick(widget, "☒" if state else "☐", glyphs)
        if state.isdecimal() and int(state) < len(options):
            state = _text(options[int(state)])
        is_one_of_several = "/T" not in widget and len(inherited("/Kids") or ()) > 1
        if not flags & RADIO and not is_one_of_several:
            yield f"{name}: {'☒ ticked' if state else '☐ not ticked'}"
        elif state or _text(value) in ("", "Off"):
            yield f"{name}: {state}" if state else name + NONE_CHOSEN


def _state(button: DictionaryObject, value: str) -> str:
    """Gives the name of the state that a button is in, or nothing if it is off."""
    looks = entry(entry(button, "/AP"), "/N")
    has_states = isinstance(looks, DictionaryObject) and not isinstance(looks, StreamObject)
    if value and has_states:
        state = value if f"/{value}" in looks else ""
    else:
        state = _text(entry(button, "/AS")) or value
    return "" if state == "Off" else state


def _tick(button: DictionaryObject, sign: str, glyphs: Glyphs) -> None:
    """A button's name, such as "Check Box 7", says less than the label beside it."""
    for box in _boxes(button):
        if label := glyphs.within(box._replace(right=box.right + LABEL_REACH)):
            min(label, key=lambda glyph: glyph.x).before += f"{sign} "


def _boxes(annotation: DictionaryObject) -> Iterator[Rect]:
    """An annotation that follows text has four corners for each line."""
    numbers = entry(annotation, "/QuadPoints") or entry(annotation, "/Rect") or ()
    places = [float(each.get_object()) for each in numbers]
    for at in range(0, len(places) - 3, 8):
        xs, ys = places[at : at + 8 : 2], places[at + 1 : at + 8 : 2]
        yield Rect(min(xs), min(ys), max(xs), max(ys))


def entry(dictionary: Any, key: str) -> Any:
    value = dictionary[key] if isinstance(dictionary, DictionaryObject) and key in dictionary else None
    return None if isinstance(value, NullObject) else value


def _text(value: Any) -> str:
    value = "" if value is None else value.get_object()
    if isinstance(value, StreamObject):
        value = create_string_object(value.get_data())
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value[1:] if isinstance(value, NameObject) else str(value).strip()
