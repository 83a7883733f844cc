"""What the Models panel's routes answer, without the page."""

import shutil
from dataclasses import replace

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from draftlight.api.errors import ApiError
from draftlight.ui.routes.models import model_routes
from draftlight.ui.views.surroundings import model_label
from draftlight_backend.backends.interface import HOST_OVERHEAD_BYTES
from draftlight_backend.loading import probe
from draftlight_backend.machine import device
from draftlight_backend.machine.host import HostMemory
from draftlight_models.hub.choice import PairChoice, load_remembered
from draftlight_models.hub.own_models import forget_path
from draftlight_models.hub.sources import fetch_weights, locate
from draftlight_models.progress import ignore_progress, size_in_words
from tests.support.gguf_files import write_gguf
from tests.support.library import hub, library  # noqa: F401
from tests.support.pretend_gpu import pretend_gpu
from tests.support.processes import wait_for
from tests.support.workers import settled, started, worker  # noqa: F401

# ruff: noqa: F811 - these are fixtures


class Panel:
    def __init__(self, worker):
        app = FastAPI()
        app.include_router(model_routes(worker))
        app.add_exception_handler(ApiError, lambda request, error: error.response())
        self.http = TestClient(app, base_url="http://127.0.0.1/ui/models")

    def post(self, route, **body):
        return self.http.post(route, json={name: str(value) for name, value in body.items()}).json()

    def rows(self):
        return {row["model"]: row for row in self.http.get("on-disk").json()["models"]}


@pytest.fixture
def panel(worker):
    return Panel(worker)


def pull(name):
    fetch_weights([source := locate(name, ignore_progress)], ignore_progress)
    return source


def leave_free(worker, monkeypatch, size):
    memory = HostMemory(10**10, HOST_OVERHEAD_BYTES + size)
    monkeypatch.setattr(probe, "host_memory", lambda: memory)
    worker.slot.loader.machine = replace(worker.slot.loader.machine, memory=memory)


def test_each_model_on_disk_says_whether_it_loads_and_which_drafts_suit_it(library, panel, pair):
    assert panel.rows()[str(pair[0])]["keeper"] == "Your file"
    forget_path(str(pair[0]))
    for name in ("test/files:Q4_0", "test/draft", "test/foreign"):
        pull(name)
    rows = panel.rows()
    assert {
        name: (row["keeper"], row["removable"]) for name, row in rows.items() if "test" not in name[:4]
    } == {
        library.large: ("LM Studio", False),
        "ollama:small:latest": ("Ollama", False),
        "ollama:cut:latest": ("Ollama", False),
    }
    for name in (library.large, "test/files:Q4_0"):
        assert [pair["draft"] for pair in rows[name]["pairs"]] == ["test/draft", "ollama:small:latest", None]
        assert all(pair["fits"] for pair in rows[name]["pairs"])
    assert "cut short" in rows["ollama:cut:latest"]["problem"] and rows["ollama:cut:latest"]["pairs"] == []
    for name in (library.large, "ollama:small:latest"):
        assert "problem" in panel.post("remove", model=name)
    assert panel.rows().keys() == rows.keys()


def test_a_model_that_is_too_large_comes_with_settings_that_fit(library, started, pair, monkeypatch):
    worker = started(pair[0], context=8192)
    settled(worker)
    leave_free(worker, monkeypatch, 7_000_000)
    panel = Panel(worker)
    listed = panel.rows()[library.large]["pairs"][-1]
    checked = panel.post("check", model=library.large)
    assert not listed["fits"] and listed["memory"].startswith("Needs 3")
    assert listed["smaller"] == checked["smaller"] and "a context of 4,096" in listed["smaller"]["words"]
    panel.post("switch", model=library.large, device="cpu", quant="auto")
    assert (settled(worker).model, worker.status.context) == (library.large, 4096)


@pytest.mark.parametrize("field", ["model", "draft"])
def test_several_gguf_files_give_a_picker_with_sizes_and_fit(hub, library, panel, worker, monkeypatch, field):
    pull("test/files:Q8_0")
    picker = panel.post("check", **{"model": library.large, field: "test/files"})
    sizes = {path.stem[6:]: size_in_words(path.stat().st_size) for path in hub.models["test/files"].iterdir()}
    assert picker["field"] == field
    assert [(each["label"], each["size"], each["on_disk"], each["fits"]) for each in picker["variants"]] == [
        (kind, sizes[kind], kind == "Q8_0", True) for kind in ("Q4_0", "Q8_0", "F16")
    ]
    leave_free(worker, monkeypatch, 0)
    assert not any(each["fits"] for each in panel.post("check", model="test/files")["variants"])


