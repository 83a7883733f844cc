"""Switching pairs in the worker, against a mock hub."""

import queue
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftlight_backend.events import EngineInfo, Failed
from draftlight_backend.requests import Speculation, Steering
from draftlight_backend.serving.line import Job
from draftlight_models.errors import DraftlightError
from draftlight_models.hub.choice import PairChoice, choice_file
from tests.support.library import hub  # noqa: F401
from tests.support.pretend_gpu import pretend_gpu
from tests.support.processes import wait_for
from tests.support.replies import request
from tests.support.workers import answer, saved_pair, settled, started, worker  # noqa: F401

# ruff: noqa: F811 - `hub`, `started` and `worker` are fixtures


def test_the_old_pair_answers_during_the_download_and_is_freed_before_the_load(hub, worker):
    before = answer(worker)
    hub.weights_released.clear()
    worker.slot.switch(PairChoice(f"{hub.address}/test/draft", "test/tiny"))
    wait_for(lambda: worker.slot.attempt.progress.done)
    assert answer(worker) == before and isinstance(worker.status, EngineInfo)
    hub.weights_released.set()
    info = settled(worker)
    assert (info.model, info.draft_model, info.context) == ("test/draft", "test/tiny", 128)
    assert worker.slot.loader.alive_at_loads == [0, 0] and saved_pair() == ("test/draft", "test/tiny")


@pytest.mark.parametrize(("fault", "loads"), [("cut short", 1), ("NaN", 3), ("vocabulary", 1)])
def test_a_failed_switch_leaves_the_old_pair_and_says_why(worker, pair, tmp_path, fault, loads):
    before, folder = answer(worker), shutil.copytree(pair[1], tmp_path / "new")
    file = folder / "model.safetensors"
    if fault == "NaN":
        save_file({name: t * torch.nan for name, t in load_file(pair[1] / file.name).items()}, file)
    elif fault == "cut short":
        file.write_bytes(file.read_bytes()[:-9])
    worker.slot.switch(PairChoice(str(folder), "test/mute" if fault == "vocabulary" else None))
    assert settled(worker).model == str(pair[0]) and fault in worker.slot.error
    assert (answer(worker), worker.slot.loader.alive_at_loads, saved_pair()) == (before, [0] * loads, None)


def test_cancelling_a_stalled_download_or_a_load_keeps_the_old_pair(hub, worker, pair):
    hub.weights_released.clear()
    worker.slot.switch(PairChoice("test/draft"))
    wait_for(lambda: worker.slot.attempt.progress.done)
    worker.slot.cancel_loading()
    worker.slot.loader.before_load = worker.slot.cancel_loading
    worker.slot.switch(PairChoice("test/draft"))
    wait_for(lambda: len(hub.weight_requests) == 2)  # so the first has let go of the file
    hub.weights_released.set()
    assert (settled(worker).model, worker.slot.error, saved_pair()) == (str(pair[0]), "", None)
    assert hub.weight_requests[1][2] > 0 and len(worker.slot.loader.alive_at_loads) == 3


def test_a_switch_replaces_the_first_download_and_a_waiting_message_gets_the_new_model(hub, started, pair):
    hub.weights_released.clear()
    worker, inbox = started("test/tiny"), queue.SimpleQueue()
    worker.submit(Job(request(limit=2), Steering(Speculation()), inbox.put))
    wait_for(lambda: worker.status.in_bytes)
    worker.slot.switch(PairChoice(str(pair[1])))
    assert not isinstance(inbox.get(timeout=60), Failed) and settled(worker).model == str(pair[1])


def test_after_the_first_download_is_cancelled_a_model_can_still_be_chosen(hub, started):
    hub.weights_released.clear()
    worker = started("test/tiny")
    wait_for(lambda: worker.status.in_bytes)
    worker.slot.cancel_loading()
    with pytest.raises(DraftlightError, match="Cancelled"):
        answer(worker)
    worker.slot.switch(PairChoice("test/tyni"))
    with pytest.raises(DraftlightError, match="spelling"):
        answer(worker)
    hub.weights_released.set()
    worker.slot.switch(PairChoice("test/tiny"))
    assert len(answer(worker)) == 8


def test_a_pair_in_graphs_is_freed_too(started, pair, monkeypatch):
    pretend_gpu(monkeypatch)
    worker = started(pair[0])
    before = answer(worker)
    worker.slot.switch(PairChoice(*map(str, pair)))
    assert "CUDA graphs" in settled(worker).path and settled(worker).draft_model == str(pair[1])
    assert (answer(worker), worker.slot.loader.alive_at_loads) == (before, [0, 0])


def test_ids_from_the_old_tokenizer_never_reach_the_new_model(worker, pair):
    inbox, tokenised = queue.SimpleQueue(), replace(request(), raw_prompt=worker.whole_prompt(request()))
    job = Job(tokenised, Steering(Speculation()), inbox.put, model=str(pair[0]))
    worker.slot.loader.before_load = lambda: worker.submit(job)
    worker.slot.switch(PairChoice(str(pair[1])))
    assert "switched" in inbox.get(timeout=60).message


def test_a_choice_that_cannot_be_remembered_still_loads_and_says_so(worker, pair):
    choice_file().write_text('{"version": 2}')
    worker.slot.switch(PairChoice(str(pair[1])))
    assert settled(worker).model == str(pair[1]) and "will not be remembered" in worker.slot.error
