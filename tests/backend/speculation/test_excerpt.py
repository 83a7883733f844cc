"""Under `auto`, a draft model skips the middle of a long chat that it has not read."""

import random

import pytest

from draftlight_backend.speculation.auto.policy import Policy
from draftlight_backend.speculation.drafters.excerpt import OPENING
from draftlight_backend.speculation.drafters.retelling import Language
from draftlight_backend.speculation.drafters.spelling import Speller
from draftlight_backend.speculation.drafters.text import TextDrafter
from tests.support.replies import VOCABULARY, Bytes, always_branching, certain, reply, scripted

MOST = 300
LONG = "".join(random.Random(0).choices("abcdefgh", k=2000))


def next_letter(tokens):
    return certain(ord("a") + (tokens[-1] + tokens[-2]) % 26)


@pytest.fixture(params=["its own tokens", "another vocabulary"])
def engine(request, monkeypatch):
    always_branching(monkeypatch, k=3, most_nodes=0)
    monkeypatch.setattr(Policy, "worth_reading", lambda *_: MOST)
    engine = scripted(next_letter, next_letter, context=4000)
    if request.param == "another vocabulary":
        monkeypatch.setattr(Bytes, "end_tokens", (), raising=False)
        language = Language(Speller(Bytes(), VOCABULARY), Bytes())
        engine.pair.drafters[-1] = TextDrafter(engine.pair.draft, language, language)
    engine.pair.chooser.policy()
    engine.pair.invalidate_caches()
    return engine


def read_for(engine, prompt, k="auto"):
    step = engine.pair.draft.step
    step.rows_read = 0
    result = reply(engine, prompt, k=k, drafter="model", limit=20)
    assert result.ids == reply(engine, prompt, limit=20).ids
    assert result.stats.accepted == result.stats.drafted > 10
    return step.rows_read


def test_it_reads_the_opening_and_the_end(engine):
    assert MOST < read_for(engine, LONG) <= OPENING + MOST + 20
    assert bytes(engine.pair.draft.step.cache).startswith((LONG[:OPENING] + LONG[-MOST:]).encode())


def test_a_growing_chat_is_not_read_again(engine):
    read_for(engine, LONG)
    assert read_for(engine, LONG + "x" * 100) <= 120


def test_a_short_chat_after_a_long_one_is_read_whole(engine):
    read_for(engine, LONG)
    read_for(engine, LONG[1:200])
    assert bytes(engine.pair.draft.step.cache).startswith(LONG[1:200].encode())


def test_a_fixed_k_reads_everything(engine):
    read_for(engine, LONG)
    read_for(engine, LONG, k=3)
    assert bytes(engine.pair.draft.step.cache).startswith(LONG.encode())
