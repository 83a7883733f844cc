"""What a schema's grammar allows, byte by byte, against the package jsonschema."""

import itertools
import json
import random
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from draftlight.api.call_reader import CallReader
from draftlight_backend.reply.structuring import Structurer
from draftlight_backend.requests import MAX_K, Request, Sampling
from draftlight_backend.structure import BadSchema, Structure
from draftlight_models.text.message import Tool
from draftlight_models.text.tool_support import TAGGED_FORMATS
from tests.support import hard_schemas as hard
from tests.support.schemas import FLAG, TEXT, WHOLE, among, between, listed, matching, or_null, record

GEMMA, XML, JSON = TAGGED_FORMATS
END = 256


class Bytes:
    """It is both a tokenizer with a token for each byte, and a template that has only a format of calls."""

    reasoning_tags, knows_tools = None, True

    def __init__(self, call_format):
        self.call_format, self.controls = call_format, {}

    def token_bytes(self, token):
        return bytes([token])

    def encode(self, parts):
        return list("".join(parts).encode())


STRUCTURERS = {
    each: Structurer(Bytes(each), Bytes(each), END + 1, frozenset([END])) for each in TAGGED_FORMATS
}


class Grammar:
    def __init__(self, structure, calls=JSON):
        self.structure, self.calls = structure, calls
        asked = Request((), Sampling(), structure=structure)
        self.constraint, self.notices = STRUCTURERS[calls].constraint(asked, "", None)

    def allows(self, text):
        path = (*text.encode(), END)
        masks = (self.constraint.allowed(path[:place]) for place in range(len(path)))
        return all(mask[token] for mask, token in zip(masks, path, strict=True))

    def takes(self, value):
        return self.allows(self.call(value) if self.structure.tools else json.dumps(value))

    def call(self, arguments):
        if self.calls is JSON:
            return f'<tool_call>\n{{"name": "f", "arguments": {json.dumps(arguments)}}}\n</tool_call>'
        if self.calls is GEMMA:
            return f"<|tool_call>call:f{in_gemma(arguments)}<tool_call|>"
        bare = {
            key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()
        }
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in bare.items())
        return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"

    def read(self, text):
        if not self.structure.tools:
            return json.loads(text)
        read = []
        for pieces in ([text], text):  # whole, and as it grows
            reader = CallReader(self.calls, self.structure)
            parts = [part for piece in pieces for part in reader.push(piece)] + reader.finish()
            read.append(json.loads("".join(part.arguments for part in parts)))
        assert read[0] == read[1]
        return read[0]

    def sample(self, chance):
        """Gives a random text that the grammar allows, or None if it grows too long."""
        path = ()
        while len(path) < 250:
            allowed = self.constraint.allowed(path).nonzero()[0].tolist()
            closing = [token for token in allowed if token in (*b'"}],', END)]
            token = chance.choice(closing if closing and chance.random() < 0.5 else allowed)
            if token == END:
                return bytes(path).decode()
            path += (token,)
        return None


