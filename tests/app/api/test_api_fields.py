"""The further fields that clients send, on scripted models."""

import json

import pytest
import torch

from draftlight.web.access import Access
from draftlight_models.errors import DraftlightError
from tests.app.api.test_api import ASK, CHAT, api
from tests.support.chat_formats import Puppet, write_family_text
from tests.support.replies import certain

TEXT = "/v1/completions"
OBSIDIAN = {"Origin": "app://obsidian.md", "Sec-Fetch-Site": "cross-site"}
KEY = {"Authorization": "Bearer k3y"}


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    puppet = Puppet(write_family_text(tmp_path_factory.mktemp("model"), "qwen3.5"), context=200)
    puppet.engine.names = ["Maker/Some-Model", "draft"]
    hosts, origins = ("Host.Docker.Internal:7860",), ("app://obsidian.md/", "vscode-webview://*")
    with api(lambda report: puppet.engine, access=Access("127.0.0.1", "k3y", hosts, origins)) as app:
        app.worker.wait_until_loaded()
        app.http.headers.update(KEY)
        app.puppet = puppet
        yield app


def post(app, route=CHAT, **fields):
    body = (ASK | {"reasoning_effort": "none"} if route == CHAT else {"temperature": 0}) | fields
    response = app.http.post(route, json=body)
    assert response.status_code == 200, response.text
    if not fields.get("stream"):
        return response.json()
    return [json.loads(frame[6:]) for frame in response.text.split("\n\n")[:-2]]


def contents(reply):
    return [choice["message"]["content"] for choice in reply["choices"]]


def test_a_model_by_any_of_its_names(app):
    listed, *_ = app.http.get("/v1/models").json()["data"]
    assert (listed["id"], listed["context_length"]) == ("Maker/Some-Model", 200)
    app.puppet.says("a")
    for name in ("Maker/Some-Model", "maker%2Fsome-model", "SOME-MODEL", "default"):
        assert app.http.get(f"/v1/models/{name}").json() == listed
        assert post(app, model=name.replace("%2F", "/"))["model"] == listed["id"]
    assert app.http.get("/v1/models/Other/Some-Model").json()["error"]["code"] == "model_not_found"


def test_n_choices_differ_repeat_with_their_seed_and_stream(app):
    app.puppet.model = lambda written: torch.zeros(app.puppet.size).index_fill(0, torch.arange(70, 90), 30)
    options = {"n": 3, "temperature": 1, "max_tokens": 8}
    whole = post(app, seed=5, **options)
    assert len(set(contents(whole))) == 3 and whole["usage"]["completion_tokens"] == 24
    *chunks, last = post(app, seed=5, stream=True, stream_options={"include_usage": True}, **options)
    for index, text in enumerate(contents(whole)):
        own = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert "".join(choice["delta"].get("content", "") for choice in own) == text
        assert (own[0]["delta"]["role"], own[-1]["finish_reason"]) == ("assistant", "length")
    assert last["usage"] == whole["usage"]
    assert contents(post(app, seed=-1, **options)) != contents(post(app, seed=-1, **options))


@pytest.mark.parametrize("k", [0, 3])
def test_logit_bias_moves_the_choice_but_not_the_logprobs(app, k):
    a, b = app.puppet.tokenizer.encode(["a"]) + app.puppet.tokenizer.encode(["b"])
    app.puppet.model = lambda written: certain(a, app.puppet.size)
    reply = post(app, logit_bias={str(b): 60}, max_tokens=4, logprobs=True, speculation={"k": k})
    assert contents(reply) == ["bbbb"] and reply["speculation"]["accepted"] == reply["speculation"]["drafted"]
    assert reply["choices"][0]["logprobs"]["content"][0]["logprob"] == pytest.approx(-50)
    assert contents(post(app, max_tokens=2)) == ["aa"]


