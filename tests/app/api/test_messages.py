"""Anthropic's Messages API through the official client, and against that package's types."""

import re

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.support.chat_formats import WEATHER, Puppet, write_family_text
from tests.support.serving import serving_puppet, stream_of

ASK = [{"role": "user", "content": "Rain?"}]
TOOL = {"name": WEATHER.name, "description": WEATHER.description, "input_schema": WEATHER.parameters}
OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
THINKS_AND_CALLS = f"<think>\nHm\n</think>\n\nI will look.\n{OSLO}"
ADAPTIVE = {"type": "adaptive"}


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    puppet = Puppet(write_family_text(tmp_path_factory.mktemp("model"), "qwen3"))
    with serving_puppet(puppet, sampling={"temperature": 0}) as app:
        app.messages = anthropic.Anthropic(base_url=app.address, api_key="none", max_retries=0).messages
        yield app


def ask(app, says, messages=ASK, stream=False, **options):
    app.puppet.says(says)
    options = {"model": "default", "messages": messages, "max_tokens": 300, **options}
    if stream:
        with app.messages.stream(**options) as events:
            return events.get_final_message()
    return Message.model_validate(app.messages.with_raw_response.create(**options).http_response.json())


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop(app, stream):
    first = ask(app, THINKS_AND_CALLS, stream=stream, tools=[TOOL], thinking=ADAPTIVE)
    thought, words, call = first.content
    assert (thought.thinking.strip(), words.text, call.input) == ("Hm", "I will look.", {"city": "Oslo"})
    assert first.stop_reason == "tool_use" and first.usage.input_tokens == len(app.puppet.prompt)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "down", "is_error": True}
    turns = [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [{"type": "text", "text": "Well?"}, result]},
    ]
    second = ask(app, "No idea.", [*ASK, *turns], stream, tools=[TOOL])
    assert (second.content[0].text, second.stop_reason) == ("No idea.", "end_turn")
    _, assistant, tool, user = app.tap.requests[-1].messages
    assert (assistant.reasoning.strip(), assistant.tool_calls[0].arguments) == ("Hm", {"city": "Oslo"})
    assert (tool.role, tool.content, user.content) == ("tool", "Error: down", "Well?")


def test_every_event_has_the_official_type_and_blocks_do_not_overlap(app):
    app.puppet.says(THINKS_AND_CALLS)
    events = stream_of(app, "/v1/messages", {"messages": ASK, "tools": [TOOL], "thinking": ADAPTIVE})
    typed = list(map(pydantic.TypeAdapter(RawMessageStreamEvent).validate_python, events))
    order = " ".join(event.type.rpartition("_")[2] + str(getattr(event, "index", "")) for event in typed)
    blocks = "".join(f"start{n} (delta{n} )+stop{n} " for n in range(3))
    assert re.fullmatch(f"start {blocks}delta stop", order)


def test_a_structured_reply_parses(app):
    class Bird(pydantic.BaseModel):
        name: str

    app.puppet.says('{"name": "wren"}')
    result = app.messages.parse(model="default", messages=ASK, max_tokens=50, output_format=Bird)
    assert result.parsed_output.name == "wren" and app.tap.requests[-1].structure.schema["required"] == [
        "name"
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_it_says_why_a_reply_ended(app, stream):
    stopped = ask(app, "one, two; three", stream=stream, stop_sequences=["three", ";"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "one, two",
        "stop_sequence",
        ";",
    )
    assert ask(app, "one, two; three", stream=stream, max_tokens=2).stop_reason == "max_tokens"


def test_a_last_assistant_message_is_continued(app):
    ask(app, "Ok", [*ASK, {"role": "assistant", "content": "It will"}])
    assert app.puppet.prompt_text().endswith("It will")


def test_it_reasons_only_when_asked_and_leaves_out_what_it_cannot_use(app):
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    tools = [TOOL, {"type": "web_search_20250305", "name": "web_search"}]
    result = ask(app, OSLO, system=system, tools=tools, tool_choice={"type": "tool", "name": "weather"})
    request = app.tap.requests[-1]
    assert (request.thinking, request.messages[0].content) == (False, "Be brief.")
    assert request.structure.must_call and [tool.name for tool in request.structure.tools] == ["weather"]
    assert "'web_search_20250305' is left out" in result.speculation["notices"][0]


def test_tokens_are_counted_as_the_prompt_has_them_and_past_the_context(app):
    options = {"model": "default", "system": "Be brief.", "tools": [TOOL]}
    ask(app, "Ok", **options)
    assert app.messages.count_tokens(messages=ASK, **options).input_tokens == len(app.puppet.prompt)
    long = [{"role": "user", "content": "word " * 9000}]
    assert app.messages.count_tokens(messages=long, **options).input_tokens > 9000


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"messages": [{"role": "user", "content": [{"type": "document"}]}]},
            "'document', which is not supported",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]}, "cannot hold a 'tool_use'"),
        ({"messages": [{"role": "user", "content": []}]}, "has no content"),
        (
            {"messages": [{"role": "user", "content": "word " * 9000}]},
            r"^prompt is too long: \d+ tokens > 4096",
        ),
        ({"max_tokens": 0}, "max tokens"),
        ({"tool_choice": {"type": "any"}}, "no tool to call"),
        ({"mcp_servers": [{}]}, "'mcp_servers'"),
    ],
)
def test_a_refusal_has_anthropics_shape(app, fields, words):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(app, "", extra_body=fields)
    body = refusal.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert re.search(words, body["error"]["message"])


def test_a_failure_ends_the_stream_with_an_error(app):
    app.puppet.model = None
    last = stream_of(app, "/v1/messages", {"messages": ASK})[-1]
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")


def test_the_key_may_come_in_either_header(app):
    with serving_puppet(app.puppet, api_key="the-api-key") as guarded:

        def count(**key):
            client = anthropic.Anthropic(base_url=guarded.address, max_retries=0, **key)
            return client.messages.count_tokens(model="default", messages=ASK).input_tokens

        assert count(api_key="the-api-key") == count(auth_token="the-api-key")
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            count(api_key="another")
        assert refusal.value.body["type"] == "error"
