"""A draft on the CPU reads fewer bytes: 5-bit layers, and only the likely part of its head."""

from dataclasses import replace

import pytest
import torch

from draftlight_backend.backends import native
from draftlight_backend.backends.interface import NetworkPlan
from draftlight_backend.speculation.drafters import shortlist
from draftlight_backend.speculation.drafters.interface import ChatView
from draftlight_backend.speculation.drafters.shortlist import Shortlist
from draftlight_models.config.shapes import SHAPES
from tests.support.replies import load, reply

FREQUENT = 96


@pytest.fixture
def tiny_models_count(monkeypatch):
    monkeypatch.setattr(shortlist, "LEAST_FREQUENT", FREQUENT)
    monkeypatch.setattr(shortlist, "is_worth_shrinking", lambda draft, target: True)
    monkeypatch.setattr(native, "is_worth_shrinking", lambda draft, target: True)


@pytest.fixture
def engine(pair, tiny_models_count):
    return load(*pair)


def scored_ids(runner):
    return runner.score([5]).logits[0].isfinite().nonzero().flatten().tolist()


def test_only_a_sizeable_draft_of_another_model_is_shrunk():
    target, draft = SHAPES["smollm2-1.7b"]
    assert [native.bits_for(NetworkPlan(draft, quant, target)) for quant in ("int8", "int4")] == [5, 5]
    assert native.bits_for(NetworkPlan(draft, "int8", replace(draft))) == 8
    assert native.bits_for(NetworkPlan(SHAPES["tiny"][1], "int4", target)) == 8


def test_the_list_holds_the_first_ids_the_chats_and_the_targets_likely_ones(engine):
    runner = engine.pair.draft
    listed = Shortlist(runner.step)
    listed.update([1, 2, 130])
    assert scored_ids(runner) == [*range(FREQUENT), *range(128, 144)]
    logits = torch.zeros(2, 300)
    logits[0, 3], logits[0, 250], logits[1, 7], logits[1, 200] = 20, 13, 20, 15
    listed.note_likely(logits)
    listed.update([1, 2, 130, 3])
    assert scored_ids(runner) == [*range(FREQUENT), *range(128, 144), *range(192, 208)]
    listed.clear()
    listed.update([1])
    assert scored_ids(runner) == [*range(FREQUENT)]


def test_text_that_keeps_missing_the_list_gets_the_whole_head_until_it_stops(engine):
    runner = engine.pair.draft
    listed = Shortlist(runner.step)
    foreign = [100, 140, 180, 220]
    listed.update(foreign)
    assert len(scored_ids(runner)) == 300
    listed.update(foreign + [1] * 40)
    assert len(scored_ids(runner)) == FREQUENT + 4 * 16


def test_greedy_text_is_unchanged_and_a_seed_repeats_whatever_came_before(engine):
    assert {segment.format for segment in engine.pair.draft.step.network.layers[0].feed_forward.gate_up} == {
        "Q5_0"
    }
    first = reply(engine, "the fox", 3, "model", limit=24, temperature=1, seed=1)
    plain, *drafted = (reply(engine, "a user", k, "model", limit=24).ids for k in (0, 3, "auto"))
    assert drafted == [plain, plain]
    assert reply(engine, "the fox", 3, "model", limit=24, temperature=1, seed=1).ids == first.ids


@torch.inference_mode()
def test_p_is_the_restricted_distribution(engine, monkeypatch):
    monkeypatch.setattr(shortlist, "MOST_MISSES", 1)
    reply(engine, "a", 0, limit=1, temperature=1)  # sets the sampler up
    drafter, sampler = engine.pair.drafters[-1], engine.pair.sampler
    drafter.begin_reply([5, 6], ChatView((), None, 2))
    (p,) = drafter.propose([5, 6], 1, sampler, None).probabilities
    engine.pair.draft.step.head_filter.restrict(300)
    torch.testing.assert_close(p[:FREQUENT], engine.pair.draft.score([5, 6]).logits[0, :FREQUENT].softmax(-1))
    assert not p[FREQUENT:].any()
