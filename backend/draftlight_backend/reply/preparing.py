"""This turns a request into what the decode loop needs: prompt ids, a view of the chat, and any grammar."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from draftlight_backend.requests import Request
from draftlight_backend.sampling.constraint import Constraint, Guidance
from draftlight_backend.speculation.chat_view import ChatView
from draftlight_backend.structure import BadSchema
from draftlight_models.errors import DraftlightError
from draftlight_models.text.message import Message
from draftlight_models.text.template import ChatTemplate
from draftlight_models.text.tokenizer import Tokenizer

from .constraining import Constrainer
from .grammar import Reasoning, reply_grammar
from .prompt import Prompt, check_characters, fit_prompt, with_room_to_reply

TAIL_TOKENS = 24  # enough to hold a tag that ends the prompt
SCHEMA_NOTE = "Answer in JSON that follows this schema:"


class Prepared(NamedTuple):
    request: Request  # with the ids of whatever it continues
    prompt: list[int]  # with those ids at its end
    left_out: int
    tail: str  # the text just before the reply
    chat: ChatView
    guidance: Guidance


class Preparer:
    """It touches no model, so any thread may use it."""

    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate, vocabulary: int, end_tokens: frozenset[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._vocabulary = vocabulary
        self._constrainer = Constrainer(tokenizer, vocabulary, end_tokens)

    def prepare(self, request: Request, context: int, may_leave_out: bool) -> Prepared:
        request = replace(request, messages=_with_schema_shown(request))
        is_whole = request.raw_prompt is not None or not may_leave_out
        if is_whole and not isinstance(request.raw_prompt, tuple):
            check_characters(request.texts(), context)
        if request.begun:
            tail = self._tail(self._chat_ids(request, request.messages))
            request = replace(request, continues=tuple(self._template.begun_ids(request.begun, tail)))
        if is_whole:
            prompt, left_out = Prompt(with_room_to_reply(self._whole_ids(request), context), 0)
        else:
            encode = partial(self._chat_ids, request)
            prompt, left_out = fit_prompt(request.messages, encode, context, request.max_tokens)

        reply_start = len(prompt) - len(request.continues)
        tail = self._tail(prompt[:reply_start])
        num_system = sum(message.role == "system" for message in request.messages[:1])
        kept = request.messages[:num_system] + request.messages[num_system + left_out :]
        suggested = tuple(self._in_vocabulary(request.suggested))
        chat = ChatView(kept, self._thinking(request), reply_start, suggested, request.structure.tools)
        self._in_vocabulary([token for token, _ in request.logit_bias], "The token ids of logit_bias")
        guidance = Guidance(request.logit_bias, self._constraint(request, tail))
        return Prepared(request, prompt, left_out, tail, chat, guidance)

    def _whole_ids(self, request: Request) -> list[int]:
        if isinstance(request.raw_prompt, tuple):
            return self._in_vocabulary(request.raw_prompt)
        if request.raw_prompt is None:
            return self._chat_ids(request, request.messages)
        return self._template.raw_ids(request.raw_prompt)

    def _chat_ids(self, request: Request, messages: Sequence[Message]) -> list[int]:
        ids = self._template.prompt_ids(messages, self._thinking(request), request.structure.tools)
        return ids + self._in_vocabulary(request.continues)

    def _thinking(self, request: Request) -> bool | None:
        return request.thinking if self._template.can_switch_thinking else None

    def _tail(self, ids: list[int]) -> str:
        return b"".join(map(self._tokenizer.token_bytes, ids[-TAIL_TOKENS:])).decode(errors="replace")

    def _constraint(self, request: Request, tail: str) -> Constraint | None:
        if not request.structure.needs_grammar:
            return None
        tags = self._template.reasoning_tags if request.messages else None
        reasoning: Reasoning = "possible"
        if tags and tags.are_open_after(tail):
            reasoning = "open"
        elif not tags or tags.are_closed_after(tail) or self._thinking(request) is False:
            reasoning = "none"
        prefix = " " if request.messages and self._tokenizer.strips_leading_space else ""
        structure = request.structure
        if structure.must_call and structure.parallel_calls is None and not self._template.knows_tools:
            # Such a model, once it may write nothing but calls, invents one after another.
            structure = replace(structure, parallel_calls=False)
        try:
            grammar = reply_grammar(structure, self._template.call_format, tags, reasoning, prefix)
        except RecursionError as error:
            raise BadSchema("The schema cannot be enforced: its $ref chain is too deep.") from error
        return self._constrainer.constraint(grammar, request.continues)

    def _in_vocabulary(self, ids: Sequence[int], name: str = "Token ids") -> list[int]:
        if not all(0 <= token < self._vocabulary for token in ids):
            raise DraftlightError(f"{name} must be from 0 to {self._vocabulary - 1}.")
        return list(ids)


def _with_schema_shown(request: Request) -> tuple[Message, ...]:
    """A model sees a schema's keys as it is made to write them, but descriptions only in its prompt."""
    messages = list(request.messages)
    schema = json.dumps(request.structure.schema, ensure_ascii=False)
    asked = [place for place, message in enumerate(messages) if message.role == "user"]
    if asked and '"description": "' in schema:
        last = messages[asked[-1]]
        messages[asked[-1]] = replace(last, content=f"{last.content}\n\n{SCHEMA_NOTE}\n{schema}")
    return tuple(messages)
