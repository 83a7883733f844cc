"""These records go into a comparison of drafters, and come out of it. Nothing here imports torch."""

from dataclasses import dataclass, field
from typing import NamedTuple

from draftlight_backend.requests import AUTO, Request, Speculation

LOOKUP = "lookup"
MTP = "mtp"
LENGTHS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)  # each is timed, since a pass's cost rises in steps
MOST_REPLIES = 20
MOST_TOKENS = 256  # of each reply
FEWEST_TOKENS = 8
FEWEST_FOR_VERDICT = 200  # tokens in all
# Auto with trees follows the text and the machine, so another setting must be predicted clearly faster.
CLEAR_GAIN = 1.03


class Sample(NamedTuple):
    """A sample is a request with the target's reply. One that has no reply yet is given one first."""

    request: Request
    reply: tuple[int, ...] = ()
    q: tuple[float, ...] = ()  # the target's probability of each token, after the sampling settings


class Forecast(NamedTuple):
    speedup: float
    acceptance: float  # counted as under a reply


class Recommendation(NamedTuple):
    draft: str | None  # the model that must be loaded as the draft
    speculation: Speculation
    speedup: float


class Ranked(NamedTuple):
    name: str  # as --draft-model takes it, or LOOKUP or MTP
    by_k: dict[int, Forecast]
    auto: float  # the speedup under `auto`, which has lookup too, with trees
    auto_chains: float
    memory_bytes: int  # what it adds to the target's

    @property
    def best_k(self) -> int:
        return max(self.by_k, key=lambda k: self.by_k[k].speedup)

    @property
    def best(self) -> Forecast:
        return self.by_k[self.best_k]

    def candidates(self) -> list[Recommendation]:
        draft = None if self.name in (LOOKUP, MTP) else self.name
        beside_lookup = LOOKUP if self.name == LOOKUP else "auto"
        return [
            Recommendation(draft, Speculation(AUTO, beside_lookup), self.auto),
            Recommendation(draft, Speculation(AUTO, beside_lookup, tree=False), self.auto_chains),
            Recommendation(
                draft, Speculation(self.best_k, "model" if draft else self.name), self.best.speedup
            ),
        ]


@dataclass
class Ranking:
    """It fills up as the comparison runs, so that a page can show each drafter as it is done."""

    model: str = ""
    drafters: list[Ranked] = field(default_factory=list)  # the best first
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by the name
    replies: int = 0
    tokens: int = 0
    written_replies: int = 0  # of `replies`, those that the model wrote for the comparison

    def recommendation(self) -> Recommendation | None:
        """Gives none from too few tokens."""
        if self.tokens < FEWEST_FOR_VERDICT or not self.drafters:
            return None
        candidates = [each for ranked in self.drafters for each in ranked.candidates()]
        best = max(candidates, key=_worth)
        return best if best.speedup >= CLEAR_GAIN else Recommendation(None, Speculation(0), 1.0)


def _worth(candidate: Recommendation) -> float:
    is_usual = candidate.speculation.k == AUTO and candidate.speculation.tree
    return candidate.speedup * (CLEAR_GAIN if is_usual else 1)
