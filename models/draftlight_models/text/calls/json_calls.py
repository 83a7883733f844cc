"""SmolLM3, Qwen2.5 and Qwen3 write a call as a JSON object. Models with no format are taught this one.

Granite 3 and the earlier Mistrals write one list of such objects.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..lark import Rules, literal, possible
from ..markers import CALL_TAGS
from ..message import Tool, ToolCall
from ..schemas.members import Order
from ..schemas.reading import PlainSchema
from ..schemas.values import ValueGrammar
from .interface import JSON, CallFormat, call_of, json_so_far, tool_named
from .named_calls import ID_PATTERN

# What leads to a call's arguments from the opener, or in a list from the arguments before.
HEAD = re.compile(r'(?:\n| ?\[|(?:, "id": "\w+")?\}, )\{"name": "([^"]+)", "arguments": ')
TAIL = "}\n"


class JsonCalls(CallFormat):
    opener, closer = CALL_TAGS
    sign = opener

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "\n".join(f"{self.opener}\n{_written(call)}\n{self.closer}" for call in calls)

    def read(self, body: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        value = JSON.decode(body)
        entries = value if isinstance(value, list) and value else [value]  # SmolLM2 writes a list
        return [_call(entry, tools) for entry in entries]

    def body_grammar(self, name: str, parameters: PlainSchema, order: Order, rules: Rules) -> str:
        head = f'\n{{"name": "{name}", "arguments": '
        values = ValueGrammar(parameters, rules, order)
        return f"{literal(head)} {possible(values.value(values.arguments()))} {literal(TAIL)}"

    def read_begun(self, body: str, tools: Mapping[str, Tool]) -> Iterator[tuple[str, str]]:
        at = 0
        while head := HEAD.match(body, at):
            arguments = json_so_far(body, head.end())
            yield tool_named(head[1], tools).name, arguments
            at = head.end() + len(arguments)


class ListedCalls(JsonCalls):
    closer = ""

    def __init__(self, opener: str, has_short_ids: bool = False, other_opener: str = "") -> None:
        self.other_opener = other_opener
        self.opener = self.sign = opener
        self.has_short_ids = has_short_ids

    def write(self, calls: Sequence[ToolCall]) -> str:
        return f"{self.opener}[{', '.join(map(_written, calls))}]"

    def body_grammar(self, name: str, parameters: PlainSchema, order: Order, rules: Rules) -> str:
        head = literal(f'{{"name": "{name}", "arguments": ')
        values = ValueGrammar(parameters, rules, order)
        own_id = f'(/, "id": "{ID_PATTERN}"/)?' if self.has_short_ids else ""
        return f"{head} {possible(values.value(values.arguments()))} {own_id} {literal('}')}"

    def calls_grammar(self, body: str, may_repeat: bool) -> str:
        more = f'(", " {body})*' if may_repeat else ""
        return f'" "? "[" {body} {more} "]"'


def _written(call: ToolCall) -> str:
    return json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)


def _call(entry: Any, tools: Mapping[str, Tool]) -> ToolCall:
    if not isinstance(entry, dict):
        raise ValueError("the call is no object")
    arguments = entry.get("arguments", entry.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = JSON.decode(arguments)
    return call_of(tool_named(entry.get("name"), tools), arguments)
