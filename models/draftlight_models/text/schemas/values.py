"""This writes the grammar for the values of a plain schema.

llguidance can do that alone, but it fixes the order of keys, rounds large integers and spells out each item
of a list. So it gets only strings, numbers, and the combinations that `combining` cannot take apart.
"""

import json
from collections.abc import Iterable

from ..lark import NOTHING, Rules, literal, one_of, possible
from ..message import Schema
from .combining import without_combining
from .enforceable import is_own_range
from .integers import integer_pattern
from .members import BITS, Member, Order, members_grammar
from .reading import BOUNDS, Part, PlainSchema, closed, declared_kinds, descendants, kind_of

KEYWORDS = {
    "object": {"properties", "required", "additionalProperties", "minProperties", "maxProperties"},
    "array": {"prefixItems", "items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "integer": {*BOUNDS, "multipleOf"},
    "number": {*BOUNDS, "multipleOf"},
}
MOST_COMBINED = 500_000  # characters of schemas, after which combinations are left to llguidance
LONG_LIST = 1000  # items
JSON_STRING = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'


def answer_grammar(document: PlainSchema, rules: Rules, order: Order) -> str:
    """A model that is denied the line break after its first bracket writes nonsense, unless keys lead it."""
    root = document.root
    has_brackets = document.kinds(root) & {"object", "array"}
    if isinstance(root, dict) and has_brackets and not any(map(_needs_one_line, document.parts())):
        return rules.json(document.alone(root), on_one_line=False)
    return possible(ValueGrammar(document, rules, order).value(root))


def _needs_one_line(schema: Schema) -> bool:
    """Only llguidance's own rules have a free layout."""
    is_long = max(schema.get("minItems", 0), schema.get("maxItems", 0)) > LONG_LIST
    is_rounded = any(isinstance(value, int) and abs(value) > 2**53 for value in schema.get("enum", ()))
    return bool(schema.get("properties")) or is_long or is_rounded or is_own_range(schema)


def _fewest_members(schema: Schema) -> int:
    """Gives 0 if the required ones are enough."""
    fewest: int = schema.get("minProperties", 0)
    return fewest if fewest > len(set(schema.get("required", ()))) else 0


def _is_combination(schema: Part) -> bool:
    if not isinstance(schema, dict):
        return False
    return "allOf" in schema or (len(schema) > 1 and ("$ref" in schema or "anyOf" in schema))


class ValueGrammar:
    """It writes JSON on one line. A format of calls overrides what it spells otherwise."""

    comma = literal(", ")

    def __init__(self, document: PlainSchema, rules: Rules, order: Order) -> None:
        self.document = document
        self.rules = rules
        self.order = order
        self._names: dict[str, str | None] = {}  # of definitions and combinations
        self._room = MOST_COMBINED

    def value(self, schema: Part) -> str | None:
        """Gives None if there is no such value."""
        if not _is_combination(schema):
            return self._of_simple(schema)
        # A combination may hold itself, as a definition does.
        if (key := json.dumps(schema)) not in self._names:
            name = self._names[key] = self.rules.reserve()
            if body := self._of_simple(self._simplified(schema)):
                self.rules.define(name, body)
            else:
                self._names[key] = None
        return self._names[key]

    def _of_simple(self, schema: Part) -> str | None:
        if not isinstance(schema, dict):
            return None
        if schema.keys() == {"$ref"}:
            return self._definition(schema["$ref"])
        if schema.keys() == {"anyOf"}:
            return self._any_of(map(self.value, schema["anyOf"]))
        if not schema or schema.keys() & {"$ref", "anyOf", "allOf", "oneOf", "patternProperties"}:
            return self.as_json(schema)
        if "enum" in schema:
            return self._enum(schema)
        kinds = declared_kinds(schema)
        kinds -= {"integer"} if "number" in kinds else set()
        return self._any_of(self._of_kind(schema, kind) for kind in sorted(kinds))

    def _simplified(self, schema: Part) -> Part:
        while isinstance(schema, dict) and _is_combination(schema):
            simpler = without_combining(self.document, schema) if self._room > 0 else None
            if simpler is None or not self._has_room_for(simpler):
                break
            schema = simpler
        return schema

    def _has_room_for(self, schema: Part) -> bool:
        """Its parts may be shared, so that all of its text would not fit into memory."""
        for piece in json.JSONEncoder().iterencode(schema):
            self._room -= len(piece)
            if self._room < 0:
                return False
        return True

    def arguments(self) -> Schema:
        """Arguments are an object. A function takes only those that it lists, unless it says otherwise."""
        root = self._simplified({"allOf": [self.document.root]})
        if not isinstance(root, dict) or "object" not in declared_kinds(root):
            return {"enum": []}
        takes_none = root.keys() <= {"type", "properties", "required"} and root.get("properties") == {}
        closing = {"additionalProperties": False} if takes_none and not root.get("required") else {}
        return root | closing | {"type": ["object"]}

    def as_json(self, schema: Schema) -> str:
        alone = self.document.alone(schema)
        parts = (part for each in (alone, *alone["$defs"].values()) for part in descendants(each))
        if self.order is not Order.LISTED and any(len(part.get("properties", ())) > 1 for part in parts):
            self.rules.fixes_order = True
        return self.rules.json(alone)

    def key(self, name: str) -> str:
        # llguidance cuts its own JSON into the same pieces, which lets one rule offer both.
        return f"{literal(json.dumps(name, ensure_ascii=False))} {literal(': ')}"

    def other_key(self, listed: Iterable[str]) -> str:
        names = [literal(json.dumps(name, ensure_ascii=False)) for name in listed]
        return f"{self.rules.terminal(JSON_STRING, unless=names)} {literal(': ')}"

    def constant(self, value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    def string(self, schema: Schema) -> str:
        return self.as_json(schema)

    def member(self, name: str, schema: Part) -> str | None:
        value = self.value(schema)
        return value and f"{self.key(name)} {value}"

    def other_member(self, listed: Iterable[str], schema: Part) -> str | None:
        value = self.value(schema)
        return value and f"{self.other_key(listed)} {value}"

    def listing(self, properties: dict[str, Part]) -> Iterable[str]:
        return properties

    def can_list_members(self, schema: Schema) -> bool:
        """Members can be counted only if each has a bit."""
        if not schema.keys() <= {"type", *KEYWORDS["object"]}:
            return False
        is_counted = _fewest_members(schema) or "maxProperties" in schema
        is_small = (
            closed(schema).get("additionalProperties") is False and len(schema.get("properties", ())) < BITS
        )
        return not is_counted or (is_small and self.order is not Order.LISTED)

    def members(self, given: Schema, separator: str, closer: str) -> str | None:
        schema = closed(given)
        other = schema.get("additionalProperties", {})
        required = dict.fromkeys(schema.get("required", ()), other)
        listed = schema.get("properties", {})
        properties = listed | {name: part for name, part in required.items() if name not in listed}
        members = []
        for name in self.listing(properties):
            if grammar := self.member(name, properties[name]):
                members.append(Member(grammar, name in required))
            elif name in required:
                return None
        fewest, most = _fewest_members(schema), min(schema.get("maxProperties", BITS), BITS)
        if fewest > min(most, len(members)) or (most < BITS and len(required) > most):
            return None
        others = self.other_member(properties, other)
        return members_grammar(
            self.rules, members if most else [], self.order, separator, closer, others, (fewest, most)
        )

    def _of_kind(self, given: Schema, kind: str) -> str | None:
        schema = {"type": [kind]} | {name: given[name] for name in given if name in KEYWORDS.get(kind, ())}
        if kind == "object" and self.can_list_members(schema):
            members = self.members(schema, self.comma, literal("}"))
            return members and self.rules.add(f'"{{" {members}')
        if kind == "array":
            return self._array(schema)
        if is_own_range(schema):
            pattern = integer_pattern(schema)
            return pattern and self.rules.terminal(f"/{pattern}/")
        return self.string(schema) if kind == "string" else self.as_json(schema)

    def _array(self, schema: Schema) -> str | None:
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")
        first: list[str] = []
        for part in schema.get("prefixItems", [])[:most]:
            if not (item := self.value(part)):
                most = len(first)
                break
            first.append(item)
        if not (item := self.value(schema.get("items", {}))):
            most = len(first)
        if most is not None and fewest > most:
            return None
        if not first and item and most != 0:
            first = [item]
        rest = NOTHING
        if most != len(first):
            limit = "" if most is None else most - len(first)
            rest = f"({self.comma} {item}){{{max(fewest - len(first), 0)},{limit}}}"
        for place, each in reversed(list(enumerate(first))):
            rest = self.rules.add(f"({self.comma if place else ''} {each} {rest}){'?' * (place >= fewest)}")
        return self.rules.add(f'"[" {rest} "]"')

    def _enum(self, schema: Schema) -> str | None:
        values = [value for value in schema["enum"] if kind_of(value) in declared_kinds(schema)]
        if not values:
            return None
        if schema.keys() - {"type", "enum"} or any(isinstance(value, list | dict) for value in values):
            return self.as_json(schema)
        return self.rules.terminal(one_of(literal(self.constant(value)) for value in values))

    def _any_of(self, options: Iterable[str | None]) -> str | None:
        possible = list(dict.fromkeys(filter(None, options)))
        return self.rules.add(one_of(possible)) if len(possible) > 1 else next(iter(possible), None)

    def _definition(self, reference: str) -> str | None:
        if reference not in self._names:
            self._names[reference] = self.rules.later(
                lambda: self.value(self.document.definitions[reference])
            )
        return self._names[reference]
