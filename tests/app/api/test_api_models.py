"""Clients see every model on this machine, and get the one that they name."""

import shutil
import weakref

import httpx
import pytest

from draftlight.api.models import short_names
from draftlight.cli import main
from draftlight_backend.loading.loader import Loader
from draftlight_backend.requests import LoadOptions, Speculation, Steering
from draftlight_backend.running.prompt_files import prompts_folder
from draftlight_backend.serving.worker import Worker
from draftlight_models.hub.choice import PairChoice
from draftlight_models.hub.library import local_models
from tests.support.gguf_files import write_gguf
from tests.support.library import hub, pull  # noqa: F401
from tests.support.processes import wait_for
from tests.support.replies import request
from tests.support.serving import serving

# ruff: noqa: F811 - these are fixtures


@pytest.fixture
def app(hub, pair, tmp_path):
    write_gguf(pair[0], tmp_path / "mine/maker/Small-Q8_0.gguf", "Q8_0")
    assert main(["models", "list", "--model-folder", str(tmp_path / "mine")]) == 0
    pull("test/tiny")
    own = shutil.copytree(pair[0], tmp_path / "own")
    with serving(LoadOptions(str(own), device="cpu", context=200)) as app:
        app.worker.wait_until_loaded()
        with httpx.Client(base_url=app.address, trust_env=False, timeout=120) as app.http:
            yield app


def complete(app, model, prompt="hi"):
    return app.http.post("/v1/completions", json={"model": model, "prompt": prompt, "max_tokens": 2})


def listed(app):
    return [model["id"] for model in app.http.get("/v1/models").json()["data"]]


def test_a_request_loads_the_model_that_it_names_and_never_downloads(app, hub, pair, tmp_path):
    assert listed(app) == ["own", "test/tiny", "Small-Q8_0"]
    hub.requests.clear()
    assert complete(app, "small-q8_0").json()["model"].endswith("Small-Q8_0.gguf")
    assert listed(app) == ["Small-Q8_0", "test/tiny", "own"]
    assert complete(app, "tiny").json()["model"] == complete(app, "default").json()["model"] == "test/tiny"
    for unknown in ("test/draft", str(pair[0]), "gpt-4o", 7):
        assert complete(app, unknown).json()["error"]["code"] == "model_not_found"
    assert hub.requests == []

    assert (
        main(["models", "forget", str(tmp_path / "mine")])
        == main(["models", "forget", str(tmp_path / "own")])
        == 0
    )
    assert [model.name for model in local_models()] == ["test/tiny"]
    assert (
        main(["models", "forget", str(tmp_path / "own")])
        == main(["models", "list", "--model-folder", "?"])
        == 1
    )


def test_a_client_lists_models_during_the_users_switch_and_cannot_call_it_off(app, hub):
    hub.weights_released.clear()
    app.worker.slot.switch(PairChoice("test/draft"))
    assert listed(app)[:2] == ["own", "test/tiny"]
    assert (complete(app, "test/tiny").status_code, complete(app, "own").status_code) == (503, 200)
    assert app.worker.slot.wanted.pair.model == "test/draft"
    hub.weights_released.set()


def test_unloading_frees_the_pair_and_the_next_request_brings_it_back(app, tmp_path):
    pair = weakref.ref(app.tap.engine.pair)
    app.tap = None
    app.worker.unload()
    wait_for(lambda: app.http.get("/health").json()["status"] == "unloaded")
    assert pair() is None and listed(app)[0] == "own"
    assert complete(app, "default", "a long prompt " * 10).status_code == 200
    assert app.http.get("/health").json()["status"] == "ready"
    app.worker.unload()
    wait_for(lambda: app.worker.status.is_unloaded)
    assert not list(prompts_folder().glob("*/*"))  # the API's prompts stay off the disk
    shutil.rmtree(tmp_path / "own")
    assert "no longer on disk" in complete(app, "default").json()["error"]["message"]
    assert complete(app, "test/tiny").status_code == 200


def test_an_idle_worker_unloads_and_a_queued_reply_wakes_it(pair):
    worker = Worker(Loader(LoadOptions(str(pair[0]), device="cpu")), lambda status: None, idle_s=0.01)
    worker.start()
    for _ in range(2):
        wait_for(lambda: getattr(worker.status, "is_unloaded", False))
        assert list(worker.events(request(limit=2), Steering(Speculation())))[-1].reason == "length"
    assert worker.close(30)


def test_short_names_differ(tmp_path):
    paths = [tmp_path / each for each in ("a/x/m.gguf", "b/x/M.gguf", "a/n-00001-of-00002.gguf", "a/default")]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    names = short_names([*map(str, paths), "owner/m"])
    assert list(names.values()) == ["a/x/m", "b/x/M", "n", "a/default", "owner/m"]
