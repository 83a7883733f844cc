"""Tools and structured output through the official client, with a scripted model of each family."""

import json

import openai
import pydantic
import pytest

from tests.support.chat_formats import CLOCK, FAMILIES, WEATHER, Puppet, write_family_text
from tests.support.hard_schemas import NODE
from tests.support.serving import serving

ASK = [{"role": "user", "content": "Rain?"}]
TOOLS = [WEATHER.declaration(), CLOCK.declaration()]
OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'
CALLS = dict.fromkeys(FAMILIES, OSLO) | {
    "qwen3.5": "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "gemma4": '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
}
ARGUMENTS = '{"city": "Oslo", "days": 2}'
LISTED = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
CALLS |= {
    "gpt-oss": f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
    "llama3": f'{{"name": "weather", "parameters": {ARGUMENTS}}}',
    "mistral-nemo": f"[TOOL_CALLS][{LISTED}]",
    "mistral-small": f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
    "granite": f"<|tool_call|>[{LISTED}]",
}
ONE_CALL_A_TURN = ("gpt-oss", "llama3")
THOUGHTS = dict.fromkeys(("smollm3", "qwen3"), "<think>\nHm\n</think>\n\n")
THOUGHTS |= {"qwen3.5": "Hm\n</think>\n\n", "gemma4": "<|channel>thought\nHm<channel|>"}
THOUGHTS["gpt-oss"] = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    puppets = {name: Puppet(write_family_text(tmp_path_factory.mktemp(name), name)) for name in FAMILIES}
    with serving(lambda report: puppets["qwen3"].engine) as app:
        app.worker.wait_until_loaded()
        app.chat = openai.OpenAI(base_url=f"{app.address}/v1", api_key="none", max_retries=0).chat.completions

        def use(name, says):
            app.tap.engine, app.tap.whole_prompt = puppets[name].engine, puppets[name].engine.whole_prompt
            puppets[name].says(says)
            ask(app, max_tokens=1)  # after which the worker's status is this engine's
            app.worker.slot.settle()
            return puppets[name]

        app.use = use
        yield app


def ask(app, messages=ASK, stream=False, **options):
    options = {"model": "default", "messages": messages, "temperature": 0, "max_tokens": 300, **options}
    if not stream:
        return app.chat.create(**options).choices[0]
    with app.chat.stream(**options) as events:
        return events.get_final_completion().choices[0]


def calls_in(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls or []]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tool_loop_in_each_familys_format(app, name):
    call = ("weather", {"city": "Oslo", "days": 2})
    between = "\n" if CALLS[name].endswith("</tool_call>") else ""
    count = 1 if name in ONE_CALL_A_TURN else 2
    written = between.join([CALLS[name]] * count)
    if LISTED in CALLS[name] and CALLS[name].endswith("]"):
        written = CALLS[name].replace(LISTED, f"{LISTED}, {LISTED}")
    puppet = app.use(name, THOUGHTS.get(name, "") + written)
    for choice in ("auto", "required"):
        for stream in (False, True):
            first = ask(app, stream=stream, tools=TOOLS, tool_choice=choice, parallel_tool_calls=True)
            assert (calls_in(first), first.finish_reason) == ([call] * count, "tool_calls")
            assert not first.message.content and len({each.id for each in first.message.tool_calls}) == count
            assert getattr(first.message, "reasoning_content", None) == ("Hm" if name in THOUGHTS else None)
    assert calls_in(ask(app, tools=TOOLS, parallel_tool_calls=False)) == [call]
    assert len(calls_in(ask(app, tools=TOOLS, tool_choice="required"))) == (
        count if puppet.template.knows_tools else 1
    )
    puppet.says(THOUGHTS.get(name, "") + CALLS[name] + between)
    assert calls_in(ask(app, tools=TOOLS, tool_choice="required")) == [call]

    puppet.says(THOUGHTS.get(name, "") + "<|channel|>final<|message|>" * (name == "gpt-oss") + "No rain.")
    results = [{"role": "tool", "tool_call_id": c.id, "content": "Sunny"} for c in first.message.tool_calls]
    last = ask(app, [*ASK, first.message.model_dump(), *results], tools=TOOLS, parallel_tool_calls=False)
    assert (last.message.content, last.finish_reason, last.message.tool_calls) == ("No rain.", "stop", None)
    assert (puppet.prompt_text().count("Oslo"), puppet.prompt_text().count("Sunny")) == (count, count)


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowing(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(named, names))}}


