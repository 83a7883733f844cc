"""This Markdown parser shows everything that a model writes as text, apart from plain links."""

import re

from markdown_it import MarkdownIt, rules_inline
from markdown_it.parser_inline import RuleFuncInlineType
from markdown_it.rules_inline import StateInline

from .maths_rules import display_paragraph, formula

SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)


class ReplyMarkdown(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"html": False, "breaks": True})
        # References would hide text and tie blocks together; joined text would lose its place in the source.
        self.disable(["reference", "text_join"])
        self.inline.ruler.at("image", _image_as_text)
        self.inline.ruler.at("link", _noting_its_end(rules_inline.link))
        self.inline.ruler.at("autolink", _noting_its_end(rules_inline.autolink))
        self.inline.ruler.before("escape", "maths", formula)
        self.block.ruler.before("lheading", "maths", display_paragraph, {"alt": ["paragraph"]})

    def validateLink(self, url: str) -> bool:
        return bool(SAFE_LINK.match(url))


def _image_as_text(state: StateInline, silent: bool) -> bool:
    start = state.pos
    if not rules_inline.image(state, True):
        return False
    if not silent:
        state.push("text", "", 0).content = state.src[start : state.pos]
    return True


def _noting_its_end(rule: RuleFuncInlineType) -> RuleFuncInlineType:
    def noting(state: StateInline, silent: bool) -> bool:
        matched = rule(state, silent)
        if matched and not silent:
            state.tokens[-1].meta["end"] = state.pos
        return matched

    return noting
