"""These are OpenAI's `messages`."""

from typing import Annotated, Literal

from pydantic import Field

from draftlight.validation import Items, or_else
from draftlight_models.text.message import Message, ToolCall

from .errors import ApiError
from .fields import ApiModel, Arguments, Words

FunctionType = Annotated[Literal["function"], or_else("is not supported: only the type 'function' is")]


class CalledFunction(ApiModel):
    arguments: Arguments
    name: str


class OpenAiCall(ApiModel):
    type: FunctionType = "function"
    function: CalledFunction
    id: str = ""


class OpenAiMessage(ApiModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Words | None = None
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
