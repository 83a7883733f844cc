import pytest

from draftlight_backend.events import Token
from draftlight_backend.reply.stats import Tally
from draftlight_backend.speculation.plain_speed import PlainSpeed


def test_figures_follow_their_definitions_and_a_slowdown_is_reported():
    tally = Tally(started_at=10.0, compiled=False)
    rounds = [(10.5, 0, ["plain"]), (11.5, 2, ["accepted", "resampled"]), (12.5, 3, ["resampled"])]
    for ended_at, rejected, origins in rounds:
        tally.add_round(rejected, ended_at)
        tally.add_tokens([Token(0, "x", origin) for origin in origins])
    stats = tally.stats(plain_round_seconds=0.5)
    assert (stats.first_token_s, stats.decode_tok_s, stats.tokens_per_pass) == (0.5, 1.5, 1.5)
    assert (stats.rounds, stats.accepted, stats.drafted) == (2, 1, 6)
    assert stats.speedup == pytest.approx(0.75)
    assert tally.stats(None).speedup is None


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
