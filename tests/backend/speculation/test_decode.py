"""The loop, on scripted models."""

from dataclasses import replace

import pytest
import torch

from draftlight_backend.events import Prefill, Round
from draftlight_backend.requests import Speculation, Steering
from draftlight_models.errors import DraftlightError
from draftlight_models.text.message import Message
from tests.support.replies import END, VOCABULARY, Reply, certain, reply, request, says, scripted

ALPHABET = "abcdefghijklmnopqrstuvwxyz"


def counting(tokens):
    return certain(97 + len(tokens) % 26)


def test_origins_and_figures_of_a_known_reply():
    result = reply(scripted(says("abcdefghi"), says("abcdeXghi")), k=2)
    assert result.text == "abcdefghi"
    assert result.origins == [
        "plain",
        *["accepted"] * 2,
        "bonus",
        "accepted",
        "resampled",
        *["accepted"] * 2,
        "bonus",
    ]
    assert (result.stats.rounds, result.stats.drafted, result.stats.accepted) == (4, 6, 5)
    assert result.stats.tokens_per_pass == 9 / 4
    assert reply(scripted(says("abc"))).stats.tokens_per_pass == 1


@pytest.mark.parametrize("position", range(7))
def test_nothing_after_an_accepted_end_token_is_shown_or_counted(position):
    text = ALPHABET[: 1 + position]
    result = reply(scripted(says(text, END, "yyyyyyy"), says(text, END, "yzzzzzz")), k=6)
    assert (result.text, result.reason) == (text, "stop")
    assert (result.stats.rounds, result.stats.drafted, result.stats.accepted) == (1, position, position)


def test_a_rejected_end_token_ends_nothing():
    result = reply(scripted(says(ALPHABET), says("abc", END, ALPHABET[4:])), k=6)
    assert (result.text, result.origins[3]) == (ALPHABET, "resampled")


@pytest.mark.parametrize("limit", [1, 2, 8, 9, 10, 11])
def test_a_perfect_draft_stops_exactly_at_the_limit(limit):
    result = reply(scripted(says(ALPHABET), says(ALPHABET)), k=8, limit=limit)
    assert (result.text, result.reason) == (ALPHABET[:limit], "length")


@pytest.mark.parametrize("drafter", ["model", "lookup"])
def test_prompts_near_the_end_of_the_context(drafter):
    engine = scripted(counting, counting, context=64)
    for length in range(55, 66):
        prompt = (ALPHABET * 3)[:length]
        if length < 64:
            result = reply(engine, prompt, k=7, drafter=drafter)
            assert (prompt + result.text, result.reason) == ((ALPHABET * 3)[:64], "length")
            assert "context of 64 tokens is full" in result.notices[0]
        else:
            with pytest.raises(DraftlightError, match=f"{length} tokens.*context of 64"):
                reply(engine, prompt, k=7, drafter=drafter)
        assert reply(engine, "a", k=7, drafter=drafter, limit=3).text == "bcd"


def test_the_reply_outlives_the_drafts_context():
    result = reply(scripted(says(ALPHABET), says(ALPHABET), draft_context=12), k=4)
    assert result.text == ALPHABET
    assert "accepted" in result.origins[:12] and set(result.origins[13:]) == {"plain"}
    assert result.notices == ["The draft model's context is full, so the reply goes on without it."]


def test_old_turns_are_left_out_visibly_and_the_system_prompt_stays():
    turns = [
        Message(role, letter * 15) for role, letter in zip(["user", "assistant"] * 3, "abcde", strict=False)
    ]
    result = reply(scripted(counting, context=64), [Message("system", "S"), *turns], limit=5)
    assert bytes(result.prompt_ids).decode() == "S" + "c" * 15 + "d" * 15 + "e" * 15
    assert "first 2 messages were left out" in result.notices[0]


@pytest.mark.parametrize("drafter", ["model", "lookup"])
def test_penalties_count_the_draft_tokens_before_them(drafter):
    def leaning(tokens):
        return -torch.ones(VOCABULARY).index_copy(0, torch.arange(97, 109), -torch.linspace(2, 1.5, 12))

    engine = scripted(leaning, leaning)
    for k in (0, 1, 6):
        assert reply(engine, k=k, drafter=drafter, limit=16, repetition_penalty=2).text == "abcdefghijklaaaa"
    assert reply(engine, limit=16).text == "a" * 16


