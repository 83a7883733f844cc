"""This writes a chat, with its highlights, as one HTML file that needs nothing else."""

from html import escape

from draftlight.chats.documents.images import LARGE_SIDE
from draftlight.chats.records import ChatRecord, Mark, Turn
from draftlight_assets import read

from .reply_text import ReplyText
from .turn import Place, TurnView

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def to_html(chat: ChatRecord) -> str:
    styles = "".join(read(f"styles/{name}.css") for name in ("colours", "reply", "markup", "export"))
    system = f'<p class="dl-system">System prompt: {escape(chat.system)}</p>' if chat.system else ""
    title = escape(chat.title)
    articles = "".join(map(article, chat.branch(chat.leaf)))
    body = '<body class="dl-steered">' if '<span data-origin="chosen"' in articles else "<body>"
    return (
        '<!doctype html><html><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{styles}</style>{body}<h1>{title}</h1>{system}"
        f'<main class="dl-turns">{articles}</main>{read("html/legend.html")}</body></html>'
    )


def article(turn: Turn) -> str:
    pieces = TurnView(turn, LARGE_SIDE).pieces(Place())
    html = {name: "".join(each) for name, each in pieces.items()}
    changes = ReplyText(turn).changes([Mark()] * len(turn.tokens))
    html |= {name: "".join(change.pieces) for name, change in changes.items()}
    thought = html.get("thought", "") and (
        '<details class="dl-thinking"><summary>Reasoning</summary>'
        f'<div class="dl-reply">{html["thought"]}</div></details>'
    )
    return (
        f'<article><div class="dl-files">{html["files"]}</div>'
        f'<div class="dl-message">{html["message"]}</div>{thought}'
        f'<div class="dl-reply">{html.get("reply", "")}</div>{html["footer"]}'
        f'<div class="dl-figures">{html["further"]}</div>{"".join(pieces["stretches"][1:])}'
        f"<small>{escape(turn.model)}</small></article>"
    )
