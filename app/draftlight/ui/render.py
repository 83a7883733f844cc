"""A reply's tokens to escaped HTML. The spans go in after parsing, so they cannot break the Markdown."""

from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby

from markdown_it.renderer import RendererHTML
from markdown_it.token import Token as Node
from markdown_it.utils import EnvType, OptionsDict

from draftlight_backend.events import Token

from .markdown import ReplyMarkdown
from .source_map import add_offsets

OPEN_BLOCKS = 2  # new text can still change the last block and, by joining it, the one before


class MarkingRenderer(RendererHTML):
    """`env["mark"]` turns a node's content into HTML."""

    def text(self, tokens: Sequence[Node], idx: int, options: OptionsDict, env: EnvType) -> str:
        return str(env["mark"](tokens[idx]))

    text_special = text

    def code_inline(self, tokens: Sequence[Node], idx: int, options: OptionsDict, env: EnvType) -> str:
        return f"<code>{env['mark'](tokens[idx])}</code>"

    def fence(self, tokens: Sequence[Node], idx: int, options: OptionsDict, env: EnvType) -> str:
        language = escape(tokens[idx].info.strip() or "code")
        return (
            f'<div class="dl-code"><div class="dl-code-bar" data-language="{language}">'
            '<button type="button" class="dl-copy" aria-label="Copy code"></button></div>'
            f"<pre><code>{env['mark'](tokens[idx])}</code></pre></div>"
        )

    code_block = fence

    def link_open(self, tokens: Sequence[Node], idx: int, options: OptionsDict, env: EnvType) -> str:
        tokens[idx].attrs.update(target="_blank", rel="noopener noreferrer")
        return self.renderToken(tokens, idx, options, env)


PARSER = ReplyMarkdown()
RENDERER = MarkingRenderer()


class ReplyRenderer:
    """Renders a growing reply as top-level blocks, and parses a finished block only once."""

    def __init__(self, first_index: int = 0) -> None:
        """`first_index` is the place in the whole reply of the first token that it will be given."""
        self._first_index = first_index
        self._tokens: list[Token] = []
        self._source = ""
        self._token_at: list[int] = []  # for each character of the source
        self._settled: list[str] = []
        self._settled_length = 0
        self._open: list[str] = []

    def blocks(self, tokens: Sequence[Token]) -> list[str]:
        """`tokens` must extend those of the last call."""
        if new := tokens[len(self._tokens) :]:
            for token in new:
                text = token.text.replace("\r", "").replace("\0", "\ufffd")  # or the parser would
                self._source += text
                self._token_at += [len(self._tokens)] * len(text)
                self._tokens.append(token)
            self._render_open_blocks()
        return self._settled + self._open

    def _render_open_blocks(self) -> None:
        tail = self._source[self._settled_length :]
        nodes = PARSER.parse(tail)
        add_offsets(nodes, tail, self._settled_length)
        blocks = list(_top_level(nodes))
        html = [RENDERER.render(block, PARSER.options, {"mark": self._mark}) for block in blocks]
        self._settled += html[:-OPEN_BLOCKS]
        self._open = html[-OPEN_BLOCKS:]
        if len(blocks) > OPEN_BLOCKS and (lines := blocks[-OPEN_BLOCKS][0].map):
            self._settled_length += sum(len(line) + 1 for line in tail.split("\n")[: lines[0]])

    def _mark(self, node: Node) -> str:
        last = len(self._token_at) - 1
        owners = (self._token_at[min(offset, last)] for offset in node.meta["offsets"])
        spans = []
        for index, run in groupby(zip(owners, node.content, strict=True), key=lambda pair: pair[0]):
            text = escape("".join(character for _, character in run))
            spans.append(f"<span {self._attributes(index)}>{text}</span>")
        return "".join(spans)

    def _attributes(self, index: int) -> str:
        token = self._tokens[index]
        return f'data-origin="{token.origin}" data-token="{self._first_index + index}"'


def _top_level(nodes: Sequence[Node]) -> Iterator[Sequence[Node]]:
    start = depth = 0
    for end, node in enumerate(nodes, start=1):
        depth += node.nesting
        if depth == 0:
            yield nodes[start:end]
            start = end
