"""Gemma 4 writes a call as call:name{key:value}. Its keys are bare, and a token of its own quotes strings."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..lark import ANY_TEXT, NOTHING, Rules, literal, one_of
from ..markers import GEMMA_CALL_TAGS, GEMMA_QUOTE
from ..message import Tool, ToolCall
from ..schemas import keywords
from .interface import JSON, CallFormat, call_of, tool_named
from .parameters import Member, Parameters

CALL = re.compile(r"\s*call:([^\s{]+)\s*(\{.*)", re.DOTALL)
BARE_KEY = r"[\w$@.-]+"
QUOTE = re.escape(GEMMA_QUOTE)
# A string in Gemma's quotes, one in JSON's, a bare key, or any other word. Only the first and third change.
PIECE = re.compile(rf'{QUOTE}(.*?){QUOTE}|"(?:[^"\\]|\\.)*"|({BARE_KEY})(?=\s*:)|{BARE_KEY}', re.DOTALL)


class GemmaCalls(CallFormat):
    opener, closer = GEMMA_CALL_TAGS
    sign = opener
    separator = ""
    end_token = "<|tool_response>"

    def read(self, body: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        if not (call := CALL.fullmatch(body)):
            raise ValueError("the call names no function")
        return [call_of(tool_named(call[1], tools), JSON.decode(PIECE.sub(_as_json, call[2])))]

    def body_grammar(self, tool: Tool, rules: Rules) -> str:
        parameters = Parameters(tool.parameters)
        members = parameters.members(tool.parameters)
        if members is None:
            arguments = rules.json(parameters.whole())
        else:
            arguments = _ValueGrammar(parameters, rules).of_object(members)
        return f"{literal(f'call:{tool.name}')} {arguments}"


def _as_json(piece: re.Match[str]) -> str:
    text = piece[2] if piece[1] is None else piece[1]
    return piece[0] if text is None else json.dumps(text)


def _quoted(text: str) -> str:
    return GEMMA_QUOTE + text + GEMMA_QUOTE


class _ValueGrammar:
    def __init__(self, parameters: Parameters, rules: Rules) -> None:
        self._parameters = parameters
        self._rules = rules
        self._names: dict[int, str] = {}  # by the identity of a schema, which may hold itself

    def of_object(self, members: list[Member]) -> str:
        """The keys are sorted, as the template shows them."""
        first = rest = NOTHING  # the members from here on, without and with one before them
        for member in sorted(members, key=lambda member: member.name.lower(), reverse=True):
            key = member.name if re.fullmatch(BARE_KEY, member.name) else json.dumps(member.name)
            entry = f"{literal(key + ':')} {self._of_value(member.schema)}"
            first = self._rules.add(f"{entry} {rest}" + ("" if member.is_required else f" | {first}"))
            rest = self._rules.add(f'("," {entry}){"" if member.is_required else "?"} {rest}')
        return f'"{{" {first} "}}"'

    def _of_value(self, given: Any) -> str:
        schema = self._parameters.resolved(given)
        if id(schema) not in self._names:
            self._names[id(schema)] = self._rules.reserve()
            self._rules.define(self._names[id(schema)], self._body(schema))
        return self._names[id(schema)]

    def _body(self, schema: Any) -> str:
        if wording := self._parameters.wording(schema):
            if wording.choices is None:
                texts = [self._rules.shortest(f"{literal(GEMMA_QUOTE)} {ANY_TEXT} {literal(GEMMA_QUOTE)}")]
            else:
                texts = [literal(_quoted(choice)) for choice in wording.choices]
            return one_of([*texts, *['"null"'] * wording.is_nullable])
        if (members := self._parameters.members(schema)) is not None:
            return self.of_object(members)
        if keywords(schema) == {"type", "items"} and schema["type"] == "array":
            item = self._of_value(schema["items"])
            return f'"[" ({item} ("," {item})*)? "]"'
        if keywords(schema) == {"anyOf"} and isinstance(schema["anyOf"], list) and schema["anyOf"]:
            return one_of(map(self._of_value, schema["anyOf"]))
        return self._rules.json(self._parameters.alone(schema))
