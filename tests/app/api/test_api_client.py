"""The official client against the real server and a real model."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pydantic
import pytest

from tests.support.checkpoints import MEDIUM, SMALL
from tests.support.processes import wait_for
from tests.support.replies import load
from tests.support.serving import serving

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def app():
    with serving(lambda report: load(MEDIUM, SMALL), api_key="secret") as app:
        app.worker.wait_until_loaded()
        app.client = openai.OpenAI(base_url=f"{app.address}/v1", api_key="secret", max_retries=0)
        yield app


def chat(app, text, k=3, **options):
    options = {"temperature": 0, "max_completion_tokens": 20, **options}
    extra = {"speculation": {"k": k}, "token_trace": True}
    messages = [{"role": "user", "content": text}]
    return app.client.chat.completions.create(model="default", messages=messages, extra_body=extra, **options)


def test_chat_whole_and_streamed(app):
    assert app.client.models.list().data[0].id == MEDIUM
    whole = chat(app, "What is the capital of France?")
    text, trace = whole.choices[0].message.content, whole.speculation["tokens"]
    assert "Paris" in text and whole.choices[0].finish_reason == "stop"
    assert "".join(token["text"] for token in trace) == text and whole.usage.completion_tokens == len(trace)

    first, *middle, last = chat(
        app, "What is the capital of France?", stream=True, stream_options={"include_usage": True}
    )
    assert first.choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in middle) == text
    assert [chunk.choices[0].finish_reason for chunk in middle] == [None] * (len(middle) - 1) + ["stop"]
    assert (last.choices, last.speculation["tokens"]) == ([], trace)
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_logprobs_and_penalties_are_the_same_under_speculation(app):
    options = {"logprobs": True, "top_logprobs": 3, "presence_penalty": 1.5, "frequency_penalty": 1.5}
    prompt = "Repeat this: la la la la la la la la"
    plain, drafted = (chat(app, prompt, k, **options).choices[0] for k in (0, 6))
    assert plain == drafted and plain.message.content != chat(app, prompt).choices[0].message.content
    assert "".join(entry.token for entry in plain.logprobs.content) == plain.message.content
    assert {len(entry.top_logprobs) for entry in plain.logprobs.content} == {3}


def test_text_completions_and_a_seed(app):
    options = {
        "model": MEDIUM,
        "prompt": "One, two, three,",
        "temperature": 0,
        "stop": " seven",
        "logprobs": 1,
    }
    whole = app.client.completions.create(**options).choices[0]
    assert (whole.text, whole.finish_reason, whole.logprobs.text_offset[:2]) == (
        " four, five, six,",
        "stop",
        [16, 21],
    )
    assert (
        "".join(c.choices[0].text for c in app.client.completions.create(stream=True, **options))
        == whole.text
    )
    texts = [
        chat(app, "Invent a name.", temperature=1.2, seed=seed).choices[0].message.content
        for seed in (1, 2, 1)
    ]
    assert texts[0] == texts[2] != texts[1]


def test_a_parsed_object_and_a_required_call(app):
    class City(pydantic.BaseModel):
        capital: str

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    options = {"model": "default", "messages": messages, "temperature": 0, "max_tokens": 60}
    parse = app.client.chat.completions.parse
    assert parse(response_format=City, **options).choices[0].message.parsed == City(capital="Paris")
    called = parse(tools=[openai.pydantic_function_tool(City)], tool_choice="required", **options).choices[0]
    assert called.finish_reason == "tool_calls"
    assert isinstance(called.message.tool_calls[0].function.parsed_arguments, City)


def test_the_client_understands_refusals(app):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(app, "word " * app.tap.info.context, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        app.client.with_options(api_key="wrong").models.list()


def test_twenty_clients_of_which_half_hang_up(app):
    prompts = [f"Write a long story about the number {n}." for n in range(20)]
    solo = [chat(app, prompt).choices[0].message.content for prompt in prompts[::2]]
    before = len(app.tap.replies)

    def client(n):
        if n % 2 == 0:
            return chat(app, prompts[n], k=n % 7).choices[0].message.content
        body = {"messages": [{"role": "user", "content": prompts[n]}], "stream": True, "temperature": 0}
        options = {
            "json": body,
            "headers": {"Authorization": "Bearer secret"},
            "timeout": 300,
            "trust_env": False,
        }
        with httpx.stream("POST", f"{app.address}/v1/chat/completions", **options) as response:
            chunks = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))
            return [next(chunks) for _ in range(1 if n % 4 == 1 else 3)]  # while queued, or in mid-reply

    with ThreadPoolExecutor(20) as clients:
        assert list(clients.map(client, range(20)))[::2] == solo
    wait_for(lambda: not app.worker._unfinished)
    assert sum(events[-1].reason == "cancelled" for events in app.tap.replies[before:]) >= 5
