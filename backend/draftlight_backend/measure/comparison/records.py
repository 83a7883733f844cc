"""These records go into a comparison of drafters, and come out of it. Nothing here imports torch."""

from dataclasses import dataclass, field
from typing import NamedTuple

from draftlight_backend.requests import Request

LOOKUP = "lookup"
LENGTHS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)  # each is timed, since a pass's cost rises in steps
MOST_REPLIES = 20
MOST_TOKENS = 256  # of each reply
FEWEST_TOKENS = 8


class Sample(NamedTuple):
    """A sample is a request with the target's reply. One that has no reply yet is given one first."""

    request: Request
    reply: tuple[int, ...] = ()
    q: tuple[float, ...] = ()  # the target's probability of each token, after the sampling settings


class Forecast(NamedTuple):
    speedup: float
    acceptance: float  # counted as under a reply


class Ranked(NamedTuple):
    name: str  # as --draft-model takes it, or LOOKUP
    by_k: dict[int, Forecast]
    memory_bytes: int  # what it adds to the target's

    @property
    def best_k(self) -> int:
        return max(self.by_k, key=lambda k: self.by_k[k].speedup)

    @property
    def best(self) -> Forecast:
        return self.by_k[self.best_k]


@dataclass
class Ranking:
    """It fills up as the comparison runs, so that a page can show each drafter as it is done."""

    model: str = ""
    drafters: list[Ranked] = field(default_factory=list)  # the best first
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by the name
    replies: int = 0
    tokens: int = 0
    sampled_replies: int = 0
    wrote_replies: bool = False
