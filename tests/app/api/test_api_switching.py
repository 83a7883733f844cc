"""An API request that meets a change of model is answered by the model it asked for, or gets a 503."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from draftlight.api import routes
from draftlight_backend.requests import LoadOptions
from draftlight_models.hub.choice import PairChoice
from tests.support.processes import wait_for
from tests.support.replies import says, scripted
from tests.support.serving import serving

ASK = {"messages": [{"role": "user", "content": "?"}], "temperature": 0}


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTLIGHT_HOME", str(tmp_path))
    with serving(lambda report: scripted(says("abcdefgh"))) as app:
        app.worker.wait_until_loaded()
        app.loader = app.worker.slot.loader
        app.loader.options = LoadOptions(device="cpu", quant="none")  # so that no kernels are built
        yield app


def post(app, **fields):
    return httpx.post(f"{app.address}/v1/chat/completions", json=ASK | fields, trust_env=False, timeout=60)


def assert_told_to_retry(response):
    assert (response.status_code, response.headers["retry-after"]) == (503, "2")
    assert response.json()["error"]["code"] == "model_loading"


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_waits_behind_a_switch(app, pair, stream, monkeypatch):
    monkeypatch.setattr(routes, "KEEP_ALIVE_S", 60)
    app.tap.hold_at = 2
    with ThreadPoolExecutor() as clients:
        running = clients.submit(post, app)
        wait_for(lambda: len(app.tap.rounds()) == 2)
        app.worker.slot.switch(PairChoice(str(pair[0])))
        wait_for(app.worker.slot.attempt.downloaded.is_set)
        waiting = clients.submit(post, app, stream=stream)
        wait_for(lambda: len(app.worker._unfinished) == 2)
        app.tap.hold_at = None
        assert running.result().json()["choices"][0]["message"]["content"] == "abcdefgh"
        assert_told_to_retry(waiting.result())


def test_a_stream_that_waits_long_behind_a_switch_is_kept_alive_and_then_told(app, pair, monkeypatch):
    monkeypatch.setattr(routes, "KEEP_ALIVE_S", 0.01)
    app.tap.hold_at = 2
    url = f"{app.address}/v1/chat/completions"
    with ThreadPoolExecutor() as clients:
        clients.submit(post, app)
        wait_for(lambda: len(app.tap.rounds()) == 2)
        app.worker.slot.switch(PairChoice(str(pair[0])))
        wait_for(app.worker.slot.attempt.downloaded.is_set)
        with httpx.stream("POST", url, json=ASK | {"stream": True}, trust_env=False, timeout=60) as waiting:
            lines = waiting.iter_lines()
            assert ": keep-alive" in lines
            app.tap.hold_at = None
            assert '"code": "model_loading"' in "".join(lines)


def test_a_request_whose_model_is_freed_before_it_is_tokenised(app, pair, monkeypatch):
    whole_prompt, may_load = app.worker.whole_prompt, threading.Event()
    monkeypatch.setattr(app.loader, "load", lambda *_: may_load.wait(60) and scripted(says("new")))

    def after_the_old_model_is_freed(request):
        app.worker.slot.switch(PairChoice(str(pair[0])))
        wait_for(lambda: not app.worker.slot.engine)
        return whole_prompt(request)

    monkeypatch.setattr(app.worker, "whole_prompt", after_the_old_model_is_freed)
    try:
        assert_told_to_retry(post(app))
    finally:
        may_load.set()
