"""A message is what one side of a chat says in its turn. It may call tools, or give a tool's result."""

import json
from dataclasses import dataclass, field
from typing import Any

Schema = dict[str, Any]  # a JSON Schema


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema = field(hash=False)
    strict: bool = False  # whether even a call that the model chooses to make is held to `parameters`

    def declaration(self) -> dict[str, Any]:
        """Gives the tool in OpenAI's shape, which is the one that chat templates read."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(hash=False)
    id: str = ""


@dataclass(frozen=True)
class Message:
    role: str  # "system", "user", "assistant" or "tool"
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # the call that a tool's message answers
    reasoning: str = ""  # the template decides whether the model sees it again
    name: str = ""  # of whoever speaks

    def texts(self) -> list[str]:
        """Gives all that a template may show of it."""
        calls = [json.dumps([c.id, c.name, c.arguments], ensure_ascii=False) for c in self.tool_calls]
        return [self.content, self.tool_call_id, self.reasoning, self.name, *calls]
