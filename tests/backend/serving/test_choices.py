"""A choice is kept from the moment it is made, and only a first run or the user starts a download."""

import json
import queue
import shutil
import threading
from pathlib import Path

import pytest

from draftlight.chats.storage.keeper import Keeper
from draftlight.settings import ReplySettings
from draftlight.ui.preferences import Preferences
from draftlight.ui.tabs import Tabs
from draftlight.ui.views.models.fitting import settings_in_force
from draftlight_backend.backends.interface import HOST_OVERHEAD_BYTES
from draftlight_backend.loading import pipeline, probe
from draftlight_backend.loading.loader import Loader
from draftlight_backend.loading.remembered import settings_of, unfinished_pairs
from draftlight_backend.machine.host import HostMemory
from draftlight_backend.measure.doctor import diagnose
from draftlight_backend.requests import LoadOptions, Speculation
from draftlight_models.hub import client, transfer
from draftlight_models.hub.catalog import QUICK_START
from draftlight_models.hub.choice import (
    PairChoice,
    Remembered,
    RunSettings,
    choice_file,
    load_remembered,
    save_choice,
    update_remembered,
)
from draftlight_models.hub.sources import fetch_weights, locate
from draftlight_models.progress import ignore_progress
from tests.support.checkpoints import DEFAULT_MODEL, MEDIUM, SMALL, write_checkpoint
from tests.support.library import hub  # noqa: F401
from tests.support.pretend_gpu import pretend_gpu
from tests.support.processes import wait_for
from tests.support.workers import answer, saved_pair, settled, started, worker  # noqa: F401

# ruff: noqa: F811 - `hub`, `started` and `worker` are fixtures

GB = 10**9


@pytest.fixture(autouse=True)
def catalogue(hub, pair, monkeypatch):
    hub.models |= {DEFAULT_MODEL: hub.models["test/sharded"], MEDIUM: pair[0], SMALL: pair[1]}
    monkeypatch.setattr(probe, "host_memory", lambda: HostMemory(16 * GB, 16 * GB))
    monkeypatch.setattr("draftlight_backend.loading.default_pair.free_disk_bytes", lambda: 1000 * GB)


def downloading(worker, name):
    wait_for(lambda: name in (progress := worker.slot.attempt.progress).label and progress.done)


def pair_of(worker):
    info = settled(worker)
    return info.model, info.draft_model


def downloaded(hub):
    return {name for name, *_ in hub.weight_requests}


def test_a_folder_that_has_moved_is_named_at_once_and_runs_again_when_it_is_back(
    hub, started, pair, tmp_path
):
    folder = tmp_path / "drive" / "model"
    save_choice(PairChoice(str(folder)))
    worker = started()
    assert f"no longer on disk: {folder}" in settled(worker).message
    assert worker.slot.loader.machine is None and hub.requests == []
    shutil.copytree(pair[0], folder)
    worker.slot.reload()
    assert pair_of(worker) == (str(folder), None) and hub.requests == []


def test_doctor_names_a_missing_choice_and_still_checks_the_machine(hub, tmp_path):
    save_choice(PairChoice(str(tmp_path / "gone")))
    facts = diagnose(LoadOptions(device="cpu", threads=1), ignore_progress)
    assert facts["error"] is None and "no longer on disk" in facts["notices"][0] and hub.requests == []


def test_quick_start_resumes_after_a_quit_and_the_message_still_waits(hub, started, tmp_path):
    hub.weights_released.clear()
    first = started()
    keeper = Keeper(tmp_path / "chats.sqlite")
    downloading(first, DEFAULT_MODEL)
    first.slot.switch(QUICK_START.choice())
    chat = Tabs(first, keeper, Preferences(keeper, ReplySettings(), {})).new_chat()
    chat.send("the fox", [], ReplySettings(max_tokens=3), Speculation(2))
    downloading(first, MEDIUM)
    assert first.close(30)
    keeper.close()
    wait_for(lambda: all(each.name != "draftlight-pull" for each in threading.enumerate()))  # as on a quit
    hub.weight_requests.clear()

    second = started()
    keeper = Keeper(tmp_path / "chats.sqlite")
    (turn,) = Tabs(second, keeper, Preferences(keeper, ReplySettings(), {})).open(chat.record.id).shown()
    assert (turn.ending, turn.error) == (None, "")
    hub.weights_released.set()
    wait_for(lambda: turn.ending)
    keeper.close()
    assert (turn.model, turn.error, len(turn.tokens)) == (MEDIUM, "", 3)
    assert downloaded(hub) == {MEDIUM, SMALL} and hub.weight_requests[0][2] > 0
    assert (saved_pair(), load_remembered().pending) == ((MEDIUM, SMALL), None)


