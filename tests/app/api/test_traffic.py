"""The API's requests are logged without their text, and kept within bounds."""

import httpx
import pytest

from draftlight.api import traffic
from draftlight.api.routes import API_CHAT
from draftlight.api.traffic import Traffic
from draftlight_backend.events import Finished, Stats, Token
from draftlight_backend.running.prompt_files import ChatFiles
from tests.support.processes import wait_for
from tests.support.replies import echoing, load
from tests.support.serving import serving

MESSAGES = [{"role": "user", "content": "a secret?"}]


def test_each_request_gets_one_line_without_its_text():
    with serving(echoing) as app, httpx.Client(base_url=app.address, trust_env=False) as http:
        app.worker.wait_until_loaded()
        http.post("/v1/messages", json={"messages": MESSAGES, "max_tokens": 3, "stream": True})
        http.post("/v1/responses", json={"input": MESSAGES})
        http.post("/v1/chat/completions", json={"messages": MESSAGES, "model": "secret"})
        app.tap.hold_at = 1
        with http.stream("POST", "/v1/completions", json={"prompt": "secret?", "stream": True}) as answer:
            next(answer.iter_lines())
        wait_for(lambda: len(app.log) == 4)
    assert [line.split(" ", 1)[1].partition(": ")[0] for line in app.log] == [
        "/v1/messages cut off",
        "/v1/responses done",
        "/v1/chat/completions error 404",
        "/v1/completions stopped",
    ]
    assert "9 in, 0% cached, 3 out" in app.log[0] and "secret" not in str(app.log).lower()


@pytest.mark.parametrize(("tokens", "kept"), [(1, 100), (100, 10)])
def test_the_oldest_go_but_never_one_that_runs(monkeypatch, tokens, kept):
    monkeypatch.setattr(traffic, "MOST_TOKENS", 1000)
    held = Traffic()
    running = held.begin("/v1/responses", "")
    for _ in range(150):
        exchange = held.begin("/v1/responses", "x" * 9000)
        exchange.note(Finished("stop", (Token(1, "a", "plain"),) * tokens, Stats()))
        held.end(exchange)
    assert held.exchanges[0] is running and len(held.exchanges) == 1 + kept and len(exchange.client) == 40


def test_the_apis_prompts_go_to_disk_only_while_that_is_turned_on(pair):
    engine = load(pair[0], context=400)
    cached = []
    for stores in (True, True, False):
        engine.pair.invalidate_caches()
        with serving(lambda report: engine, stores_api_prompts=stores) as app:
            app.worker.wait_until_loaded()
            body = {"prompt": list(range(200)), "max_tokens": 1}
            usage = httpx.post(f"{app.address}/v1/completions", json=body, trust_env=False).json()["usage"]
        cached.append(usage["prompt_tokens_details"]["cached_tokens"])
    assert cached == [0, 192, 0] and not ChatFiles(API_CHAT).names
