"""SmolLM3, Qwen2.5 and Qwen3 write a call as a JSON object. Models with no format are taught this one."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..lark import Rules, literal, possible
from ..markers import CALL_TAGS
from ..message import Tool, ToolCall
from ..schemas.members import Order
from ..schemas.reading import PlainSchema
from ..schemas.values import ValueGrammar
from .interface import JSON, CallFormat, call_of, tool_named

HEAD = re.compile(r'\n\{"name": "([^"]+)", "arguments": ')
TAIL = "}\n"


class JsonCalls(CallFormat):
    opener, closer = CALL_TAGS
    sign = opener

    def write(self, call: ToolCall) -> str:
        body = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
        return f"{self.opener}\n{body}\n{self.closer}"

    def read(self, body: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        value = JSON.decode(body)
        entries = value if isinstance(value, list) and value else [value]  # SmolLM2 writes a list
        return [_call(entry, tools) for entry in entries]

    def body_grammar(self, name: str, parameters: PlainSchema, order: Order, rules: Rules) -> str:
        head = f'\n{{"name": "{name}", "arguments": '
        values = ValueGrammar(parameters, rules, order)
        return f"{literal(head)} {possible(values.value(values.arguments()))} {literal(TAIL)}"

    def read_begun(self, text: str) -> tuple[str, str] | None:
        if not (head := HEAD.match(text)):
            return None
        # The arguments hold no line break, so the first tail is the call's own.
        arguments, tail, _ = text[head.end() :].partition(TAIL)
        return head[1], arguments if tail else arguments.removesuffix("}")


def _call(entry: Any, tools: Mapping[str, Tool]) -> ToolCall:
    if not isinstance(entry, dict):
        raise ValueError("the call is no object")
    arguments = entry.get("arguments", entry.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = JSON.decode(arguments)
    return call_of(tool_named(entry.get("name"), tools), arguments)
