"""These Markdown rules find formulas, and tell them from prices and shell variables."""

import re

from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

CLOSERS = {"$$": "$$", "\\[": "\\]", "\\(": "\\)"}
DOLLARS = re.compile(r"(?<![0-9A-Za-z$])\$(?!\{)((?:\\.|[^\\$`\n])+)\$(?![0-9${]|(?!th\b)[A-Za-z])")
PROSE = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{4}|^\s*[\d.,]+\s+[a-z]{2,}\s*$|^\s*$")
DISPLAY_START = re.compile(r"(\$\$|\\\[)[ \t]*(?:\\begin.*)?$", re.MULTILINE)


def formula(state: StateInline, silent: bool) -> bool:
    """Makes a `maths` node of the whole source. `meta["latex"]` is None while the formula is unfinished."""
    start = state.pos
    source = state.src
    opener = source[start : min(start + 2, state.posMax)]
    latex: str | None = None
    if opener in CLOSERS:
        close = source.find(CLOSERS[opener], start + 2, state.posMax)
        if close >= 0 and "`" not in source[start:close] and not source.startswith("$$$", close):
            latex = source[start + 2 : close]
            end = close + 2
        elif close < 0 and (opener == "\\(" or DISPLAY_START.match(source, start, state.posMax)):
            end = state.posMax
        else:
            end = start + 2  # it may be no formula at all, so what follows stays Markdown
    elif (match := DOLLARS.match(source, start, state.posMax)) and _reads_as_maths(match[1]):
        latex = match[1]
        end = match.end()
    else:
        return False
    if not silent:
        node = state.push("maths", "", 0)
        node.content = source[start:end]
        node.meta.update(latex=latex, display=opener in ("$$", "\\["))
    state.pos = end
    return True


def _reads_as_maths(between_dollars: str) -> bool:
    padded = between_dollars[0].isspace()
    if padded != between_dollars[-1].isspace():
        return False
    return not (padded and PROSE.search(between_dollars))


def display_paragraph(state: StateBlock, first: int, limit: int, silent: bool) -> bool:
    """Keeps a formula's lines in one paragraph, even those that look like a list item or an underline.

    It does so before the formula closes too, or closing it would join blocks that were already settled.
    """
    opening = DISPLAY_START.match(state.src, state.bMarks[first] + state.tShift[first], state.eMarks[first])
    if not opening or state.is_code_block(first):
        return False
    if silent:  # these dollars may close a formula of the paragraph above
        return opening[1] != "$$" or _lines(state, state.line, first).count("$$") % 2 == 0
    closer = CLOSERS[opening[1]]
    end = first + 1
    last_line = opening[0][2:]
    while closer not in last_line and end < limit:
        if state.isEmpty(end) or state.sCount[end] < state.blkIndent:
            break
        end, last_line = end + 1, _lines(state, end, end + 1)
    state.push("paragraph_open", "p", 1).map = [first, end]
    inline = state.push("inline", "", 0)
    inline.content = _lines(state, first, end).strip()
    inline.map = [first, end]
    inline.children = []
    state.push("paragraph_close", "p", -1)
    state.line = end
    return True


def _lines(state: StateBlock, first: int, end: int) -> str:
    return state.getLines(first, end, state.blkIndent, False)