def test_the_choice_of_tools_holds_whatever_the_model_wants_and_leaves_the_prompt_alone(app):
    puppet = app.use("qwen3", OSLO)
    assert calls_in(ask(app, tools=TOOLS, tool_choice=allowing("auto", "weather")))[0][0] == "weather"
    prompt = puppet.prompt_text()
    for choice in (named("clock"), allowing("auto", "clock"), allowing("required", "clock")):
        assert calls_in(ask(app, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)) == [
            ("clock", {})
        ]
        assert puppet.prompt_text() == prompt
    plain = ask(app, tools=TOOLS, tool_choice="none").message
    assert "<tool_call" not in plain.content and not plain.tool_calls
    assert puppet.prompt_text() == prompt.replace(
        "Rain?", "Rain?\n\nAnswer in words, without calling a tool."
    )
    puppet.says("<think>A <tool_call>?</think>No <b>rain</b>.")
    for choice in ("none", allowing("auto", "clock")):
        assert ask(app, tools=TOOLS, tool_choice=choice).message.content == "No <b>rain</b>."


def test_a_tool_that_is_not_strict_is_called_whatever_its_keywords(app):
    app.use("qwen3", "")
    loose = tool(type="dict", properties={}, propertyNames={"maxLength": 1})
    assert calls_in(ask(app, tools=[loose], tool_choice=named("f"), reasoning_effort="none")) == [("f", {})]


def test_a_format_that_is_not_strict_is_noted_and_its_description_is_shown(app):
    puppet = app.use("qwen3", "[1, 1]")
    unique = schema({"type": "array", "uniqueItems": True}, strict=False, description="Lucky numbers")
    reply = app.chat.create(model="default", messages=ASK, temperature=0, **unique)
    assert reply.choices[0].message.content == "[1, 1]" and "x: Lucky numbers" in puppet.prompt_text()
    assert '"uniqueItems"' in reply.speculation["notices"][0]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"guided_choice": ["a.b (c)/\\\n"]}, "a.b (c)/\\\n"),
        ({"structured_outputs": {"choice": ["Yes", "No"], "json_object": False, "regex": None}}, "No"),
        ({"guided_regex": "Nop{2}", "guided_decoding_backend": "xgrammar"}, "Nopp"),
        ({"structured_outputs": {"json": '{"const": 5}'}}, "5"),
    ],
    ids=range(4),
)
def test_vllms_fields_hold_the_reply(app, fields, expected):
    app.use("qwen3", "<think>Hm</think>No.")
    assert ask(app, extra_body=fields).message.content == expected


@pytest.mark.parametrize("strict", [False, True])
def test_a_call_that_the_model_chooses_to_make_is_held_to_its_schema(app, strict):
    app.use("qwen3", "<think>Use <tool_call>?</think>Well. " + OSLO.replace("2", "0"))
    held = ask(
        app, tools=[{"type": "function", "function": WEATHER.declaration()["function"] | {"strict": strict}}]
    )
    assert (held.message.reasoning_content, held.message.content) == ("Use <tool_call>?", "Well.")
    assert calls_in(held)[0][1]["days"] in range(1, 10)


def test_parse_gives_an_object_and_tools_may_stand_beside_a_schema(app):
    class Person(pydantic.BaseModel):
        name: str
        age: int | None

    puppet = app.use("qwen3", '{"name": "Al", "age": 3}')
    parsed = app.chat.parse(model="default", messages=ASK, response_format=Person, temperature=0)
    assert parsed.choices[0].message.parsed == Person(name="Al", age=3)
    options = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    assert json.loads(ask(app, **options).message.content) == {"name": "Al", "age": 3}
    puppet.says(OSLO)
    assert calls_in(ask(app, **options)) == [("weather", {"city": "Oslo", "days": 2})]


