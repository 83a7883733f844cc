"""This spells the start of a reply in which the user has chosen a token. Any thread may use it."""

from collections.abc import Sequence
from dataclasses import replace

from draftlight_backend.events import Token
from draftlight_backend.requests import Request
from draftlight_models.errors import DraftlightError
from draftlight_models.text.tokenizer import Tokenizer

from .engine import ReplyEngine
from .preparing import TAIL_TOKENS
from .reasoning import ReasoningSplitter
from .text_stream import TextStream
from .tracing import spelling


def id_of(tokenizer: Tokenizer, text: str) -> int:
    """Finds a token by its spelling, which is all that older traces have of it."""
    ids = [token for token in tokenizer.pieces if spelling(tokenizer.token_bytes(token)) == text]
    if len(ids) != 1:
        raise DraftlightError(
            f"This reply was saved without its alternatives' ids, and {len(ids) or 'no'} tokens of the model "
            "are spelt like this one. Regenerate the reply to choose it."
        )
    return ids[0]


def respelt(engine: ReplyEngine, request: Request, tokens: Sequence[Token]) -> list[Token]:
    """Gives the tokens the text that they would have been streamed with, as the reply to this request.

    A new last token can complete a character, or open or close the reasoning.
    """
    tokenizer = engine.tokenizer
    ids = tuple(token.id for token in tokens)
    prompt = engine.whole_prompt(replace(request, continues=ids))[: -len(ids) or None]
    stream = TextStream(tokenizer)
    spelt = [replace(token, text=stream.push(token.id), reasoning=False) for token in tokens]
    if not (tags := engine.template.reasoning_tags):
        return spelt
    tail = b"".join(map(tokenizer.token_bytes, prompt[-TAIL_TOKENS:]))
    splitter = ReasoningSplitter(tail.decode(errors="replace"), tags)
    return splitter.push(spelt) + splitter.finish()
