"""Replies under a grammar, from scripted models with real tokenizers."""

import json
from dataclasses import replace

import jsonschema
import pytest

from draftlight.api.call_reader import CallReader
from draftlight.figures import text_of
from draftlight_backend.requests import Speculation, Steering
from draftlight_backend.structure import BadSchema, Structure
from draftlight_models.text.message import Message, Tool, ToolCall
from tests.support.chat_formats import CLOCK, FAMILIES, WEATHER, Puppet, write_family_text
from tests.support.checkpoints import write_sentencepiece_tokenizer
from tests.support.pretend_gpu import pretend_gpu
from tests.support.replies import Reply, always_branching, certain, load, request
from tests.support.schemas import SCHEMAS, TEXT, WHOLE, among, between, listed, matching, or_null, record

PAIR = record(name=TEXT, age=WHOLE)
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT_MESSAGE = "<|end|><|start|>assistant"


@pytest.fixture(scope="module")
def puppets(tmp_path_factory):
    return {name: Puppet(write_family_text(tmp_path_factory.mktemp(name), name)) for name in FAMILIES}


def run(puppet, k=0, drafter="auto", prompt="Hi", limit=400, temperature=0, seed=None, **fields):
    asked = replace(request(prompt, limit, temperature=temperature, seed=seed), **fields)
    return Reply(list(puppet.engine.reply(asked, Steering(Speculation(k, drafter, "exact")))))


def parts(result):
    return text_of(result.tokens, reasoning=True), text_of(result.tokens)


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_random_model_follows_the_schema_and_writes_the_same_under_any_k(puppets, name):
    puppet, schema = puppets["smollm2"], SCHEMAS[name][1]
    for seed in range(20):  # until a reply ends within the limit
        puppet.babbles(seed)
        plain = run(puppet, limit=250, structure=Structure(schema))
        if plain.reason == "stop":
            break
    jsonschema.validate(json.loads(plain.text), schema)
    for k, drafter in [(5, "model"), (3, "lookup")]:
        assert run(puppet, k, drafter, limit=250, structure=Structure(schema)).ids == plain.ids


def test_forced_tokens_take_no_pass_of_either_model(puppets):
    puppet = puppets["smollm2"]
    text = '{"a long key of many tokens": 7}'
    puppet.says(text)
    structure = Structure(record(**{"a long key of many tokens": {"enum": [7, 8]}}))
    plain, copied = (run(puppet, k, "lookup", structure=structure) for k in (0, 1))
    assert (plain.text, plain.stats.drafted, copied.text) == (text, 0, text)
    assert copied.stats.rounds <= 3 and plain.stats.rounds >= 15

    steps = []
    model = puppet.model
    puppet.model = lambda written: steps.append(1) or model(written)
    drafted = run(puppet, 16, "model", structure=Structure({"const": "no choice is left at all"}))
    assert drafted.text == '"no choice is left at all"' and drafted.stats.accepted > 10
    assert len(steps) == len(drafted.ids) + 1  # the target's rows alone


@pytest.mark.parametrize("k", [0, 4])
@pytest.mark.parametrize(
    ("name", "opening", "closing"),
    [
        ("smollm3", "<think>\n", "\n</think>\n\n"),
        ("qwen3.5", "", "\n</think>\n\n"),
        ("gemma4", "<|channel>thought\n", "<channel|>"),
        ("gpt-oss", ANALYSIS, NEXT_MESSAGE + FINAL),
    ],
)
def test_reasoning_is_free_and_can_be_stopped_and_continued_anywhere(puppets, name, opening, closing, k):
    puppet = puppets[name]
    thought, answer = "No {JSON} here, é <tool_call>", '{"name": "Al", "age": 3}'
    puppet.says(opening + thought + closing + answer)
    whole = run(puppet, k, thinking=True, structure=Structure(PAIR))
    assert (*parts(whole), whole.reason) == (thought, answer, "stop")

    script = puppet.model
    for cut in range(1, len(whole.ids), 7) if k else [*range(1, 9), *range(9, len(whole.ids), 3)]:
        puppet.model = script
        first = run(puppet, k, limit=cut, thinking=True)
        puppet.model = lambda written, ids=first.ids: script([*ids, *written])
        rest = run(puppet, k, thinking=True, continues=tuple(first.ids), structure=Structure(PAIR))
        assert (parts(first)[0] + parts(rest)[0]).rstrip("\n") == thought
        assert parts(first)[1] + parts(rest)[1] == answer


