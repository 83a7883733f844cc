"""Llama 3, gpt-oss and the later Mistrals write a tool's name, and then its arguments as JSON."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..lark import Rules, literal, possible
from ..markers import HARMONY_CALL, MISTRAL_ARGUMENTS, MISTRAL_CALLS, MISTRAL_ID
from ..message import Tool, ToolCall
from ..schemas.members import Order
from ..schemas.reading import PlainSchema
from ..schemas.values import ValueGrammar
from .interface import JSON, CallFormat, call_of, json_so_far, tool_named

ID_PATTERN = "[a-zA-Z0-9]{9}"


@dataclass(frozen=True)
class NamedCalls(CallFormat):
    sign: str
    opener: str
    after_name: str
    tail: str = ""
    starts_reply: bool = False
    end_token: str = ""
    preamble: str = ""
    has_short_ids: bool = False
    writes_ids: bool = False  # after the name

    closer = ""
    separator = ""

    def read(self, body: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        head, found, rest = body.partition(self.after_name)
        if not found or not (rest := rest.rstrip()).endswith(self.tail):
            raise ValueError("the call is not whole")
        return [call_of(_tool(head, tools), JSON.decode(rest.removesuffix(self.tail)))]

    def read_begun(self, body: str, tools: Mapping[str, Tool]) -> Iterator[tuple[str, str]]:
        head, found, rest = body.partition(self.after_name)
        if found:
            yield _tool(head, tools).name, json_so_far(rest)

    def head(self, name: str) -> str:
        return self.opener + name + self.after_name

    def body_grammar(self, name: str, parameters: PlainSchema, order: Order, rules: Rules) -> str:
        values = ValueGrammar(parameters, rules, order)
        head = literal(self.head(name) if self.starts_reply else name + self.after_name)
        if self.writes_ids:
            head = f"{literal(name)} ({literal(MISTRAL_ID)} /{ID_PATTERN}/)? {literal(self.after_name)}"
        return f"{head} {possible(values.value(values.arguments()))} {literal(self.tail)}"


def _tool(head: str, tools: Mapping[str, Tool]) -> Tool:
    return tool_named(head.partition(MISTRAL_ID)[0], tools)


LLAMA_CALLS = NamedCalls(
    '"parameters": dictionary of argument name',
    '{"name": "',
    '", "parameters": ',
    tail="}",
    starts_reply=True,
    end_token="<|eom_id|>",
    preamble="<|python_tag|>",
)
HARMONY_CALLS = NamedCalls(
    "<|channel|>commentary",
    HARMONY_CALL,
    " <|constrain|>json<|message|>",
    starts_reply=True,
    end_token="<|call|>",
)
# Mistral Small 3.2 writes ids, and later models do not.
MISTRAL_NAMED_CALLS = (
    NamedCalls(MISTRAL_ID, MISTRAL_CALLS, MISTRAL_ARGUMENTS, has_short_ids=True, writes_ids=True),
    NamedCalls(MISTRAL_ARGUMENTS, MISTRAL_CALLS, MISTRAL_ARGUMENTS),
)
