"""These read and narrow a JSON Schema. Whatever a narrowed schema allows, the given one allows too."""

import json
from typing import Any

from .message import Schema

DEFINITIONS = ("$defs", "definitions")
NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", *DEFINITIONS}
COMBINING = ("allOf", "oneOf", "patternProperties")  # under these, one object answers to several schemas


class _Combines(Exception):
    pass


def keywords(schema: Any) -> set[str]:
    """Gives those that constrain a value. A schema that is no object has one that nothing here knows."""
    return schema.keys() - NOTES if isinstance(schema, dict) else {""}


def lists_all_properties(schema: Any) -> bool:
    """Says whether it describes an object by nothing but its properties, and asks for no others."""
    if not keywords(schema) <= {"type", "properties", "required", "additionalProperties"}:
        return False
    properties = schema.get("properties")
    required = schema.get("required", [])
    return (
        schema.get("type", "object") == "object"
        and schema.get("additionalProperties", False) is False
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )


def with_objects_closed(schema: Schema) -> Schema:
    """Forbids the properties that an object does not list, since a model would go on inventing them."""
    text = json.dumps(schema)
    if any(f'"{keyword}": ' in text for keyword in COMBINING):
        return schema
    try:
        closed: Schema = _closed(schema)
    except _Combines:
        return schema
    return closed


def _closed(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    if keywords(schema) & {"$ref", "anyOf"} and len(keywords(schema) - {"type"}) > 1:
        raise _Combines
    closed = dict(schema)
    for name, value in schema.items():
        if name in ("properties", *DEFINITIONS) and isinstance(value, dict):
            closed[name] = {key: _closed(part) for key, part in value.items()}
        elif name in ("anyOf", "prefixItems") and isinstance(value, list):
            closed[name] = list(map(_closed, value))
        elif name in ("items", "additionalProperties"):
            closed[name] = _closed(value)
    if lists_all_properties(schema) and schema["properties"]:
        closed["additionalProperties"] = False
    return closed
