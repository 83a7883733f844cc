"""A replay predicts the rounds that decoding really plays."""

import pytest
import torch

from draftlight_backend.measure.comparison.prediction import count_rounds, forecasts
from draftlight_backend.measure.comparison.replay import (
    Transcript,
    lookup_matches,
    model_matches,
    text_matches,
)
from draftlight_backend.requests import Sampling
from draftlight_backend.running.runner import Runner
from draftlight_backend.speculation.chat_view import ChatView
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


def replayed(engine, drafter, **options):
    """Gives the matches for a reply that was written plainly."""
    plain = reply(engine, PROMPT, trace=True, **options)
    options.pop("limit")
    q = [token.trace.q for token in plain.tokens]
    transcript = Transcript(
        plain.prompt_ids, plain.ids, q, Sampling(**options), ChatView((), None, len(PROMPT))
    )
    return (
        lookup_matches(transcript)
        if drafter == "lookup"
        else model_matches(engine.pair.draft, transcript, int)
    )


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
        matches = text_matches(Runner(ScriptedStep(believer), 99, size), (pieces, letters), transcript, int)
    missed = [
        pieces.speller.bytes_of[token] for token, each in zip(tokens, matches, strict=True) if not each[0]
    ]
    assert missed == [b" ", b"fox"]  # the target has a token " b", so the wrong letter spoils the space too