def test_after_a_quit_the_old_pair_answers_while_the_switch_resumes(hub, started, pair):
    save_choice(PairChoice(str(pair[0])))
    first = started()
    settled(first)
    hub.weights_released.clear()
    first.slot.switch(PairChoice("test/tiny", "test/draft"))
    assert load_remembered().pending == ("test/tiny", "test/draft")
    assert first.close(30)

    second = started()
    assert len(answer(second)) == 8 and second.status.model == str(pair[0])
    hub.weights_released.set()
    assert pair_of(second) == saved_pair() == ("test/tiny", "test/draft")


def test_a_first_download_that_was_cancelled_does_not_start_again_by_itself(hub, started):
    hub.weights_released.clear()
    first = started()
    downloading(first, DEFAULT_MODEL)
    first.slot.cancel_loading()
    assert first.close(30)
    hub.requests.clear()
    assert f"{DEFAULT_MODEL} was stopped" in settled(started()).message and hub.requests == []
    assert unfinished_pairs() == [(DEFAULT_MODEL, SMALL)]


def test_a_choice_after_a_first_start_with_no_hub_ends_the_first_run(hub, started, monkeypatch):
    monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", True)
    first = started()
    settled(first)
    monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", False)
    hub.weights_released.clear()
    first.slot.switch(QUICK_START.choice())
    downloading(first, MEDIUM)
    first.slot.cancel_loading()
    assert first.close(30) and not load_remembered().first_run
    assert f"{MEDIUM} was stopped" in settled(started()).message and DEFAULT_MODEL not in downloaded(hub)


def cancelled_while_checking(started, monkeypatch):
    workers = queue.SimpleQueue()
    with monkeypatch.context() as patch:
        patch.setattr(probe, "check_device_name", lambda name: workers.get().slot.cancel_loading())
        workers.put(worker := started())
        assert "Cancelled" in settled(worker).message
    return worker


def test_try_again_after_a_cancel_during_the_first_check_downloads_the_default(hub, started, monkeypatch):
    worker = cancelled_while_checking(started, monkeypatch)
    assert not load_remembered().first_run and hub.requests == []
    worker.slot.reload()
    assert pair_of(worker) == (DEFAULT_MODEL, SMALL)


def test_a_cancel_during_the_first_check_also_stops_a_choice_that_was_pending(hub, started, monkeypatch):
    update_remembered(lambda before: Remembered(pending=PairChoice("test/tiny"), first_run=False))
    cancelled_while_checking(started, monkeypatch)
    assert "test/tiny was stopped" in settled(started()).message and hub.requests == []


def test_going_back_to_the_value_of_a_flag_is_a_choice_too(worker):
    for context in (64, 128):
        worker.slot.reload(RunSettings("cpu", context=context))
        settled(worker)
    assert load_remembered().settings == RunSettings(context=128)


@pytest.mark.parametrize("case", ["cancelled", "failed", "first download"])
def test_settings_applied_during_a_download_outlast_it(hub, started, pair, case):
    hub.weights_released.clear()
    worker = started(None if case == "first download" else pair[0])
    if case != "first download":
        settled(worker)
        worker.slot.switch(PairChoice("test/tiny"))
    downloading(worker, "Downloading")
    if case == "failed":
        hub.faults += [(404, {})]
    worker.slot.reload(RunSettings("cpu", context=64))
    if case != "failed":
        worker.slot.cancel_loading()
    status = settled(worker)
    assert load_remembered().settings.context == settings_in_force(worker.slot).context == 64
    assert case == "first download" or (status.model, status.context) == (str(pair[0]), 64)
    assert worker.slot.error.startswith("The model was not changed") == (case == "failed")


def test_settings_that_came_with_a_pair_are_not_saved_with_the_next_choice(started, pair, monkeypatch):
    monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", True)
    worker = started()
    settled(worker)
    worker.slot.switch(PairChoice("test/tiny"), RunSettings("cpu", "int4", 64))
    message = settled(worker).message
    worker.slot.dismiss_error()
    assert worker.slot.why_empty == message and load_remembered().settings.context == 64
    worker.slot.switch(PairChoice(str(pair[0])))
    assert settled(worker).context == 128 and load_remembered().settings == RunSettings()


def test_new_settings_never_download_a_model_that_was_removed_while_it_ran(hub, started):
    worker = started("test/tiny")
    settled(worker)
    shutil.rmtree(hub.cache)
    hub.requests.clear()
    worker.slot.reload(RunSettings("cpu", context=64))
    assert settled(worker).context == 128 and "no longer on disk" in worker.slot.error
    assert hub.requests == []


def test_a_cancelled_download_keeps_its_draft_until_it_is_resumed(hub, worker):
    hub.weights_released.clear()
    worker.slot.switch(PairChoice(f"{hub.address}/test/tiny", "test/draft"))
    downloading(worker, "test/tiny")
    worker.slot.cancel_loading()
    assert (saved_pair(), unfinished_pairs()) == (None, [("test/tiny", "test/draft")])
    hub.weights_released.set()
    worker.slot.switch(*unfinished_pairs())
    assert pair_of(worker) == saved_pair() == ("test/tiny", "test/draft")
    assert load_remembered().paused == ()


