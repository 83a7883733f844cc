"""Each token's trace, against the scripted models' own distributions."""

import math

import pytest
import torch

from draftlight_backend.sampling.coupled import chance_of_agreeing, draw_coupled, noise_at
from draftlight_backend.sampling.probabilities import top_token
from draftlight_backend.sampling.verify import Draft
from tests.support.replies import reply, scripted

SIZE, PROMPT = 128, "abab"
TABLE = torch.randn(2, SIZE, SIZE, generator=torch.Generator().manual_seed(0))
TARGET, DRAFT = 4 * TABLE[0], 4 * TABLE[0] + 1.5 * TABLE[1]
# The draft cuts its tail short, which moves p by up to 1.4e-5 of itself, and the leftover with it.
CUT_TAIL = 2e-5


def assert_top(candidates, shares, rel=0):
    top = shares.topk(5)
    expected = [
        (chr(token), pytest.approx(float(share), rel=rel, abs=1e-6), token)
        for share, token in zip(*top, strict=True)
        if share
    ]
    assert [tuple(candidate) for candidate in candidates] == expected


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("rule", ["exact", "coupled", "threshold", "strict"])
@pytest.mark.parametrize("drafter", ["model", "lookup"])
def test_the_trace_explains_every_token_and_changes_none(drafter, rule, temperature):
    engine = scripted(lambda ids: TARGET[ids[-1]], lambda ids: DRAFT[ids[-1]], context=512, vocabulary=SIZE)
    settings = {"k": 3, "drafter": drafter, "rule": rule, "temperature": temperature, "seed": 1, "limit": 250}
    result = reply(engine, PROMPT, trace=True, **settings)
    assert result.ids == reply(engine, PROMPT, **settings).ids
    assert len(set(result.origins)) == 4 or (drafter == "lookup" and result.stats.drafted)

    for before, token in zip([ord("b"), *result.ids], result.tokens, strict=False):
        trace, guess = token.trace, token.trace.guess
        q, p = ((logits[before] / (temperature or 1)).softmax(0) for logits in (TARGET, DRAFT))
        assert (trace.q, trace.spelling) == (pytest.approx(float(q[token.id]), rel=1e-4), token.text)
        assert_top(trace.target_top, q)
        assert (guess is None) == (token.origin in ("bonus", "plain"))
        assert bool(trace.rejected) == (token.origin == "resampled")
        if guess is None:
            continue
        if drafter == "lookup":
            p = torch.eye(SIZE)[ord(guess.text)]
        assert_top(trace.draft_top, p, rel=CUT_TAIL)
        assert (guess.p, guess.q) == pytest.approx(
            [float(each[ord(guess.text)]) for each in (p, q)], rel=1e-4
        )
        kept = token.origin == "accepted"
        if not temperature:
            assert (kept, guess.chance, guess.number) == (ord(guess.text) == q.argmax(), kept, None)
        elif rule == "exact":
            assert guess.chance == pytest.approx(min(1, guess.q / guess.p))
            assert kept == (guess.number < guess.chance)
            if not kept:
                leftover = (q - p).clamp(min=0) / (q - p).clamp(min=0).sum()
                assert_top(trace.leftover_top, leftover, rel=CUT_TAIL)
                assert trace.leftover_share == pytest.approx(float(leftover[token.id]), rel=1e-3)
                assert (
                    leftover[: token.id].sum() - 1e-5 <= trace.number <= leftover[: token.id + 1].sum() + 1e-5
                )
        elif rule == "coupled":
            assert kept or math.log(trace.q) + trace.number > math.log(guess.q) + guess.number
        else:
            assert kept == (guess.q >= (guess.p if rule == "strict" else trace.threshold)) == guess.chance
    is_lossy = rule in ("threshold", "strict") and not trace.greedy
    assert (result.stats.lossy_rule == rule) == is_lossy == bool(result.notices)


def test_the_coupled_chance_is_how_often_the_target_agrees():
    p, q = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.2, 0.25, 0.55])
    noise = noise_at(0, 0, 300_000, torch.device("cpu")).view(-1, 3)
    guesses, own = draw_coupled(p, noise), draw_coupled(q, noise)
    seen = torch.stack([(own[guesses == token] == token).float().mean() for token in range(3)])
    chances = chance_of_agreeing(Draft(torch.arange(3), p.expand(3, 3)), q.expand(4, 3))
    torch.testing.assert_close(chances, seen, atol=0.01, rtol=0)


@pytest.mark.parametrize("size", [100, 128, 1280])
def test_the_top_token_is_the_first_of_equals(size):
    scores = torch.randint(40, (50, size), generator=torch.Generator().manual_seed(size)).float()
    assert torch.equal(top_token(scores), scores.argmax(-1))
