"""A replay predicts the rounds that decoding really plays."""

from dataclasses import replace

import pytest
import torch

from draftlight_backend.machine.timing import Timing
from draftlight_backend.measure.comparison.auto_replay import ReplayedDrafter, auto_speedup
from draftlight_backend.measure.comparison.prediction import count_rounds, forecasts
from draftlight_backend.measure.comparison.records import LOOKUP, Forecast, Ranked, Ranking
from draftlight_backend.measure.comparison.replay import (
    Transcript,
    lookup_matches,
    model_replay,
    text_replay,
)
from draftlight_backend.planning.costs import CostModel, DraftCosts
from draftlight_backend.requests import MAX_K, Sampling, Speculation
from draftlight_backend.running.runner import Runner
from draftlight_backend.speculation import pair
from draftlight_backend.speculation.chooser import Chooser
from draftlight_backend.speculation.drafters.interface import ChatView
from draftlight_backend.speculation.drafters.retelling import Language
from draftlight_backend.speculation.drafters.spelling import Speller
from draftlight_models.text.template import ChatTemplate, read_template
from draftlight_models.text.tokenizer import load_tokenizer
from tests.support.checkpoints import write_byte_tokenizer, write_sentencepiece_tokenizer
from tests.support.replies import ScriptedStep, certain, markov, reply, scripted

VOCABULARY = 6
PROMPT = "\0\1"
TARGET = markov(0, VOCABULARY)
NOISE = markov(1, VOCABULARY)


def new_engine(**options):
    return scripted(TARGET, lambda ids: TARGET(ids) + 0.7 * NOISE(ids), vocabulary=VOCABULARY, **options)


def written_plainly(engine, limit, **options):
    plain = reply(engine, PROMPT, trace=True, limit=limit, **options)
    q = [token.trace.q for token in plain.tokens]
    return Transcript(plain.prompt_ids, plain.ids, q, Sampling(**options), ChatView((), None, len(PROMPT)))


def replayed(engine, drafter, **options):
    transcript = written_plainly(engine, **options)
    if drafter == "lookup":
        return lookup_matches(transcript)
    return model_replay(engine.pair.draft, transcript, int).matches


@pytest.mark.parametrize("draft_context", [256, 40])
@pytest.mark.parametrize("drafter", ["model", "lookup"])
def test_at_temperature_0_the_rounds_are_those_of_real_decoding(drafter, draft_context):
    engine = new_engine(draft_context=draft_context)
    options = {"limit": 90, "temperature": 0, "frequency_penalty": 0.4, "repetition_penalty": 1.1}
    matches = replayed(engine, drafter, **options)
    for k in (1, 3, 8):
        real = reply(engine, PROMPT, k, drafter, **options).stats
        counts = count_rounds([matches], k)
        assert counts.plain_rounds + counts.drafted_rounds == real.rounds
        # A real round drafts nothing past the limit, which leaves its last token to the target.
        assert real.accepted > 5 and counts.accepted - real.accepted in (0, 1)
        assert 0 <= counts.drafted - real.drafted <= k * (k + 1) / 2


@pytest.mark.parametrize("drafter", ["model", "lookup"])
def test_for_sampled_replies_the_rounds_are_right_on_average(drafter):
    engine = new_engine()
    options = {"limit": 200, "temperature": 0.8, "top_k": 3}
    counts = count_rounds([replayed(engine, drafter, seed=seed, **options) for seed in range(8)], 3)
    real = [reply(engine, PROMPT, 3, drafter, seed=seed, **options).stats for seed in range(8, 16)]
    rounds = sum(each.rounds for each in real)
    assert counts.plain_rounds + counts.drafted_rounds == pytest.approx(rounds, rel=0.05)
    assert rounds < 0.8 * counts.tokens


