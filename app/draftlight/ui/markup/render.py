"""This renders tokens as escaped HTML. The spans go in after parsing, so they cannot break the Markdown."""

from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby

from markdown_it.renderer import RendererHTML
from markdown_it.token import Token as Node
from markdown_it.utils import EnvType, OptionsDict

from draftlight_backend.events import Token

from .colours import coloured_html, colours_of
from .markdown import ReplyMarkdown
from .mathml import to_mathml
from .source_map import add_offsets

OPEN_BLOCKS = 2  # new text can still change the last block and, by joining it, the one before


class MarkingRenderer(RendererHTML):
    """`env["mark"]` turns a node's content into HTML, and `env["strip"]` into its tokens' empty spans."""

    def text(self, tokens: Sequence[Node], idx: int, options: OptionsDict, env: EnvType) -> str:
        return str(env["mark"](tokens[idx]))

    text_special = text

    def code_inline(self, tokens: Sequence[Node], idx: int, options: OptionsDict, env: EnvType) -> str:
        return f"<code>{env['mark'](tokens[idx])}</code>"

    def maths(self, tokens: Sequence[Node], idx: int, options: OptionsDict, env: EnvType) -> str:
        node = tokens[idx]
        mathml = node.meta["latex"] and to_mathml(node.meta["latex"], node.meta["display"])
        if not mathml:
            return f'<span class="dl-latex">{env["mark"](node)}</span>'
        strip = f'<span class="dl-strip">{env["strip"](node)}</span>'
        html = f'<span class="dl-maths">{mathml}{strip}</span>'
        return f'<span class="dl-display">{html}</span>' if node.meta["display"] else html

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
        env = {"mark": self._mark, "strip": self._strip}
        html = [RENDERER.render(block, PARSER.options, env) for block in blocks]
        self._settled += html[:-OPEN_BLOCKS]
        self._open = html[-OPEN_BLOCKS:]
        if len(blocks) > OPEN_BLOCKS and (lines := blocks[-OPEN_BLOCKS][0].map):
            self._settled_length += sum(len(line) + 1 for line in tail.split("\n")[: lines[0]])

    def _mark(self, node: Node) -> str:
        language = node.info.split()[0] if node.type == "fence" and node.info.strip() else ""
        text = node.content
        colours = colours_of(node.content, language)
        return "".join(
            f"<span {self._attributes(index)}>{coloured_html(text[run], colours[run])}</span>"
            for index, run in self._runs(node)
        )

    def _strip(self, node: Node) -> str:
        return "".join(f"<span {self._attributes(index)}></span>" for index, _ in self._runs(node))

    def _runs(self, node: Node) -> Iterator[tuple[int, slice]]:
        """Yields each token's index, and its part of the node's content."""
        last = len(self._token_at) - 1
        start = 0
        for index, run in groupby(self._token_at[min(offset, last)] for offset in node.meta["offsets"]):
            end = start + len(list(run))
            yield index, slice(start, end)
            start = end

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
