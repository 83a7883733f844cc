"""What a request's fields do to the prompt, through the official client."""

import json
from functools import partial

import openai
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as TextParams

from draftlight.api.bodies import parse_call
from draftlight.api.errors import ApiError
from draftlight.api.openai_bodies import ChatBody, TextBody
from draftlight.settings import ReplySettings
from draftlight_backend.reply.structuring import Structurer
from draftlight_backend.requests import Sampling, Speculation
from tests.support.chat_formats import QWEN38, WEATHER, Puppet, write_family_text
from tests.support.serving import serving

HI = {"role": "user", "content": "Hi"}
TOOLS = [WEATHER.declaration()]
# OpenAI's fields that leave the reply as it is.
WITHOUT_EFFECT = {"metadata", "safety_identifier", "service_tier", "store", "user"}


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    puppet = Puppet(write_family_text(tmp_path_factory.mktemp("model"), "qwen3.5", QWEN38))
    puppet.engine.default_sampling = Sampling(0, presence_penalty=1.5, frequency_penalty=0.5)
    with serving(lambda report: puppet.engine, effort="low") as app:
        app.worker.wait_until_loaded()
        app.client = openai.OpenAI(base_url=f"{app.address}/v1", api_key="none", max_retries=0)
        app.puppet = puppet
        yield app


def ask(app, *messages, says="Ok", **options):
    app.puppet.says(says)
    return app.client.chat.completions.create(model="default", messages=list(messages or [HI]), **options)


def prompt_for(app, *messages, **options):
    ask(app, *messages, max_tokens=1, **options)
    return app.puppet.prompt_text()


def called(*arguments):
    calls = [
        {"id": str(place), "type": "function", "function": {"name": "weather", "arguments": text}}
        for place, text in enumerate(arguments)
    ]
    return {"role": "assistant", "tool_calls": calls}


def result(place, text):
    return {"role": "tool", "tool_call_id": str(place), "content": text}


def kwargs(**given):
    return {"extra_body": {"chat_template_kwargs": given}}


@pytest.mark.parametrize(
    ("options", "start", "end"),
    [
        ({}, "system\nEffort: low", "<think>\n"),
        ({"reasoning_effort": "medium"}, "user", "<think>\n"),
        ({"reasoning_effort": "high"}, "system\nEffort: xhigh", "<think>\n"),
        ({"reasoning_effort": "none"}, "user", "</think>\n\n"),
        (kwargs(reasoning_effort="max"), "system\nEffort: xhigh", "<think>\n"),
        (kwargs(enable_thinking=False), "user", "</think>\n\n"),
    ],
    ids=range(6),
)
def test_the_effort_comes_from_the_request_or_else_the_flag(app, options, start, end):
    prompt = prompt_for(app, **options)
    assert prompt.startswith(f"<|im_start|>{start}") and prompt.endswith(end)


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_the_template_and_its_arguments_decide_on_earlier_reasoning(app, key):
    chat = [HI, {"role": "assistant", "content": "Yes", key: "Hm"}, HI]
    assert "assistant\n<think>\nHm\n</think>\n\nYes" in prompt_for(app, *chat)
    assert "assistant\nYes" in prompt_for(app, *chat, **kwargs(preserve_thinking=False))


def test_names_refusals_and_verbosity_reach_the_model(app):
    part = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    prompt = prompt_for(app, HI | {"name": "Al"}, part, HI, {"role": "assistant", "refusal": "Never."}, HI)
    assert all(
        f"\n{text}<|im_end|>" in prompt for text in ("This message is from Al.\n\nHi", "No.", "Never.")
    )
    system = {"role": "system", "content": "Be kind."}
    assert "system\nBe kind.\n\nAnswer very briefly" in prompt_for(app, system, HI, verbosity="low")
    assert "system\nGive thorough" in prompt_for(app, verbosity="high")
    assert prompt_for(app, verbosity="medium") == prompt_for(app)


def test_a_chat_goes_on_after_a_broken_call(app):
    written = json.dumps({"city": "Oslo é", "days": [1.5, None]})
    for arguments, shown in [
        (written[:1], "<function=weather>\n</function>"),
        (written[:12], "<parameter=city>\nOs\n"),
        (written[:18], "<parameter=city>\nOslo \n"),
        (written[:-4], "<parameter=days>\n[1.5]\n"),
        ('{"city": "A" "days": 2}', '\n{"city": "A" "days": 2}\n'),
    ]:
        assert shown in prompt_for(app, HI, called(arguments), result(0, "Bad call"), tools=TOOLS)


def test_results_are_put_in_the_order_of_their_calls(app):
    prompt = prompt_for(app, HI, called("{}", "{}"), result(1, "Second"), result(0, "First"), tools=TOOLS)
    assert prompt.index("First") < prompt.index("Second")


def test_a_list_of_prompts_gives_each_its_choices_in_order(app):
    app.puppet.says("!")
    prompts = ["xy", "qqq"]
    ids = list(map(app.puppet.template.raw_ids, prompts))
    create = app.client.completions.create
    for given in (prompts, ids):
        reply = create(model="default", prompt=given, n=2, echo=True)
        assert [(each.index, each.text) for each in reply.choices] == list(
            enumerate(["xy!"] * 2 + ["qqq!"] * 2)
        )
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 4)
    *chunks, last = create(
        model="default", prompt=prompts, logprobs=0, stream=True, stream_options={"include_usage": True}
    )
    texts = [choice for chunk in chunks for choice in chunk.choices if choice.text]
    assert [(each.index, each.logprobs.text_offset) for each in texts] == [(0, [2]), (1, [3])]
    assert last.usage.total_tokens == 7


def test_a_zero_overrides_the_models_penalty_and_the_cache_is_the_apis_own(app):
    ask(app, presence_penalty=0)
    sent = app.tap.requests[-1]
    assert (sent.sampling.presence_penalty, sent.sampling.frequency_penalty, sent.cache_scope) == (
        0,
        0.5,
        "api",
    )


def test_a_notice_from_preparing_reaches_the_client_once(app, monkeypatch):
    monkeypatch.setattr(Structurer, "constraint", lambda *given: (None, ("Mind this.",)))
    assert ask(app).speculation["notices"] == ["Mind this."]
    assert list(ask(app, stream=True))[-1].speculation["notices"] == ["Mind this."]


@pytest.mark.parametrize("is_chat", [True, False])
def test_every_field_of_openais_that_changes_a_reply_is_read(app, is_chat):
    """A field that is read refuses a value of the wrong type."""
    fields = ChatParams if is_chat else TextParams
    body = {"messages": [HI]} if is_chat else {"prompt": "Hi"}
    protocol = ChatBody if is_chat else TextBody
    parse = partial(parse_call, protocol=protocol, flags=ReplySettings(), speculation=Speculation())
    assert parse(body | {"unknown": [[[]]]}, info=app.worker.status)
    for name in fields.__annotations__.keys() - WITHOUT_EFFECT - {"model"}:  # which the route reads first
        if not name.startswith("prompt_cache_"):
            with pytest.raises(ApiError):
                parse(body | {name: [[[]]]}, info=app.worker.status)
