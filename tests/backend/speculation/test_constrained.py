"""Under a grammar, samples follow the masked target, whatever drafts them."""

import itertools
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from draftlight_backend.reply.constraining import Constrainer
from draftlight_backend.requests import Sampling, Speculation, Steering
from draftlight_backend.sampling.constraint import Guidance
from draftlight_backend.sampling.verify import Draft
from draftlight_backend.speculation.decode import decode
from draftlight_backend.speculation.drafters.interface import Drafter, Offer
from draftlight_backend.speculation.outcome import Outcome
from tests.support.replies import always_branching, markov, scripted

LETTERS, END, SAMPLES = "abc", 3, 300
GRAMMAR = 'start: ("a" | "b" "c") /[ab]/ "c" /[bc]/?'
TEXTS = ["".join(parts) for parts in itertools.product(["a", "bc"], "ab", "c", ["", "b", "c"])]
PROMPT = [0, 0, 1, 0, 2, 0, 1, 1, 2, 1, 2, 2, 0]
BIAS = ((1, 0.7),)
TARGET, DRAFT = markov(1, 4), markov(2, 4)


class Letters:
    def __init__(self):
        self.controls = {}

    def token_bytes(self, token):
        return LETTERS[token : token + 1].encode()

    def encode(self, parts):
        return [LETTERS.index(letter) for letter in "".join(parts) if letter in LETTERS]


class Heedless(Drafter):
    """It draws at random by itself, and knows nothing of masks."""

    name = "heedless"

    def __init__(self):
        self.chance = torch.Generator().manual_seed(0)

    def offer(self, tokens):
        return Offer(self, 1.0)

    def propose(self, tokens, k, sampler, should_continue):
        p = torch.tensor([[0.2, 0.1, 0.6, 0.1]] * k)
        return Draft(torch.multinomial(p, 1, generator=self.chance)[:, 0], p)


def probability(text):
    """Works from the list of texts, and not from the parser."""
    result, ids = 1.0, [*map(LETTERS.index, text), END]
    for place, token in enumerate(ids):
        following = {each[place : place + 1] for each in TEXTS if each.startswith(text[:place])}
        allowed = torch.tensor([letter in following for letter in [*LETTERS, ""]])
        logits = TARGET([*PROMPT, *ids[:place]]) + torch.tensor([0, BIAS[0][1], 0, 0])
        result *= float(logits.where(allowed, -torch.inf).softmax(0)[token])
    return result


@pytest.mark.parametrize(
    ("k", "drafter", "rule"),
    [
        (3, "model", "exact"),
        (3, "model", "coupled"),
        (3, "lookup", "exact"),
        (3, "heedless", "exact"),
        ("auto", "auto", "exact"),
    ],
)
def test_samples_follow_the_masked_target(k, drafter, rule, monkeypatch):
    always_branching(monkeypatch, 1)
    pair = scripted(TARGET, DRAFT, vocabulary=4).pair
    if drafter == "heedless":
        pair.drafters[:] = [Heedless()]
    constrainer = Constrainer(Letters(), 4, frozenset([END]))
    speculation = Speculation(k, "auto" if drafter == "heedless" else drafter, rule or "exact")
    counts, drafters = Counter(), Counter()
    for seed in range(SAMPLES):
        guidance = Guidance(BIAS, constrainer.constraint(GRAMMAR, ()))
        ids = []
        for event in decode(
            pair, PROMPT, 9, Sampling(1, seed=seed), Steering(speculation), guidance=guidance
        ):
            if isinstance(event, Outcome):
                ids += event.judgement.committed
                drafters.update([event.drafter, *(each.drafter for each in event.judgement.alternatives)])
            if END in ids:
                break
        counts["".join(LETTERS[token] for token in ids[: ids.index(END)])] += 1

    assert counts.keys() <= set(TEXTS) and drafters[drafter.replace("auto", "model")] > 60
    assert drafters["grammar"] > 10 or (k, drafter) == (3, "model")  # which drafts forced tokens itself
    cells = sorted((SAMPLES * probability(text), counts[text]) for text in TEXTS)
    while cells[0][0] < 5:
        cells = sorted([tuple(map(sum, zip(*cells[:2], strict=True))), *cells[2:]])
    expected, observed = zip(*cells, strict=True)
    assert len(cells) > 5 and chisquare(observed, expected, sum_check=False).pvalue > 0.01
