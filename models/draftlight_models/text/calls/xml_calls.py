"""Qwen3.5 and its successors write a call as <function=name>, with a <parameter=name> for each argument.

A string stands there bare, so only the tool's schema tells the text 42 from the number.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..lark import ANY_TEXT, NOTHING, Rules, literal, one_of, possible, text_of_length
from ..markers import CALL_TAGS
from ..message import Schema, Tool, ToolCall
from ..schemas.enforceable import enforceable
from ..schemas.members import Order
from ..schemas.reading import Part, PlainSchema, kind_of
from ..schemas.values import ValueGrammar
from .interface import JSON, CallFormat, call_of, json_so_far, tool_named, without_start_of

HEAD = re.compile(r"\s*<function=([^>\n]+)>\s*")
FUNCTION_END = "</function>"
FUNCTION = re.compile(rf"{HEAD.pattern}(.*){FUNCTION_END}\s*", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?")
PARAMETER_END = "</parameter>"
AFTER_VALUE = re.compile(rf"\s*{PARAMETER_END}\s*")
PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as the template writes them in earlier calls
LINE_BREAK = literal("\n")
END = literal(f"\n{PARAMETER_END}")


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
        parameters = _Parameters(enforceable(tool.parameters).document, Rules(), Order.ANY)
        arguments = {}
        at = 0
        while at < len(text):
            if not (parameter := PARAMETER.match(text, at)):
                raise ValueError("something else stands among the parameters")
            arguments[parameter[1]], at = parameters.read(parameter[1], text, parameter.end())
        return [call_of(tool, arguments)]

    def read_begun(self, body: str, tools: Mapping[str, Tool]) -> Iterator[tuple[str, str]]:
        if not (head := HEAD.match(body)):
            return
        tool = tool_named(head[1], tools)
        text = body[head.end() :]
        parameters = _Parameters(enforceable(tool.parameters).document, Rules(), Order.ANY)
        yield (
            tool.name,
            json_so_far(text) if text.startswith("{") else "".join(parameters.as_json_so_far(text)),
        )

    def body_grammar(self, name: str, parameters: PlainSchema, order: Order, rules: Rules) -> str:
        head = literal(f"\n<function={name}>\n")
        return f"{head} {_Parameters(parameters, rules, order).grammar()}"


class _Parameters(ValueGrammar):
    """Only the function's own parameters have tags. Whatever lies within one is JSON."""

    def __init__(self, document: PlainSchema, rules: Rules, order: Order) -> None:
        super().__init__(document, rules, order)
        self._json = ValueGrammar(document, rules, order)
        self._schema = self.arguments()

    def grammar(self) -> str:
        closer = literal("</function>\n")
        names = [*self._schema.get("properties", ()), *self._schema.get("required", ())]
        if self.can_list_members(self._schema) and all(
            PARAMETER.fullmatch(f"<parameter={n}>") for n in names
        ):
            return possible(self.members(self._schema, NOTHING, closer))
        return f"{possible(self._json.value(self._schema))} {LINE_BREAK} {closer}"

    def member(self, name: str, schema: Part) -> str | None:
        value = self._value(schema)
        return value and f"{_start(name)} {value} {LINE_BREAK}"

    def other_member(self, listed: Iterable[str], schema: Part) -> str | None:
        value = self._value(schema)
        key = value and self.rules.terminal(r"/<parameter=[^>\n]+>\n/", unless=list(map(_start, listed)))
        return key and f"{key} {value} {LINE_BREAK}"

    def _value(self, schema: Part) -> str | None:
        if (wording := self._wording(schema)) is None:
            value = self._json.value(schema)
            return value and f"{value} {END}"
        if wording.keys() == {"type"}:
            return self.rules.shortest(f"{ANY_TEXT} {literal(PARAMETER_END)}")
        text = one_of(map(literal, wording["enum"])) if "enum" in wording else text_of_length(wording)
        text = self.rules.terminal(text, unless=[f"{ANY_TEXT} {literal(PARAMETER_END)} {ANY_TEXT}"])
        null = [literal("null")] * ("null" in self.document.kinds(schema))
        return self.rules.terminal(f"{one_of([text, *null])} {END}")

    def _wording(self, given: Part) -> Schema | None:
        """Gives the rules of a value that can stand bare: a string, or perhaps null, with no pattern."""
        schema = self.document.resolved(given)
        if isinstance(schema, dict) and schema.keys() == {"anyOf"}:
            others = [option for option in schema["anyOf"] if self.document.kinds(option) - {"null"}]
            schema = self.document.resolved(others[0]) if len(others) == 1 else False
        if not isinstance(schema, dict) or self.document.kinds(schema) - {"null"} != {"string"}:
            return None
        if schema.keys() - {"type"} == {"enum"}:
            return {"enum": [choice for choice in schema["enum"] if isinstance(choice, str)]}
        return schema if schema.keys() <= {"type", "minLength", "maxLength"} else None

    def read(self, name: str, text: str, start: int) -> tuple[Any, int]:
        """Gives the value that starts there, and where the next parameter may begin."""
        schema = self._property(name)
        kinds = self.document.kinds(schema)
        if self._wording(schema) is None:
            with contextlib.suppress(ValueError):
                value, end = JSON.raw_decode(text, start)
                if (after := AFTER_VALUE.match(text, end)) and (
                    kind_of(value) in kinds or "string" not in kinds
                ):
                    return value, after.end()

        end = text.index(PARAMETER_END, start)
        after = AFTER_VALUE.match(text, end)
        assert after
        bare = text[start:end].removesuffix("\n")
        value = (PYTHON_WORDS | {"null": None}).get(bare, bare)
        return value if kind_of(value) in kinds or "string" not in kinds else bare, after.end()

    def as_json_so_far(self, text: str) -> Iterator[str]:
        at: int | None = 0
        while at is not None and (parameter := PARAMETER.match(text, at)):
            yield f"{', ' if at else '{'}{_dumped(parameter[1])}: "
            value, at = self._value_so_far(parameter[1], text, parameter.end())
            yield value
        if at is not None and text.startswith(FUNCTION_END, at):
            yield "}" if at else "{}"

    def _value_so_far(self, name: str, text: str, start: int) -> tuple[str, int | None]:
        """Like `read`, it also gives where the next parameter may begin, once the value has ended."""
        is_bare = self._wording(self._property(name)) is not None
        if not is_bare and text.startswith(("{", "[", '"'), start):
            value = json_so_far(text, start)
            after = AFTER_VALUE.match(text, start + len(value))
            return value, after and after.end()
        if text.find(PARAMETER_END, start) >= 0:
            value, end = self.read(name, text, start)
            return _dumped(value), end
        begun = without_start_of(PARAMETER_END, text[start:]).removesuffix("\n")
        return _dumped(begun)[:-1] if is_bare and len(begun) > max(map(len, PYTHON_WORDS)) else "", None

    def _property(self, name: str) -> Part:
        """Where the arguments have several forms, a parameter may be what it is in any of them."""
        options = (self._schema, *self._schema.get("anyOf", ()), *self._schema.get("oneOf", ()))
        forms = [form for form in map(self.document.resolved, options) if isinstance(form, dict)]
        found: list[Part] = [form["properties"][name] for form in forms if name in form.get("properties", ())]
        if len(found) > 1:
            return {"anyOf": found}
        return found[0] if found else self._schema.get("additionalProperties", {})


def _dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _start(name: str) -> str:
    return literal(f"<parameter={name}>\n")
