"""The API's rules, on scripted models."""

import json
import threading
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import torch

from draftlight.api import routes
from draftlight.web.access import Access
from draftlight.web.guard import MAX_BODY_BYTES
from draftlight_backend.serving import worker
from draftlight_models.errors import DraftlightError
from tests.support.processes import wait_for
from tests.support.replies import VOCABULARY, says, scripted, thinker
from tests.support.serving import PAGE_KEY, serving

CHAT = "/v1/chat/completions"
ASK = {"messages": [{"role": "user", "content": "?"}], "temperature": 0}


@contextmanager
def api(load, **options):
    with (
        serving(load, **options) as app,
        httpx.Client(base_url=app.address, trust_env=False, timeout=60) as app.http,
    ):
        yield app


@pytest.fixture(scope="module")
def app():
    with api(lambda report: scripted(says("abcdefgh"), says("abcXefgh"), context=64)) as app:
        app.worker.wait_until_loaded()
        yield app


def test_openais_other_spellings(app):
    parts = [{"type": "text", "text": "x"}, {"type": "text", "text": "y"}]
    messages = [{"role": "developer", "content": "S"}, {"role": "user", "content": parts, "name": None}]
    body = {
        "messages": messages,
        "max_completion_tokens": 2,
        "stop": "z",
        "tools": None,
        "seed": None,
        "n": 1,
        "user": "u",
    }
    reply = app.http.post(CHAT, json=body).json()
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 6)
    sent = app.tap.requests[-1]
    assert ([(m.role, m.content) for m in sent.messages], sent.stop) == (
        [("system", "S"), ("user", "x\ny")],
        ("z",),
    )


def test_a_prompt_that_was_read_before_counts_as_cached(app):
    for text, cached in [("zyxwv", 0), ("zyxwv", 4), ("zyx--", 3)]:
        usage = app.http.post(CHAT, json={"messages": [{"role": "user", "content": text}]}).json()["usage"]
        assert usage["prompt_tokens_details"] == {"cached_tokens": cached}


def test_usage_leaves_out_rejected_drafts_and_a_stream_ends_with_done(app):
    reply = app.http.post(CHAT, json=ASK).json()
    assert reply["usage"]["completion_tokens"] == 8 and "tokens" not in reply["speculation"]
    assert reply["speculation"]["drafted"] > reply["speculation"]["accepted"]
    *_, last, done = app.http.post(CHAT, json=ASK | {"stream": True}).text.strip().split("\n\n")
    assert '"finish_reason": "stop"' in last and '"speculation"' in last and done == "data: [DONE]"


