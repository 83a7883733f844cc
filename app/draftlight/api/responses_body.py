"""This is the body of OpenAI's Responses API. No response is stored, so each request has the whole input."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from draftlight.validation import Items, or_else
from draftlight_backend.requests import Request
from draftlight_backend.structure import MAX_TOOLS, Structure
from draftlight_models.text.efforts import EFFORTS, NO_EFFORT
from draftlight_models.text.message import Message, Tool, ToolCall

from .bodies import MAX_MESSAGES, Body, as_chat, changed, joined_turns, left_out_notices, with_tool_choice
from .errors import ApiError
from .fields import ApiModel, Arguments, Options, Parameters, Words, only_types
from .openai_bodies import Verbosity, with_verbosity
from .openai_structure import ANY_OBJECT, NamedSchema

CALLS = ("function_call", "custom_tool_call")
RESULTS = ("function_call_output", "custom_tool_call_output")
CALLABLE = ("function", "custom")
# A custom tool takes free text. Open models know only functions, so it is one with a single argument.
CUSTOM_ARGUMENT = "input"
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
    "additionalProperties": False,
}
GRAMMAR_NOTICE = "The grammar of the tool {!r} is shown to the model, but not enforced."
TOOL_CHOICES = 'none, auto, required, {"type": "function", "name": "…"} or {"type": "allowed_tools", …}'


def full_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class InputItem(ApiModel):
    type: Annotated[str, only_types("message", "reasoning", *CALLS, *RESULTS)] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Words = ""
    summary: Words = ""
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: Arguments
    input: str = ""
    output: Words = ""

    def message(self, place: str) -> Message:
        if self.type == "reasoning":
            return Message("assistant", "", reasoning=self.content or self.summary)
        if self.type in RESULTS:
            return Message("tool", self.output, tool_call_id=self.call_id)
        if self.type in CALLS:
            arguments = self.arguments if self.type == "function_call" else {CUSTOM_ARGUMENT: self.input}
            call = ToolCall(full_name(self.namespace, self.name), arguments, self.call_id)
            return Message("assistant", "", (call,))
        if not self.role:
            raise ApiError(400, f"'{place}.role' is missing.", f"{place}.role")
        return Message("system" if self.role == "developer" else self.role, self.content)


class CustomFormat(ApiModel):
    type: str = "text"
    syntax: str = ""
    definition: str = ""


class ResponsesTool(ApiModel):
    type: str
    name: str = ""
    description: str = ""
    parameters: Parameters
    strict: bool = False
    format: CustomFormat = CustomFormat()

    def as_function(self, name: str) -> Tool:
        if self.type == "function":
            return Tool(name, self.description, self.parameters, self.strict)
        grammar = f"\n\nThe input follows this {self.format.syntax} grammar:\n{self.format.definition}"
        return Tool(name, self.description + grammar * bool(self.format.definition), CUSTOM_PARAMETERS)


class ToolOrNamespace(ResponsesTool):
    tools: Items[ResponsesTool] = Field(default_factory=list, max_length=MAX_TOOLS)


class NamedChoice(ApiModel):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""


class AllowedSet(ApiModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[NamedChoice]


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(ApiModel):
    format: TextFormat = TextFormat()
    verbosity: Verbosity = "medium"


class ReasoningOptions(ApiModel):
    effort: Literal[EFFORTS] | None = None  # type: ignore[valid-type]


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesBody(Body):
    PROMPT_FIELD = "input"
    FORMAT_FIELD = "text.format"
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "n": (1,),
        "background": (False,),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "moderation"), ()),
    }

    input: Annotated[
        Items[InputItem], Field(min_length=1, max_length=MAX_MESSAGES), BeforeValidator(_as_items)
    ]
    instructions: str | None = None
    max_output_tokens: int | None = None
    metadata: Options
    include: Items[str] = Field(default_factory=list)
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    tools: Items[ToolOrNamespace] = Field(default_factory=list, max_length=MAX_TOOLS)
    parallel_tool_calls: bool | None = None
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedChoice | AllowedSet, or_else(f"should be {TOOL_CHOICES}")
    ] = "auto"

    @cached_property
    def callable(self) -> dict[str, tuple[str, ResponsesTool]]:
        """Gives each tool's namespace and declaration, by the name that the model knows."""
        return {name: (namespace, tool) for name, namespace, tool in self._declared()}

    def prompts(self, request: Request, system: str | None) -> tuple[Request, ...]:
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "Log-probabilities are given only by the completion routes.", "include")
        opening = [Message("system", self.instructions)] if self.instructions else []
        items = (item.message(f"input[{at}]") for at, item in enumerate(self.input))
        chat = with_verbosity(as_chat(joined_turns([*opening, *items]), system), self.text.verbosity)
        if self.max_output_tokens is not None:
            request = changed(request, "max_output_tokens", max_tokens=self.max_output_tokens)
        if effort := self.reasoning.effort:
            request = replace(request, effort=effort, thinking=effort != NO_EFFORT)
        return (changed(request, "input", messages=tuple(chat), structure=self._structure()),)

    def notices(self) -> list[str]:
        hosted = (tool.type for tool in self.tools if tool.type not in (*CALLABLE, "namespace"))
        loose = [name for name, (_, tool) in self.callable.items() if tool.format.definition]
        return left_out_notices(hosted) + list(map(GRAMMAR_NOTICE.format, loose))

    def _declared(self) -> list[tuple[str, str, ResponsesTool]]:
        own = [("", tool) for tool in self.tools]
        inner = [(each.name, tool) for each in self.tools if each.type == "namespace" for tool in each.tools]
        return [
            (full_name(namespace, tool.name), namespace, tool)
            for namespace, tool in [*own, *inner]
            if tool.type in CALLABLE
        ]

    def _structure(self) -> Structure:
        tools = tuple(tool.as_function(name) for name, _, tool in self._declared())
        structure = changed(self._form(), "tools", tools=tools, parallel_calls=self.parallel_tool_calls)
        match self.tool_choice:
            case NamedChoice(namespace=namespace, name=name):
                return with_tool_choice(structure, "named", [full_name(namespace, name)])
            case AllowedSet(mode=mode, tools=chosen):
                return with_tool_choice(
                    structure, mode, (full_name(each.namespace, each.name) for each in chosen)
                )
            case word:
                return with_tool_choice(structure, word)

    def _form(self) -> Structure:
        form = self.text.format
        if form.type == "text":
            return Structure()
        if form.type == "json_object":
            return Structure(ANY_OBJECT, strict=False)
        return form.structure("text.format", "")
