"""This is the body of Anthropic's Messages API."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationInfo

from draftlight.validation import Items
from draftlight_backend.requests import Request
from draftlight_backend.structure import MAX_TOOLS, Structure
from draftlight_models.text.efforts import EFFORTS
from draftlight_models.text.message import Message, Tool, ToolCall

from .bodies import MAX_MESSAGES, Body, as_chat, changed, joined_turns, left_out_notices, with_tool_choice
from .errors import ApiError
from .fields import ApiModel, Arguments, Json, Parameters, Stops, Words, only_types
from .images import RequestImages

# Claude Code begins its system prompt with a block for billing. It varies, and would defeat the prompt cache.
BILLING_HEADER = "x-anthropic-billing-header:"
BLOCKS_BY_ROLE = {
    "system": ("text",),
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
CHOICE_MODES = {"auto": "auto", "any": "required", "tool": "named", "none": "none"}
BUDGET_NOTICE = "'budget_tokens' is not enforced. Only 'max_tokens' limits the reasoning."


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _image_as_text(block: object, info: ValidationInfo) -> object:
    if isinstance(block, dict) and block.get("type") == "image" and isinstance(info.context, RequestImages):
        return {"type": "text", "text": info.context.mark(block)}
    return block


class ContentBlock(ApiModel):
    type: Annotated[str, only_types(*BLOCKS_BY_ROLE["assistant"], "tool_result")]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Arguments
    tool_use_id: str = ""
    content: Words = ""
    is_error: bool = False

    def message(self, role: str) -> Message:
        match self.type:
            case "tool_result":
                content = f"Error: {self.content}" if self.is_error else self.content
                return Message("tool", content, tool_call_id=self.tool_use_id)
            case "tool_use":
                return Message(role, "", (ToolCall(self.name, self.input, self.id),))
        return Message(role, self.text, reasoning=self.thinking * (self.type == "thinking"))


Blocks = Annotated[
    Items[Annotated[ContentBlock, BeforeValidator(_image_as_text)]], BeforeValidator(_as_blocks)
]


class AnthropicMessage(ApiModel):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class AnthropicTool(ApiModel):
    type: str = "custom"  # any other is one of Anthropic's own, which comes with no schema
    name: str = ""
    description: str = ""
    input_schema: Parameters
    strict: bool = False


class AnthropicChoice(ApiModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(ApiModel):
    type: str
    budget_tokens: int | None = None


class OutputFormat(ApiModel):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(ApiModel):
    effort: Literal[EFFORTS] | None = None  # type: ignore[valid-type]
    format: OutputFormat | None = None


class MessagesBody(Body):
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {"n": (1,), "mcp_servers": ([],), "container": ()}
    FORMAT_FIELD = "output_config"
    OVERFLOW = "prompt is too long: {size} > {context} maximum."

    messages: Items[AnthropicMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Blocks | None = None
    max_tokens: int | None = None
    stop_sequences: Stops | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where the format stood while it was in beta
    tools: Items[AnthropicTool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: AnthropicChoice = AnthropicChoice()

    def prompts(self, request: Request, system: str | None) -> tuple[Request, ...]:
        chat = joined_turns(self._messages())
        if all(message.role == "system" for message in chat):
            raise ApiError(400, "'messages' has no content.", "messages")
        chat = as_chat(chat, system)
        begun = chat.pop() if chat[1:] and chat[-1].role == "assistant" and not chat[-1].tool_calls else None
        if self.max_tokens is not None:
            request = changed(request, "max_tokens", max_tokens=self.max_tokens)
        if self.stop_sequences is not None:
            request = replace(request, stop=tuple(filter(None, self.stop_sequences)))
        # In this protocol a model reasons only when it is asked to.
        thinking = self.thinking.type != "disabled" if self.thinking else bool(request.thinking)
        effort = self.output_config.effort or request.effort
        request = replace(request, thinking=thinking, effort=effort, structure=self._structure())
        return (changed(request, "messages", messages=tuple(chat), begun=begun),)

    def notices(self) -> list[str]:
        has_budget = bool(self.thinking and self.thinking.budget_tokens)
        hosted = (tool.type for tool in self.tools if tool.type != "custom")
        return left_out_notices(hosted) + [BUDGET_NOTICE] * has_budget

    def _messages(self) -> Iterator[Message]:
        system = [block for block in self.system or () if not block.text.startswith(BILLING_HEADER)]
        turns = [
            (f"messages[{at}].content", each.role, each.content) for at, each in enumerate(self.messages)
        ]
        for place, role, blocks in [("system", "system", system), *turns]:
            # Results go first, since they must follow their calls.
            for block in sorted(blocks, key=lambda block: block.type != "tool_result"):
                if block.type not in BLOCKS_BY_ROLE[role]:
                    raise ApiError(400, f"'{place}' cannot hold a {block.type!r} block in this role.", place)
                yield block.message(role)

    def _structure(self) -> Structure:
        form = self.output_config.format or self.output_format
        structure = changed(Structure(), "output_config", schema=form.definition if form else None)
        tools = tuple(
            Tool(tool.name, tool.description, tool.input_schema, tool.strict)
            for tool in self.tools
            if tool.type == "custom"
        )
        choice = self.tool_choice
        parallel_calls = False if choice.disable_parallel_tool_use else None
        structure = changed(structure, "tools", tools=tools, parallel_calls=parallel_calls)
        names = [choice.name] if choice.type == "tool" else None
        return with_tool_choice(structure, CHOICE_MODES[choice.type], names)
