"""The prompt cache on disk gives a cold start's bits after a restart, or else nothing at all."""

import os
import random
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from draftlight_backend.requests import Speculation, Steering
from draftlight_backend.running import prompt_files
from draftlight_backend.running.prompt_files import BUDGET_VARIABLE, ChatFiles, prompts_folder
from draftlight_backend.serving.worker import Worker
from tests.backend.running.test_prompt_cache import MODELS, words
from tests.support.checkpoints import write_checkpoint
from tests.support.replies import Reply, load, request

PROMPT = tuple(words(random.Random(0), 300))
OPTIONS = {"quant": "int8", "context": 500, "threads": 1}


@pytest.fixture(autouse=True)
def empty_disk():
    shutil.rmtree(prompts_folder(), ignore_errors=True)
    with torch.inference_mode():
        yield


def after_restart(engine, prompt=PROMPT, chat="chat", **fields):
    """Gives how much was cached, and the reply's tokens with their log-probabilities."""
    engine.pair.invalidate_caches()
    for runner in engine.pair.runners:
        runner.step.cache.clear()
    asked = replace(request(limit=8), raw_prompt=tuple(prompt), logprobs=5, chat_id=chat, **fields)
    reply = Reply(list(engine.reply(asked, Steering(Speculation(2)))))
    return reply.events[0].cached, [(token.id, token.logprobs) for token in reply.tokens], reply.notices


def files():
    return sorted(prompts_folder().glob("*/*"))


@pytest.mark.parametrize("family", MODELS)
def test_a_chat_goes_on_with_the_same_bits_and_a_damaged_file_is_dropped(tmp_path, family):
    model = write_checkpoint(tmp_path, **MODELS[family])
    cached, cold, _ = after_restart(load(model, **OPTIONS))
    engine = load(model, **OPTIONS)
    warm = after_restart(engine)
    assert cached == 0 and warm[0] >= 256 and warm[1] == cold

    longer = [*PROMPT, *(token for token, _ in cold), *range(100)]
    went_on = after_restart(engine, longer)
    assert went_on[0] >= 256 and went_on[1] == after_restart(engine, longer, cold=True)[1]
    edited = [*PROMPT[:100], 7, *PROMPT[101:]]
    assert after_restart(engine, edited)[1] == after_restart(engine, edited, cold=True)[1]

    chance = random.Random(1)
    for damage in (
        lambda data: data[:-1],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        bytes.upper,
    ):
        for path in chance.sample(files(), len(files()) // 2):
            path.write_bytes(damage(path.read_bytes()))
        assert after_restart(engine)[1] == cold
    for path in files():  # each is whole, but under another's name
        shutil.copyfile(files()[0], path) if path != files()[0] else None
    assert after_restart(engine)[1] == cold
    assert after_restart(engine)[:2] == warm[:2]


def test_the_draft_need_not_read_the_chat_again_either(pair):
    engine = load(*pair, **OPTIONS)
    after_restart(engine)
    engine.pair.invalidate_caches()
    assert engine.pair.draft.num_uncached(list(PROMPT)) == 300 - 256


def test_nothing_is_read_for_another_chat_model_or_format(tmp_path):
    model = write_checkpoint(tmp_path)
    engine = load(model, **OPTIONS)
    assert after_restart(engine, chat="")[0] == 0 and not files()
    after_restart(engine)
    assert after_restart(engine, chat="other")[0] == 0
    for options in ({"quant": "int4"}, {"quant": "none"}, {"cache_quant": "int8"}):
        assert after_restart(load(model, **OPTIONS | options))[0] == 0
    assert after_restart(load(model, **OPTIONS | {"context": 400}))[0] == 256
    write_checkpoint(tmp_path, noise=0.1)
    assert after_restart(load(model, **OPTIONS))[0] == 0


def test_the_budget_holds_and_the_oldest_chat_loses_its_end_first(pair, monkeypatch):
    engine = load(pair[0], **OPTIONS)
    after_restart(engine, chat="old")
    budget = 6.9 * files()[0].stat().st_size
    (files()[0].parent / f"killed{prompt_files.UNFINISHED}").write_bytes(b"x")
    monkeypatch.setenv(BUDGET_VARIABLE, str(budget / 1e9))
    after_restart(engine, chat="new")
    assert sum(path.stat().st_size for path in files()) <= budget and len(files()) == 6
    assert [after_restart(engine, chat=chat)[0] for chat in ("new", "old")] == [256, 128]
    monkeypatch.setenv(BUDGET_VARIABLE, "0")
    after_restart(engine, chat="none")
    assert not ChatFiles("none").names


@pytest.mark.skipif(sys.platform == "win32", reason="its profile folder guards them")
def test_only_the_owner_can_read_the_files_and_they_go_with_their_chat_though_no_model_is_loaded(pair):
    engine = load(pair[0], **OPTIONS)
    usual = os.umask(0)
    for chat in ("kept", "deleted"):
        after_restart(engine, chat=chat)
    os.umask(usual)
    assert {path.stat().st_mode & 0o077 for path in [prompts_folder(), *prompts_folder().rglob("*")]} == {0}
    Worker(SimpleNamespace(), print).forget("deleted")
    assert not ChatFiles("deleted").names and len(files()) == 4


def test_a_chat_that_is_deleted_during_its_reply_leaves_nothing(pair):
    engine = load(pair[0], **OPTIONS)
    worker = Worker(SimpleNamespace(load=lambda choice, report: engine), lambda status: None)
    worker.start()
    for _ in worker.events(
        replace(request(limit=50), raw_prompt=PROMPT, chat_id="a"), Steering(Speculation())
    ):
        worker.forget("a")
    assert worker.close(30) and not files()


def test_a_full_disk_is_told_once(pair, monkeypatch):
    monkeypatch.setattr(prompt_files, "SPARE_DISK_BYTES", 2**70)
    engine = load(pair[0], **OPTIONS)
    first, second, third = (after_restart(engine)[2] for _ in range(3))
    assert not first and "nearly full" in second[0] and not third and not files()
