"""Samples of several tokens follow the target, whatever drafts them."""

import itertools
import re
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import generation

from draftlight_backend.requests import Sampling
from draftlight_backend.sampling import rules
from draftlight_backend.sampling.probabilities import draw, penalised, stages_and_parameters, to_probabilities
from draftlight_backend.sampling.verify import Draft, Verdict, verify
from draftlight_backend.speculation.auto.policy import Policy
from draftlight_backend.speculation.drafters import text
from draftlight_backend.speculation.drafters.retelling import Language
from draftlight_backend.speculation.drafters.spelling import Speller
from tests.support.replies import Bytes, always_branching, always_copying, markov, reply, scripted

TOKENS, LENGTH, SAMPLES = 4, 4, 2500
FEWER = 1000  # a fault that shows in this many samples shows all the more in the rest
PROMPT = [0, 0, 1, 0, 2, 0, 1, 1, 2, 1, 2, 2, 0]  # lookup finds a match for most endings
SETTINGS = {
    "untruncated": {"temperature": 1.0},
    "truncated": {"temperature": 0.8, "top_k": 3, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.5},
}


TARGET, DRAFT = markov(1, TOKENS), markov(2, TOKENS)


def oracle(logits, tokens, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0):
    """The distribution that transformers would sample from."""
    stages = [
        generation.RepetitionPenaltyLogitsProcessor(float(repetition_penalty)),
        generation.TemperatureLogitsWarper(float(temperature)),
        generation.TopKLogitsWarper(top_k or len(logits)),
        generation.TopPLogitsWarper(top_p),
        generation.MinPLogitsWarper(min_p),
    ]
    return generation.LogitsProcessorList(stages)(torch.tensor([tokens]), logits[None]).softmax(-1)[0]


def fit(drafter, settings, k=2, rule="exact", engine=None, samples=SAMPLES, history=False):
    """The chi-square p-value of whole replies against the target, and how many tokens had each origin."""
    engine = engine or scripted(TARGET, DRAFT, vocabulary=TOKENS)
    options = {"k": k, "rule": rule, "drafter": drafter, "limit": LENGTH, "history": history, **settings}
    replies = [reply(engine, bytes(PROMPT).decode(), seed=seed, **options) for seed in range(samples)]
    counts = Counter(tuple(result.ids) for result in replies)
    cells, rare = [], [0, 0.0]
    for ids in itertools.product(range(TOKENS), repeat=LENGTH):
        expected = samples
        for place, token in enumerate(ids):
            before = [*PROMPT, *ids[:place]]
            expected *= float(oracle(TARGET(before), before, **settings)[token])
        assert expected > 0 or counts[ids] == 0, f"{ids} is outside the target's support"
        if expected >= 5:
            cells.append((counts[ids], expected))
        else:
            rare = [rare[0] + counts[ids], rare[1] + expected]
    observed, expected = zip(*cells, *([rare] if rare[1] else []), strict=True)
    origins = Counter(origin for result in replies for origin in result.origins)
    origins.update(
        "history" if event.drafter == "history" else "won"
        for result in replies
        for event in result.events
        if getattr(event, "alternatives_won", 0)
    )
    return chisquare(observed, expected, sum_check=False).pvalue, origins


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("drafter", ["model", "lookup"])
def test_samples_follow_the_target(drafter, settings):
    p_value, origins = fit(drafter, settings)
    assert p_value > 0.01
    assert min(origins[origin] for origin in ("accepted", "resampled", "bonus")) > 30


@pytest.mark.parametrize("drafter", ["model", "lookup"])
def test_the_coupled_rule_is_exact_too(drafter):
    p_value, origins = fit(
        drafter, SETTINGS["truncated" if drafter == "lookup" else "untruncated"], rule="coupled"
    )
    assert p_value > 0.01
    assert min(origins[origin] for origin in ("accepted", "resampled", "bonus")) > 30


class Letters(Bytes):
    """A tokenizer and template with three letters and one merge."""

    controls, end_tokens = {}, ()

    def __init__(self, merge):
        self.pieces = ["a", "b", "c", merge]

    def token_bytes(self, token):
        return self.pieces[token].encode()

    def encode(self, parts):
        return [self.pieces.index(piece) for piece in re.findall(f"{self.pieces[-1]}|[abc]", "".join(parts))]


def test_a_draft_with_another_vocabulary_is_exact_unless_its_p_is_misreported(monkeypatch):
    engine = scripted(TARGET, DRAFT, vocabulary=TOKENS)
    languages = [Language(Speller(each, TOKENS), each) for each in (Letters("ab"), Letters("bc"))]
    engine.pair.drafters[-1] = text.TextDrafter(engine.pair.draft, *languages)
    p_value, origins = fit("model", SETTINGS["untruncated"], engine=engine, samples=800)
    assert p_value > 0.01 and min(origins.values()) > 30
    monkeypatch.setattr(text, "point_masses", lambda tokens, size: torch.full((len(tokens), size), 1 / size))
    assert fit("model", SETTINGS["untruncated"], engine=engine, samples=400)[0] < 1e-6