def test_echo_gives_the_prompt_with_its_logprobs(app):
    logits = torch.randn(app.puppet.size, generator=torch.Generator().manual_seed(0))
    app.puppet.model = lambda written: logits
    prompt = "<|im_start|>" + "xyz é" * 8
    ids = app.puppet.template.raw_ids(prompt)
    (choice,) = post(app, TEXT, prompt=prompt, echo=True, logprobs=1, max_tokens=0)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (prompt, "length")
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(
        [None, *logits.log_softmax(0)[ids[1:]].tolist()]
    )
    assert choice["logprobs"]["text_offset"][:3] == [0, 12, 13]
    app.puppet.says("!")
    chunks = post(app, TEXT, prompt=ids, echo=True, stream=True)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == prompt + "!"


def test_stop_strings_match_control_tokens_and_spare_the_reasoning(app):
    app.puppet.says("a\n<|im_start|>user")
    for stop, text in [
        ("<|im_start|>", "a\n"),
        ("\n<|im_start|>u", "a"),
        ("<|im_start|>x", "a\nuser"),
        ("im", "a\nuser"),
    ]:
        (choice,) = post(app, TEXT, prompt="Hi", stop=stop)["choices"]
        assert (choice["text"], choice["finish_reason"]) == (text, "stop")
    app.puppet.says("one two three</think>one two")
    message = post(app, stop="two", reasoning_effort="max")["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("one two three", "one ")


def test_llama_cpps_spellings(app):
    app.puppet.says("x" * 30)
    assert post(app, TEXT, prompt="Hi", max_tokens=-1, repeat_penalty=1.25)["choices"][0]["text"] == "x" * 30
    assert app.tap.requests[-1].sampling.repetition_penalty == 1.25


def test_the_full_trace(app):
    app.puppet.says("xyzxyzxq")
    options = {"token_trace": "full", "speculation": {"k": 3, "drafter": "lookup"}}
    tokens = post(app, **options)["speculation"]["tokens"]
    assert [token["verdict"] for token in tokens][-3:] == ["accepted", "accepted", "rejected"]
    assert (tokens[0]["verdict"], tokens[0]["p"], tokens[0]["q"]) == ("undrafted", None, 1)
    assert (tokens[-1]["guess"]["text"], tokens[-1]["guess"]["p"], tokens[-1]["rejected"][0]) == ("y", 1, "y")
    assert "q" not in post(app, token_trace=True)["speculation"]["tokens"][0]


def test_an_allowed_host_is_answered_and_a_refusal_names_the_flag(app):
    assert app.http.get("/v1/models", headers={"Host": "host.docker.internal:1"}).status_code == 200
    refused = app.http.get("/v1/models", headers={"Host": "other.test:1"})
    assert refused.status_code == 403 and "--allow-host other.test" in refused.text


def test_an_allowed_origin_gets_cors_on_v1_alone_and_still_needs_the_key(app):
    asked = OBSIDIAN | {"Access-Control-Request-Headers": "authorization,x-client", "Authorization": ""}
    preflight = app.http.options(CHAT, headers=asked)
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (
        204,
        "authorization,x-client",
    )
    for headers, status in [(OBSIDIAN, 200), ({"Origin": "vscode-webview://1a2b"}, 200), (asked, 401)]:
        response = app.http.get("/v1/models", headers=headers)
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (
            status,
            headers["Origin"],
        )
    others = [
        ("/v1/models", {"Origin": origin}) for origin in ("app://obsidian.md.test", "null", "http://a.test")
    ]
    for path, headers in [("/health", OBSIDIAN), ("/config", OBSIDIAN), *others]:
        refused = app.http.get(path, headers=headers)
        assert refused.status_code == 403 and "access-control-allow-origin" not in refused.headers
    assert "--allow-origin http://a.test" in refused.text


@pytest.mark.parametrize("origin", ["*", "null", "https://*", "obsidian.md", "http://a.test/page"])
def test_what_is_no_origin_or_no_name_is_refused_at_the_start(origin):
    with pytest.raises(DraftlightError, match="--allow-origin"):
        Access(allowed_origins=(origin,))
    for name in ("", "*", "http://a.test"):
        with pytest.raises(DraftlightError, match="--allow-host"):
            Access(allowed_hosts=(name,))
