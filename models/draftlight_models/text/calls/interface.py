"""Every format of tool calls follows this interface."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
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

    def read_begun(self, text: str) -> tuple[str, str] | None:
        """Takes what follows an opener under the grammar, and gives the name and the arguments' JSON so far.

        It gives None if they cannot be told before the call is whole.
        """
        return None


def tool_named(name: Any, tools: Mapping[str, Tool]) -> Tool:
    if not isinstance(name, str) or name not in tools:
        raise ValueError(f"there is no tool {name!r}")
    return tools[name]


def call_of(tool: Tool, arguments: Any) -> ToolCall:
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are no object")
    return ToolCall(tool.name, arguments)
