"""These are OpenAI's `messages`."""

from typing import Annotated, Literal

import pydantic_core
from pydantic import BeforeValidator, Field

from draftlight.validation import Items, or_else
from draftlight_backend.structure import BadSchema, checked_json
from draftlight_models.text.message import Message, ToolCall

from .bodies import ApiModel, Json
from .errors import ApiError

FunctionType = Annotated[Literal["function"], or_else("is not supported: only the type 'function' is")]


def _joined(content: object) -> object:
    return "\n".join(map(_text_of_part, content)) if isinstance(content, list) else content


def _text_of_part(part: object) -> str:
    match part:
        case {"type": "text", "text": str(words)} | {"type": "refusal", "refusal": str(words)}:
            return words
        case {"type": str(kind)} if kind not in ("text", "refusal"):
            raise ValueError(f"has a part of the type {kind!r}, and only text is supported")
    raise ValueError('should have parts such as {"type": "text", "text": "…"}')


def _arguments(given: object) -> object:
    """A model's broken call must not stop its chat, but templates take only an object."""
    arguments = given or {}
    if isinstance(arguments, str):
        written = arguments
        try:
            arguments = pydantic_core.from_json(written)
        except ValueError as error:
            arguments = {"arguments": written}
            if str(error).startswith("EOF") and written.lstrip().startswith("{"):  # it was cut off
                arguments = pydantic_core.from_json(written, allow_partial="trailing-strings")
    try:
        checked_json(arguments, "it")
    except BadSchema as error:
        raise ValueError(f"cannot be used: {error}".removesuffix(".")) from error
    return arguments


class CalledFunction(ApiModel):
    arguments: Annotated[Json, BeforeValidator(_arguments)] = Field(default_factory=dict)
    name: str


class OpenAiCall(ApiModel):
    type: FunctionType = "function"
    function: CalledFunction
    id: str = ""


class OpenAiMessage(ApiModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_joined)] = None
    name: str = ""
    tool_call_id: str = ""
    tool_calls: Items[OpenAiCall] = Field(default_factory=list)
    reasoning_content: str = ""
    reasoning: str = ""
    refusal: str = ""
    function_call: object = None
    audio: object = None

    def message(self, place: str) -> Message:
        for field in ("function_call", "audio"):
            if getattr(self, field):
                raise ApiError(400, f"'{field}' in a message is not supported.", f"{place}.{field}")
        if self.role == "assistant":
            content = "\n".join(filter(None, [self.content, self.refusal]))
            calls = tuple(ToolCall(c.function.name, c.function.arguments, c.id) for c in self.tool_calls)
            reasoning = self.reasoning_content or self.reasoning
            return Message(self.role, content, calls, reasoning=reasoning, name=self.name)
        if self.content is None:
            raise ApiError(400, f"'{place}.content' is missing.", f"{place}.content")
        if self.role == "tool":
            return Message(self.role, self.content, tool_call_id=self.tool_call_id, name=self.name)
        if self.tool_calls:
            raise ApiError(400, f"'{place}.tool_calls' must be from the assistant.", f"{place}.tool_calls")
        return Message("user" if self.role == "user" else "system", self.content, name=self.name)
