"""Replies take turns, and none comes out otherwise for it."""

import queue
import random
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from draftlight_backend.events import Finished, Paused, Round
from draftlight_backend.machine.host import BUDGET_VARIABLE
from draftlight_backend.requests import Speculation, Steering
from draftlight_backend.serving import line, worker
from draftlight_backend.serving.line import Job
from draftlight_backend.speculation.drafters import shortlist
from draftlight_backend.structure import Structure
from tests.backend.running.test_prompt_cache import MODELS
from tests.support.checkpoints import write_checkpoint, write_sentencepiece_tokenizer
from tests.support.drafters import KINDS
from tests.support.processes import wait_for
from tests.support.replies import Reply, certain, load, request, scripted

TEXT = "the quick brown fox jumps over the lazy dog. "


def in_turns(engine, asked, speculation):
    """Every reply gives way at each chance, to one of the others."""
    chance = random.Random(0)
    events = [[] for _ in asked]
    running = {
        index: engine.reply(each, Steering(speculation, is_turn_over=lambda: True))
        for index, each in enumerate(asked)
    }
    while running:
        index = chance.choice(list(running))
        for event in running[index]:
            if not (events[index] and isinstance(events[index][-1], Finished)):
                events[index].append(event)
            if isinstance(event, Paused):
                break
        else:
            del running[index]
    return list(map(Reply, events))


def drafts_and_logprobs(reply):
    rounds = [event for event in reply.events if isinstance(event, Round)]
    return [(each.drafted, each.accepted, each.drafter) for each in rounds], reply.tokens


def check_turns(engine, drafter):
    """Under the exact rule a seed's text hangs on every draft, so any state that leaked would show."""
    asked = [
        replace(request(TEXT * 3, 30, temperature=1, seed=1, repetition_penalty=1.3), logprobs=2, trace=True),
        replace(request("a dog " * 20, 20, temperature=0.8, seed=2, top_k=20), cache_scope="api"),
        replace(request("b", 12), structure=Structure({"type": "array"}), logit_bias=((50, 3.0),)),
    ]
    speculation = Speculation(3, drafter, "exact")
    alone = [Reply(list(engine.reply(replace(each, cold=True), Steering(speculation)))) for each in asked]
    engine.pair.invalidate_caches()
    mixed = in_turns(engine, asked, speculation)
    assert sum(isinstance(event, Paused) for event in mixed[0].events) > 5
    assert list(map(drafts_and_logprobs, mixed)) == list(map(drafts_and_logprobs, alone))


@pytest.mark.parametrize(("family", "quant"), [*((name, "int8") for name in MODELS), ("qwen3.5", "none")])
def test_replies_that_take_turns_are_those_that_run_alone(tmp_path, family, quant):
    target = write_checkpoint(tmp_path / "target", **MODELS[family])
    draft = write_checkpoint(tmp_path / "draft", noise=0.08, **MODELS[family])
    check_turns(load(target, draft, quant=quant, context=400, threads=1), "auto")


@pytest.mark.parametrize("kind", ["mtp", "assistant", "dflash"])
def test_a_trained_drafter_keeps_its_states(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(shortlist, "LEAST_FREQUENT", 64)
    engine = load(*KINDS[kind][0](tmp_path), quant="int8", context=400, threads=1)
    check_turns(engine, "mtp" if kind == "mtp" else "model")


def test_a_draft_of_another_vocabulary_keeps_its_own_chat(pair, tmp_path):
    draft = write_sentencepiece_tokenizer(write_checkpoint(tmp_path))
    check_turns(load(pair[0], draft, quant="int8", context=400, threads=1), "model")


def test_a_reply_that_memory_cannot_hold_runs_on(pair, monkeypatch):
    monkeypatch.setenv(BUDGET_VARIABLE, "0")
    (reply,) = in_turns(load(pair[0], context=400), [request(TEXT * 3, 5)], Speculation(0))
    assert not any(isinstance(event, Paused) for event in reply.events)


@pytest.fixture
def endless(monkeypatch):
    """A worker whose model writes until it is stopped."""
    monkeypatch.setattr(worker, "TURN_S", 0)
    monkeypatch.setattr(worker, "TURN_TO_COPYING", 0)
    engine = scripted(lambda tokens: certain(tokens[0]), context=10**6)
    served = worker.Worker(SimpleNamespace(load=lambda choice, report: engine), lambda status: None)
    served.start()
    yield served
    assert served.close(30)


def begin(served, prompt, limit=None, **fields):
    events = queue.SimpleQueue()
    job = Job(replace(request(prompt, limit), **fields), Steering(Speculation(2)), events.put)
    served.submit(job)
    return job.steering, events


def text_of(events):
    heard = [events.get(timeout=30)]
    while not isinstance(heard[-1], Finished):
        heard.append(events.get(timeout=30))
    return Reply(heard).text


def test_a_short_request_is_answered_while_a_long_reply_goes_on(endless):
    long, long_events = begin(endless, "a")
    wait_for(lambda: long_events.qsize() > 3)
    endless.forget("a chat")  # which holds nobody up either
    assert text_of(begin(endless, "b", 3)[1]) == "bbb"
    long.cancelled = True
    assert set(text_of(long_events)) == {"a"}


def test_what_is_timed_runs_alone_and_nothing_passes_it(endless):
    long, long_events = begin(endless, "a")
    _, timed = begin(endless, "b", 3, cold=True)
    _, later = begin(endless, "c", 3)
    written = long_events.qsize()
    wait_for(lambda: long_events.qsize() > written + 20)
    assert timed.empty() and later.empty()
    long.cancelled = True
    assert (text_of(timed), text_of(later)) == ("bbb", "ccc")


def test_only_so_many_replies_begin(endless, monkeypatch):
    monkeypatch.setattr(line, "MOST_BEGUN", 2)
    (first, _), (_, second), (_, third) = (begin(endless, prompt) for prompt in "abc")
    wait_for(lambda: second.qsize() > 20)
    assert third.empty()
    first.cancelled = True
    wait_for(lambda: third.qsize() > 3)


def test_a_task_waits_for_the_replies_that_have_begun(endless):
    long, events = begin(endless, "a")
    done = threading.Event()
    task = threading.Thread(target=endless.with_models, args=(lambda _: done.set(), Steering(Speculation())))
    task.start()
    wait_for(lambda: events.qsize() > 50)
    assert not done.is_set()
    long.cancelled = True
    assert done.wait(30)
    task.join()