def test_a_model_may_skip_its_reasoning_but_not_end_in_it_nor_reason_when_told_not_to(puppets):
    puppet = puppets["smollm3"]
    structure = Structure({"const": 1})
    puppet.says("1")
    assert parts(run(puppet, structure=structure)) == ("", "1")
    puppet.says("<think>hm")
    assert run(puppet, limit=20, structure=structure).reason == "length"
    told = [Message("system", "/no_think"), Message("user", "Hi")]
    assert parts(run(puppet, prompt=told, thinking=True, structure=structure)) == ("", "1")


def test_a_tokenizer_that_puts_a_space_first(tmp_path):
    puppet = Puppet(write_sentencepiece_tokenizer(tmp_path))
    puppet.babbles(0)
    schema = record(**{"the quick fox": among("lazy dog", " é  dog")})
    for k in (0, 4):
        jsonschema.validate(json.loads(run(puppet, k, structure=Structure(schema)).text), schema)


AWKWARD = Tool(
    "look.up",
    "",
    {
        "$defs": {
            "node": record(kids={"type": "array", "items": {"$ref": "#/$defs/node"}}, optional=["kids"])
        },
        **record(
            text=or_null(TEXT),
            unit=or_null(among("c", "42")),
            code=matching("^[0-9]{2}$"),
            tree={"$ref": "#/$defs/node"},
            either={"anyOf": [{"type": "integer", "minimum": 10, "maximum": 20}, among("5")]},
            few=listed(among("x"), 1, 2),
            optional=["text", "tree"],
            **{"odd key:": {"type": "boolean"}},
        ),
    },
)
UNPARTED = Tool("counts", "", {"type": "object", "additionalProperties": False, "maxProperties": 0})


OSLO = '{"city": "Oslo"}'
IN_OSLO = ["weather", OSLO]
HARMONY_CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}"
LLAMA_CALL = f'{{"name": "weather", "parameters": {OSLO}}}'
LISTED_CALL = f'{{"name": "weather", "arguments": {OSLO}}}'


@pytest.mark.parametrize(
    ("name", "written", "thought", "expected"),
    [
        ("gpt-oss", f"{ANALYSIS}Hm{NEXT_MESSAGE}{HARMONY_CALL}", "Hm", IN_OSLO),
        ("gpt-oss", HARMONY_CALL, "", IN_OSLO),
        ("gpt-oss", f"{ANALYSIS}Hm{NEXT_MESSAGE}{FINAL}Sunny", "Hm", ["Sunny"]),
        ("gpt-oss", f"{FINAL}Sunny", "", ["Sunny"]),
        ("llama3", LLAMA_CALL, "", IN_OSLO),
        ("llama3", f"<|python_tag|>{LLAMA_CALL}", "", IN_OSLO),
        ("llama3", f"Write {LLAMA_CALL}", "", [f"Write {LLAMA_CALL}"]),
        ("llama3", '{"name": "Al", "age": 3}', "", ['{"name": "Al", "age": 3}']),
        (
            "mistral-nemo",
            f'[TOOL_CALLS][{LISTED_CALL[:-1]}, "id": "a1b2c3d4e"}}, {LISTED_CALL}]',
            "",
            IN_OSLO * 2,
        ),
        ("mistral-nemo", f"So[TOOL_CALLS] [{LISTED_CALL}]", "", ["So", *IN_OSLO]),
        (
            "mistral-small",
            f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{OSLO}[TOOL_CALLS]weather[ARGS]{OSLO}",
            "",
            IN_OSLO * 2,
        ),
        ("mistral-small", "A [list]", "", ["A [list]"]),
        ("granite", f"<|tool_call|>[{LISTED_CALL}]", "", IN_OSLO),
    ],
    ids=range(13),
)
def test_a_family_may_answer_or_call_in_its_own_way(puppets, name, written, thought, expected):
    puppet = puppets[name]
    puppet.says(written)
    structure = Structure(None, (WEATHER, CLOCK))
    result = run(puppet, 3, structure=structure)
    assert (result.ids, parts(result)[0], result.reason) == (
        puppet.template.raw_ids(written),
        thought,
        "stop",
    )
    reader = CallReader(puppet.template.call_format, structure)
    read = [part for token in result.tokens if not token.reasoning for part in reader.push(token.text)]
    read += reader.finish()
    text = "".join(part for part in read if isinstance(part, str))
    assert [text] * bool(text) + [
        part.name or part.arguments for part in read if not isinstance(part, str)
    ] == expected


