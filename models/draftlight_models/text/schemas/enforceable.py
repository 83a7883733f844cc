"""This parts what a grammar can enforce of a schema from what it cannot.

What it keeps is plain: it has no notes, `type` is a list, `const` is an `enum`, and each reference is a key
of the document's definitions.
"""

import json
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..message import Schema
from .reading import (
    BOUNDS,
    KINDS,
    LISTED,
    NAMED,
    REFERENCE,
    SINGLE,
    Part,
    PlainSchema,
    declared_kinds,
    kind_of,
    with_bounds_in_range,
    with_children,
)
from .references import References

COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
LARGEST_COUNT = 1_000_000  # no reply holds as many items or properties
LARGEST_LENGTH = 2**31 - 1
LARGEST_INTEGER = 10**40
FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
# These may name properties, so an object that loses one of them must take properties that it does not list.
NAMING = {
    "then",
    "else",
    "dependencies",
    "dependentSchemas",
    "patternProperties",
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
}
NEVER_ENFORCED = (
    *("not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
)
ASKING_NOTHING: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "unevaluatedItems": (True, {}),
    "unevaluatedProperties": (True, {}),
}
# Whether these can be enforced depends on their values, and on the keywords beside them.
DOUBTFUL = ("minLength", "maxLength", "format", "pattern", *BOUNDS, "multipleOf")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


WELL_FORMED: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: _is_list_of_texts(value) and bool(value) and KINDS.issuperset(value),
    "enum": lambda value: isinstance(value, list) and bool(value),
    "required": _is_list_of_texts,
    "pattern": lambda value: isinstance(value, str),
    "format": lambda value: value in FORMATS,
    "$ref": lambda value: isinstance(value, str),
    **dict.fromkeys(
        COUNTS, lambda value: _is_number(value) and 0 <= value <= LARGEST_LENGTH and value % 1 == 0
    ),
    **dict.fromkeys((*BOUNDS, "multipleOf"), _is_number),
    **dict.fromkeys(SINGLE, lambda value: isinstance(value, dict | bool)),
    **dict.fromkeys(LISTED, lambda value: isinstance(value, list)),
    **dict.fromkeys(NAMED, lambda value: isinstance(value, dict)),
    **dict.fromkeys(NEVER_ENFORCED, lambda value: False),
}


class Enforceable(NamedTuple):
    document: PlainSchema
    left_out: list[str]  # keywords in quotes, some with their values


def enforceable(
    schema: Schema, compiles: Callable[[Schema], bool] = lambda schema: True, without: tuple[str, ...] = ()
) -> Enforceable:
    """`compiles` judges the rules for one string or number. The keywords in `without` are left out."""
    reader = _Reader(schema, compiles, without)
    root = reader.part(schema)
    definitions: dict[str, Part] = {}
    for reference, target in reader.targets:  # which grows meanwhile
        definitions[reference] = reader.part(target)
    return Enforceable(PlainSchema(root, definitions), list(reader.left_out))


