"""This decides how much of each schema of a request is enforced.

A strict schema is enforced whole, or refused. Any other loses what cannot be enforced, with a notice.
"""

from collections.abc import Callable

from draftlight_backend.structure import BadSchema
from draftlight_models.text.lark import NoGrammar, Rules
from draftlight_models.text.message import Schema
from draftlight_models.text.schemas.combining import cannot_overlap, turn_into_any_of
from draftlight_models.text.schemas.enforceable import WELL_FORMED, enforceable
from draftlight_models.text.schemas.lengths import Lengths, shortest_match
from draftlight_models.text.schemas.reading import PlainSchema

SHAPE = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "prefixItems",
    "$ref",
    "anyOf",
    "oneOf",
}
# If a grammar still does not compile, the schemas that are not strict lose these keywords too, in turn.
LOOSENINGS = ((), tuple(WELL_FORMED.keys() - SHAPE - {"enum"}), tuple(WELL_FORMED.keys() - {"type"}))
MOST_PROBED, LONGEST_PROBED = 200, 2000  # grammars for one string or number, and characters of each
MOST_PARTS = 50_000  # as in llguidance; a part counts again for each reference that leads into it
MOST_NAMED = 20  # keywords in one message


class Enforcer:
    def __init__(self, can_follow: Callable[[str], bool], without: tuple[str, ...]) -> None:
        self.notices: list[str] = []
        self.has_loose_schema = False
        self.longest_forced = 0.0  # characters
        self._can_follow = can_follow
        self._without = without
        self._probed: set[str] = set()  # grammars

    def document(self, schema: Schema, owner: str, is_strict: bool, is_needed: bool = True) -> PlainSchema:
        """`owner` names the schema. One that is not needed is that of a tool which need not be called."""
        self.has_loose_schema |= not is_strict
        document, left_out = enforceable(schema, self._compiles, () if is_strict else self._without)
        for count, part in enumerate(document.parts()):
            if count == MOST_PARTS:
                raise NoGrammar(f"it has more than the limit of {MOST_PARTS:,} parts.")
            if "oneOf" in part and not cannot_overlap(document, part):
                if is_strict:
                    continue  # llguidance may yet prove it, and names the keyword if not
                left_out.append('"oneOf"')
            turn_into_any_of(part)
        lengths = Lengths(document)
        document = lengths.without_dead_ends()
        if document.root is False:
            if is_strict or is_needed:
                raise BadSchema(
                    f"{owner} cannot be enforced: no value that follows it can end. "
                    'A required part holds itself through "$ref", or is false or {"not": {}}.'
                )
            document, left_out = PlainSchema({}, {}), [*left_out, '"required"']
        if named := ", ".join(list(dict.fromkeys(left_out))[:MOST_NAMED]):
            if is_strict:
                raise BadSchema(f"{owner} cannot be enforced, because of its {named}.")
            self.notices.append(f"{owner} is enforced without its {named}, which the client must check.")
        self.longest_forced = max(self.longest_forced, lengths.longest_forced())
        return document

    def _compiles(self, schema: Schema) -> bool:
        """What is too long or too many to probe is judged with the whole grammar, under a cap on memory."""
        rules = Rules()
        grammar = rules.grammar(rules.json(schema))
        if len(grammar) < LONGEST_PROBED and len(self._probed) < MOST_PROBED:
            self._probed.add(grammar)
        return grammar not in self._probed or self._can_follow(grammar)

    def note_pattern(self, pattern: str) -> None:
        self.longest_forced = max(self.longest_forced, shortest_match(pattern))
