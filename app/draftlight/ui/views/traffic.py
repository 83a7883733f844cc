"""This renders the API view: a line for each request, and the reply of the one that is open."""

import time
from copy import copy
from html import escape

from draftlight.api.traffic import Exchange, Traffic
from draftlight_models.hub.identity import short_title

from .export_html import article

SHORTEST_FRAME_S = 0.3
FRAME_TO_DRAWING = 20  # a reply is drawn whole each time, so a long one is drawn seldom
EMPTY = '<p id="no-exchanges">No client has sent a request yet.</p>'


class TrafficView:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._shown: int | None = None
        self._html = ""
        self._due = 0.0
        self._reply: tuple[object, str] = (None, "")  # with what it was made from

    def html(self, shown: int | None) -> str:
        """With None the view is closed."""
        now = time.monotonic()
        if shown != self._shown or now >= self._due:
            exchanges = reversed(self._traffic.exchanges) if shown is not None else ()
            self._html = "".join(self._row(each, each.number == shown) for each in exchanges)
            self._shown = shown
            self._due = now + max(SHORTEST_FRAME_S, FRAME_TO_DRAWING * (time.monotonic() - now))
        return self._html or EMPTY

    def _row(self, exchange: Exchange, is_open: bool) -> str:
        began = time.strftime("%H:%M:%S", time.localtime(exchange.began))
        source = " · ".join(filter(None, [began, exchange.client, short_title(exchange.turn.model)]))
        figures = "".join(
            f'<span data-figure="{name}">{text}</span>' for name, text in exchange.figures().items() if text
        )
        has_failed = exchange.turn.ending == "failed"
        stop = "" if exchange.status else '<button type="button" data-stop>Stop</button>'
        return (
            f'<div class="dl-exchange" id="exchange-{exchange.number}" data-exchange="{exchange.number}">'
            f'<button type="button" data-open aria-expanded="{str(is_open).lower()}">'
            f"<span><b>{escape(exchange.route)}</b><small>{escape(source)}</small></span><span>{figures}</span>"
            f"<i{' data-failed' * has_failed}>{exchange.outcome()}</i></button>"
            f"{stop}{self._reply_of(exchange) if is_open else ''}</div>"
        )

    def _reply_of(self, exchange: Exchange) -> str:
        turn = copy(exchange.turn)
        turn.tokens = list(turn.tokens)  # the server's loop adds to them meanwhile
        state = (exchange, len(turn.tokens), turn.ending, turn.stats)
        if state != self._reply[0]:
            self._reply = (state, f'<div class="dl-turns">{article(turn)}</div>')
        return self._reply[1]
