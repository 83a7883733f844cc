"""Earlier replies draft for later ones. They save passes, and a wrong guess from them is never shown."""

import random
from dataclasses import replace

import pytest

from draftlight_backend.events import Round
from draftlight_backend.requests import Speculation, Steering
from draftlight_backend.speculation.drafters import history
from draftlight_backend.speculation.drafters.copying import NO_COPY
from draftlight_backend.speculation.drafters.history import ReplyIndex
from draftlight_models.errors import DraftlightError
from tests.support.replies import Reply, always_copying, markov, request, says, scripted

WITH_HISTORY = Speculation(history=True)
FIRST = "The code is §ZYXWV, so keep it"
SECOND = "The code is unknown, so keep it"


def ask(engine, text, speculation=WITH_HISTORY, **fields):
    engine.pair.target.step.logits_after = says(text)
    asked = replace(request(trace=True), **fields)
    result = Reply(list(engine.reply(asked, Steering(speculation))))
    assert result.text == text
    return result


def from_history(result):
    return sum(
        each.accepted for each in result.events if isinstance(each, Round) and each.drafter == "history"
    )


@pytest.fixture
def engine(monkeypatch):
    always_copying(monkeypatch)
    return scripted(says(""))


def test_a_reply_is_drafted_from_an_earlier_one(engine):
    first, again = ask(engine, FIRST), ask(engine, FIRST)
    assert not from_history(first) and from_history(again) >= len(FIRST) - 5
    assert again.stats.rounds <= 4


@pytest.mark.parametrize("rule", ["exact", "coupled", "threshold", "strict"])
def test_a_wrong_guess_is_counted_but_stands_nowhere_in_the_events(engine, rule):
    ask(engine, FIRST)
    sampling = request(temperature=0.5).sampling
    result = ask(engine, SECOND, replace(WITH_HISTORY, rule=rule, threshold=0.001), sampling=sampling)
    at = SECOND.index("unknown")
    assert result.origins[at - 1 : at + 1] == ["accepted", "resampled"]
    assert result.stats.drafted > result.stats.accepted > 10
    trace = result.tokens[at].trace
    assert (trace.drafter, trace.guess, trace.rejected, trace.alternatives) == ("history", None, "", ())
    assert not any(each in repr(result.events) for each in ("xc2", "§", "'Z'", "ZY"))


def test_a_wrong_branch_from_history_is_hidden_beside_another_drafters_chain(engine):
    ask(engine, "-abcdeZYX")
    result = ask(engine, "abcdeq abcde.", max_tokens=16)
    rounds = [each for each in result.events if isinstance(each, Round)]
    assert rounds[-2].drafter == "lookup" and rounds[-2].alternatives
    assert result.tokens[-1].trace.guess.text == "q" and "'Z'" not in repr(result.events)


@pytest.mark.parametrize(
    "speculation",
    [Speculation(), Speculation(4, history=True), Speculation(drafter="lookup", history=True)],
    ids=["turned off", "a fixed k", "another drafter named"],
)
def test_only_auto_asks_it(engine, speculation):
    ask(engine, FIRST)
    assert not from_history(ask(engine, FIRST, speculation))


@pytest.mark.parametrize("first", [{"speculation": Speculation()}, {"cold": True}, {"cache_scope": "api"}])
def test_some_replies_are_out_of_reach(engine, first):
    ask(engine, FIRST, **first)
    assert not from_history(ask(engine, FIRST))


def test_a_cold_reply_gets_no_help(engine):
    ask(engine, FIRST)
    assert not from_history(ask(engine, FIRST, cold=True))


def test_forgetting_a_chat_keeps_the_others(engine):
    ask(engine, FIRST, chat_id="one")
    ask(engine, "1234567890", chat_id="two")
    engine.forget("one")
    assert not from_history(ask(engine, FIRST)) and from_history(ask(engine, "1234567890"))


@pytest.mark.parametrize("can_read", [True, False], ids=["as on a CPU", "as on a GPU"])
def test_the_text_is_that_of_plain_decoding(monkeypatch, can_read):
    always_copying(monkeypatch)
    engine = scripted(markov(1, 6), vocabulary=6)
    engine.pair.sampler.host_reads_are_free = can_read
    copied = 0
    for seed in range(8):
        asked = request("\0\1", limit=40, temperature=0.6, presence_penalty=0.2, seed=seed)
        auto, plain = (
            Reply(list(engine.reply(asked, Steering(each)))) for each in (WITH_HISTORY, Speculation(0))
        )
        assert auto.ids == plain.ids
        copied += from_history(auto)
    assert copied > 10


@pytest.mark.parametrize("seed", range(10))
def test_the_index_finds_the_longest_and_latest_match(seed):
    chance = random.Random(seed)
    ids = [0, 1, 262_143]
    replies = [chance.choices(ids, k=chance.randint(1, 60)) for _ in range(6)]
    index = ReplyIndex()
    for each in replies:
        index.add("", each)
    for _ in range(50):
        ending = chance.choices(ids, k=chance.randint(0, 9))
        found = [
            (length, number, at)
            for number, each in enumerate(replies)
            for at in range(len(each))
            for length in range(3, min(at, len(ending)) + 1)
            if each[at - length : at] == ending[-length:]
        ]
        length, number, at = max(found, default=(0, 0, 0))
        assert index.copy_after(ending) == ((length - 2, replies[number][at : at + 16]) if found else NO_COPY)


def test_the_oldest_replies_give_way():
    index = ReplyIndex()
    size = history.MOST_TOKENS // 3
    for number in range(3):
        index.add("", range(number * size, (number + 1) * size))
    assert index.copy_after([5, 6, 7]) == NO_COPY
    assert index.copy_after([size, size + 1, size + 2]).tokens[0] == size + 3
    index.add("", range(2**19))
    assert index.copy_after([2**19 - 4, 2**19 - 3, 2**19 - 2]).tokens == [2**19 - 1]
    assert index._tokens.nbytes + index._sorted.nbytes + index._replies[0][1].nbytes <= 2**22


def test_history_must_be_true_or_false():
    with pytest.raises(DraftlightError, match="history must be true or false, not 0"):
        Speculation(history=0)
