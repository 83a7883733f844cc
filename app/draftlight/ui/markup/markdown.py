"""This parses the Markdown within a block. Every letter and digit that a model writes stays in the text."""

import re
from unicodedata import east_asian_width

from markdown_it import MarkdownIt, rules_inline
from markdown_it.parser_inline import RuleFuncInlineType
from markdown_it.rules_inline import StateInline
from markdown_it.rules_inline.state_inline import Scanned
from markdown_it.token import Token as Node

from .maths_rules import formula

SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
# Python's special names are not bold, and a path may end its line with a backslash.
LITERAL = re.compile(r"__[a-z]{2,20}__|(?<=[\w:])\\(?=\n)")
BETWEEN_OPERANDS = re.compile(r"[A-Za-z0-9)][A-Za-z0-9(]")


class InlineMarkdown(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"html": False, "maxNesting": 8})
        self.disable("entity")  # like a tag, it is HTML, which is shown as written
        self.inline.ruler.at("image", _image_as_text)
        self.inline.ruler.at("link", _noting_its_end(rules_inline.link))
        self.inline.ruler.at("autolink", _noting_its_end(rules_inline.autolink))
        self.inline.ruler.before("escape", "maths", formula)
        self.inline.ruler.before("escape", "literal", _literal)

    def validateLink(self, url: str) -> bool:
        return bool(SAFE_LINK.match(url))

    def normalizeLinkText(self, link: str) -> str:
        return link

    def nodes(self, text: str) -> list[Node]:
        state = _ReplyState(text, self, {}, [])
        self.inline.tokenize(state)
        for rule in self.inline.ruler2.getRules(""):
            rule(state)
        return state.tokens


class _ReplyState(StateInline):
    """This departs from CommonMark for scripts that have no spaces, and for stars that multiply."""

    def scanDelims(self, start: int, canSplitWord: bool) -> Scanned:
        scanned = super().scanDelims(start, canSplitWord)
        end = start + scanned.length
        before = self.src[start - 1] if start else " "
        after = self.src[end] if end < self.posMax else " "
        if canSplitWord and BETWEEN_OPERANDS.fullmatch(before + after):
            # As emphasis, the stars in "17*20 plus 17*3" would vanish, and leave "1720 plus 173".
            return Scanned(False, scanned.can_close and not after.isdigit() and after != "(", scanned.length)
        # CommonMark wants a space beside `**` where punctuation is inside it.
        if canSplitWord and any(east_asian_width(side) in "WFH" for side in (before, after)):
            return Scanned(not after.isspace(), not before.isspace(), scanned.length)
        return scanned


def _image_as_text(state: StateInline, silent: bool) -> bool:
    start = state.pos
    if not rules_inline.image(state, True):
        return False
    if not silent:
        state.push("text", "", 0).content = state.src[start : state.pos]
    return True


def _literal(state: StateInline, silent: bool) -> bool:
    if not (found := LITERAL.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def _noting_its_end(rule: RuleFuncInlineType) -> RuleFuncInlineType:
    def noting(state: StateInline, silent: bool) -> bool:
        matched = rule(state, silent)
        if matched and not silent:
            state.tokens[-1].meta["end"] = state.pos
        return matched

    return noting


PARSER = InlineMarkdown()