@pytest.mark.parametrize(
    ("change", "status", "named"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, 400, "input_audio"),
        ({"messages": [{"role": "tool", "content": "x"}]}, 400, "tool"),
        ({"messages": [{"role": "user", "content": "x" * 70}]}, 400, "70 tokens"),
        (
            {"messages": [{"role": "user", "content": "x" * 64}]},
            400,
            "This model's maximum context length is 64",
        ),
        ({"messages": [{"role": "user", "content": "x", "name": 1}]}, 400, "messages[0].name"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"type": "custom"}]}]},
            400,
            "the type 'function'",
        ),
        ({"reasoning_effort": ["low"]}, 400, "reasoning_effort"),
        ({"chat_template_kwargs": {"messages": []}}, 400, "cannot set 'messages'"),
        ({"verbosity": "some"}, 400, "verbosity"),
        ({"messages": [{"role": "user", "content": "x" * 99999}]}, 400, "99999 characters"),
        ({"messages": ASK["messages"] * 4097}, 400, "4096"),
        ({"messages": [7]}, 400, "messages[0]"),
        ({"tools": [{"type": "function"}]}, 400, "tools"),
        ({"n": 129}, 400, "'n'"),
        ({"echo": True}, 400, "echo"),
        ({"logit_bias": {"a": 1}}, 400, "logit_bias"),
        ({"logit_bias": {"999": 1}}, 400, "logit_bias"),
        ({"logit_bias": {"1": 101}}, 400, "-100 to 100"),
        ({"token_trace": "some"}, 400, "token_trace"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"temperature": 10**400}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max tokens"),
        ({"stop": [1]}, 400, "stop"),
        ({"stream": "yes"}, 400, "stream"),
        ({"logprobs": True, "top_logprobs": 21}, 400, "top_logprobs"),
        ({"speculation": {"k": 17}}, 400, "0 to 16"),
        ({"speculation": {"depth": 2}}, 400, "depth"),
        ({"model": "other"}, 404, "other"),
        ({"user": "x" * MAX_BODY_BYTES}, 413, "4 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_its_cause_in_openais_shape(app, change, status, named):
    response = app.http.post(CHAT, json=ASK | change)
    error = response.json()["error"]
    assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"})
    assert named in error["message"]


def test_malformed_bodies(app):
    for body in (
        b"{",
        b"[]",
        b"\xff",
        b"[" * 100000,
        b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
    ):
        assert app.http.post(CHAT, content=body).status_code == 400
    assert app.http.post(CHAT, content=iter([b" " * MAX_BODY_BYTES, b"{}"])).status_code == 413
    for prompt in ("", [], ["a", ""], ["a", 1], ["a"] * 2049, [VOCABULARY], None):
        assert app.http.post("/v1/completions", json={"prompt": prompt}).status_code == 400


@pytest.mark.parametrize("route", [CHAT, "/ui/chats/rename"])
def test_half_of_a_character_is_refused_for_the_api_and_the_page_alike(app, route):
    owner = {"Authorization": f"Bearer {PAGE_KEY}", "Content-Type": "application/json"}
    for fields, param in [({"title": ["é\ud83d"]}, "title"), ({"\udc00": "\udc00"}, None)]:
        error = app.http.post(route, content=json.dumps(ASK | fields), headers=owner).json()["error"]
        assert (error["param"], "not valid Unicode" in error["message"]) == (param, True)
    whole = json.dumps(ASK | {"chat": "a", "title": "😀"})
    assert app.http.post(route, content=whole, headers=owner).status_code == 200


@pytest.mark.parametrize("k", [0, 5])
def test_penalties_follow_openais_formula_and_logprobs_are_the_models_own(k):
    logits = torch.full((VOCABULARY,), -20.0).index_copy(
        0, torch.arange(97, 100), torch.tensor([3.0, 2.2, 0.5])
    )
    counts, expected = torch.zeros(VOCABULARY), []
    for _ in range(12):
        expected.append(int((logits - 0.9 * (counts > 0) - 0.35 * counts).argmax()))
        counts[expected[-1]] += 1
    body = {"prompt": [97, 97], "max_tokens": 12, "temperature": 0, "logprobs": 0, "speculation": {"k": k}}
    with api(
        lambda report: scripted(lambda tokens: logits, lambda tokens: logits.roll(int(len(tokens) % 5 == 0)))
    ) as app:
        app.worker.wait_until_loaded()
        response = app.http.post(
            "/v1/completions", json=body | {"presence_penalty": 0.9, "frequency_penalty": 0.35}
        )
    (choice,) = response.json()["choices"]
    assert choice["text"] == bytes(expected).decode()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(logits.log_softmax(0)[expected].tolist())


def test_loading_gives_503_a_full_queue_429_and_hanging_up_frees_the_engine(monkeypatch):
    monkeypatch.setattr(worker, "MAX_QUEUED", 3)
    loaded = threading.Event()
    with api(lambda report: loaded.wait(60) and scripted(says("abcdefgh"))) as app:
        assert app.http.post(CHAT, json=ASK).status_code == 503
        loaded.set()
        app.worker.wait_until_loaded()
        app.tap.hold_at = 2
        with ExitStack() as streams:
            for _ in range(3):
                streams.enter_context(app.http.stream("POST", CHAT, json=ASK | {"stream": True}))
            assert app.http.post(CHAT, json=ASK).status_code == 429
            wait_for(lambda: len(app.tap.rounds()) == 2)
        wait_for(lambda: not app.worker._unfinished)
        with pytest.raises(httpx.ReadTimeout):  # a client that waits for a whole reply, and gives up
            app.http.post(CHAT, json=ASK, timeout=1)
        wait_for(lambda: not app.worker._unfinished)
        assert {(events[-1].reason, events[-1].stats.tokens) for events in app.tap.replies} == {
            ("cancelled", 2)
        }


def test_a_silent_stream_gets_comment_lines(app, monkeypatch):
    monkeypatch.setattr(routes, "KEEP_ALIVE_S", 0.01)
    app.tap.hold_at = 2
    with ExitStack() as streams:
        running, queued = (
            streams.enter_context(app.http.stream("POST", CHAT, json=ASK | {"stream": True})).iter_lines()
            for _ in range(2)
        )
        for _ in range(2):
            assert ": keep-alive" in running and ": keep-alive" in queued
        app.tap.hold_at = None
        *chunks, done = [line[6:] for line in queued if line.startswith("data: ")]
    text = "".join(json.loads(chunk)["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert (text, done) == ("abcdefgh", "[DONE]")


def test_a_key_guards_the_api_and_health():
    with api(lambda report: scripted(says("a")), api_key="k3y") as app:
        for path in ("/health", "/v1/models"):
            assert app.http.get(path).status_code == 401
            assert app.http.get(path, headers={"Authorization": "Bearer no"}).status_code == 401
            assert app.http.get(path, headers={"Authorization": "Bearer k3y"}).status_code != 401


def test_another_address_needs_a_key_and_still_checks_the_host():
    with pytest.raises(DraftlightError, match="--api-key"):
        Access("0.0.0.0")
    hosts = ["localhost:1", "[::1]:1", "192.0.2.7:1", "rebound.test", "127.0.0.1.rebound.test", ""]
    assert [Access().knows(host) for host in hosts] == [True, True, False, False, False, False]
    assert [Access("0.0.0.0", "key").knows(host) for host in hosts] == [True, True, True, False, False, False]


@pytest.mark.parametrize(
    ("fields", "opening"),
    [
        ({}, "<think>\n"),
        ({"reasoning_effort": "low"}, "<think>"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "<think>"),
    ],
)
def test_reasoning_comes_apart_from_the_answer(fields, opening):
    model = says(opening, "hm, é</think>\n\nYes")
    with api(lambda report: thinker(model)) as app:
        app.worker.wait_until_loaded()
        message = app.http.post(CHAT, json=ASK | fields).json()["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("hm, é", "Yes")
        lines = app.http.post(CHAT, json=ASK | fields | {"stream": True}).text.split("\n\n")[:-2]
        deltas = [json.loads(line[6:])["choices"][0]["delta"] for line in lines]
        assert ["".join(d.get(name, "") for d in deltas) for name in ("reasoning_content", "content")] == [
            "hm, é",
            "Yes",
        ]
        app.http.post(CHAT, json=ASK | {"reasoning_effort": "none"})
        assert app.tap.requests[-1].thinking is False
        app.tap.engine.template.can_switch_thinking = False
        app.http.post(CHAT, json=ASK)  # after which the worker's status is fresh
        assert app.http.post(CHAT, json=ASK | {"reasoning_effort": "medium"}).status_code == 200
        assert "no thinking switch" in app.http.post(CHAT, json=ASK | {"reasoning_effort": "none"}).text
        app.tap.engine.template.reasoning_tags = None
        app.http.post(CHAT, json=ASK)
        assert app.http.post(CHAT, json=ASK | {"reasoning_effort": "high"}).status_code == 200


def test_auto_and_the_rules_by_name(app):
    auto = app.http.post(CHAT, json=ASK | {"speculation": {"k": "auto"}}).json()
    assert (auto["choices"][0]["message"]["content"], auto["speculation"]["lossy_rule"]) == ("abcdefgh", None)
    rule = {"speculation": {"rule": "threshold", "threshold": 0.5}}
    assert app.http.post(CHAT, json=ASK | rule).json()["speculation"]["lossy_rule"] is None  # it is greedy
    lossy = app.http.post(CHAT, json=ASK | rule | {"temperature": 0.5}).json()
    assert lossy["speculation"]["lossy_rule"] == "threshold" and "lossy" in lossy["speculation"]["notices"][0]