def in_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{in_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(in_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def for_tool(parameters, calls=JSON, strict=False):
    return Grammar(
        Structure(tools=(Tool("f", "", parameters, strict),), must_call=True, parallel_calls=False), calls
    )


def each_format(test):
    return pytest.mark.parametrize("calls", TAGGED_FORMATS, ids=["gemma", "xml", "json"])(test)


def orders(value):
    return [dict(items) for items in itertools.permutations(value.items())]


LINES = record(["end_line", "start_line"], end_line=WHOLE, path=TEXT, start_line=WHOLE, raw=FLAG)
READ = {"path": "a", "start_line": 10, "end_line": 20, "raw": True}
OPEN_LINES = {"type": "object", "properties": LINES["properties"]}


@each_format
def test_the_keys_of_a_tool_that_is_not_strict_come_in_any_order_but_once(calls):
    grammar = for_tool(LINES, calls)
    assert all(grammar.takes(each) and grammar.read(grammar.call(each)) == READ for each in orders(READ))
    assert grammar.takes({"raw": True, "path": "a"}) and not grammar.notices
    assert not grammar.takes({"path": "a", "start_line": 1}) and not grammar.takes(READ | {"other": 1})
    assert not grammar.allows(grammar.call(READ).replace("start_line", "end_line"))
    assert sum(map(for_tool(LINES, calls, strict=True).takes, orders(READ))) == 1


@each_format
@pytest.mark.parametrize(
    "parameters",
    [
        LINES | {"additionalProperties": True},
        OPEN_LINES | {"minProperties": 1, "maxProperties": 4},
        OPEN_LINES | {"anyOf": [{"required": ["path"]}, {"required": ["end_line"]}]},
        {"allOf": [OPEN_LINES, {"required": ["path"]}]},
        {"type": "object", "$ref": "#/definitions/lines", "definitions": {"lines": LINES}},
        {"properties": hard.wide(70)["properties"] | LINES["properties"]},
    ],
    ids=range(6),
)
def test_any_order_holds_however_the_object_is_described(calls, parameters):
    grammar = for_tool(parameters, calls)
    is_json = calls is XML and "anyOf" in parameters
    texts = [
        f"<tool_call>\n<function=f>\n{json.dumps(each)}\n</function>\n</tool_call>"
        if is_json
        else grammar.call(each)
        for each in orders(READ)[::5]
    ]
    assert all(map(grammar.allows, texts)) and not grammar.notices


def test_a_notice_tells_of_an_order_that_must_stay():
    grammar = for_tool(LINES | {"patternProperties": {"^x-": TEXT}})
    assert grammar.takes({"path": "a", "raw": True, "x-a": ""}) and "listed order" in grammar.notices[0]


@each_format
def test_any_order_holds_within_lists_and_unions(calls):
    grammar = for_tool(record(edits=listed(or_null(LINES))), calls)
    assert all(grammar.takes({"edits": [None, each]}) for each in orders(READ)[::5])


def test_an_answers_required_keys_keep_their_order_and_its_optional_ones_may_come_anywhere():
    grammar = Grammar(Structure(LINES, strict=False))
    for each in orders(READ):
        assert grammar.takes(each) == (list(each).index("path") < list(each).index("raw"))


@pytest.mark.parametrize(("count", "strict"), [(501, True), (5000, False)])
def test_a_wide_object_of_optional_properties(count, strict):
    grammar = Grammar(Structure(hard.wide(count), strict=strict))
    assert grammar.takes({"p7": "", "p500": ""}) and not grammar.notices
    assert grammar.takes({"p500": "", "p7": ""}) != strict


def test_more_required_keys_than_a_rule_has_bits():
    schema = hard.wide(70, lambda n: {"const": 1}, required=True)
    schema["properties"]["extra"] = FLAG
    whole = dict.fromkeys(schema["required"], 1)
    grammar = for_tool(schema)
    assert grammar.takes({"extra": True} | whole) and not grammar.takes(dict(list(whole.items())[:-1]))


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    barks: bool = True


class Pets(pydantic.BaseModel):
    tags: set[int]
    counts: dict[Literal["a", "b"], int]
    token: pydantic.SecretStr = pydantic.Field(max_length=3)
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)


def test_a_pydantic_model_loses_only_what_cannot_be_enforced():
    grammar = for_tool(Pets.model_json_schema())
    good = {"tags": [1], "counts": {"a": 1}, "token": "abc", "pet": {"barks": False, "kind": "dog"}}
    assert grammar.takes(good)
    for bad in ({"tags": ["1"]}, {"token": "abcd"}, {"pet": {"kind": "cat", "barks": True}}):
        assert not grammar.takes(good | bad)
    left_out = '"uniqueItems", "propertyNames", "format": "password"'
    assert grammar.notices == (
        f"The schema of the tool 'f' is enforced without its {left_out}, which the client must check.",
    )


@pytest.mark.parametrize(
    ("schema", "keyword", "good", "bad"),
    [
        (matching(ZOD_EMAIL) | {"format": "email"}, "pattern", "a@b.org", "a"),
        (matching(r"^((\w{1,50} ?){1,50},?){1,50}\b"), "pattern", "a", 1),
        ({"type": "dict", "properties": {"a": WHOLE}}, "type", {"a": 1}, {"a": "1"}),
        (TEXT | {"enum": [1, 2]}, "type", 1, 3),
        (TEXT | {"enum": []}, "enum", "a", 1),
        (TEXT | {"required": True}, "required", "a", 1),
        (between(5, 1), "maximum", 5, 4),
        (between(0, 9, "number") | {"multipleOf": 0.07}, "multipleOf", 0.14, 10),
        (listed({"$ref": "https://example.org/other.json"}), r"\$ref", [1], 1),
        ({"oneOf": [WHOLE, between(1, 5, "number")]}, "oneOf", 1.5, "a"),
        ({"properties": {"a": WHOLE}, "if": {}, "then": {"required": ["b"]}}, "then", {"b": 1}, {"a": "1"}),
        ({"type": "object", "patternProperties": {"a": WHOLE, "b": TEXT}}, "patternPropert", {"a": 1}, 1),
    ],
    ids=range(12),
)
def test_what_cannot_be_enforced_is_refused_if_strict_and_else_noted(schema, keyword, good, bad):
    with pytest.raises(BadSchema, match=keyword):
        for_tool(record(it=schema), strict=True)
    grammar = for_tool(record(it=schema))
    assert grammar.takes({"it": good}) and not grammar.takes({"it": bad})
    assert keyword.lstrip("\\") in grammar.notices[0]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (between(-(2**63), 2**63 - 1), [-(2**63), 0, 2**63 - 1], [-(2**63) - 1, 2**63, 1.5]),
        (or_null(between(0, 2**64 - 1)), [2**64 - 1, None], [-1, 2**64]),
        (WHOLE | {"exclusiveMinimum": 2**60 + 1}, [2**60 + 2, 10**30], [2**60 + 1]),
        (between(-(2**63), 2**63 - 1) | {"multipleOf": 2}, [10**18], [3]),
        (between(-1.7976931348623157e308, 1.7976931348623157e308, "number"), [-1.5, 6e23], ["1"]),
        ({"enum": [1234567890123456789]}, [1234567890123456789], [1234567890123456768]),
        (listed(WHOLE) | {"uniqueItems": False, "maxItems": 2.0}, [[1, 1]], [[1, 1, 1]]),
        (listed(WHOLE, 2, 2**31 - 1), [[1, 1, 1]], [[1]]),
        (listed(WHOLE, 2, 999_999), [[1, 1, 1]], [[1]]),
        (TEXT | {"maxLength": 2**53 - 1, "minLength": 1.0}, ["a"], [""]),
        ({"propertyNames": TEXT, "additionalProperties": WHOLE}, [{"a": 1}], [{"a": "1"}]),
        ({"anyOf": [{"not": {}}, TEXT]}, ["a"], [1]),
        (WHOLE | {"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
        ({"items": [WHOLE, TEXT], "additionalItems": False}, [[1, "a"]], [["a"], [1, "a", 1]]),
        (record(a=WHOLE, b={"$ref": "#/properties/a"}), [{"a": 1, "b": 2}], [{"a": 1, "b": "2"}]),
        (listed(listed(hard.to("a")) | {"id": "b"}) | {"$defs": {"a": WHOLE}}, [[[1]]], [[["1"]]]),
        (listed({"$ref": "#it"}) | {"$defs": {"a": WHOLE | {"$anchor": "it"}}}, [[1]], [["1"]]),
        (
            listed({"$ref": "b"}) | {"$id": "https://example.org/a", "$defs": {"b": WHOLE | {"$id": "b"}}},
            [[1]],
            [["1"]],
        ),
        (record(["next"], next={"$ref": "#", "type": "object"}), [{"next": {"next": {}}}], [{"next": 1}]),
        ({"anyOf": [{"const": {"a": 1}}, record(a=TEXT)]}, [{"a": 1}, {"a": "x"}], [{"a": 2}]),
    ],
    ids=range(20),
)
def test_other_spellings_and_a_types_own_bounds_are_enforced_exactly(schema, good, bad):
    grammar = Grammar(Structure(schema))
    assert [grammar.takes(value) for value in good + bad] == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize(
    "schema", [or_null(TEXT | {"maxLength": 5}), {"type": ["string", "null"], "minLength": 5, "maxLength": 5}]
)
@pytest.mark.parametrize("calls", [XML, GEMMA], ids=["xml", "gemma"])
def test_a_string_with_a_length_is_written_in_the_familys_own_way(calls, schema):
    grammar = for_tool(record(["zip"], zip=schema), calls)
    for value in ("20095", '"abc"', None):
        assert grammar.takes({"zip": value}) and grammar.read(grammar.call({"zip": value})) == {"zip": value}
    assert not grammar.takes({"zip": "200951"})


@pytest.mark.parametrize("strict", [True, False])
def test_a_schema_that_cannot_end_is_refused_and_a_part_that_cannot_is_never_begun(strict):
    for schema in (hard.NODE, listed({"$ref": "#"}, 1), {"allOf": [{"$ref": "#"}]}):
        with pytest.raises(BadSchema, match="no value that follows it can end"):
            Grammar(Structure(schema, strict=strict))
    grammar = Grammar(
        Structure(record(["a"], a=hard.to("node")) | {"$defs": hard.NODE["$defs"]}, strict=strict)
    )
    assert grammar.takes({}) and grammar.constraint.allowed(tuple(b'{"')) is None


def test_no_more_is_forced_than_a_draft_can_hold():
    assert len(Grammar(Structure({"const": "a" * 5000})).constraint.forced(())) == MAX_K
    grammar = Grammar(Structure(matching("^((a{100}){100}){100}$")))
    assert not grammar.constraint.forced(()) and grammar.constraint.allowed(tuple(b'"aa')).sum() == 1


def test_a_schema_that_takes_too_much_memory_is_refused_if_strict_and_else_loosened():
    schema = listed(matching(r"\p{L}" * 40_000))
    with pytest.raises(BadSchema, match="40 MB"):
        Grammar(Structure(schema))
    grammar = Grammar(Structure(schema, strict=False))
    assert grammar.takes(["a"]) and not grammar.takes([1]) and '"pattern"' in grammar.notices[0]


def random_schema(chance, depth):
    def inner():
        return random_schema(chance, depth - 1)

    def some_object():
        names = chance.sample("abc", chance.randint(1, 3))
        more = [{}, {}, {"additionalProperties": False}, {"additionalProperties": FLAG}, {"minProperties": 1}]
        required = chance.sample(names, chance.randint(0, len(names)))
        return {
            "type": "object",
            "properties": {n: inner() for n in names},
            "required": required,
        } | chance.choice(more)

    low = chance.randint(-(10**19), 10**19)
    leaves = [
        FLAG,
        among("x", "1"),
        TEXT | {"maxLength": 1},
        between(-3, 12),
        between(low, low + 1234),
        {"const": None},
    ]
    makers = [
        some_object,
        lambda: listed(inner(), chance.randint(0, 1), 2) | chance.choice([{}, {"prefixItems": [inner()]}]),
        lambda: {chance.choice(["anyOf", "oneOf"]): [inner(), inner()]},
        lambda: {"allOf": [some_object(), some_object()]},
        lambda: some_object() | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        lambda: or_null({"$ref": "#"}),
    ]
    return chance.choice(makers)() if depth else chance.choice(leaves)


@each_format
def test_whatever_a_random_schemas_grammar_allows_is_valid(calls, seeds=range(8)):
    checked = 0
    for seed in seeds:
        chance = random.Random(seed)
        schema = record(["b"], a=random_schema(chance, 1 + seed % 2), b=random_schema(chance, seed % 2))
        try:
            grammar = for_tool(schema, calls, strict=seed % 3 == 0)
        except BadSchema:
            continue
        for text in filter(
            None, (grammar.sample(chance) for _ in range(4 * ("without" not in str(grammar.notices))))
        ):
            jsonschema.validate(grammar.read(text), schema)
            checked += 1
    assert checked > len(seeds)
