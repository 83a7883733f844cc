import pytest

from draftlight.figures import main_figures
from draftlight_backend.events import Round, Stats, Token
from draftlight_backend.reply.stats import Tally, joined
from draftlight_backend.speculation.timings import PlainSpeed
from tests.support.replies import reply, says, scripted


def test_figures_follow_their_definitions_and_a_slowdown_is_reported():
    tally = Tally(started_at=10.0, compiled=False)
    rounds = [(10.5, 0, ["plain"]), (11.5, 2, ["accepted", "resampled"]), (12.5, 3, ["resampled"])]
    for ended_at, rejected, origins in rounds:
        tally.add_round(rejected, ended_at, 2.0 if rejected or "accepted" in origins else None)
        tally.add_tokens([Token(0, "x", origin) for origin in origins])
    stats = tally.stats(0.5, False)
    assert (stats.first_token_s, stats.decode_tok_s, stats.tokens_per_pass) == (0.5, 1.5, 1.5)
    assert (stats.rounds, stats.accepted, stats.drafted) == (2, 1, 6)
    assert stats.speedup == pytest.approx(0.75)
    assert tally.stats(None, False).speedup is None


def tallied(*rounds, ends=False, plain_round_seconds=0.5):
    """Each round is its end time, the number of rejected guesses, and its tokens' origins."""
    tally = Tally(started_at=0.0, compiled=False)
    for ended_at, rejected, origins in rounds:
        tally.add_round(rejected, ended_at, 2.0 if rejected or "accepted" in origins else None)
        tally.add_tokens([Token(0, "x", origin) for origin in origins])
    if ends:
        tally.add_end_token()
    return tally.stats(plain_round_seconds, False)


def test_the_end_token_counts_as_its_pass_does_so_a_short_plain_reply_has_plain_speed():
    stats = tallied((1.0, 0, ["plain"]), (1.5, 0, ["plain"]), (2.0, 0, []), ends=True)
    assert (stats.tokens, stats.decode_tok_s, stats.plain_tok_s) == (2, 2.0, 2.0)
    assert (stats.decoded, stats.decode_s) == (2, 1.0)


def test_a_continued_reply_has_figures_over_both_of_its_parts():
    earlier = tallied((1.0, 0, ["plain"]), (2.0, 0, ["accepted"] * 4 + ["bonus"]))
    later = tallied((7.0, 0, ["plain"]), (10.0, 3, ["resampled"]), plain_round_seconds=1.5)
    both = joined(earlier, later)
    assert (both.tokens, both.rounds, both.accepted, both.drafted, both.first_token_s) == (8, 2, 4, 7, 1.0)
    assert (both.decode_tok_s, both.tokens_per_pass) == (6 / 4, 6 / 2)
    assert both.speedup == pytest.approx((5 * 0.5 + 1 * 1.5) / 4)
    assert joined(earlier, Stats()) == joined(Stats(), earlier) == earlier


@pytest.mark.parametrize("k", [0, 2, "auto"])
def test_a_round_says_whether_auto_chose_its_length(k):
    events = reply(scripted(says("abcdefgh"), says("abcdefgh")), k=k).events
    first, *later = [event.auto for event in events if isinstance(event, Round)]
    assert (first, set(later)) == (False, {k == "auto"})


def test_the_baseline_ignores_a_stall_and_never_borrows_from_a_longer_context():
    speed = PlainSpeed()
    for seconds in (0.2, 0.2, 9.0):
        speed.record(1000, seconds)
    assert (speed.round_seconds(10), speed.round_seconds(1000), speed.round_seconds(3000)) == (None, 0.2, 0.2)


def test_a_busy_spell_at_load_does_not_flatter_the_replies_after_it():
    speed = PlainSpeed()
    for seconds in (0.1, 0.1, 0.1, 0.1, 0.1, 0.05):
        speed.record(10, seconds)
    assert speed.round_seconds(10) == 0.05


def test_a_one_word_reply_whose_end_was_drafted_is_not_called_plain():
    engine = scripted(says("Y"), says("Y"))
    for _ in range(3):
        engine.pair.chooser.plain_speed.record(0, 1e-6)
    engine.pair.chooser.plain_speed.record = lambda *_: None
    stats = reply(engine, k=8).stats
    assert stats.speedup and "plain" not in [figure.value for figure in main_figures(stats)]


def test_a_baseline_from_a_busy_spell_neither_flatters_nor_shows_decimals():
    tally = Tally(0, compiled=False)
    for number in range(11):
        tally.add_round(0, ended_at=number * 0.1, verify_s=0.08 if number else None)
        tally.add_tokens([Token(0, "a", "accepted")] * (3 if number else 1))
    shown = [
        main_figures(tally.stats(*baseline))[1].value
        for baseline in [(0.06, False), (0.06, True), (0.23, False)]
    ]
    assert shown == ["1.8×", "roughly 2×", "roughly 2×"] and tally.stats(
        0.23, False
    ).speedup == pytest.approx(2.4)


def test_no_rule_is_called_lossy_at_temperature_0():
    engine = scripted(says("abcdef"), says("abXdef"))
    assert [reply(engine, k=2, rule="strict", temperature=t).stats.lossy_rule for t in (0, 1)] == [
        None,
        "strict",
    ]
