"""This counts a reply's rounds into the figures that every front end shows."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from draftlight_backend.events import Stats, Token

RECENT_PASSES = 31
TIMING_NOISE = 1.1


class Tally:
    """Counts only tokens that are shown, so that the figures agree with the highlights."""

    def __init__(self, started_at: float, compiled: bool) -> None:
        self._started_at = started_at
        self._compiled = compiled
        self.lossy_rule: str | None = None
        self._round_ends: list[float] = []
        self._verify_s: list[float] = []  # of the rounds that had a draft
        self._tokens = self._accepted = self._rejected = self._end_tokens = 0

    def add_round(self, rejected: int, ended_at: float, verify_s: float | None) -> None:
        """`verify_s` is None if nothing was drafted."""
        self._verify_s += [] if verify_s is None else [verify_s]
        self._rejected += rejected
        self._round_ends.append(ended_at)

    @property
    def rounds_played(self) -> int:
        return len(self._round_ends)

    def add_pause(self, seconds: float) -> None:
        """Time that other replies took counts no more than time in the queue does."""
        self._started_at += seconds
        self._round_ends = [end + seconds for end in self._round_ends]

    def add_end_token(self) -> None:
        """It is not shown, but it took its share of a pass."""
        self._end_tokens += 1

    def add_tokens(self, tokens: Sequence[Token]) -> None:
        self._tokens += len(tokens)
        self._accepted += sum(token.origin == "accepted" for token in tokens)

    def stats(self, plain_s: float | None, plain_is_rough: bool) -> Stats:
        # A pass of one row cannot take longer than one of several, unless it was timed in a busy spell.
        ceiling = statistics.median(self._verify_s[-RECENT_PASSES:]) if self._verify_s else None
        if plain_s and ceiling and plain_s > ceiling:
            plain_is_rough |= plain_s > TIMING_NOISE * ceiling
            plain_s = ceiling
        ends = self._round_ends
        decoded = self._tokens - 1 + self._end_tokens
        counts = Stats(
            tokens=self._tokens,
            first_token_s=ends[0] - self._started_at if ends else None,
            rounds=max(len(ends) - 1, 0),
            drafted=self._accepted + self._rejected,
            accepted=self._accepted,
            compiled=self._compiled,
            lossy_rule=self.lossy_rule,
            plain_is_rough=plain_is_rough,
        )
        plain = 1 / plain_s if plain_s else None
        return with_rates(counts, decoded, ends[-1] - ends[0] if ends else 0, plain, bool(self._verify_s))


def with_rates(
    counts: Stats, decoded: int, seconds: float, plain_tok_s: float | None, has_drafted: bool
) -> Stats:
    """Adds the figures that follow from having decoded so many tokens in that time."""
    if decoded < 1 or seconds <= 0:
        return replace(counts, plain_tok_s=plain_tok_s)
    speed = decoded / seconds
    return replace(
        counts,
        decode_tok_s=speed,
        tokens_per_pass=decoded / counts.rounds,
        plain_tok_s=plain_tok_s,
        speedup=speed / plain_tok_s if plain_tok_s and has_drafted else None,
    )


def joined(earlier: Stats, later: Stats) -> Stats:
    """Gives the figures of a reply that was continued, over both of its parts."""
    if not earlier.tokens or not later.tokens:
        return earlier if earlier.tokens else later
    timed = [part for part in (earlier, later) if part.decode_s]
    decoded = sum(part.decoded for part in timed)
    plain_seconds = [part.decoded / part.plain_tok_s for part in timed if part.plain_tok_s]
    plain = decoded / sum(plain_seconds) if timed and len(plain_seconds) == len(timed) else None
    counts = Stats(
        tokens=earlier.tokens + later.tokens,
        first_token_s=earlier.first_token_s,
        rounds=earlier.rounds + later.rounds,
        drafted=earlier.drafted + later.drafted,
        accepted=earlier.accepted + later.accepted,
        compiled=later.compiled,
        lossy_rule=later.lossy_rule or earlier.lossy_rule,
        plain_is_rough=earlier.plain_is_rough or later.plain_is_rough,
    )
    has_drafted = bool(earlier.speedup or later.speedup)
    return with_rates(counts, decoded, sum(part.decode_s for part in timed), plain, has_drafted)
