"""This writes the grammar that a reply must follow: any reasoning, then JSON or tool calls."""

import json
from collections.abc import Sequence
from typing import Literal

from draftlight_backend.structure import Structure
from draftlight_models.text.calls.interface import CallFormat
from draftlight_models.text.lark import ANY_TEXT, NOTHING, Rules, literal, one_of
from draftlight_models.text.markers import ReasoningTags
from draftlight_models.text.message import Schema, Tool

# Whether the prompt has opened the reasoning, the model may open it, or there will be none.
Reasoning = Literal["open", "possible", "none"]
SPACE = r"/[ \t\r\n]*/"


def reply_grammar(
    structure: Structure, calls: CallFormat, tags: ReasoningTags | None, reasoning: Reasoning, prefix: str
) -> str:
    """`prefix` is the space that some tokenizers put before a text, which the reply may begin with."""
    rules = Rules()
    answers = []
    if structure.schema is not None and not structure.must_call:
        # A model that is denied the line break after its first bracket writes nonsense, unless keys lead it.
        has_keys = '"properties": {"' in json.dumps(structure.schema)
        answers.append(rules.json(structure.schema, on_one_line=has_keys))
    if structure.callable:
        # An opening tag at the very start can only be the reasoning's.
        unless = f" & ~({SPACE} {literal(tags.open)} {ANY_TEXT})" if tags and reasoning == "possible" else ""
        answers.append(_calls(structure, calls, rules, unless))
    answer = one_of(answers)
    start = f"{literal(prefix)}? " if prefix else ""
    if not tags or reasoning == "none":
        return rules.grammar(start + answer)

    opening = "" if reasoning == "open" else f"{start}{literal(tags.open)} "
    thought = rules.shortest(f"{opening}{ANY_TEXT} {literal(tags.close)}")
    thought = f'{thought} ("\\n" | "\\n\\n")?'
    before = thought if reasoning == "open" else one_of([thought, start or NOTHING])
    return rules.grammar(f"{before} {answer}")


def _calls(structure: Structure, calls: CallFormat, rules: Rules, unless: str) -> str:
    is_free = structure.schema is None and not structure.must_call
    tools = structure.callable if structure.must_call else _loosened(structure.callable)
    rest = rules.add(f"{one_of(calls.body_grammar(tool, rules) for tool in tools)} {literal(calls.closer)}")
    # A model may write the separator and mean to go on in words. That must not force another call on it.
    gap = literal(calls.separator)
    more = f" ({gap} {literal(calls.opener)} {rest})* {gap}?" if structure.parallel_calls is not False else ""
    if not is_free:
        return f"{literal(calls.opener)} {rest}{more}"
    text_then_opener = rules.shortest(f"({ANY_TEXT} {literal(calls.opener)}){unless}")
    return f"{text_then_opener} {rest}{more} | {rules.terminal(ANY_TEXT + unless)}?"


def _loosened(tools: Sequence[Tool]) -> list[Tool]:
    """A call that the model chooses to make is held to its schema only if the tool is strict."""
    return [tool if tool.strict else Tool(tool.name, "", _names_only(tool)) for tool in tools]


def _names_only(tool: Tool) -> Schema:
    """Keeps what a call's format needs of a schema, and nothing that might be impossible to enforce."""
    properties = tool.parameters.get("properties")
    if not isinstance(properties, dict) or not properties:
        return {}
    listed = tool.parameters.get("required")
    required = [name for name in properties if isinstance(listed, list) and name in listed]
    return {"properties": {name: _kind_only(part) for name, part in properties.items()}, "required": required}


def _kind_only(schema: object) -> Schema:
    return {"type": "string"} if isinstance(schema, dict) and schema.get("type") == "string" else {}
