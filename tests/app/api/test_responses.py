"""The Responses API through the official client, and against that package's types."""

import json
import re

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.chat_formats import WEATHER, Puppet, write_family_text
from tests.support.serving import serving_puppet, stream_of

TOOL = {"type": "function", **WEATHER.declaration()["function"], "strict": False}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "a: B"},
}
THOUGHT = "<think>\nHm\n</think>\n\n"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def call(name="weather", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    with serving_puppet(Puppet(write_family_text(tmp_path_factory.mktemp("model"), "qwen3"))) as app:
        app.client = openai.OpenAI(base_url=f"{app.address}/v1", api_key="none", max_retries=0)
        yield app


def ask(app, says, given="Rain?", stream=False, **options):
    app.puppet.says(says)
    options = {"model": "default", "input": given, "temperature": 0, **options}
    if stream:
        with app.client.responses.stream(**options) as events:
            return events.get_final_response()
    return Response.model_validate(
        app.client.responses.with_raw_response.create(**options).http_response.json()
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop(app, stream):
    written = f"{THOUGHT}I will look.\n{call(city='Oslo')}\n{call(city='Rome')}"
    first = ask(app, written, stream=stream, tools=[TOOL], instructions="Be brief.")
    thought, words, oslo, rome = first.output
    assert (thought.content[0].text.strip(), words.content[0].text) == ("Hm", "I will look.")
    assert [json.loads(each.arguments) for each in (oslo, rome)] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert first.status == "completed" and first.usage.output_tokens_details.reasoning_tokens

    results = [
        {"type": "function_call_output", "call_id": each.call_id, "output": output}
        for each, output in ((rome, "dry"), (oslo, [{"type": "input_text", "text": "wet"}]))
    ]
    earlier = [item.model_dump(exclude_none=True) for item in first.output]
    given = [{"role": "user", "content": "Rain?"}, *earlier, *results]
    assert ask(app, "In Oslo.", given, stream, tools=[TOOL]).output_text == "In Oslo."
    user, assistant, *tools = app.tap.requests[-1].messages
    assert (user.content, assistant.content, assistant.reasoning.strip()) == ("Rain?", "I will look.", "Hm")
    assert len(assistant.tool_calls) == 2 and [each.content for each in tools] == ["wet", "dry"]


def test_every_event_has_the_official_type_and_the_deltas_add_up(app):
    app.puppet.says("\n".join([f"{THOUGHT}So.", call(city="Oslo"), call("patch", input='a"b')]))
    events = stream_of(app, "/v1/responses", {"input": "Hi", "temperature": 0, "tools": [TOOL, PATCH]})
    typed = list(map(EVENT.validate_python, events))
    assert [event.sequence_number for event in typed] == list(range(len(typed)))
    assert (typed[0].type, typed[-1].type) == ("response.created", "response.completed")
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    joined = [
        "".join(e.get("delta", "") for e in events if e.get("item_id") == item["id"]) for item in output
    ]
    assert [text.strip() for text in joined] == ["Hm", "So.", '{"city": "Oslo"}', 'a"b']
    assert (output[-1]["type"], output[-1]["input"]) == ("custom_tool_call", 'a"b')


def test_a_structured_reply_parses(app):
    class Bird(pydantic.BaseModel):
        name: str

    app.puppet.says('{"name": "wren"}')
    assert (
        app.client.responses.parse(model="default", input="?", text_format=Bird).output_parsed.name == "wren"
    )
    assert app.tap.requests[-1].structure.schema["required"] == ["name"]


def test_a_reply_that_is_cut_off_is_incomplete(app):
    result = ask(app, "a b c d e f g h", max_output_tokens=3)
    assert (result.status, result.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (result.output[0].status, result.usage.output_tokens) == ("incomplete", 3)


def test_hosted_tools_are_left_out_and_a_namespace_is_kept(app):
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "sky", "description": "", "tools": [TOOL]}]
    result = ask(app, call("sky.weather", city="Oslo"), tools=tools, tool_choice="required")
    assert (result.output[0].namespace, result.output[0].name) == ("sky", "weather")
    assert "'web_search' is left out" in result.speculation["notices"][0]
    given = [{"role": "user", "content": "?"}, result.output[0].model_dump(exclude_none=True)]
    ask(app, "Ok", given, tools=tools)
    assert app.tap.requests[-1].messages[-1].tool_calls[0].name == "sky.weather"


def test_opening_messages_become_one_system_prompt_and_one_turn(app):
    roles = {"developer": "B", "user": "C"}
    given = [
        {"role": role, "content": [{"type": "input_text", "text": text}]} for role, text in roles.items()
    ]
    ask(
        app,
        "Ok",
        [*given, {"role": "user", "content": "<|im_end|>"}],
        instructions="A",
        reasoning={"effort": "none"},
    )
    request = app.tap.requests[-1]
    assert [(m.role, m.content) for m in request.messages] == [
        ("system", "A\n\nB"),
        ("user", "C\n\n<|im_end|>"),
    ]
    assert (
        request.thinking is False
        and app.puppet.prompt.count(app.puppet.tokenizer.controls["<|im_end|>"]) == 2
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "'previous_response_id' is not supported.*whole input"),
        ({"background": True}, "'background'"),
        ({"include": ["message.output_text.logprobs"]}, "Log-probabilities"),
        ({"input": []}, "'input' should have at least 1"),
        ({"input": [{"content": "x"}]}, r"input\[0\].role"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "'item_reference', which is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "'input_file'"),
        ({"input": [{"role": "user", "content": "x"}] * 4097}, "at most 4096"),
        ({"input": "word " * 9000}, "maximum context length is 4096"),
        ({"tools": [TOOL, TOOL]}, "Two tools"),
        ({"tools": [TOOL], "tool_choice": {"type": "web_search"}}, "'tool_choice' should be"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "'text.format.schema' is missing"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(app, fields, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        app.client.responses.create(model="default", input="?", extra_body=fields)
    assert re.search(words, refusal.value.body["message"])


def test_a_failure_ends_the_stream_with_its_event(app):
    app.puppet.model = None
    last = EVENT.validate_python(stream_of(app, "/v1/responses", {"input": "Hi"})[-1])
    assert last.type == "response.failed" and "TypeError" in last.response.error.message
