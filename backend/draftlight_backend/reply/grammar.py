"""This writes the grammar that a reply must follow: any reasoning, then JSON, a pattern or tool calls."""

from typing import Literal, NamedTuple

from draftlight_backend.structure import Structure
from draftlight_models.text.calls.interface import CallFormat
from draftlight_models.text.lark import ANY_TEXT, NO_FORCING, NOTHING, Rules, literal, one_of
from draftlight_models.text.markers import ReasoningTags
from draftlight_models.text.schemas.members import Order
from draftlight_models.text.schemas.values import answer_grammar

from .constraining import lark_pattern
from .enforcing import Enforcer

# Whether the prompt has opened the reasoning, the model may open it, or there will be none.
Reasoning = Literal["open", "possible", "none"]
SPACE = r"/[ \t\r\n]*/"
# llguidance spells out all of a forced text, and tokenises it at each position. Past this, nothing is forced.
LONGEST_FORCED = 16_000
ORDER_NOTICE = "One object's keys must come in their listed order, which its other keywords need."


class Dialect(NamedTuple):
    """This is how one model writes its reply to one prompt."""

    calls: CallFormat
    tags: ReasoningTags | None
    reasoning: Reasoning
    prefix: str  # the space that some tokenizers put before a text, which the reply may begin with
    preamble: int | None = None  # the token that `calls` names so


def reply_grammar(structure: Structure, dialect: Dialect, enforcer: Enforcer) -> str:
    rules = Rules()
    grammar = rules.grammar(_reply(one_of(_answers(structure, dialect, enforcer, rules)), dialect, rules))
    if rules.fixes_order:
        enforcer.notices.append(ORDER_NOTICE)
    return NO_FORCING + grammar if enforcer.longest_forced > LONGEST_FORCED else grammar


def _reply(answer: str, dialect: Dialect, rules: Rules) -> str:
    _, tags, reasoning, prefix, _ = dialect
    start = f"{literal(prefix)}? " if prefix else ""
    if not tags or reasoning == "none":
        return start + answer
    opening = "" if reasoning == "open" else f"{start}{literal(tags.open)} "
    thought = rules.shortest(f"{opening}{ANY_TEXT} {literal(tags.close)}")
    if not tags.headers:
        thought = f'{thought} ("\\n" | "\\n\\n")?'
    before = thought if reasoning == "open" else one_of([thought, start or NOTHING])
    return f"{before} {answer}"


def _answers(structure: Structure, dialect: Dialect, enforcer: Enforcer, rules: Rules) -> list[str]:
    calls, tags, reasoning, _, preamble = dialect
    opener = f"({' | '.join(map(literal, calls.openers))})"
    header = f"{literal(tags.headers[0])} " if tags and tags.headers and reasoning != "none" else ""
    # An opening tag at the very start can only be the reasoning's.
    unless = [f"{SPACE} {literal(tags.open)} {ANY_TEXT}"] if tags and reasoning == "possible" else []
    after_opener = _calls(structure, calls, enforcer, rules) if structure.callable else None
    before = (f"<[{preamble}]>?" if preamble else "") if calls.starts_reply else opener
    called = [f"{before} {after_opener}"] if after_opener else []
    if structure.must_call:
        return called
    if structure.schema is not None:
        document = enforcer.document(structure.schema, "The schema", structure.strict)
        # The model may not have seen this schema, so the required keys lead it, in the order that was chosen.
        order = Order.LISTED if structure.strict else Order.REQUIRED
        return [header + answer_grammar(document, rules, order), *called]
    if structure.pattern is not None:
        enforcer.note_pattern(structure.pattern)
        return [header + rules.terminal(lark_pattern(structure.pattern), unless), *called]
    if calls.starts_reply:
        heads = [f"{literal(calls.head(tool.name))} {ANY_TEXT}" for tool in structure.tools]
        return [f"{header}{rules.terminal(ANY_TEXT, [*unless, *heads])}?", *called]
    if not after_opener:
        # Without its last character too, or a model that means to call would write all the rest.
        begun_call = f"{ANY_TEXT} ({' | '.join(literal(each[:-1]) for each in calls.openers)}) {ANY_TEXT}"
        return [f"{header}{rules.terminal(ANY_TEXT, [*unless, begun_call])}?"]
    text_then_opener = rules.shortest(rules.terminal(f"({ANY_TEXT} {opener})", unless))
    return [f"{header}{text_then_opener} {after_opener}", f"{header}{rules.terminal(ANY_TEXT, unless)}?"]


def _calls(structure: Structure, calls: CallFormat, enforcer: Enforcer, rules: Rules) -> str:
    """Gives what follows the first call's opener."""
    bodies = []
    for tool in structure.callable:
        owner = f"The schema of the tool {tool.name!r}"
        parameters = enforcer.document(tool.parameters, owner, tool.strict, structure.must_call)
        bodies.append(
            calls.body_grammar(tool.name, parameters, Order.LISTED if tool.strict else Order.ANY, rules)
        )
    return calls.calls_grammar(rules.add(one_of(bodies)), structure.parallel_calls is not False)
