"""This finds the simple parts of a tool's schema, which a format other than JSON can write in its own way.

Any other part is written as JSON, so that every keyword still holds.
"""

import json
from typing import Any, NamedTuple

from ..message import Schema
from ..schemas import DEFINITIONS, keywords, lists_all_properties

LONGEST_CHAIN = 8  # of references to references
MOST_REFERENCES = 100  # which bounds how deep the parts can lie, and how often the definitions are copied
MOST_COPIED = 1_000_000  # characters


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
        copied = to_definitions * len(json.dumps(self._definitions))
        is_small = to_definitions <= MOST_REFERENCES and copied <= MOST_COPIED
        self._can_be_parted = is_small and text.count('"$ref": ') == to_definitions

    def whole(self) -> Schema:
        """Arguments are an object. A function takes only those that it lists, unless it says otherwise."""
        closed = {"additionalProperties": False} if lists_all_properties(self.root) else {}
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
        if not (self._can_be_parted and lists_all_properties(schema)):
            return None
        required = set(schema.get("required", []))
        return [Member(name, part, name in required) for name, part in schema["properties"].items()]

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
