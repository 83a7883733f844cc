"""These take apart `allOf`, `oneOf` and the keywords beside a `$ref` or an `anyOf`, where that is simple."""

from collections.abc import Sequence

from ..message import Schema
from .reading import Part, PlainSchema, declared_kinds

MERGED = {"type", "required", "properties", "additionalProperties", "items"}


def without_combining(document: PlainSchema, schema: Schema) -> Part | None:
    """Gives an equal schema in which one combination is carried out, or None if that is not simple."""
    name = next(name for name in ("allOf", "$ref", "anyOf") if name in schema)
    rest = {key: value for key, value in schema.items() if key != name}
    # Properties keep the order in which the schema's text comes to them.
    comes_first = next(key for key in schema if key in (name, "properties")) == name

    def with_rest(parts: list[Part]) -> list[Part]:
        return [*parts, rest] if comes_first else [rest, *parts]

    if name == "anyOf":
        return {"anyOf": [{"allOf": with_rest([option])} for option in schema[name]]}
    parts: list[Part] = schema[name] if name == "allOf" else [{name: schema[name]}]
    whole: Part | None = {}
    for part in map(document.resolved, with_rest(parts)):
        if isinstance(whole, dict):
            whole = _merged(whole, part) if isinstance(part, dict) else False
    return whole


def _merged(one: Schema, other: Schema) -> Part | None:
    merged = one | other
    shared = one.keys() & other.keys()
    is_positional = "prefixItems" in merged and all(
        each.keys() & {"items", "prefixItems"} for each in (one, other)
    )
    if (
        is_positional
        or "patternProperties" in merged
        or any(one[name] != other[name] for name in shared - MERGED)
    ):
        return None
    if "type" in shared:
        merged["type"] = sorted(declared_kinds(one) & declared_kinds(other))
    if "required" in shared:
        merged["required"] = list(dict.fromkeys(one["required"] + other["required"]))
    if "properties" in merged:
        names = one.get("properties", {}) | other.get("properties", {})
        merged["properties"] = {name: _both(_property(one, name), _property(other, name)) for name in names}
    for name in shared & {"items", "additionalProperties"}:
        merged[name] = _both(one[name], other[name])
    return merged.get("type") != [] and merged


def _property(schema: Schema, name: str) -> Part:
    part: Part = schema.get("properties", {}).get(name, schema.get("additionalProperties", {}))
    return part


def _both(one: Part, other: Part) -> Part:
    if one is False or other is False:
        return False
    return {"allOf": [one, other]} if one and other else one or other


def turn_into_any_of(schema: Schema) -> None:
    """Changes the schema itself, if it has a `oneOf`."""
    if "oneOf" in schema and "anyOf" in schema:
        schema["allOf"] = [*schema.get("allOf", ()), {"anyOf": schema.pop("oneOf")}]
    elif "oneOf" in schema:
        schema["anyOf"] = schema.pop("oneOf")


def cannot_overlap(document: PlainSchema, schema: Schema) -> bool:
    """Says whether the choices of its `oneOf` differ by type, by value, or by the value of one property."""
    options = [part for part in map(document.resolved, schema["oneOf"]) if isinstance(part, dict)]
    for kind in declared_kinds(schema):
        rivals = [option for option in options if kind in document.kinds(option)]
        if len(rivals) < 2 or _differ(document, rivals):
            continue
        tags = set.intersection(
            *({*option.get("required", ()), *schema.get("required", ())} for option in rivals)
        )
        if kind != "object" or not any(
            _differ(document, [_property(r, tag) for r in rivals]) for tag in tags
        ):
            return False
    return True


def _differ(document: PlainSchema, parts: Sequence[Part]) -> bool:
    """Says whether each lists its values, and no two share one."""
    seen: set[tuple[bool, object]] = set()
    for part in map(document.resolved, parts):
        if not isinstance(part, dict) or "enum" not in part:
            return False
        if any(isinstance(value, list | dict) for value in part["enum"]):
            return False
        values = {(isinstance(value, bool), value) for value in part["enum"]}
        if seen & values:
            return False
        seen |= values
    return True