@pytest.mark.parametrize("rule", ["threshold", "strict"])
def test_the_lossy_rules_fail_the_same_test(rule):
    assert fit("model", SETTINGS["untruncated"], rule=rule, samples=FEWER)[0] < 1e-6


def test_ending_a_draft_on_its_own_confidence_is_exact(monkeypatch):
    """`auto` with its timings taken out: the length then hangs on the very tokens drawn."""
    monkeypatch.setattr(Policy, "choose", lambda self, offers, now: (offers[0], now.max_draft_length))
    monkeypatch.setattr(Policy, "should_continue", lambda self, confidence: confidence > 0.4)
    monkeypatch.setattr(Policy, "rows_that_pay", lambda self, k, size, chances: 1)
    p_value, origins = fit("model", SETTINGS["untruncated"], k="auto")
    assert p_value > 0.01 and min(origins.values()) > 30


@pytest.mark.parametrize(("rule", "settings"), [("exact", "truncated"), ("coupled", "untruncated")])
def test_trees_are_exact(monkeypatch, rule, settings):
    always_branching(monkeypatch, k=1, most_nodes=4)
    p_value, origins = fit("auto", SETTINGS[settings], k="auto", rule=rule)
    assert p_value > 0.01 and origins["won"] > 300


def test_drafts_from_history_are_exact(monkeypatch):
    always_copying(monkeypatch)
    engine = scripted(TARGET, vocabulary=TOKENS)
    engine.pair.history.enter_scope("app")
    for earlier in itertools.product(range(3), repeat=2):
        engine.pair.history.keep("", [*PROMPT, *earlier, *earlier])
    monkeypatch.setattr(engine.pair.history, "keep", lambda chat, reply: None)
    p_value, origins = fit("auto", SETTINGS["truncated"], "auto", engine=engine, history=True)
    assert p_value > 0.01 and origins["history"] > 300


def resampling_from_q(draft, target, uniforms):
    accepted, _ = verify(draft, target, uniforms)
    return Verdict(accepted, draw(target[accepted][0], uniforms[-1]))


def reusing_a_random_number(draft, target, uniforms):
    return verify(draft, target, uniforms[:1].expand_as(uniforms))


@pytest.mark.parametrize("wrong", [resampling_from_q, reusing_a_random_number])
@pytest.mark.parametrize("drafter", ["model", "lookup"])
def test_a_wrong_verifier_fails_the_same_test(monkeypatch, drafter, wrong):
    monkeypatch.setattr(rules, "verify", wrong)
    assert fit(drafter, SETTINGS["untruncated"], samples=FEWER)[0] < 1e-6


def test_a_tree_whose_verifier_forgets_the_residual_fails_the_same_test(monkeypatch):
    always_branching(monkeypatch, k=1, most_nodes=4)
    monkeypatch.setattr(rules, "verify", resampling_from_q)
    assert fit("auto", SETTINGS["untruncated"], k="auto", samples=FEWER)[0] < 1e-6


@pytest.mark.parametrize("host_reads_are_free", [True, False])
@pytest.mark.parametrize("seed", range(30))
def test_probabilities_equal_transformers(seed, host_reads_are_free):
    torch.manual_seed(seed)
    settings = {
        "temperature": [0.3, 1.0, 3.0][seed % 3],
        "top_k": [0, 0, 40, 5000][seed % 4],
        "top_p": [1.0, 0.9, 0.5, 0.99, 0.0][seed % 5],
        "min_p": [0.0, 0.02][seed % 2],
        "repetition_penalty": [1.0, 1.3, 0.7][seed // 10],
    }
    logits = 2 * torch.randn(4, 1000)
    tokens = [*torch.randint(1000, (50,)).tolist(), *logits[1:].argmax(-1).tolist()]
    stages, numbers = stages_and_parameters(Sampling(**settings), 1000, host_reads_are_free)
    counts = torch.stack(
        [torch.tensor(part).bincount(minlength=1000) for part in (tokens[:30], tokens[30:50])]
    )
    numbers = torch.tensor(numbers)
    rows = to_probabilities(
        penalised(logits, counts.float(), torch.tensor(tokens[50:]), numbers, stages), numbers, stages
    )
    for row in range(4):
        torch.testing.assert_close(rows[row], oracle(logits[row], tokens[: 50 + row], **settings))


@pytest.mark.parametrize("uniform", [0.0, 0.5, 1 - 2**-24])
def test_a_forced_rejection_of_equal_distributions_stays_in_the_support(uniform):
    q = torch.tensor([0.0, 0.25, 0.75, 0.0])
    verdict = verify(Draft(torch.tensor([1]), q[None]), torch.stack([q, q]), torch.tensor([1.0, uniform]))
    assert verdict == (0, 1 if uniform < 0.25 else 2)


def test_a_seed_repeats_its_reply():
    engine = scripted(TARGET, DRAFT, vocabulary=TOKENS)
    texts = [
        reply(engine, "\0\1", k=3, limit=40, temperature=1, seed=seed).text for seed in (7, -7, 7, None, None)
    ]
    assert texts[0] == texts[2] and len(set(texts)) == 4
