"""Gemma 4 writes a call as call:name{key:value}. Its keys are bare, and a token of its own quotes strings."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping

from ..lark import ANY_TEXT, Rules, literal, possible, text_of_length
from ..markers import GEMMA_CALL_TAGS, GEMMA_QUOTE
from ..message import Schema, Tool, ToolCall
from ..schemas.members import Order
from ..schemas.reading import Part, PlainSchema
from ..schemas.values import ValueGrammar
from .interface import JSON, CallFormat, call_of, json_so_far, tool_named, without_start_of

CALL = re.compile(r"\s*call:([^\s{]+)\s*(\{.*)", re.DOTALL)
BARE_KEY = r"[\w$@.-]+"
QUOTE = re.escape(GEMMA_QUOTE)
# A string in Gemma's quotes, one in JSON's, a bare key, or any other word. Only the first and third change.
PIECE = re.compile(
    rf'{QUOTE}(?P<text>.*?)(?P<end>{QUOTE}|\Z)|"(?:[^"\\]|\\.)*+(?:"|\\?\Z)'
    rf"|(?P<key>{BARE_KEY})(?=\s*:)|(?P<word>{BARE_KEY})",
    re.DOTALL,
)


class GemmaCalls(CallFormat):
    opener, closer = GEMMA_CALL_TAGS
    sign = opener
    separator = ""
    end_token = "<|tool_response>"

    def read(self, body: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        if not (call := CALL.fullmatch(body)):
            raise ValueError("the call names no function")
        return [call_of(tool_named(call[1], tools), JSON.decode(PIECE.sub(_as_json, call[2])))]

    def read_begun(self, body: str, tools: Mapping[str, Tool]) -> Iterator[tuple[str, str]]:
        if call := CALL.fullmatch(without_start_of(GEMMA_QUOTE, body)):
            yield tool_named(call[1], tools).name, json_so_far(PIECE.sub(_as_json, call[2]))

    def body_grammar(self, name: str, parameters: PlainSchema, order: Order, rules: Rules) -> str:
        values = _Values(parameters, rules, order)
        return f"{literal(f'call:{name}')} {possible(values.value(values.arguments()))}"


def _as_json(piece: re.Match[str]) -> str:
    """A string may be unfinished, and a last word may yet turn out to be a key."""
    if piece["text"] is not None:
        return json.dumps(piece["text"], ensure_ascii=False)[: None if piece["end"] else -1]
    if piece["key"]:
        return json.dumps(piece["key"], ensure_ascii=False)
    return "" if piece["word"] and piece.end() == len(piece.string) else piece[0]


class _Values(ValueGrammar):
    comma = literal(",")

    def key(self, name: str) -> str:
        return literal((name if re.fullmatch(BARE_KEY, name) else json.dumps(name)) + ":")

    def other_key(self, listed: Iterable[str]) -> str:
        return self.rules.terminal("/[a-zA-Z0-9_$@.-]+:/", unless=list(map(self.key, listed)))

    def constant(self, value: object) -> str:
        is_quotable = isinstance(value, str) and GEMMA_QUOTE not in value
        return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if is_quotable else super().constant(value)

    def string(self, schema: Schema) -> str:
        if schema.keys() & {"pattern", "format"}:
            return self.as_json(schema)
        quote = literal(GEMMA_QUOTE)
        if schema.keys() == {"type"}:
            return self.rules.shortest(f"{quote} {ANY_TEXT} {quote}")
        text = self.rules.terminal(text_of_length(schema), unless=[f"{ANY_TEXT} {quote} {ANY_TEXT}"])
        return self.rules.terminal(f"{quote} {text} {quote}")

    def listing(self, properties: dict[str, Part]) -> Iterable[str]:
        """The keys are sorted, as the template shows them."""
        return sorted(properties, key=str.lower)