def test_each_setting_gives_the_memory_that_a_load_then_plans_for(library, started):
    worker = started(library.folder, context=None)
    settled(worker)
    panel = Panel(worker)
    before = panel.post("settings", device="cpu", quant="none")
    assert before["is_changed"] and not panel.post("settings")["is_changed"]
    labels = {each["value"]: each["label"] for each in before["options"]["context"]}
    assert list(labels) == [None, 1024, 2048, 4096, 8192] and len(set(labels.values())) == 5
    panel.post("reload", device="cpu", quant="none", context=8192)
    assert settled(worker).context == 8192
    needed = worker.slot.engine.pair.fast_paths.plan.needed_bytes
    assert labels[8192] == f"8,192 tokens · {size_in_words(needed)}"


def test_a_precision_that_a_file_does_not_take_says_what_runs(started, pair, tmp_path):
    worker = started(write_gguf(pair[0], tmp_path / "model.gguf", "Q4_0"), quant="int8")
    assert "runs as its file has it, in Q4_0" in " ".join(settled(worker).notices)
    panel = Panel(worker)
    labels = [each["label"].partition(" · ")[0] for each in panel.post("settings")["options"]["quant"]]
    assert labels == ["Auto (Q4_0)", "Unquantised", "int8 (runs as Q4_0)", "int4 (runs as Q4_0)"]
    assert "CPU, Q4_0" in panel.post("settings")["running"]


def test_an_idle_gpu_is_tried_only_once_it_is_picked(panel, monkeypatch):
    pretend_gpu(monkeypatch, free_bytes=10**8)
    monkeypatch.setattr(device, "device_names", lambda: {"cuda:0": "Pretend GPU", "cpu": "CPU"})
    labels = [each["label"] for each in panel.post("settings")["options"]["device"]]
    assert labels == ["Auto", "Pretend GPU", "CPU · 316 MB"]
    picked = panel.post("settings", device="auto", context=128)
    assert not picked["fits"] and "100 MB is free" in picked["memory"]
    assert picked["options"]["device"][0]["label"].endswith("too large")


@pytest.mark.parametrize("way", ["snapshot", "links", "draft", "GGUF file"])
def test_a_model_in_use_through_a_path_keeps_its_name_and_cannot_be_removed(
    library, panel, worker, pair, tmp_path, way
):
    name = "test/files:Q4_0" if way == "GGUF file" else "test/tiny"
    path = pull(name).path
    if way == "links":
        (tmp_path / "tiny").mkdir()
        for file in path.iterdir():
            (tmp_path / "tiny" / file.name).symlink_to(file)
        path = tmp_path / "tiny"
    worker.slot.switch(PairChoice(str(pair[0]), str(path)) if way == "draft" else PairChoice(str(path)))
    shown = {"draft": "draft: tiny", "GGUF file": "<b>large-Q4_0.gguf"}.get(way, "<b>tiny</b>")
    assert shown in model_label(settled(worker))
    assert panel.rows()[name]["role"] == ("Drafting" if way == "draft" else "In use")
    for each in (name, name.partition(":")[0]):
        assert "is in use" in panel.post("remove", model=each)["problem"]
    assert path.exists()


def test_either_model_of_a_cancelled_pair_resumes_both_until_it_is_removed(hub, panel, worker):
    pull("test/tiny")
    hub.weights_released.clear()
    panel.post("switch", model="test/tiny", draft="test/draft")
    wait_for(lambda: worker.slot.attempt.progress.done)
    panel.post("cancel")
    cached = [row for row in panel.rows().values() if row["removable"]]
    resumed = [(row["resume"]["model"], row["resume"]["draft"]) for row in cached]
    assert resumed == [("test/tiny", "test/draft")] * 2
    wait_for(lambda: panel.post("remove", model="test/draft") == {})  # once the download has let go
    assert load_remembered().paused == () and panel.rows()["test/tiny"]["resume"] is None


