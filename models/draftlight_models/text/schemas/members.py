"""This writes the rules for an object's members. A rule's parameter remembers which have been written."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from ..lark import Rules

BITS = 64  # of a parameter
COUNTER = 14  # bits that count the required members of an object which is too wide for a bit each


class Order(Enum):
    LISTED = "each key in its listed place"
    REQUIRED = "the required keys as listed, and optional ones anywhere"
    ANY = "any key anywhere"


class Member(NamedTuple):
    grammar: str  # of the key and the value
    is_required: bool


class Choice(NamedTuple):
    grammar: str
    condition: str  # on the parameter
    update: str  # of the parameter


def members_grammar(
    rules: Rules,
    members: Sequence[Member],
    order: Order,
    separator: str,
    closer: str,
    other: str | None = None,
    counts: tuple[int, int] = (0, BITS),
) -> str:
    """It ends with the closer. `other` is for members that are not listed.

    `counts` are the fewest and the most members, and need an order other than the listed one.
    """
    is_fixed = all(member.is_required for member in members) and (order is not Order.ANY or len(members) < 2)
    if is_fixed and not other:
        return f"{f' {separator} '.join(member.grammar for member in members)} {closer}"
    choices, is_whole, is_full = _listed(members) if order is Order.LISTED else _unordered(members, order)
    if other:
        choices.append(Choice(other, is_whole if order is Order.LISTED else "true", "_"))
        is_full = "not(true)"
    if counts != (0, BITS):
        is_whole = f"and({is_whole}, bit_count_ge(_, {counts[0]}))"
        is_full = f"or({is_full}, bit_count_ge(_, {counts[1]}))"
    member, rest = rules.reserve(), rules.reserve()
    rules.define(
        f"{member}::_", " | ".join(f"{c.grammar} {rest}::{c.update} %if {c.condition}" for c in choices)
    )
    rules.define(f"{rest}::_", f"{closer} %if {is_whole} | {separator} {member}::_ %if not({is_full})")
    may_be_empty = not counts[0] and not any(each.is_required for each in members)
    return rules.add(f"{member}::0" + (f" | {closer}" if may_be_empty else ""))


def _listed(members: Sequence[Member]) -> tuple[list[Choice], str, str]:
    """The parameter is the first place that may still be written."""
    choices = []
    earliest = 0  # the place after the last required member so far
    for place, member in enumerate(members):
        choices.append(Choice(member.grammar, f"and(ge(_, {earliest}), le(_, {place}))", str(place + 1)))
        earliest = place + 1 if member.is_required else earliest
    return choices, f"ge(_, {earliest})", f"ge(_, {len(members)})"


def _unordered(members: Sequence[Member], order: Order) -> tuple[list[Choice], str, str]:
    """Each member has a bit, the required ones first. Nothing stops one without a bit from coming twice."""
    required = [member.grammar for member in members if member.is_required]
    optional = [member.grammar for member in members if not member.is_required]
    choices = []
    if len(required) > BITS:
        used, field = COUNTER, f"[0:{COUNTER}]"
        choices = [Choice(each, f"eq({field}, {n})", f"incr({field})") for n, each in enumerate(required)]
        is_whole = f"eq({field}, {len(required)})"
    else:
        used = len(required)
        for bit, each in enumerate(required):
            is_due = f"bit_set({bit - 1})" if bit and order is Order.REQUIRED else "true"
            choices.append(Choice(each, f"and(bit_clear({bit}), {is_due})", f"set_bit({bit})"))
        is_whole = f"is_ones([0:{used}])" if used else "true"
    for bit, each in enumerate(optional, used):
        choices.append(
            Choice(each, *((f"bit_clear({bit})", f"set_bit({bit})") if bit < BITS else ("true", "_")))
        )
    if not optional or used + len(optional) > BITS:
        return choices, is_whole, "not(true)" if optional else is_whole
    return choices, is_whole, f"and({is_whole}, is_ones([{used}:{used + len(optional)}]))"