class _Reader:
    def __init__(self, root: Schema, compiles: Callable[[Schema], bool], without: tuple[str, ...]) -> None:
        self.targets: list[tuple[str, Any]] = []
        self.left_out: dict[str, None] = {}
        self._compiles = compiles
        self._without = without
        self._references = References(root)
        self._names: dict[int, str] = {}  # by the identity of a target
        self._parts: dict[int, Part] = {}

    def part(self, given: Any) -> Part:
        if isinstance(given, bool):
            return given and {}
        if not isinstance(given, dict):
            self.left_out[f"{json.dumps(given)[:40]} in place of a schema"] = None
            return {}
        if id(given) not in self._parts:
            self._parts[id(given)] = self._plain(given)
        return self._parts[id(given)]

    def _plain(self, given: Schema) -> Part:
        if given.get("not") in ({}, True):
            return False
        asked = {name: value for name, value in _modern(given).items() if _asks_something(name, value)}
        kept = {name: value for name, value in asked.items() if WELL_FORMED[name](value)}
        kept = {name: int(value) if name in COUNTS else value for name, value in kept.items()}
        lost = {*self._without, *_contradicting(kept)}
        lost.update(self._doubtful({name: value for name, value in kept.items() if name not in lost}))
        if "$ref" in kept:
            if (target := self._references.target(given)) is None:
                lost.add("$ref")
            else:
                kept["$ref"] = self._name(target)
        kept = {name: value for name, value in kept.items() if name not in lost}
        self.left_out |= dict.fromkeys(_quoted(name, asked[name]) for name in asked if name not in kept)

        if "prefixItems" in asked.keys() - kept.keys():
            kept.pop("items", None)
        if NAMING & (asked.keys() - kept.keys()) and kept.keys() & {"properties", "additionalProperties"}:
            kept["additionalProperties"] = True
        plain = with_children(kept, self.part)
        parts: list[Part] = plain.get("allOf", [])
        return parts[0] if len(plain) == len(parts) == 1 else plain

    def _name(self, target: Any) -> str:
        if id(target) not in self._names:
            self._names[id(target)] = f"{REFERENCE}{len(self._names)}"
            self.targets.append((self._names[id(target)], target))
        return self._names[id(target)]

    def _doubtful(self, schema: Schema) -> list[str]:
        """Gives the keywords that must go, so that those before them compile."""
        kinds = {"type": schema["type"]} if "type" in schema else {}
        rules = {name: schema[name] for name in DOUBTFUL if name in schema}
        is_simple = rules.keys() == {"format"} or rules.keys() <= {"minLength", "maxLength"}
        if is_simple or is_own_range(kinds | rules) or self._compiles(with_bounds_in_range(kinds | rules)):
            return []
        kept: Schema = {}
        for name, value in rules.items():
            if self._compiles(with_bounds_in_range(kinds | kept | {name: value})):
                kept[name] = value
        return [name for name in rules if name not in kept]


def _quoted(name: str, value: Any) -> str:
    return (
        f'"{name}": {json.dumps(value)[:60]}'
        if name in ("type", "format", "pattern", "$ref")
        else f'"{name}"'
    )


def _contradicting(schema: Schema) -> Iterator[str]:
    if "enum" in schema and declared_kinds(schema).isdisjoint(map(kind_of, schema["enum"])):
        yield "type"
    for counted in ("Length", "Items", "Properties"):
        if schema.get(f"min{counted}", 0) > schema.get(f"max{counted}", LARGEST_LENGTH):
            yield from (f"min{counted}", f"max{counted}")


def is_own_range(schema: Schema) -> bool:
    """Says whether it is a range of integers that needs exact digits, which llguidance's floats lack."""
    bounds = [abs(schema[name]) for name in BOUNDS if name in schema]
    is_range = set(schema.get("type", ())) - {"null"} == {"integer"} and len(schema) == len(bounds) + 1
    return is_range and 2**53 < max(bounds, default=0) < LARGEST_INTEGER


def _modern(given: Schema) -> Schema:
    """Gives each keyword one spelling, of those that the drafts of JSON Schema have."""
    schema = dict(given)
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    if "const" in schema:
        is_possible = not isinstance(schema.get("enum"), list) or schema["const"] in schema["enum"]
        schema["enum"] = [schema["const"]] if is_possible else []
    if isinstance(schema.get("items"), list):
        schema |= {"prefixItems": schema["items"], "items": schema.get("additionalItems")}
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool):
            schema[exclusive] = schema.pop(bound, None) if schema[exclusive] else None
    return schema


def _asks_something(name: str, value: Any) -> bool:
    """Notes and unknown keywords do not, nor does a limit that is only that of the client's own types."""
    if name not in WELL_FORMED or value is None or value in ASKING_NOTHING.get(name, ()):
        return False
    if not _is_number(value):
        return True
    largest = {"maxLength": LARGEST_LENGTH, "maxItems": LARGEST_COUNT, "maxProperties": LARGEST_COUNT}
    return bool(abs(value) < largest.get(name, sys.float_info.max))