def test_auto_is_predicted_as_it_really_plays_on_the_same_clock(monkeypatch):
    verify, drafting = [1 + 0.04 * k for k in range(MAX_K + 1)], DraftCosts(0.08, 0.02)
    costs = CostModel(verify, {"lookup": DraftCosts(), "model": drafting})
    clock, learn = [], Chooser.learn

    def learn_by_the_costs(self, generation, choice, tree, outcome):
        k, offer = outcome.chain_length, choice.offer
        draft_s = costs.drafts[offer.drafter.name].seconds(k, offer.num_uncached or 0) if offer else 0
        timing = Timing(draft_s, verify[k + len(outcome.judgement.alternatives)])
        clock.append(timing.total_s)
        learn(self, generation, choice, tree, replace(outcome, timing=timing))

    options = {"limit": 200, "temperature": 0, "frequency_penalty": 0.4}
    predicted, real = {}, {}
    for tree in (True, False):
        engine = new_engine()
        transcript = written_plainly(new_engine(), **options)
        replay = model_replay(engine.pair.draft, transcript, int)
        drafter = ReplayedDrafter([transcript], [replay], drafting, MAX_K)
        predicted[tree] = auto_speedup(engine.pair, [transcript], [drafter], verify, int, tree=tree)
        with monkeypatch.context() as patch:
            patch.setattr(pair, "_costs", lambda *_: costs)
            patch.setattr(Chooser, "learn", learn_by_the_costs)
            clock.clear()
            reply(engine, PROMPT, "auto", tree=tree, **options)
            real[tree] = 199 / sum(clock[1:])
    assert predicted == pytest.approx(real, rel=0.01) and real[True] > 1.03 * real[False]


def ranked(name, auto, chains, fixed):
    return Ranked(name, {2: Forecast(1.0, 0.5), 5: Forecast(fixed, 0.5)}, auto, chains, 0)


@pytest.mark.parametrize(
    ("drafters", "tokens", "wanted"),
    [
        ([ranked("a/b", 2.0, 1.9, 2.04), ranked(LOOKUP, 1.2, 1.2, 1.1)], 200, ("a/b", Speculation())),
        ([ranked("a/b", 2.0, 2.1, 1.9)], 200, ("a/b", Speculation(tree=False))),
        ([ranked("a/b", 2.0, 1.9, 2.1)], 200, ("a/b", Speculation(5, "model"))),
        ([ranked("mtp", 2.0, 1.9, 2.1)], 200, (None, Speculation(5, "mtp"))),
        (
            [ranked("a/b", 1.1, 1.0, 0.9), ranked(LOOKUP, 1.2, 1.2, 1.1)],
            200,
            (None, Speculation(drafter=LOOKUP)),
        ),
        ([ranked(LOOKUP, 1.0, 1.0, 0.9)], 200, (None, Speculation(0))),
        ([ranked("a/b", 2.0, 1.9, 1.8)], 199, None),
    ],
)
def test_one_setting_is_recommended_unless_the_tokens_are_too_few(drafters, tokens, wanted):
    best = Ranking(drafters=drafters, tokens=tokens).recommendation()
    assert (best and best[:2]) == wanted


def test_a_speedup_is_the_tokens_over_the_cost_of_the_rounds():
    always = [[1.0] * (13 - at) for at in range(13)]
    never_drafts = [[]] * 5
    assert forecasts([always], {3: 1.5}) == {3: (12 / (3 * 1.5), 1.0)}
    assert forecasts([always, never_drafts], {3: 1.5})[3].speedup == 16 / (3 * 1.5 + 4)


def test_a_draft_with_another_vocabulary_misses_the_tokens_that_its_text_would_change(tmp_path):
    def language(folder):
        tokenizer = load_tokenizer(folder)
        template = ChatTemplate(read_template(folder), tokenizer)
        return Language(Speller(tokenizer, tokenizer.size), template)

    pieces = language(write_sentencepiece_tokenizer(tmp_path / "pieces"))
    letters = language(write_byte_tokenizer(tmp_path / "bytes"))
    text = b" the quick fox and the dog"
    prompt, tokens = pieces.speller.tokens(b"\n", b"Q:"), pieces.speller.tokens(b"Q:", text)
    belief = pieces.speller.text(prompt) + text.replace(b"fox", b"box")
    size = len(letters.speller.bytes_of)

    def believer(ids):
        at = len(letters.speller.text(ids))
        return certain(letters.speller.tokens(belief[:at], belief[at:])[0], size)

    transcript = Transcript(prompt, tokens, [], Sampling(), ChatView((), None, len(prompt)))
    with torch.inference_mode():
        matches = text_replay(
            Runner(ScriptedStep(believer), 99, size), (pieces, letters), transcript, int
        ).matches
    missed = [
        pieces.speller.bytes_of[token] for token, each in zip(tokens, matches, strict=True) if not each[0]
    ]
    assert missed == [b" ", b"fox"]  # the target has a token " b", so the wrong letter spoils the space too