@pytest.mark.parametrize(("target_rows", "draft_rows"), [(320, 288), (288, 320), (320, 200)])
def test_a_padding_row_is_never_emitted(target_rows, draft_rows):
    def padded(rows):
        return lambda tokens: certain(97 + len(tokens), rows) + 2 * certain(319, 320)[:rows]

    result = reply(scripted(padded(target_rows), padded(draft_rows)), k=3, limit=9, temperature=1, seed=0)
    assert result.text == "bcdefghij"


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 1e-6}, {"temperature": 1, "top_k": 1}, {"temperature": 1, "top_p": 0.5}]
)
@pytest.mark.parametrize("damage", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("damaged", [slice(None), slice(90, 100)])
def test_a_broken_draft_cannot_change_the_text(sampling, damage, damaged):
    def broken(tokens):
        logits = says(ALPHABET)(tokens)
        logits[damaged] = damage
        return logits

    assert reply(scripted(says(ALPHABET), broken), k=4, seed=0, **sampling).text == ALPHABET


@pytest.mark.parametrize("k", [0, 1, 3, 16])
@pytest.mark.parametrize(
    ("stop", "text"),
    [
        (["f", "cd"], "ab"),
        (["defgh"], "abc"),
        (["de", "cdefg"], "ab"),
        (["de", "cdeX"], "abc"),
        (["a"], ""),
        (["yz!"], ALPHABET),
    ],
)
def test_the_reply_is_cut_at_the_earliest_stop_string(k, stop, text):
    result = reply(scripted(says(ALPHABET), says(ALPHABET)), k=k, stop=stop)
    assert (result.text, result.reason) == (text, "stop")
    assert result.stats.accepted == result.origins.count("accepted")


@pytest.mark.parametrize("limit", range(1, 12))
def test_characters_split_by_a_rejection_or_the_limit_arrive_whole(limit):
    result = reply(scripted(says("a😀你好"), says("a😎你她")), k=3, limit=limit)
    assert result.text == "a😀你好".encode()[:limit].decode(errors="ignore")
    assert len(result.tokens) == limit


def test_steering_acts_on_the_next_round():
    steering, events = Steering(Speculation(2)), []
    changes = iter([2, 0, 5, 1])
    for event in scripted(counting, counting).reply(request(), steering):
        events.append(event)
        if isinstance(event, Round):
            k = next(changes, None)
            steering.speculation, steering.cancelled = Speculation(k or 0), k is None
    result = Reply(events)
    assert (result.drafts, result.reason) == ([0, 2, 0, 5, 1], "cancelled")
    assert result.text == ALPHABET[1:14]


def test_cancelling_acts_between_prefill_chunks():
    engine, steering = scripted(counting), Steering(Speculation(0))
    for event in engine.reply(request("x" * 200), steering):
        steering.cancelled = isinstance(event, Prefill) and event.done > 0
    assert (event.reason, engine.pair.target.step.rows_read) == ("cancelled", 32)


def test_a_new_turn_reads_only_what_is_new_and_plain_decoding_leaves_the_draft_alone():
    engine = scripted(counting, lambda tokens: pytest.fail("the draft ran"))
    first = reply(engine, "x" * 100, limit=10)
    before = engine.pair.target.step.rows_read
    reply(engine, "x" * 100 + first.text + "more", limit=1)
    assert engine.pair.target.step.rows_read - before == len("more") + 1
    assert engine.pair.draft.step.rows_read == 0


def test_lookup_copies_from_the_longest_match():
    def quoting(tokens):
        return certain(b"one two three; no two five; one two three."[len(tokens)])

    result = reply(scripted(quoting), "one two three; no two five; one two", k=5, drafter="lookup", limit=7)
    assert (result.text, result.origins) == (" three.", ["plain", *["accepted"] * 5, "bonus"])


@pytest.mark.parametrize("cut", [*range(1, 6), *range(13, 22)])  # anywhere but inside a tag
def test_a_reply_continued_at_any_token_is_the_whole_reply(cut):
    engine = scripted(model := says("<think>", "ü hm", "</think>", "é😀 ok"), model)
    first = reply(engine, k=3, limit=cut + 7)
    resumed = replace(request(), continues=tuple(first.ids))
    tokens = first.tokens + Reply(list(engine.reply(resumed, Steering(Speculation(3))))).tokens
    texts = ["".join(token.text for token in tokens if token.reasoning == side) for side in (True, False)]
    assert texts == ["ü hm", "é😀 ok"]