@pytest.mark.parametrize("fails_at", ["listing", "weights"])
def test_with_the_hub_down_the_catalogues_draft_gives_way_to_lookup(hub, worker, monkeypatch, fails_at):
    fetch_weights([locate(MEDIUM, ignore_progress)], ignore_progress)
    if fails_at == "listing":
        monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", True)
    else:
        monkeypatch.setattr(transfer, "RETRY_WAITS_S", ())
        hub.most_bytes = 0
    worker.slot.switch(QUICK_START.choice())
    assert pair_of(worker) == (MEDIUM, None)
    assert any(f"lookup: the draft {SMALL} is not on disk" in notice for notice in worker.status.notices)
    assert saved_pair() == (MEDIUM, SMALL)


def test_a_cancel_during_the_last_step_of_a_load_keeps_the_old_pair(worker, pair, monkeypatch):
    labels = []

    def cancel(pair):
        labels.append(worker.status.label)
        worker.slot.cancel_loading()

    monkeypatch.setattr(pipeline, "calibrate", cancel)
    worker.slot.switch(PairChoice(str(pair[1])), RunSettings("cpu", "int4", 64))
    wait_for(lambda: len(labels) == 2)
    info = settled(worker)
    assert (info.model, info.context, labels[0]) == (str(pair[0]), 128, "Timing plain decoding")
    assert worker.slot.loader.alive_at_loads == [0, 0, 0] and not choice_file().exists()


def test_settings_apply_without_a_restart_and_hold_after_one(started, pair):
    first = started(pair[0], draft_model=str(pair[1]), context=None)
    settled(first)
    first.slot.reload(RunSettings("cpu", "int4", 256))
    info = settled(first)
    assert (info.context, info.draft_model) == (256, str(pair[1])) and "int4" in info.path
    # Neither the pair nor the device was chosen on the page: they came from flags.
    assert load_remembered() == Remembered(settings=RunSettings(quant="int4", context=256))

    info = settled(started(pair[1], context=None))
    assert info.context == 256 and "int4" in info.path
    assert settled(started(pair[1], context=64)).context == 64
    assert Loader(LoadOptions()).options.context == 256
    assert settings_of(Loader(LoadOptions("a/model/named/in/a/script")).options) == RunSettings()


def test_settings_that_fail_leave_the_old_ones_in_use_and_saved(worker):
    worker.slot.reload(RunSettings("cpu", "none", 64))
    settled(worker)
    worker.slot.reload(RunSettings("cuda:63", "int4", 256))
    assert settled(worker).context == 64
    assert worker.slot.error.startswith("The settings were not changed. There is no device cuda:63")
    assert load_remembered().settings == RunSettings(quant="none", context=64)


@pytest.mark.parametrize(
    ("settings", "cause"), [({"device": "cuda:63"}, "no device cuda:63"), ({"context": 65536}, "models need")]
)
def test_remembered_settings_that_no_longer_work_give_way(started, tmp_path, monkeypatch, settings, cause):
    monkeypatch.setattr(probe, "host_memory", lambda: HostMemory(GB, HOST_OVERHEAD_BYTES + 8_000_000))
    folder = write_checkpoint(tmp_path / "long", max_position_embeddings=65536)
    choice_file().write_text(
        json.dumps({"version": 1, "model": str(folder), "draft": None, "settings": settings})
    )
    info = settled(started(device="auto", context=None))
    assert info.context == 4096 and cause in info.notices[0] and "not in use" in info.notices[0]
    assert load_remembered().settings.given() == settings


def test_the_device_changes_without_a_restart(started, pair, monkeypatch):
    pretend_gpu(monkeypatch)
    card = probe.open_device("auto")
    monkeypatch.setattr(probe, "open_device", lambda name: probe.CPU if name == "cpu" else card)
    worker = started(pair[0], device="auto")
    assert not settled(worker).on_cpu
    worker.slot.reload(RunSettings("cpu", context=128))
    assert settled(worker).on_cpu and len(answer(worker)) == 8
    worker.slot.reload(RunSettings("auto", context=128))
    assert not settled(worker).on_cpu and worker.slot.loader.alive_at_loads == [0, 0, 0]


def test_the_releases_file_opens_and_keeps_its_fields_when_settings_join_them(worker):
    released = Path(__file__).parents[2] / "release" / "bb17f6e" / "model.json"
    shutil.copy(released, choice_file())
    assert load_remembered() == Remembered(PairChoice(MEDIUM, SMALL), first_run=False)
    worker.slot.reload(RunSettings("cpu", "int4", 128))
    settled(worker)
    assert json.loads(choice_file().read_text()) == json.loads(released.read_text()) | {
        "settings": {"quant": "int4"}
    }
