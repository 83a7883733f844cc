"""The inspector names each number, and the numbers that it shows lead to the verdict that it gives."""

import random
import re
from html import unescape

import pytest

from draftlight.ui.views.explanation import explain
from draftlight.ui.views.inspector import inspect
from draftlight_backend.events import Token
from draftlight_backend.traces import Alternative, Candidate, Guess
from tests.support.markup import TRACE
from tests.support.replies import reply, says, scripted

ROOF = Guess(" roof", p=0.4, q=0.12, chance=0.3, number=0.62)


def card(origin, **fields):
    trace = TRACE._replace(**{"drafter": "model", "greedy": False, "spelling": " mat", "q": 0.4} | fields)
    return inspect(Token(0, trace.spelling, origin), trace)


def words(html):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", html)).split())


def percentages(html, pattern):
    return [float(number) for number in re.search(pattern.replace("#", r"([\d.]+)%"), words(html)).groups()]


@pytest.mark.parametrize(
    ("rule", "temperature", "kept", "replaced"),
    [
        ("exact", 0, "likeliest token too", "likeliest token is “c”"),
        ("strict", 0, "At temperature 0", "At temperature 0"),
        ("exact", 1, "sure to be kept", "drew “c” from the leftover"),
        ("coupled", 1, "same noise and got it too", "same noise and got “c”"),
        ("threshold", 1, "reaches the threshold of 10.0%", "is under the threshold"),
        ("strict", 1, "reaches the drafter's 100.0%", "from all its tokens. This rule is lossy"),
    ],
)
def test_the_sentence_suits_the_rule_and_the_temperature(rule, temperature, kept, replaced):
    engine = scripted(says("abc"), says("abX"))
    tokens = reply(engine, k=2, rule=rule, temperature=temperature, trace=True).tokens
    sentences = [explain(token.origin, token.trace) for token in tokens]
    assert "Nothing was drafted" in sentences[0] and kept in sentences[1] and replaced in sentences[2]
    assert "guessed “X”" in sentences[2]


def test_near_ties_are_shown_with_enough_digits_to_bear_out_the_verdict():
    rng = random.Random(0)
    for _ in range(300):
        bar = rng.uniform(0.01, 0.9)
        value = bar * (1 + rng.choice([-1, 1]) * 10 ** rng.uniform(-5, -1))
        for rule in ("threshold", "strict"):
            origin = "accepted" if value >= bar else "resampled"
            html = card(origin, rule=rule, threshold=bar, guess=Guess("a", bar, value, 1, None))
            q, shown_bar = percentages(html, r"target's # for it \D+#")
            assert (q >= shown_bar) == ("so it was kept" in html) == (value >= bar)

        p = 10 ** rng.uniform(-3, 0)
        html = card("accepted" if value < bar else "resampled", guess=Guess("a", p, p * bar, bar, value))
        q, p, chance, number = percentages(html, r"gives it #\D+#\D+#\D+#")
        assert 100 * q / p == pytest.approx(chance, abs=0.6)
        assert (number < chance) == ("so it was kept" in html) == (value < bar)


def test_a_replacement_has_no_chance_of_being_kept_and_its_leftover_is_said_to_be_scaled():
    leftover = (Candidate(" sofa", 35 / 45), Candidate(" mat", 10 / 45))
    shown = words(
        card("resampled", guess=ROOF, p=0.3, number=0.9, leftover_share=10 / 45, leftover_top=leftover)
    )
    assert "Token Draft p Target q ·roof 40.0% 12.0% ·mat 30.0% 40.0% Chance of keeping the guess" in shown
    assert "30.0% Random number, from 0 to 100% 62.0% The replacement's share of the leftover 22.2%" in shown
    assert "scaled to add up to 100%" in shown
    assert not re.search("Chance|Drawn|Random", card("bonus", number=0.9))


def test_the_noise_is_explained_and_the_higher_sum_is_the_token_that_came_out():
    shown = words(card("resampled", rule="coupled", guess=ROOF._replace(number=1.0), p=0.3, number=0.5))
    assert "Noise g ln q + g ·roof 40.0% 12.0% 1.000 -1.120 ·mat 30.0% 40.0% 0.500 -0.416" in shown
    assert "The noise g is a random number for each token" in shown


def test_no_rule_is_called_lossy_at_temperature_0():
    assert "lossy" in card("resampled", rule="strict", guess=ROOF)
    assert "lossy" not in card("resampled", rule="strict", guess=ROOF, greedy=True)


@pytest.mark.parametrize("greedy", [False, True])
def test_an_alternative_that_won_is_named_and_the_guess_before_it_is_still_rejected(greedy):
    tried = (Alternative(" mat", "model", True), Alternative("<b>", "lookup", False))
    html = card("accepted", guess=ROOF, p=0.3, alternatives=tried, greedy=greedy)
    assert "the second guess won" in html
    assert "Alternatives tried ·mat won <b> from lookup" in words(html)
    assert re.findall(r'data-row="(\w+)"', html) == ["replaced", "own"]
    assert "The draft model guessed that token as an alternative" in html
    assert "so it was kept" not in html and "likeliest token too" not in html
    assert "the third guess won" in card("accepted", guess=ROOF, alternatives=tried[::-1])


def test_alternatives_off_the_chain_and_those_that_lost_are_told_apart():
    won = card("accepted", alternatives=(Alternative(" mat", "lookup", True),))
    assert "an alternative won" in won and "Lookup copied that token" in won and "Nothing was" not in won
    lost = (Alternative(" sofa", "model", False),)
    for html in (card("bonus", alternatives=lost), card("resampled", guess=ROOF, alternatives=lost)):
        assert "No alternative matched it" in html and "won" not in html
    unneeded = card("accepted", guess=Guess(" mat", 0.3, 0.4, 1, 0.5), alternatives=lost)
    assert "sure to be kept" in unneeded and "·sofa" in unneeded and "No alternative" not in unneeded
