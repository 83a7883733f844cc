"""This writes text as escaped HTML, with a span for each token. Spans go in last, so they break nothing."""

from html import escape

from draftlight_backend.events import Origin

from .colours import coloured_html
from .markdown import PARSER
from .mathml import to_mathml
from .source import Source
from .source_map import with_places


class SpanWriter:
    """Writes pieces. A piece is an opening tag, a closing tag, or a whole element."""

    def __init__(self, first_index: int) -> None:
        self.origins: list[Origin] = []
        self._first_index = first_index

    def verbatim(self, source: Source, colours: str = "") -> list[str]:
        text = source.text
        return [
            self._span(index, coloured_html(text[run], colours[run]) if colours else escape(text[run]))
            for index, run in source.runs()
        ]

    def prose(self, source: Source) -> list[str]:
        pieces: list[str] = []
        for node, place in with_places(PARSER.nodes(source.text), source.text):
            shown = source[place]
            if node.type in ("text", "text_special"):
                pieces += self.verbatim(shown)
            elif node.type == "code_inline":
                pieces += ["<code>", *self.verbatim(Source(node.content, shown.owners)), "</code>"]
            elif node.type == "maths":
                pieces += self._formula(shown, node.meta["latex"], node.meta["display"])
            elif node.type == "link_open":
                address = escape(str(node.attrs["href"]))
                pieces.append(f'<a href="{address}" target="_blank" rel="noopener noreferrer">')
            elif node.tag == "br" and shown:
                pieces += ["<br/>", '<span class="dl-indent">', *self.verbatim(shown), "</span>"]
            elif node.type == "link_close" and shown:
                pieces += ["</a>", '<span class="dl-address">', *self.verbatim(shown), "</span>"]
            else:
                pieces.append({1: f"<{node.tag}>", 0: f"<{node.tag}/>", -1: f"</{node.tag}>"}[node.nesting])
        return pieces

    def _formula(self, source: Source, latex: str | None, display: bool) -> list[str]:
        if not (mathml := latex and to_mathml(latex, display)):
            return ['<span class="dl-latex">', *self.verbatim(source), "</span>"]
        strip = "".join(self._span(index, "") for index, _ in source.runs())
        html = f'<span class="dl-maths">{mathml}<span class="dl-strip">{strip}</span></span>'
        return [f'<span class="dl-display">{html}</span>' if display else html]

    def _span(self, index: int, html: str) -> str:
        origin = self.origins[index]
        return f'<span data-origin="{origin}" data-token="{self._first_index + index}">{html}</span>'
