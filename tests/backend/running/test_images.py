"""Each family that sees gives transformers' logits, and speculation and the caches go on working."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from draftlight_backend.requests import Speculation, Steering
from tests.support.pictures import about, noise
from tests.support.pretend_gpu import pretend_gpu
from tests.support.replies import Reply, load
from tests.support.seeing import SEERS, oracle_logits, write_seer

WIDE, TALL, OTHER = noise(0, (131, 77)), noise(1, (50, 120)), noise(2, (131, 77))
TWO = about("the lazy", WIDE, "dog and", TALL, "the fox", limit=6)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda name: write_seer(tmp_path_factory.mktemp("seer"), name))


def answer(engine, asked, k=0, drafter="auto", **fields):
    return Reply(list(engine.reply(replace(asked, **fields), Steering(Speculation(k, drafter)))))


def error_of(engine, folder, name):
    """Gives the largest error in the log-probabilities of each token's likeliest twenty."""
    reply = answer(engine, TWO, 2, logprobs=20)
    logits = oracle_logits(folder, name, reply.prompt_ids + reply.ids, TWO.images)
    expected = logits[len(reply.prompt_ids) - 1 :][: len(reply.ids)].log_softmax(-1).topk(20).values
    found = torch.tensor([[each.value for each in token.logprobs[1:]] for token in reply.tokens])
    return float((found - expected).abs().max())


@pytest.mark.parametrize("way", ["eager", "native", "graphs"])
@pytest.mark.parametrize("name", SEERS)
def test_logits_after_two_images_match_transformers(folders, monkeypatch, name, way):
    if way == "graphs":
        pretend_gpu(monkeypatch)
    engine = load(folders(name), quant="int8" if way == "native" else "none", context=700, threads=1)
    print(name, way, error := error_of(engine, folders(name), name))
    assert error < (0.15 if way == "native" else 1e-3)
