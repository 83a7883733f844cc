"""A structure says what form a reply takes: JSON that follows a schema, a pattern, or calls of tools."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from draftlight_models.errors import DraftlightError
from draftlight_models.text.message import Schema, Tool

MAX_TOOLS = 256
MAX_SCHEMA_CHARACTERS = 256_000  # of a schema as JSON, and of all tools together
MAX_DEPTH = 64  # of objects and lists within one another
MAX_PROPERTIES = 5000  # of one object; compiling takes time by their square
TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


class BadSchema(DraftlightError):
    pass


def checked_json(value: Any, name: str, most_characters: int | None = None) -> str:
    """Gives the value as JSON, unless it is too large or too deep to be worked with."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        holders = [each for each in level if isinstance(each, dict | list)]
        if most_characters and any(map(_is_too_wide, holders)):
            raise BadSchema(
                f"{name} has an object with more than the limit of {MAX_PROPERTIES:,} properties."
            )
        level = [item for each in holders for item in (each.values() if isinstance(each, dict) else each)]
        if most_characters and len(level) > most_characters:
            raise BadSchema(f"{name} is larger than the limit of {most_characters:,} characters.")
    if holders:
        raise BadSchema(f"{name} is nested deeper than the limit of {MAX_DEPTH} levels.")
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError) as error:
        raise BadSchema(f"{name} is not valid JSON: {error}") from error
    if most_characters and len(text) > most_characters:
        raise BadSchema(f"{name} is larger than the limit of {most_characters:,} characters.")
    return text


def _is_too_wide(schema: Any) -> bool:
    parts = [schema.get("properties"), schema.get("required")] if isinstance(schema, dict) else []
    return any(isinstance(part, dict | list) and len(part) > MAX_PROPERTIES for part in parts)


@dataclass(frozen=True)
class Structure:
    schema: Schema | None = field(default=None, hash=False)  # for an answer that is no call
    tools: tuple[Tool, ...] = ()  # those that the model is shown
    must_call: bool = False
    allowed: tuple[str, ...] | None = None  # the names of those that may be called, if not all
    parallel_calls: bool | None = None  # None allows them, where the model can be trusted to stop
    strict: bool = True  # whether the schema is refused if any of it cannot be enforced
    name: str = ""  # of the schema
    description: str = ""  # of what the schema is for
    pattern: str | None = None  # a regular expression for the whole answer, in place of a schema

    def __post_init__(self) -> None:
        if self.schema is not None:
            if not isinstance(self.schema, dict):
                raise BadSchema("The schema must be a JSON object.")
            checked_json(self.schema, "The schema", MAX_SCHEMA_CHARACTERS)
        checked_json([self.name, self.description], "The schema's description", MAX_SCHEMA_CHARACTERS)
        checked_json(self.pattern, "The pattern", MAX_SCHEMA_CHARACTERS)
        if len(self.tools) > MAX_TOOLS:
            raise BadSchema(f"There are more tools than the limit of {MAX_TOOLS}.")
        checked_json([tool.declaration() for tool in self.tools], "The list of tools", MAX_SCHEMA_CHARACTERS)
        names = [tool.name for tool in self.tools]
        for name in names:
            if not TOOL_NAME.fullmatch(name):
                raise BadSchema(
                    f"A tool's name must be 1 to 128 letters, digits or _-.:/, not {name[:200]!r}."
                )
            if names.count(name) > 1:
                raise BadSchema(f"Two tools have the name {name!r}.")
        if unknown := set(self.allowed or ()).difference(names):
            raise BadSchema(f"'tools' does not hold the tool {min(unknown)[:200]!r}.")
        if self.must_call and not self.callable:
            raise BadSchema("A call is required, but there is no tool to call.")

    @property
    def callable(self) -> list[Tool]:
        return [tool for tool in self.tools if self.allowed is None or tool.name in self.allowed]

    @property
    def has_form(self) -> bool:
        return self.schema is not None or self.pattern is not None

    @property
    def needs_grammar(self) -> bool:
        return self.has_form or bool(self.tools)
