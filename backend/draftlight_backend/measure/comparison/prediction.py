"""This turns a drafter's matches, and the costs of its rounds, into a speedup."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from .records import Forecast
from .replay import Matches


@dataclass
class Counts:
    """These are expected values, over all the ways in which the verdicts could have fallen."""

    tokens: int = 0  # after the first of each reply
    plain_rounds: float = 0.0
    drafted_rounds: float = 0.0
    drafted: float = 0.0
    accepted: float = 0.0


def count_rounds(replies: Iterable[Matches], k: int) -> Counts:
    """Plays each reply at a fixed k. Its first token is never drafted, and is in no figure."""
    counts = Counts()
    for matches in replies:
        counts.tokens += len(matches) - 1
        begins = [0.0, 1.0] + [0.0] * (len(matches) + k)  # the chance that a round begins at each token
        for at in range(1, len(matches)):
            chance = begins[at]
            if not (guesses := matches[at][:k]):
                counts.plain_rounds += chance
                begins[at + 1] += chance
                continue
            counts.drafted_rounds += chance
            for depth, kept in enumerate(guesses):
                begins[at + depth + 1] += chance * (1 - kept)
                counts.drafted += chance * (1 - kept) * (k - depth)
                chance *= kept
                counts.drafted += chance
                counts.accepted += chance
            begins[at + len(guesses) + 1] += chance
    return counts


def forecasts(replies: list[Matches], round_costs: Mapping[int, float]) -> dict[int, Forecast]:
    """`round_costs` gives the time of a round at each k, as a multiple of a plain round's."""
    by_k = {}
    for k, cost in round_costs.items():
        counts = count_rounds(replies, k)
        speedup = counts.tokens / (counts.plain_rounds + counts.drafted_rounds * cost)
        by_k[k] = Forecast(speedup, counts.accepted / counts.drafted if counts.drafted else 0.0)
    return by_k
