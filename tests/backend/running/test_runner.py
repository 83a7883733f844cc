"""Whatever a cache has been through, the next logits equal a cold start's."""

import random

import pytest
import torch

from draftlight_backend.events import Round
from draftlight_backend.requests import Speculation, Steering
from draftlight_backend.running.prompt_cache import shared_prefix
from draftlight_models.text.message import Message
from tests.support.replies import load, reply, request


def runners(engine):
    return engine.pair.target, engine.pair.draft


@pytest.mark.parametrize(("quant", "tolerance"), [("int8", 0), ("none", 1e-4)])
@pytest.mark.parametrize("seed", range(3))
@torch.inference_mode()
def test_any_mix_of_actions_leaves_both_caches_true(pair, quant, tolerance, seed):
    chance, engine = random.Random(seed), load(*pair, quant=quant)
    chats = [[Message("user", "the quick brown fox")], [Message("user", "the quick brown dog")]]
    for _ in range(12):
        chat = chance.choice(chats)
        action = chance.choice(["repeat", "edit", "go on"])
        if action == "edit":
            chat[-1] = Message("user", chat[-1].content[:-3] + chance.choice(["cat", "dog", "a"]))
        elif action == "go on":
            chat += [
                Message("assistant", reply(engine, chat, k=2, limit=6).text),
                Message("user", "and then"),
            ]
        steering = Steering(Speculation(4))
        for event in engine.reply(request(chat, limit=25, temperature=0.5, seed=seed), steering):
            if isinstance(event, Round):
                steering.speculation = Speculation(
                    chance.choice([0, 1, 4, 16]), chance.choice(["model", "lookup"])
                )
                steering.cancelled = chance.random() < 0.1

        for used, cold in zip(runners(engine), runners(load(*pair, quant=quant)), strict=True):
            tokens = used._cached + chance.choice([[], [5]])
            torch.testing.assert_close(
                used.score(tokens).logits, cold.score(tokens).logits, atol=tolerance, rtol=0
            )


@pytest.mark.parametrize("quant", ["int8", "none"])
def test_greedy_text_is_the_same_for_every_k_and_drafter(pair, quant):
    engine = load(*pair, quant=quant, context=100)
    plain = reply(engine, "the lazy dog")
    assert len(plain.prompt_ids + plain.ids) == 100
    for k in (1, 3, 16):
        drafted = reply(engine, "the lazy dog", k=k)
        assert drafted.ids == reply(engine, "the lazy dog", k=k, drafter="lookup").ids == plain.ids
        assert {"accepted", "resampled"} <= set(drafted.origins)


def test_shared_prefix():
    for length in range(12):
        for shared in range(length + 1):
            same = list(range(shared))
            assert shared_prefix(list(range(length)), [*same, -1, *range(shared + 1, 9)]) == shared
            assert shared_prefix(same, list(range(length))) == shared
