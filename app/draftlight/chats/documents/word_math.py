"""This writes Word's equations (OMML) as LaTeX. Signs such as π and ≤ stay the characters that they are."""

import re
from collections.abc import Callable, Iterable
from xml.etree.ElementTree import Element

from .spans import Span
from .word_package import is_on, value_of

ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "{}%#$_"} | {"\\": r"\backslash ", "^": r"\hat{}", "~": r"\sim "}
)
OPERATORS = {"∑": "sum", "∏": "prod", "∫": "int", "∬": "iint", "∭": "iiint", "∮": "oint"}
ACCENTS = {
    "\u0302": "hat",
    "\u0303": "tilde",
    "\u0304": "bar",
    "\u0305": "bar",
    "\u0307": "dot",
    "\u0308": "ddot",
    "\u20d7": "vec",
}
ALPHABETS = {"double-struck": "mathbb", "script": "mathcal", "fraktur": "mathfrak"}
FUNCTION = re.compile(r"(?:arc)?(?:sin|cos|tan)|sinh|cosh|tanh|cot|sec|csc|log|ln|exp|lim|min|max|det")
ONE_TOKEN = re.compile(r"\w|\d+|\\[a-z]+ ?")


class Equations:
    def __init__(self, read: Callable[[Element], Iterable[Span]]) -> None:
        """`read` gives the text of a run, or of anything else that is no part of a formula's structure."""
        self._read = read

    def latex(self, element: Element) -> str:
        tag = element.tag
        if element.find(f"{tag}Pr/ctrlPr/del") is not None:  # a tracked deletion took the structure away
            return "".join(self._within(child) for child in element if child.tag != f"{tag}Pr")

        def part(name: str) -> str:
            return "".join(map(self._within, element.findall(name))).strip()

        def setting(name: str, default: str = "") -> str:
            value = value_of(element, f"{tag}Pr/{name}")
            return default if value is None else value

        def is_set(name: str) -> bool:
            return is_on(value_of(element, f"{tag}Pr/{name}"))

        def scripts() -> str:
            signs = {"_": "sub", "^": "sup"}
            shown = {sign: part(name) for sign, name in signs.items() if not is_set(f"{name}Hide")}
            return "".join(f"{sign}{{{text}}}" for sign, text in shown.items() if text)

        match tag:
            case "f" if setting("type") == "noBar":
                return rf"{{{part('num')} \atop {part('den')}}}"
            case "f":
                return rf"\frac{{{part('num')}}}{{{part('den')}}}"
            case "rad":
                degree = "" if is_set("degHide") else part("deg")
                return rf"\sqrt{degree and f'[{degree}]'}{{{part('e')}}}"
            case "sSub" | "sSup" | "sSubSup":
                base = part("e")
                return (base if ONE_TOKEN.fullmatch(base) else f"{{{base}}}") + scripts()
            case "sPre":
                return f"{{}}{scripts()}{part('e')}"
            case "nary":
                sign = setting("chr", "∫")
                operator = f"\\{OPERATORS[sign]}" if sign in OPERATORS else sign
                return f"{operator}{scripts()}{{{part('e')}}}"
            case "func":
                return f"{part('fName')}{{{part('e')}}}"
            case "limLow":
                return rf"\underset{{{part('lim')}}}{{{part('e')}}}"
            case "limUpp":
                return rf"\overset{{{part('lim')}}}{{{part('e')}}}"
            case "d":
                signs = setting("begChr", "("), setting("sepChr", "|"), setting("endChr", ")")
                left, between, right = (sign.translate(ESCAPES) for sign in signs)
                return rf"\left{left or '.'}{self._joined(element, between)}\right{right or '.'}"
            case "m":
                rows = r" \\ ".join(self._joined(row, " & ") for row in element.findall("mr"))
                return rf"\begin{{matrix}}{rows}\end{{matrix}}"
            case "eqArr":
                rows = self._joined(element, r" \\ ")
                return rf"\begin{{aligned}}{rows}\end{{aligned}}"
            case "acc":
                sign = setting("chr", "\u0302")
                command = ACCENTS.get(sign, f"overset{{{sign}}}")
                return f"\\{command}{{{part('e')}}}"
            case "bar":
                return f"\\{'overline' if setting('pos') == 'top' else 'underline'}{{{part('e')}}}"
            case "groupChr":
                command = "overset" if setting("pos") == "top" else "underset"
                return f"\\{command}{{{setting('chr', '⏟')}}}{{{part('e')}}}"
            case "borderBox":
                is_struck = any(is_set(f"strike{way}") for way in ("H", "V", "BLTR", "TLBR"))
                return f"\\{'cancel' if is_struck else 'boxed'}{{{part('e')}}}"
            case "phant":
                return part("e") if is_on(setting("show", "1")) else ""
            case "oMath" | "box" | "e" | "ins" | "moveTo":
                return self._within(element)
        return "".join(self._run(element, span) for span in self._read(element))

    def _within(self, element: Element) -> str:
        return "".join(map(self.latex, element))

    def _joined(self, element: Element, between: str) -> str:
        return between.join(map(self._within, element.findall("e")))

    def _run(self, run: Element, span: Span) -> str:
        text = span.text.translate(ESCAPES)
        if is_on(value_of(run, "rPr/nor")):
            text = rf"\text{{{text}}}"
        elif FUNCTION.fullmatch(text):
            text = f"\\{text} "
        elif alphabet := ALPHABETS.get(value_of(run, "rPr/scr") or ""):
            text = f"\\{alphabet}{{{text}}}"
        return rf"\cancel{{{text}}}" if span.is_struck else text
