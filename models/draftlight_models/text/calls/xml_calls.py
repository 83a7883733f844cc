"""Qwen3.5 and its successors write a call as <function=name>, with a <parameter=name> for each argument.

A string stands there bare, so only the tool's schema tells the text 42 from the number.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from ..lark import ANY_TEXT, Rules, literal, one_of
from ..markers import CALL_TAGS
from ..message import Tool, ToolCall
from .interface import JSON, CallFormat, call_of, tool_named
from .parameters import Member, Parameters

FUNCTION = re.compile(r"\s*<function=([^>\n]+)>\s*(.*)</function>\s*", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?")
PARAMETER_END = "</parameter>"
AFTER_VALUE = re.compile(rf"\s*{PARAMETER_END}\s*")
PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as the template writes them in earlier calls


class XmlCalls(CallFormat):
    opener, closer = CALL_TAGS
    sign = "<function="

    def read(self, body: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        if not (function := FUNCTION.fullmatch(body)):
            raise ValueError("the call names no function")
        tool = tool_named(function[1], tools)
        text = function[2]
        if text.startswith("{"):
            return [call_of(tool, JSON.decode(text))]
        parameters = Parameters(tool.parameters)
        arguments = {}
        at = 0
        while at < len(text):
            if not (parameter := PARAMETER.match(text, at)):
                raise ValueError("something else stands among the parameters")
            arguments[parameter[1]], at = _read_value(text, parameter.end(), parameter[1], parameters)
        return [call_of(tool, arguments)]

    def body_grammar(self, tool: Tool, rules: Rules) -> str:
        parameters = Parameters(tool.parameters)
        members = parameters.members(tool.parameters)
        if members is None or not all(PARAMETER.fullmatch(f"<parameter={m.name}>") for m in members):
            parts = [rules.json(parameters.whole()), literal("\n")]
        else:
            parts = [_parameter_grammar(member, parameters, rules) for member in members]
        return " ".join([literal(f"\n<function={tool.name}>\n"), *parts, literal("</function>\n")])


def _parameter_grammar(member: Member, parameters: Parameters, rules: Rules) -> str:
    wording = parameters.wording(member.schema)
    end = f"\n{PARAMETER_END}"
    if wording is None:
        value = f"{rules.json(parameters.alone(member.schema))} {literal(end)}"
    elif wording.choices is None:
        value = rules.shortest(f"{ANY_TEXT} {literal(PARAMETER_END)}")
    else:
        value = one_of(
            literal(choice + end) for choice in [*wording.choices, *["null"] * wording.is_nullable]
        )
    start = literal(f"<parameter={member.name}>\n")
    line_break = literal("\n")
    return f"({start} {value} {line_break}){'' if member.is_required else '?'}"


def _read_value(text: str, start: int, name: str, parameters: Parameters) -> tuple[Any, int]:
    """Gives the value, and where the next parameter may begin."""
    properties = parameters.root.get("properties")
    schema = parameters.resolved(properties.get(name) if isinstance(properties, dict) else None)
    wording = parameters.wording(schema)
    is_string = isinstance(schema, dict) and schema.get("type") == "string"
    if not wording:
        with contextlib.suppress(ValueError):
            value, end = JSON.raw_decode(text, start)
            if (after := AFTER_VALUE.match(text, end)) and (isinstance(value, str) or not is_string):
                return value, after.end()

    end = text.index(PARAMETER_END, start)
    after = AFTER_VALUE.match(text, end)
    assert after
    bare = text[start:end].removesuffix("\n")
    if wording and wording.is_nullable and bare in ("null", "None"):
        return None, after.end()
    return bare if wording or is_string else PYTHON_WORDS.get(bare, bare), after.end()
