"""This finds the simple parts of a tool's schema, which a format other than JSON can write in its own way.

Any other part is written as JSON, so that every keyword still holds.
"""

import json
from typing import Any, NamedTuple

from ..message import Schema

DEFINITIONS = ("$defs", "definitions")
NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", *DEFINITIONS}
LONGEST_CHAIN = 8  # of references to references


class Member(NamedTuple):
    name: str
    schema: Any
    is_required: bool


class Wording(NamedTuple):
    """A value that is a string, with no rule for its characters."""

    choices: list[str] | None  # None allows any text
    is_nullable: bool


class Parameters:
    def __init__(self, root: Schema) -> None:
        self.root = root
        self._definitions = {name: root[name] for name in DEFINITIONS if isinstance(root.get(name), dict)}
        # A part taken out of the whole keeps only the definitions, so nothing else may be referred to.
        text = json.dumps(root)
        to_definitions = sum(text.count(f'"$ref": "#/{name}/') for name in DEFINITIONS)
        self._can_be_parted = text.count('"$ref": ') == to_definitions

    def whole(self) -> Schema:
        """Arguments are an object. A function takes only those that it lists, unless it says otherwise."""
        closed = {"additionalProperties": False} if self.members(self.root) is not None else {}
        return self.root | closed | {"type": "object"}

    def alone(self, schema: Any) -> Schema:
        """Gives a part as a schema of its own."""
        part = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return part | self._definitions if '"$ref": ' in json.dumps(part) else part

    def resolved(self, schema: Any) -> Any:
        for _ in range(LONGEST_CHAIN):
            if keywords(schema) != {"$ref"}:
                break
            group, _, name = str(schema["$ref"]).removeprefix("#/").partition("/")
            schema = self._definitions.get(group, {}).get(name, schema)
        return schema

    def members(self, schema: Any) -> list[Member] | None:
        """Lists an object's properties, if nothing but they and `required` say what it may hold."""
        plain = keywords(schema) <= {"type", "properties", "required", "additionalProperties"}
        if not (plain and self._can_be_parted and schema.get("type", "object") == "object"):
            return None
        properties = schema.get("properties")
        required = schema.get("required", [])
        if not isinstance(properties, dict) or schema.get("additionalProperties", False) is not False:
            return None
        if not isinstance(required, list) or not all(
            isinstance(r, str) and r in properties for r in required
        ):
            return None
        return [Member(name, part, name in required) for name, part in properties.items()]

    def wording(self, schema: Any) -> Wording | None:
        schema = self.resolved(schema)
        is_nullable = False
        if keywords(schema) == {"anyOf"}:
            match schema["anyOf"]:
                case [other, {"type": "null"}] | [{"type": "null"}, other]:
                    schema = self.resolved(other)
                    is_nullable = True
        if not keywords(schema) <= {"type", "enum"}:
            return None
        match schema:
            case {"enum": [_, *_] as choices} if all(isinstance(choice, str) for choice in choices):
                return Wording(choices, is_nullable) if schema.get("type", "string") == "string" else None
            case {"enum": _}:
                return None
            case {"type": "string"}:
                return Wording(None, is_nullable)
            case {"type": ["string", "null"] | ["null", "string"]}:
                return Wording(None, True)
        return None


def keywords(schema: Any) -> set[str]:
    """Gives those that constrain a value. A schema that is no object has one that nothing here knows."""
    return schema.keys() - NOTES if isinstance(schema, dict) else {""}
