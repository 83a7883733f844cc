"""This writes the branch on show as a Markdown document."""

from collections.abc import Iterator

from ..records import ChatRecord, Turn
from .inert_markdown import as_typed, fenced, inert, literal, quoted

_ENDINGS = {
    "length": "Cut off at the length limit.",
    "cancelled": "Stopped before its end.",
    "failed": "Failed.",
    "interrupted": "Interrupted before its end.",
}


def to_markdown(chat: ChatRecord) -> str:
    blocks = [f"# {literal(chat.title) or 'Chat'}"]
    if chat.system:
        blocks += ["## System prompt", as_typed(chat.system)]
    for turn in chat.branch(chat.leaf):
        blocks += [*_message(turn), *_reply(turn)]
    return "\n\n".join(block for block in blocks if block) + "\n"


def _message(turn: Turn) -> Iterator[str]:
    yield "## You"
    yield as_typed(turn.message)
    for file in turn.attachments:
        yield f"**Attachment:** {literal(file.name)}"
        yield literal(file.parts)
        yield fenced(file.text)


def _reply(turn: Turn) -> Iterator[str]:
    yield f"## Assistant ({literal(turn.model)})" if turn.model else "## Assistant"
    if rule := turn.stats.lossy_rule:
        yield f"**Lossy:** the {literal(rule)} rule can change the distribution of the output."
    if chosen := [f"“{literal(token.text)}”" for token in turn.tokens if token.origin == "chosen"]:
        yield f"**Steered:** you chose {', '.join(chosen)}."
    if reasoning := turn.reasoning().strip():
        yield "**Reasoning**"
        yield inert(quoted(reasoning))
    yield inert(turn.answer())
    if ending := _ENDINGS.get(turn.ending or "interrupted"):
        yield f"*{ending}* {literal(turn.error)}".rstrip()
