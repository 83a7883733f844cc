"""Fitting a long chat into the context. A character is a token here."""

import random
from itertools import pairwise

import pytest

from draftlight_backend.reply.prompt import fit_prompt
from draftlight_models.text.message import Message

CONTEXT, ROOM = 4096, 3584


def encode(messages):
    return list("".join(message.content for message in messages).encode())


def growing_chat(chance, system, turns=150):
    messages = [Message("system", system)]
    for _ in range(turns):
        messages.append(Message("user", "u" * chance.randint(5, 60)))
        yield list(messages)
        messages.append(Message("assistant", "a" * chance.randint(20, 300)))


@pytest.mark.parametrize(("seed", "system"), [(0, "S"), (1, "S" * 300), (2, "S" * 1000)], ids=[0, 1, 2])
def test_a_long_chat_keeps_its_start_for_many_turns_and_at_least_half_of_what_fits(seed, system):
    cuts = []
    for messages in growing_chat(random.Random(seed), system):
        ids, left_out = fit_prompt(messages, encode, CONTEXT, None)
        kept = messages[1 + left_out :]
        assert ids == encode([messages[0], *kept]) and kept[0].role == "user"
        assert bool(left_out) == (len(encode(messages)) > ROOM)
        if left_out:
            assert (len(system) + ROOM) / 2 <= len(ids) <= ROOM
            cuts.append(left_out)
    assert len(cuts) > 100 and sum(one != other for one, other in pairwise(cuts)) < len(cuts) / 4


def test_one_long_turn_is_left_out_alone():
    sizes = [5000, 10, 10, 10, 10, 10, 10]
    messages = [Message(("user", "assistant")[at % 2], "x" * size) for at, size in enumerate(sizes)]
    assert fit_prompt(messages, encode, CONTEXT, None).left_out == 2


def test_the_work_follows_the_turns_that_fit_and_not_the_chats_length():
    def characters_encoded(turns):
        sizes = []
        *_, messages = growing_chat(random.Random(0), "S", turns)
        fit_prompt(messages, lambda kept: sizes.append(len(ids := encode(kept))) or ids, CONTEXT, None)
        return sum(sizes)

    assert characters_encoded(2000) < 1.5 * characters_encoded(200)


@pytest.mark.parametrize("characters_per_token", [1, 4, 30])
@pytest.mark.parametrize("seed", range(3))
def test_the_cut_is_the_one_that_trying_every_turn_would_give(seed, characters_per_token):
    def coarse(messages):
        return encode(messages)[::characters_per_token]

    for messages in growing_chat(random.Random(seed), "S", turns=60):
        sizes = [len(coarse([messages[0], *messages[at:]])) for at in range(1, len(messages), 2)]
        fitting = [turn for turn, size in enumerate(sizes) if size <= 150]
        roomy = [turn for turn in fitting if sizes[turn] > (sizes[-1] + 150) // 2]
        expected = 0 if fitting[0] == 0 else max(roomy, key=lambda turn: turn & -turn, default=fitting[0])
        assert fit_prompt(messages, coarse, 200, None).left_out == 2 * expected