@pytest.mark.parametrize(
    "name", ["smollm2", "qwen3", "qwen3.5", "gemma4", "gpt-oss", "llama3", "mistral-nemo", "mistral-small"]
)
def test_a_random_models_required_calls_are_read_as_valid_arguments(puppets, name):
    puppet = puppets[name]
    called = set()
    for seed, tool in enumerate([WEATHER, CLOCK, UNPARTED, *[AWKWARD] * 5]):
        puppet.babbles(seed)
        structure = Structure(None, (WEATHER, CLOCK, AWKWARD, UNPARTED), True, (tool.name,), False)
        result = run(puppet, 3, thinking=False, temperature=1, seed=seed, structure=structure)
        if result.reason == "stop":
            reader = CallReader(puppet.template.call_format, structure)
            head, *pieces = [
                p for t in result.tokens if not t.reasoning for p in reader.push(t.text)
            ] + reader.finish()
            jsonschema.validate(json.loads("".join(piece.arguments for piece in pieces)), tool.parameters)
            called.add(head.name)
    # A random model never spells the tag that ends a bare string.
    assert called == {"clock", "counts", "look.up", *["weather"] * (name != "qwen3.5")}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        (record(a={"not": TEXT}), '"not"'),
        ({"type": "string", "format": "colour"}, "format"),
        (matching("(?=a)b"), "pattern"),
        ({"oneOf": [WHOLE, {"minimum": 2}]}, "oneOf"),
        ({"$ref": "#/nowhere"}, r"\$ref"),
        ({"$ref": "other.json"}, r"\$ref"),
        ({"type": "string", "minLength": 5, "maxLength": 2}, "minLength"),
        ({"x-guidance": {"lenient": True}, "if": TEXT, "then": TEXT}, '"if"'),
        ({"$ref": "#"}, "cannot be enforced"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_keyword(puppets, schema, named):
    with pytest.raises(BadSchema, match=named) as refusal:
        puppets["smollm2"].engine.whole_prompt(replace(request(), structure=Structure(schema)))
    assert "%json" not in str(refusal.value) and "\n" not in str(refusal.value)


def test_a_schema_is_shown_to_the_model_only_if_it_has_descriptions(puppets):
    puppet = puppets["smollm2"]
    puppet.says("1")
    run(puppet, structure=Structure({"const": 1}))
    assert "const" not in puppet.prompt_text()
    run(puppet, structure=Structure({"const": 1, "description": "In metres"}))
    assert puppet.prompt_text().count("In metres") == 1


def test_showing_a_schema_leaves_the_start_of_the_prompt_as_it_was(puppets):
    puppet = puppets["qwen3"]
    puppet.says("1")
    called = Message("assistant", "", (ToolCall("clock", {}, "1"),))
    chat = [Message("user", "When?"), called, Message("tool", "Noon", tool_call_id="1")]
    run(puppet, prompt=chat)
    start = puppet.prompt_text().partition("Noon")[0]
    run(puppet, prompt=chat, structure=Structure({"const": 1}, name="hour", description="From 0 to 23"))
    assert puppet.prompt_text().startswith(start + "Noon") and "hour: From 0 to 23" in puppet.prompt_text()


@pytest.mark.parametrize("name", ["qwen3", "gemma4"])
def test_the_widest_and_longest_schemas_within_the_limits_compile(puppets, name):
    wide = record(**{f"p{n}": TEXT for n in range(5000)})
    chain = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(5000)} | {"d5000": TEXT}
    for schema in (wide, {"$defs": chain, **record(a={"$ref": "#/$defs/d0"})}):
        constrained = replace(
            request(), raw_prompt=(1,), structure=Structure(None, (Tool("f", "", schema),), True)
        )
        assert puppets[name].engine.whole_prompt(constrained) == (1,)


