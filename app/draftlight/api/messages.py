"""This reads the `messages` of a request."""

import json
from typing import Any

from draftlight_backend.structure import BadSchema, checked_json
from draftlight_models.text.message import Message, ToolCall

from .errors import ApiError
from .fields import json_object, text

MAX_MESSAGES = 4096
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def read_messages(given: Any) -> list[Message]:
    if not isinstance(given, list) or not 1 <= len(given) <= MAX_MESSAGES:
        raise ApiError(400, f"'messages' must be a list of 1 to {MAX_MESSAGES} messages.", "messages")
    messages: list[Message] = []
    awaits_results = False
    for index, each in enumerate(given):
        message = _message(each, f"messages[{index}]")
        if message.role != "tool":
            awaits_results = bool(message.tool_calls)
        elif not awaits_results:  # some templates would drop it unseen
            fault = "has the role 'tool', so it must follow an assistant's message with 'tool_calls'"
            raise ApiError(400, f"messages[{index}] {fault}.", f"messages[{index}].role")
        messages.append(message)
    return messages


def _message(given: Any, name: str) -> Message:
    message = json_object(given, name)
    role = message.get("role")
    if not isinstance(role, str) or role not in ROLES:
        raise ApiError(400, f"The role {role!r} is not supported; use {', '.join(ROLES)}.", f"{name}.role")
    for field in ("function_call", "audio"):
        if message.get(field):
            raise ApiError(400, f"'{field}' in a message is not supported.", f"{name}.{field}")
    content = message.get("content", "" if role == "assistant" else None)
    if isinstance(content, list):
        content = "\n".join(_text_part(part, f"{name}.content") for part in content)
    if not isinstance(content, str):
        raise ApiError(400, f"{name}.content must be a text or a list of text parts.", f"{name}.content")
    if role == "tool":
        return Message(role, content, tool_call_id=text(message, "tool_call_id", name, ""))

    calls = message.get("tool_calls", [])
    if not isinstance(calls, list) or (calls and role != "assistant"):
        raise ApiError(400, f"{name}.tool_calls must be a list, from the assistant.", f"{name}.tool_calls")
    made = tuple(_call(call, f"{name}.tool_calls[{index}]") for index, call in enumerate(calls))
    reasoning = text(message, "reasoning_content", name, "") if role == "assistant" else ""
    return Message(ROLES[role], content, made, reasoning=reasoning)


def _text_part(part: Any, name: str) -> str:
    match part:
        case {"type": "text", "text": str(words)}:
            return words
        case {"type": str(kind)} if kind != "text":
            raise ApiError(400, f"Content of the type {kind!r} is not supported; only text is.", name)
    raise ApiError(400, f'Each part of {name} must be {{"type": "text", "text": "…"}}.', name)


def _call(given: Any, name: str) -> ToolCall:
    call = json_object(given, name)
    function = json_object(call.get("function"), f"{name}.function")
    place = f"{name}.function.arguments"
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        checked_json(arguments, place)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"{place} is not valid JSON: {error}", place) from error
    except BadSchema as error:
        raise ApiError(400, str(error), place) from error
    if not isinstance(arguments, dict):
        raise ApiError(400, f"{place} must hold a JSON object.", place)
    return ToolCall(text(function, "name", f"{name}.function"), arguments, text(call, "id", name, ""))
