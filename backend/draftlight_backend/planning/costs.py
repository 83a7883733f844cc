"""The cost model says how many tokens a round is expected to give, and how long it takes.

A chain's `chances` are always each token's chance of being accepted, once those before it have been.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

import numpy as np

from draftlight_backend.requests import MAX_K

USUAL_UNCACHED = 2  # after a fully accepted round, a draft model is two tokens behind


class DraftCosts(NamedTuple):
    """What a drafter's work takes, in seconds."""

    step_s: float = 0.0  # for each token that it drafts
    read_s: float = 0.0  # for each token that it has yet to read
    block_s: float = 0.0  # once a round, however many tokens it drafts
    reads_hidden_states: bool = False  # if so, it must read even its own accepted tokens afterwards

    def seconds(self, k: int, num_uncached: float = 0) -> float:
        return self.block_s + k * self.step_s + self.backlog_seconds(num_uncached)

    def backlog_seconds(self, num_uncached: float) -> float:
        """A draft model's first step takes its usual backlog along at no cost."""
        return self.read_s * max(num_uncached - (0 if self.reads_hidden_states else USUAL_UNCACHED), 0)

    def scaled(self, ratio: float) -> "DraftCosts":
        return self._replace(
            step_s=self.step_s * ratio, read_s=self.read_s * ratio, block_s=self.block_s * ratio
        )


class Prospect(NamedTuple):
    """What a round of k draft tokens is expected to give, and to take."""

    k: int
    tokens: float
    seconds: float

    @property
    def tok_s(self) -> float:
        return self.tokens / self.seconds


@dataclass
class CostModel:
    verify: list[float]  # in seconds, by the number of draft tokens, so the first is a plain round
    drafts: Mapping[str, DraftCosts] = field(default_factory=dict)  # by the drafter's name

    @property
    def plain(self) -> Prospect:
        return Prospect(0, 1, self.verify[0])

    def round_seconds(self, draft: DraftCosts, k: int, num_uncached: float = 0) -> float:
        return draft.seconds(k, num_uncached) + self.verify[k]

    def prospects(self, draft: DraftCosts, chances: Sequence[float]) -> Iterator[Prospect]:
        """Gives the plain round, and then a round for each length of the chain."""
        yield self.plain
        for k, tokens in enumerate(expected_tokens(chances), 1):
            yield Prospect(k, tokens, self.round_seconds(draft, k, tokens * draft.reads_hidden_states))


def expected_tokens(chances: Sequence[float]) -> list[float]:
    """Gives a round's expected tokens for each k from 1. The target always adds one of its own."""
    return [1 + accepted for accepted in accumulate(accumulate(chances, mul))]


def stop_chances(chances: Sequence[float]) -> list[float]:
    """Gives the chance that exactly n of the chain's tokens are accepted, for each n from 0."""
    reached = accumulate(chances, mul, initial=1.0)
    return [here - further for here, further in pairwise([*reached, 0.0])]


def verify_curve(lengths: Sequence[int], seconds: Sequence[float]) -> list[float]:
    """Fills in the cost of verifying every number of draft tokens, from the costs at a few."""
    return list(map(float, np.interp(range(MAX_K + 1), lengths, seconds)))