def test_without_keys_the_layout_is_the_models_own_but_white_space_is_bounded(puppets):
    puppet, text = puppets["smollm2"], '{\n  "a": [\n    1, 2\n  ]\n}'
    puppet.says(text)
    assert run(puppet, structure=Structure({"type": "object"})).text == text
    puppet.says("{" + "\n" * 80)
    assert "\n\n" not in run(puppet, limit=60, structure=Structure({"type": "object"})).text


@pytest.mark.parametrize("on_gpu", [False, True])
def test_real_networks_write_the_same_under_any_drafting(pair, monkeypatch, on_gpu):
    """Forced tokens make a tree even of a fixed k, and a GPU's graphs must see each round's own masks."""
    if on_gpu:
        pretend_gpu(monkeypatch)
    engine = load(*pair)
    assert ("CUDA graphs" in engine.info.path) == on_gpu
    always_branching(monkeypatch, 3, most_nodes=4)
    structure = Structure(listed(record(the_lazy_dog=among("fox", "north"), n=between(1, 500)), 2, 2))
    asked = replace(request("the fox", temperature=0.8, seed=1), structure=structure, logit_bias=((20, 2.0),))
    plain, *drafted = (
        Reply(list(engine.reply(asked, Steering(Speculation(k, drafter, "coupled")))))
        for k, drafter in [(0, "auto"), (4, "model"), (2, "lookup"), ("auto", "auto")]
    )
    jsonschema.validate(json.loads(plain.text), structure.schema)
    assert all(each.ids == plain.ids and each.stats.accepted > 12 for each in drafted)


OPEN = {"type": "object", "properties": {"a": WHOLE}, "required": ["a"]}
WITH_B = {"properties": {"b": WHOLE}, "required": ["b"]}


@pytest.mark.parametrize(
    ("schema", "has_b"),
    [
        (OPEN, False),
        ({"$defs": {"open": OPEN}, "anyOf": [{"$ref": "#/$defs/open"}]}, False),
        (OPEN | {"additionalProperties": True}, True),
        (OPEN | {"required": ["a", "b"]}, True),
        ({"allOf": [OPEN, WITH_B]}, True),
        ({"$defs": {"open": OPEN}, "$ref": "#/$defs/open", **WITH_B}, True),
    ],
    ids=range(6),
)
def test_an_object_gets_unlisted_properties_only_if_the_schema_wants_them(puppets, schema, has_b):
    puppet = puppets["smollm2"]
    puppet.says('{"a": 1, "b": 2}')
    script, (brace,) = puppet.model, puppet.tokenizer.encode(["}"])
    puppet.model = lambda written: script(written) + certain(brace, puppet.size) / 2
    written = json.loads(run(puppet, structure=Structure(schema)).text)
    assert written == {"a": 1} | ({"b": 2} if has_b else {})
