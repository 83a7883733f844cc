"""This reads `response_format`, `tools` and the fields that go with them."""

from typing import Any

from draftlight_backend.structure import MAX_TOOLS, Structure
from draftlight_models.text.message import Tool

from .errors import ApiError
from .fields import Json, changed, json_object, switch, text


def read_structure(body: Json) -> Structure:
    structure = changed(Structure(), "response_format", schema=_schema(body))
    listed = body.get("tools", [])
    if not isinstance(listed, list) or len(listed) > MAX_TOOLS:
        raise ApiError(400, f"'tools' must be a list of at most {MAX_TOOLS} tools.", "tools")
    tools = tuple(_tool(tool, f"tools[{index}]") for index, tool in enumerate(listed))
    parallel = switch(body, "parallel_tool_calls") if "parallel_tool_calls" in body else None
    with_tools = changed(structure, "tools", tools=tools, parallel_calls=parallel)
    match body.get("tool_choice", "auto"):
        case "none":
            return structure
        case "auto":
            return with_tools
        case "required":
            return changed(with_tools, "tool_choice", must_call=True)
        case {"type": "function", "function": {"name": str(name)}}:
            return changed(with_tools, "tool_choice", must_call=True, only_tool=name, parallel_calls=False)
    named = '{"type": "function", "function": {"name": "…"}}'
    raise ApiError(400, f"'tool_choice' must be none, auto, required or {named}.", "tool_choice")


def _schema(body: Json) -> Any:
    name = "response_format"
    wanted = json_object(body.get(name, {"type": "text"}), name)
    match wanted.get("type"):
        case "text":
            return None
        case "json_object":
            return wanted.get("schema", {"type": "object"})  # llama.cpp's clients put a schema here
        case "json_schema":
            if "schema" in (details := json_object(wanted.get("json_schema", {}), f"{name}.json_schema")):
                return details["schema"]
            raise ApiError(400, f"{name}.json_schema.schema is missing.", name)
    raise ApiError(400, f"The type of '{name}' must be text, json_object or json_schema.", name)


def _tool(given: Any, name: str) -> Tool:
    tool = json_object(given, name)
    if tool.get("type", "function") != "function":
        raise ApiError(
            400, f"{name} is not supported: only tools of the type 'function' are.", f"{name}.type"
        )
    name += ".function"
    function = json_object(tool.get("function"), name)
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise ApiError(400, f"{name}.parameters must be the schema of an object.", f"{name}.parameters")
    description = text(function, "description", name, "")
    return Tool(text(function, "name", name), description, parameters, switch(function, "strict"))
