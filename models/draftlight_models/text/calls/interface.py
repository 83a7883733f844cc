"""Every format of tool calls follows this interface."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from ..lark import Rules, literal
from ..message import Tool, ToolCall
from ..schemas.members import Order
from ..schemas.reading import PlainSchema

JSON = json.JSONDecoder(strict=False)  # models put real line breaks into strings


class CallFormat(ABC):
    """A call's body is what stands between its opener and its closer."""

    opener: str
    other_opener = ""  # one that the model writes, whatever its template teaches
    closer: str  # if it is empty, a call ends at the next opener or with the reply
    sign: str  # a template whose source holds this teaches the format
    separator = "\n"  # between two calls
    end_token = ""  # one with which the model hands over to the tools, if its turn goes on after them
    starts_reply = False  # if so, an answer is either text or one call, and `body_grammar` has the opener too
    preamble = ""  # a silent token that may come before such a call
    has_short_ids = False  # the template takes only ids of nine letters and digits

    @property
    def openers(self) -> list[str]:
        return [self.opener, *filter(None, [self.other_opener])]

    @abstractmethod
    def read(self, body: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        """Raises ValueError if the body is malformed, or calls none of the tools."""

    @abstractmethod
    def read_begun(self, body: str, tools: Mapping[str, Tool]) -> Iterator[tuple[str, str]]:
        """Takes any start of a body that the grammar holds, and gives each call's name and JSON so far.

        More of the body only ever adds to them. It raises ValueError where the body strays.
        """

    @abstractmethod
    def body_grammar(self, name: str, parameters: PlainSchema, order: Order, rules: Rules) -> str:
        """Allows only bodies that `read` turns into arguments which follow the parameters."""

    def head(self, name: str) -> str:
        """Gives the text from which an answer can only be a call of this tool."""
        return self.opener

    def calls_grammar(self, body: str, may_repeat: bool) -> str:
        """Gives what follows the first call's opener."""
        rest = f"{body} {literal(self.closer)}"
        if not may_repeat or self.starts_reply:
            return rest
        # A model may write the separator and mean to go on in words. That must not force another call on it.
        gap = literal(self.separator)
        return f"{rest} ({gap} {literal(self.opener)} {rest})* {gap}?"


def json_so_far(text: str, start: int = 0) -> str:
    """Gives the object, list or string that starts there, or as much of it as there is."""
    try:
        return text[start : JSON.raw_decode(text, start)[1]]
    except ValueError:
        return text[start:]


def without_start_of(tag: str, text: str) -> str:
    """Holds back an ending that may turn out to be the tag."""
    return text.removesuffix(max((tag[:n] for n in range(len(tag)) if text.endswith(tag[:n])), key=len))


def tool_named(name: Any, tools: Mapping[str, Tool]) -> Tool:
    if not isinstance(name, str) or name not in tools:
        raise ValueError(f"there is no tool {name!r}")
    return tools[name]


def call_of(tool: Tool, arguments: Any) -> ToolCall:
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are no object")
    return ToolCall(tool.name, arguments)
