import random
from dataclasses import replace
from itertools import pairwise

import pytest

from draftlight_backend.events import Token
from draftlight_backend.reply.reasoning import ReasoningSplitter

PLAIN, OPENED, CLOSED = "assistant\n", "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"


def tokens_of(texts):
    return [Token(number, text, ("accepted", "bonus")[number % 2]) for number, text in enumerate(texts)]


def split(tail, rounds):
    splitter = ReasoningSplitter(tail)
    return [token for tokens in rounds for token in splitter.push(tokens)] + splitter.finish()


def cut(sequence, chance, longest):
    """Into pieces of random lengths, some of them empty."""
    edges = [0]
    while edges[-1] < len(sequence):
        edges.append(edges[-1] + chance.randint(0, longest))
    return [sequence[start:end] for start, end in pairwise(edges)]


def shown(tokens):
    return [(token.text, token.reasoning) for token in tokens]


@pytest.mark.parametrize(
    ("tail", "text", "reasoning", "answer"),
    [
        (PLAIN, "<think>\nhm\n\nso\n</think>\n\nYes.\n", "hm\n\nso", "Yes.\n"),
        (PLAIN, " \n<think>hm</think>    code", "hm", "    code"),
        (PLAIN, "<think>\r\n\r\n</think>\r\n\r\nYes", "", "Yes"),
        (PLAIN, "<think></thinker><think><</think>b</think>", "</thinker><think><", "b</think>"),
        (PLAIN, "<think>a</think><think>b</think>", "a", "<think>b</think>"),
        (PLAIN, "<think>\nnever closed\n</thi", "never closed\n</thi", ""),
        (PLAIN, "<think>only thought</think>\n", "only thought", ""),
        (PLAIN, "Use <think>x</think> tags", "", "Use <think>x</think> tags"),
        (PLAIN, "\n<thinking>", "", "\n<thinking>"),
        (PLAIN, "<thi", "", "<thi"),
        ("user\n<think>\nassistant\n", "Yes</think>", "", "Yes</think>"),
        (OPENED, "\nhm\n</think>\n\nYes", "hm", "Yes"),
        (OPENED, "<think>\nagain</think>Yes", "again", "Yes"),
        (OPENED, "</think>Yes", "", "Yes"),
        (OPENED, "<thi", "<thi", ""),
        (CLOSED, "<think>x</think>", "", "<think>x</think>"),
    ],
)
def test_however_the_text_is_cut_the_two_parts_are_the_same(tail, text, reasoning, answer):
    for seed in range(60):
        chance = random.Random(seed)
        tokens = tokens_of(cut(text, chance, 1 + seed % 9))
        result = split(tail, cut(tokens, chance, 4))
        assert "".join(token.text for token in result if token.reasoning) == reasoning
        assert "".join(token.text for token in result if not token.reasoning) == answer
        assert [replace(t, text="", reasoning=False) for t in result] == [replace(t, text="") for t in tokens]
        marks = [token.reasoning for token in result]
        assert marks == sorted(marks, reverse=True)
        assert result == split(tail, [tokens])


def test_a_token_is_held_only_while_it_may_belong_to_a_tag():
    splitter = ReasoningSplitter(PLAIN)
    texts = ["<think>", "hm", "\n", "so", "\n", "</", "think>", "\n\n", "<"]
    assert [shown(splitter.push([token])) for token in tokens_of(texts)] == [
        [("", True)],
        [("hm", True)],
        [],
        [("\n", True), ("so", True)],
        [],
        [],
        [("", True)] * 3,
        [("", False)],
        [("<", False)],
    ]
    assert splitter.finish() == []


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["hm</think>Yes", "."], [("hm", True), ("Yes.", False)]),
        (["hm</think>Yes"], [("hmYes", False)]),
    ],
)
def test_a_token_on_both_sides_of_the_tag_never_hides_its_answer(texts, expected):
    assert shown(split(OPENED, [[token] for token in tokens_of(texts)])) == expected
