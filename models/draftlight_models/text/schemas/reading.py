"""These read and narrow a plain schema, as `enforceable` gives it: all its references are to its `$defs`."""

from collections.abc import Callable, Iterator
from typing import Any

from ..message import Schema

Part = Schema | bool  # {} allows any value, and False none
REFERENCE = "#/$defs/"
KINDS = frozenset(("null", "boolean", "integer", "number", "string", "array", "object"))
# Keywords that hold one schema, a list of them, or one for each name.
SINGLE = ("items", "additionalProperties")
LISTED = ("prefixItems", "anyOf", "allOf", "oneOf")
NAMED = ("properties", "patternProperties")
LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
BOUNDS = (*LOWER_BOUNDS, *UPPER_BOUNDS)
LARGEST_BOUND = 2**63 - 1024  # llguidance takes a bound as a float, and then as an int64


def children(schema: Part) -> Iterator[Part]:
    if isinstance(schema, dict):
        yield from (schema[name] for name in SINGLE if name in schema)
        yield from (part for name in LISTED for part in schema.get(name, ()))
        yield from (part for name in NAMED for part in schema.get(name, {}).values())


def descendants(schema: Part) -> Iterator[Schema]:
    """Gives the schema and all that lie within it, but follows no reference."""
    waiting = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), dict):
            yield part
            waiting += children(part)


def with_children(schema: Schema, change: Callable[[Any], Part]) -> Schema:
    return (
        schema
        | {name: change(schema[name]) for name in SINGLE if name in schema}
        | {name: list(map(change, schema[name])) for name in LISTED if name in schema}
        | {name: {key: change(v) for key, v in schema[name].items()} for name in NAMED if name in schema}
    )


def kind_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def declared_kinds(schema: Schema) -> frozenset[str]:
    kinds = frozenset(schema.get("type", KINDS))
    return kinds | {"integer"} if "number" in kinds else kinds


def combines(schema: Schema) -> bool:
    """Says whether one value answers to several schemas here."""
    has_siblings = schema.keys() & {"$ref", "anyOf"} and len(schema.keys() - {"type"}) > 1
    return bool(has_siblings or schema.keys() & {"allOf", "oneOf", "patternProperties"})


class PlainSchema:
    """This is a whole plain schema."""

    def __init__(self, root: Part, definitions: dict[str, Part]) -> None:
        self.root = root
        self.definitions = definitions  # by their references
        self._kinds: dict[str, frozenset[str]] = {}

    def parts(self) -> Iterator[Schema]:
        return (part for each in (self.root, *self.definitions.values()) for part in descendants(each))

    def resolved(self, schema: Part) -> Part:
        followed = set()
        while isinstance(schema, dict) and schema.keys() == {"$ref"} and schema["$ref"] not in followed:
            followed.add(schema["$ref"])
            schema = self.definitions[schema["$ref"]]
        return schema

    def kinds(self, schema: Part) -> frozenset[str]:
        """A value that follows the schema has one of these types."""
        if not isinstance(schema, dict):
            return frozenset()
        kinds = declared_kinds(schema).intersection(*map(self.kinds, schema.get("allOf", ())))
        if "enum" in schema:
            kinds &= set(map(kind_of, schema["enum"]))
        for name in schema.keys() & {"anyOf", "oneOf"}:
            kinds &= frozenset().union(*map(self.kinds, schema[name]))
        if (reference := schema.get("$ref")) and reference not in self._kinds:
            self._kinds[reference] = KINDS  # for a definition that holds itself
            self._kinds[reference] = self.kinds(self.resolved(self.definitions[reference]))
        return kinds & self._kinds[reference] if reference else kinds

    def alone(self, schema: Schema) -> Schema:
        """Gives a part as a schema of its own for llguidance, with the definitions that it needs."""
        needed: dict[str, Part] = {}
        waiting: list[Part] = [schema]
        may_close = True
        while waiting:
            for part in descendants(waiting.pop()):
                may_close &= not combines(part)
                if "$ref" in part and part["$ref"] not in needed:
                    waiting.append(needed.setdefault(part["$ref"], self.definitions[part["$ref"]]))

        def narrowed(part: Any) -> Any:
            if not isinstance(part, dict):
                return part
            part = with_bounds_in_range(with_children(part, narrowed))
            return closed(part) if may_close else part

        definitions = {name.removeprefix(REFERENCE): narrowed(part) for name, part in needed.items()}
        return {**narrowed(schema), "$defs": definitions}


def closed(schema: Schema) -> Schema:
    """Forbids the properties that an object does not list, since a model would go on inventing them."""
    listed = schema.get("properties", {})
    is_enough = listed.keys() >= set(schema.get("required", ())) and len(listed) >= schema.get(
        "minProperties", 0
    )
    return {"additionalProperties": False} | schema if listed and is_enough else schema


def with_bounds_in_range(schema: Schema) -> Schema:
    """Moves the bounds of 64-bit types inwards, to where llguidance can take them."""
    lower = {
        name: -LARGEST_BOUND for name in LOWER_BOUNDS if -(2**64) <= schema.get(name, 0) < -LARGEST_BOUND
    }
    upper = {name: LARGEST_BOUND for name in UPPER_BOUNDS if LARGEST_BOUND < schema.get(name, 0) <= 2**64}
    return schema | lower | upper