@pytest.mark.parametrize(
    ("name", "message", "ending", "says", "expected"),
    [
        ("smollm2", {"content": "one, two,"}, "assistant\none, two,", " three", (None, " three")),
        ("qwen3.5", {"content": "one"}, "<think>\n\n</think>\n\none", " two", (None, " two")),
        ("qwen3", {"reasoning_content": "So"}, "assistant\n<think>\nSo", " hm</think>Yes", (" hm", "Yes")),
        ("qwen3", {"content": "<think>So"}, "assistant\n<think>So", " hm</think>Yes", (" hm", "Yes")),
        ("gemma4", {"reasoning_content": "So"}, "<|channel>thought\nSo", " hm<channel|>Yes", (" hm", "Yes")),
        ("gemma4", {"reasoning_content": "So", "content": "Y"}, "So\n<channel|>Y", "es", (None, "es")),
    ],
)
def test_a_final_message_is_continued(app, name, message, ending, says, expected):
    puppet = app.use(name, says)
    chat = [*ASK, {"role": "assistant", **message}]
    reply = ask(app, chat, extra_body={"continue_final_message": True}).message
    assert (getattr(reply, "reasoning_content", None), reply.content) == expected
    assert puppet.prompt_text().endswith(ending)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def schema(value, strict=True, **fields):
    details = {"name": "x", "schema": value, "strict": strict, **fields}
    return {"response_format": {"type": "json_schema", "json_schema": details}}


def tool(name="f", strict=False, **parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def called(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [*ASK, {"role": "assistant", "tool_calls": [call]}]}


@pytest.mark.parametrize(
    ("options", "param", "cause"),
    [
        (schema({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
        (schema(nested(64)), "response_format", "64 levels"),
        (schema({"enum": list(range(60000))}), "response_format", "256,000"),
        (schema({"required": list(map(str, range(5001)))}), "response_format", "5,000 properties"),
        (schema([]), "response_format", "JSON object"),
        ({"response_format": {"type": "yaml"}}, "response_format", "json_schema"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "missing"),
        ({"tools": [tool(f"f{n}") for n in range(257)]}, "tools", "256"),
        ({"tools": [tool(), tool()]}, "tools", "Two tools"),
        ({"tools": [tool('a"b')]}, "tools", "name"),
        ({"tools": [tool(type="string")]}, "tools[0].function.parameters", "object"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "function"),
        ({"tools": [tool(strict=True, propertyNames={"maxLength": 1})]}, "tools", "'f'.*propertyNames"),
        (schema(NODE, strict=False), "response_format", "can end"),
        ({"tools": TOOLS, "tool_choice": allowing("auto", "other")}, "tool_choice", "other"),
        ({"extra_body": {"guided_grammar": "root ::= x"}}, "guided_grammar", "not supported"),
        (
            {"extra_body": {"structured_outputs": {"choice": []}}},
            "structured_outputs.choice",
            "list of texts",
        ),
        (schema({}) | {"extra_body": {"guided_regex": "a"}}, "guided_regex", "beside"),
        ({"tool_choice": "required"}, "tool_choice", "required"),
        ({"tools": TOOLS, "tool_choice": tool("other")}, "tool_choice", "other"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice", "auto"),
        (called("[1]"), "messages[1].tool_calls[0].function.arguments", "object"),
        ({"extra_body": {"continue_final_message": True}}, "continue_final_message", "assistant"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_field_and_cause(app, options, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        ask(app, **options)
    assert refusal.value.param == param


def test_what_is_just_within_the_limits_is_taken(app):
    app.use("gemma4", "[]")
    assert ask(app, **schema(nested(63))).message.content == "[]"
    many = [tool(f"f{n}", properties={}) for n in range(256)]
    app.tap.engine.pair.target.context = 20000
    assert calls_in(ask(app, tools=many, tool_choice=many[-1], reasoning_effort="none")) == [("f255", {})]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_granites_calls_may_open_with_the_tag_that_its_real_weights_write(app, stream, strict):
    app.use("granite", f"<tool_call>[{LISTED}]")
    tool = WEATHER.declaration()
    tool["function"]["strict"] = strict
    choice = ask(app, tools=[tool], stream=stream)
    assert calls_in(choice) == [("weather", {"city": "Oslo", "days": 2})] and not choice.message.content