def test_a_row_that_another_tab_removed_downloads_nothing_and_removes_nothing_else(hub, library, panel, pair):
    shutil.copytree(pair[0], hub.models["test/files"], dirs_exist_ok=True)
    for name in ("test/files", "test/files:Q4_0"):
        pull(name)
    offer = panel.rows()["test/files"]["pairs"][-1]
    assert panel.post("remove", model="test/files") == {}
    hub.requests.clear()
    answer = panel.post("switch", model=offer["model"], on_disk=offer["on_disk"])
    assert "test/files is no longer on disk" in answer["problem"] and hub.requests == []
    assert "removed already" in panel.post("remove", model="test/files")["problem"]
    assert panel.rows()["test/files:Q4_0"]["ready"]


@pytest.mark.parametrize("name", ["test/tiny", "test/files:Q4_0"])
def test_a_damaged_file_in_the_cache_is_marked_and_can_be_downloaded_again(library, panel, worker, name):
    source = pull(name)
    file = source.path if source.gguf_files else source.folder / "model.safetensors"
    whole = file.read_bytes()
    file.write_bytes(whole[:-9])
    row = panel.rows()[name]
    assert row["damaged"] and row["pairs"] == []
    assert f"models pull {name}" in panel.post("check", model=name)["problem"]
    panel.post("switch", model=row["resume"]["model"], mend="yes")
    assert settled(worker).model == name and file.read_bytes() == whole
    assert not panel.rows()[name]["damaged"]


def test_check_names_what_is_wrong_with_a_folder(library, panel, pair, tmp_path):
    cut = shutil.copytree(pair[0], tmp_path / "mine" / "cut") / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-9])
    (tmp_path / "empty").mkdir()
    assert "empty holds no model" in panel.post("check", model=tmp_path / "empty")["problem"]
    assert f"There is one in {cut.parent}" in panel.post("check", model=tmp_path / "mine")["problem"]
    assert "cut short" in panel.post("check", model=cut.parent)["problem"]
    as_draft = panel.post("check", model=pair[0], draft=cut.parent)
    assert "cut short" in as_draft["problem"] and as_draft["offer_lookup"]
    (warning,) = panel.post("check", model=pair[0], draft=library.folder)["warnings"]
    assert "3.4 times the size of its target" in warning
    assert panel.post("check", model=library.folder, draft=pair[0])["warnings"] == []


def test_a_path_may_be_pasted_as_a_file_manager_or_a_shell_gives_it(panel, worker, pair, tmp_path):
    folder = shutil.copytree(pair[1], tmp_path / "my model's")
    escaped = str(folder).replace(" ", "\\ ").replace("'", "\\'")
    for typed in (f'"{folder}"', f" '{folder}' ", f"“{folder}”", f"& '{folder}'", folder.as_uri(), escaped):
        answer = panel.post("check", model=typed, draft=typed)
        assert (answer["model"], answer["draft"]) == (str(folder), str(folder))
    panel.post("switch", model=f'"{folder}"')
    assert settled(worker).model == str(folder) and load_remembered().chosen == (str(folder), None)


def test_a_check_leaves_no_row(library, panel):
    before = panel.rows().keys()
    for name in ("test/tiny", "test/sharded", "test/files:Q4_0"):
        assert panel.post("check", model=name)["download"]
    assert panel.rows().keys() == before


def test_browsing_shows_gguf_files_and_model_folders(library, panel, tmp_path):
    badges = {
        each["name"]: each["model"] for each in panel.post("folders", path=tmp_path / "small.gguf")["entries"]
    }
    assert (badges["small.gguf"][:4], badges["large"], badges["files"]) == ("GGUF", "Model", None)


def test_the_routes_refuse_what_they_should(panel, worker):
    for body in (b"{", b"[]", b'{"model": 1}', b"\xff"):
        assert panel.http.post("switch", content=body).status_code == 400
    assert all(panel.http.get(route).is_client_error for route in ("switch", "cancel", "remove", "reload"))
    for route, body, cause in (
        ("switch", {"model": " "}, "Give a hub id"),
        ("check", {"model": '""'}, "Give a hub id"),
        ("check", {"model": "test/gated"}, "gated"),
        ("remove", {"model": "../.."}, "neither a folder"),
        ("reload", {"device": "cpu", "context": "-5"}, "whole number"),
        ("reload", {"device": "cpu", "context": "1"}, "at least 2"),
        ("reload", {"device": "cpu", "quant": "int3"}, "quant must be one of"),
        ("settings", {"device": "tpu"}, "device must be"),
    ):
        assert cause in panel.post(route, **body)["problem"]
    assert worker.slot.attempt is None
