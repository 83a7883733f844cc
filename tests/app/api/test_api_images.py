"""Images reach the model on all three protocols, and only from the request itself."""

import base64
import json

import httpx
import pytest

from draftlight.api import images
from draftlight_models.images import IMAGE_MARK
from tests.support.pictures import noise
from tests.support.replies import echoing, load
from tests.support.seeing import write_seer
from tests.support.serving import serving

DATA = base64.b64encode(noise(0, (40, 30)).data).decode()
URL = f"data:image/png;base64,{DATA}"
TEXT = {"type": "text", "text": "what?"}
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    engine = load(write_seer(tmp_path_factory.mktemp("seer"), "qwen3.5"), context=600)
    with serving(lambda report: engine, max_tokens=4, sampling={"temperature": 0}) as app:
        app.worker.wait_until_loaded()
        with httpx.Client(base_url=app.address, trust_env=False, timeout=60) as app.http:
            yield app


def chat(*parts, role="user"):
    return {"messages": [{"role": role, "content": list(parts)}]}


def by_url(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def test_every_protocol_gives_the_same_prompt(app):
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
    item = {"type": "input_image", "image_url": URL}
    bodies = {
        CHAT: chat(TEXT, by_url(URL), TEXT),
        "/v1/responses": {"input": chat(TEXT, item, TEXT)["messages"]},
        "/v1/messages": chat(TEXT, block, TEXT),
    }
    for route, body in bodies.items():
        assert app.http.post(route, json=body).status_code == 200
    (prompt,) = {request.raw_prompt for request in app.tap.requests[-3:]}
    assert prompt.count(app.tap.template.images.row_token) == 70
    assert app.http.post("/v1/messages/count_tokens", json=chat(TEXT, block, TEXT)).json() == {
        "input_tokens": len(prompt)
    }

    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    result = chat({"type": "tool_result", "tool_use_id": "1", "content": [block]})["messages"]
    assert app.http.post(
        "/v1/messages", json={"messages": [*chat(TEXT)["messages"], call, *result]}
    ).is_success
    assert IMAGE_MARK.fullmatch(app.tap.requests[-1].messages[-1].content)


def test_an_image_may_pass_the_limit_on_text(app):
    large = base64.b64encode(base64.b64decode(DATA) + bytes(5 << 20)).decode()
    assert app.http.post(CHAT, json=chat(by_url(f"data:image/png;base64,{large}"))).status_code == 200
    assert app.http.post(CHAT, json=chat(by_url(URL), TEXT | {"text": large})).status_code == 413

    escaped = json.dumps(chat(by_url(f"data:image/png;base64,{large}"))).replace("+", r"\u002B")
    headers = {"Content-Type": "application/json"}
    assert app.http.post(CHAT, content=escaped.replace("/", r"\/"), headers=headers).status_code == 200
    for ending in ("\ud800", '"\ud800'):
        body = json.dumps(chat(TEXT | {"text": f";base64,{large}{ending}"}))
        assert "half of a character" in app.http.post(CHAT, content=body, headers=headers).text


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (chat(by_url("https://example.org/a.png")), "fetches no address"),
        (chat(by_url("file:///a.png")), "fetches no address"),
        (chat(by_url("data:image/png;base64,aGVsbG8=")), "no PNG"),
        (chat(by_url(URL[:300])), "damaged"),
        (chat(by_url(URL), role="system"), "Only a user's message"),
        (chat(*[by_url(URL)] * 101), "100 images"),
        (chat(*[by_url(URL)] * 9), "maximum context length"),
    ],
    ids=range(7),
)
def test_refusals(app, body, cause):
    answer = app.http.post(CHAT, json=body)
    assert answer.status_code == 400 and cause in answer.json()["error"]["message"]


def test_no_image_is_decoded_past_the_limit_on_all_pixels(app, monkeypatch):
    monkeypatch.setattr(images, "MAX_TOTAL_PIXELS", 2000)
    monkeypatch.setattr(images, "read_image", None)
    assert "megapixels in a request" in app.http.post(CHAT, json=chat(by_url(URL), by_url(URL))).text


def test_a_model_that_cannot_see_names_one_that_can():
    with serving(echoing) as app:
        app.worker.wait_until_loaded()
        answer = httpx.post(app.address + CHAT, json=chat(by_url(URL)), trust_env=False)
    assert answer.status_code == 400 and "scripted cannot see images. " in answer.text
