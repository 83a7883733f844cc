"""This holds a reply to its request's schema or tools."""

import json
from collections.abc import Sequence
from dataclasses import replace

from draftlight_backend.requests import Request
from draftlight_backend.sampling.constraint import Constraint
from draftlight_backend.structure import BadSchema, Structure
from draftlight_models.text.lark import NoGrammar
from draftlight_models.text.message import Message
from draftlight_models.text.template import ChatTemplate
from draftlight_models.text.tokenizer import Tokenizer

from .constraining import Constrainer
from .enforcing import LOOSENINGS, Enforcer
from .grammar import Dialect, Reasoning, reply_grammar

SCHEMA_NOTE = "Answer in JSON that follows this schema:"
NO_CALL_NOTE = "Answer in words, without calling a tool."
UNSHOWN_NOTICE = "The schema's description is not shown to the model, since a raw prompt is left as it is."


class Structurer:
    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate, vocabulary: int, end_tokens: frozenset[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._constrainer = Constrainer(tokenizer, vocabulary, end_tokens)

    def constraint(
        self, request: Request, tail: str, thinking: bool | None
    ) -> tuple[Constraint | None, tuple[str, ...]]:
        """Gives the constraint, and notices of what it cannot enforce."""
        if not request.structure.needs_grammar:
            return None, ()
        tags = self._template.reasoning_tags if request.messages else None
        reasoning: Reasoning = "possible"
        if tags and tags.are_open_after(tail):
            reasoning = "open"
        elif not tags or tags.are_closed_after(tail) or thinking is False:
            reasoning = "none"
        prefix = " " if request.messages and self._tokenizer.strips_leading_space else ""
        structure = request.structure
        if structure.must_call and structure.parallel_calls is None and not self._template.knows_tools:
            # Such a model, once it may write nothing but calls, invents one after another.
            structure = replace(structure, parallel_calls=False)
        calls = self._template.call_format
        dialect = Dialect(calls, tags, reasoning, prefix, self._tokenizer.controls.get(calls.preamble))
        constraint, notices = self._as_far_as_possible(structure, dialect, request.continues)
        if structure.description and not request.messages:
            notices.append(UNSHOWN_NOTICE)
        return constraint, tuple(notices)

    def _as_far_as_possible(
        self, structure: Structure, dialect: Dialect, written: Sequence[int]
    ) -> tuple[Constraint, list[str]]:
        for without in LOOSENINGS:
            enforcer = Enforcer(self._constrainer.can_follow, without)
            try:
                grammar = reply_grammar(structure, dialect, enforcer)
                return self._constrainer.constraint(grammar, written), enforcer.notices
            except NoGrammar as error:
                cause = str(error)
            except RecursionError:
                cause = "its '$ref' chain is too deep."
            if not enforcer.has_loose_schema:
                break
        raise BadSchema(f"The {'pattern' if structure.pattern else 'schema'} cannot be enforced: {cause}")


def with_schema_shown(request: Request) -> tuple[Message, ...]:
    """Adds to the prompt's very end, so that its start stays cached whatever earlier requests asked for."""
    note = _note(request.structure)
    if not note or not request.messages:
        return request.messages
    *earlier, last = request.messages
    if last.role == "assistant":
        return (*request.messages, Message("user", note))
    return (*earlier, replace(last, content=f"{last.content}\n\n{note}"))


def _note(structure: Structure) -> str:
    """A model sees a schema's keys as it is made to write them, but descriptions only in its prompt."""
    if not structure.has_form:
        # A model that is only kept from the opener writes its call in other tags, or bare.
        return NO_CALL_NOTE if structure.tools and not structure.callable else ""
    schema = json.dumps(structure.schema, ensure_ascii=False)
    if structure.must_call or not (structure.description or '"description": "' in schema):
        return ""
    heading = ": ".join(filter(None, [structure.name, structure.description]))
    return "\n".join(filter(None, [SCHEMA_NOTE, heading, schema]))
