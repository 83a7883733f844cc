"""This works out how short the values of a plain schema can be.

A part with no shortest value must hold itself for ever. A long shortest value is text that may be forced.
"""

import heapq
import json
import math
import re
from collections import defaultdict

from ..message import Schema
from .reading import Part, PlainSchema, combines, declared_kinds, descendants, with_children

LONGEST = 10**12  # all longer lengths count as this
PUNCTUATION = 6  # characters around a key or an item
PATTERN_PIECE = re.compile(r"\\[pPxu]\{\w*\}|\\.|\[(?:\\.|[^]\\]){0,200}\]|\{\s*(\d+)[\d,\s]*\}|.", re.DOTALL)


class Lengths:
    def __init__(self, document: PlainSchema) -> None:
        self._document = document
        self._known: dict[str, float] = {}  # by reference, for each definition that can end
        users, sizes = defaultdict(set), {}
        for name, definition in document.definitions.items():
            parts = list(descendants(definition))
            sizes[name] = len(parts)
            for part in parts:
                users[part.get("$ref")].add(name)
        # Small ones go first, so that one which uses many others is seldom tried in vain.
        waiting = sorted((size, name) for name, size in sizes.items())
        queued = set(sizes)
        while waiting:
            _, name = heapq.heappop(waiting)
            queued.remove(name)
            if (length := self._shortest(document.definitions[name])) < math.inf:
                self._known[name] = length
                for user in users[name]:
                    if user not in queued and user not in self._known:
                        heapq.heappush(waiting, (sizes[user], user))
                        queued.add(user)

    def without_dead_ends(self) -> PlainSchema:
        """Each part that no value can follow becomes False, so that the model never starts on it."""
        pruned: dict[int, Part] = {}

        def prune(part: Part) -> Part:
            if id(part) not in pruned:
                can_end = self._shortest(part) < math.inf
                pruned[id(part)] = can_end and isinstance(part, dict) and with_children(part, prune)
            return pruned[id(part)]

        definitions = {name: prune(part) for name, part in self._document.definitions.items()}
        return PlainSchema(prune(self._document.root), definitions)

    def longest_forced(self) -> float:
        """Gives about the most characters in a row over which a model may have no choice."""
        parts = list(self._document.parts())
        texts = [text for part in parts for text in (*part.get("enum", ()), *part.get("properties", ()))]
        lengths = [*map(self._shortest, parts), *(len(json.dumps(text)) for text in texts)]
        lengths += [
            shortest_match(pattern) for part in parts for pattern in part.get("patternProperties", ())
        ]
        longest = max((length for length in lengths if length < math.inf), default=0)
        if any(map(combines, parts)):  # one schema may say how often, and another what
            longest *= max(len(part.get("required", ())) or 1 for part in parts)
            for part in parts:
                longest = min(longest * max(part.get("minItems", 1), 1), LONGEST)
        return longest

    def _shortest(self, schema: Part) -> float:
        if not isinstance(schema, dict):
            return math.inf
        lengths = [min(self._shortest_of_kind(schema, kind) for kind in declared_kinds(schema))]
        lengths += map(self._shortest, schema.get("allOf", ()))
        if "$ref" in schema:
            lengths.append(self._known.get(schema["$ref"], math.inf))
        if "enum" in schema:
            lengths.append(min((len(json.dumps(value)) for value in schema["enum"]), default=math.inf))
        for name in schema.keys() & {"anyOf", "oneOf"}:
            lengths.append(min(map(self._shortest, schema[name]), default=math.inf))
        total = sum(lengths)
        return total if total == math.inf else min(total, LONGEST)

    def _shortest_of_kind(self, schema: Schema, kind: str) -> float:
        if kind == "string":
            return max(int(schema.get("minLength", 0)), shortest_match(schema.get("pattern", ""))) + 2
        if kind == "array":
            count, first = int(schema.get("minItems", 0)), schema.get("prefixItems", [])
            rest = max(count - len(first), 0)
            others = rest and rest * self._shortest(schema.get("items", {}))
            return sum(map(self._shortest, first[:count])) + others + PUNCTUATION * count + 2
        if kind == "object":
            listed = schema.get("properties", {})
            other = {} if "patternProperties" in schema else schema.get("additionalProperties", {})
            names = set(schema.get("required", ()))
            rest = len(names - listed.keys())
            values = sum(self._shortest(listed[name]) for name in names & listed.keys())
            others = rest and rest * self._shortest(other)
            return values + others + sum(len(name) + PUNCTUATION for name in names) + 2
        return 1


def shortest_match(pattern: str) -> int:
    """It errs upwards, since it adds up alternatives."""
    totals, last = [0], 0  # for each open group, and for the piece that a count would repeat
    for piece in PATTERN_PIECE.finditer(pattern):
        if piece[0] == "(":
            totals.append(0)
            continue
        if piece[1]:
            repeated = min(last * max(int(piece[1][:13]), 1), LONGEST)
            totals[-1] += repeated - last
            last = repeated
        else:
            last = totals.pop() if piece[0] == ")" and len(totals) > 1 else 1
            totals[-1] += last
    return sum(totals)
