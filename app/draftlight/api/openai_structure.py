"""These are the fields that give a reply's form: OpenAI's `response_format` and `tools`, and vLLM's own."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from draftlight.validation import Items, or_else
from draftlight_backend.structure import MAX_TOOLS, Structure
from draftlight_models.text.message import Tool

from .bodies import changed, with_tool_choice
from .errors import ApiError
from .fields import ApiModel, Json, Options, Parameters
from .openai_messages import FunctionType

ANY_OBJECT = {"type": "object"}
TOOL_CHOICES = (
    'none, auto, required, {"type": "function", "function": {"name": "…"}} or '
    '{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": […]}}'
)
VLLM_FORMS = {
    "json": "a schema",
    "json_object": "true or false",
    "regex": "a text",
    "choice": "a list of texts",
}
VLLM_SWITCHES = ("json_object", "disable_any_whitespace", "disable_additional_properties")


class DeclaredFunction(ApiModel):
    parameters: Parameters
    description: str = ""
    name: str
    strict: bool = False


class OpenAiTool(ApiModel):
    type: FunctionType = "function"
    function: DeclaredFunction


class AllowedTools(ApiModel):
    mode: Literal["auto", "required"]
    tools: Items[OpenAiTool]


class AllowedChoice(ApiModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class NamedSchema(ApiModel):
    definition: Any = Field(default=None, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = False

    def structure(self, param: str, place: str) -> Structure:
        """`place` says where this stands within the field `param`, if not at its top."""
        if self.definition is None:
            raise ApiError(400, f"'{param}{place}.schema' is missing.", param)
        details = {"name": self.name, "description": self.description, "strict": self.strict}
        return changed(Structure(), param, schema=self.definition, **details)


class ResponseFormat(ApiModel):
    type: object = None
    definition: Any = Field(default=ANY_OBJECT, alias="schema")  # where llama.cpp's clients put it
    json_schema: NamedSchema = NamedSchema()

    def structure(self) -> Structure:
        param = "response_format"
        match self.type:
            case "text":
                return Structure()
            case "json_object":
                return changed(Structure(), param, schema=self.definition, strict=False)
            case "json_schema":
                return self.json_schema.structure(param, ".json_schema")
        raise ApiError(400, f"The type of '{param}' must be text, json_object or json_schema.", param)


class StructureFields(ApiModel, extra="allow"):
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: Options
    tools: Items[OpenAiTool] = Field(default_factory=list, max_length=MAX_TOOLS)
    parallel_tool_calls: bool | None = None
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | OpenAiTool | AllowedChoice, or_else(f"should be {TOOL_CHOICES}")
    ] = "auto"

    def structure(self) -> Structure:
        structure = self._with_vllm_fields(self.response_format.structure())
        tools = tuple(Tool(**dict(tool.function)) for tool in self.tools)
        structure = changed(structure, "tools", tools=tools, parallel_calls=self.parallel_tool_calls)
        match self.tool_choice:
            case OpenAiTool(function=function):
                return with_tool_choice(structure, "named", [function.name])
            case AllowedChoice(allowed_tools=allowed):
                return with_tool_choice(
                    structure, allowed.mode, (each.function.name for each in allowed.tools)
                )
            case mode:
                return with_tool_choice(structure, mode)

    def _with_vllm_fields(self, structure: Structure) -> Structure:
        """Its older fields, such as `guided_json`, are the same as those in `structured_outputs`."""
        fields = {f"structured_outputs.{kind}": value for kind, value in self.structured_outputs.items()}
        fields |= {name: value for name, value in self if name.startswith("guided_")}
        for name, value in fields.items():
            kind = name.removeprefix("structured_outputs.").removeprefix("guided_")
            if kind == "decoding_backend" or (kind in VLLM_SWITCHES and value is False):
                continue  # it leaves the reply as it is
            form = _vllm_form(name, kind, value)
            if structure.has_form:
                message = f"'{name}' cannot stand beside another field that gives the reply's form."
                raise ApiError(400, message, name)
            structure = changed(structure, name, **form)
        return structure


def _vllm_form(name: str, kind: str, value: Any) -> Json:
    if kind == "json" and isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"'{name}' is not valid JSON: {error}", name) from error
    match kind, value:
        case "json", dict():
            return {"schema": value}
        case "json_object", True:
            return {"schema": ANY_OBJECT}
        case "regex", str():
            return {"pattern": value}
        case "choice", [_, *_] if all(isinstance(choice, str) for choice in value):
            escaped = [re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", choice) for choice in value]
            return {"pattern": "|".join(escaped)}
    if kind in VLLM_FORMS:
        raise ApiError(400, f"'{name}' must be {VLLM_FORMS[kind]}.", name)
    raise ApiError(400, f"'{name}' is not supported.", name, "unsupported_parameter")
