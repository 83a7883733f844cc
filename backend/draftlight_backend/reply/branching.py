"""This spells a reply in which the user has chosen a token, or typed some text. Any thread may use it."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher

from draftlight_backend.events import Token
from draftlight_backend.requests import Request
from draftlight_backend.speculation.drafters.spelling import Speller
from draftlight_backend.traces import spelling
from draftlight_models.errors import DraftlightError
from draftlight_models.text.tokenizer import TextStream, Tokenizer

from .engine import ReplyEngine
from .preparing import tail_of
from .prompt import check_characters, with_room_to_reply
from .reasoning import ReasoningSplitter

EXACTLY_COMPARED = 2000  # tokens; beyond that, no match starts from a frequent token, which saves time


def id_of(tokenizer: Tokenizer, text: str) -> int:
    """Finds a token by its spelling, which is all that older traces have of it."""
    ids = [token for token in tokenizer.pieces if spelling(tokenizer.token_bytes(token)) == text]
    if len(ids) != 1:
        raise DraftlightError(
            f"This reply was saved without its alternatives' ids, and {len(ids) or 'no'} tokens of the model "
            "are spelt like this one. Regenerate the reply to choose it."
        )
    return ids[0]


def typed_tokens(engine: ReplyEngine, before: str, text: str) -> list[Token]:
    """Gives the user's tokens for a text that follows `before`. `respelt` gives them their text."""
    context = engine.pair.target.context
    check_characters([text], context)
    ids = Speller(engine.tokenizer, engine.pair.target.vocabulary).tokens(before.encode(), text.encode())
    return [Token(token, "", "chosen") for token in with_room_to_reply(ids, context)]


def with_edits(engine: ReplyEngine, old: Sequence[Token], text: str) -> list[Token]:
    """Spells the text in the old tokens where they say the same, and elsewhere in the user's."""
    new = typed_tokens(engine, "\n", text)
    matcher = SequenceMatcher(
        None, [each.id for each in old], [each.id for each in new], autojunk=len(new) > EXACTLY_COMPARED
    )
    tokens: list[Token] = []
    for kind, old_start, old_end, start, end in matcher.get_opcodes():
        before, after = old[old_start:old_end], new[start:end]
        # A model does not always divide its text as the tokenizer would.
        spelt = b"".join(engine.tokenizer.token_bytes(each.id) for each in after)
        is_same = kind == "equal" or "".join(each.text for each in before).encode() == spelt
        tokens += before if is_same else after
    return tokens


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
    splitter = ReasoningSplitter(tail_of(tokenizer, prompt), tags)
    return splitter.push(spelt) + splitter.finish()
