"""These counts say how often draft tokens have lately been accepted, by what was known beforehand.

A probe is a round given to a drafter that is not the best at present, to see whether that has changed.
"""

from bisect import bisect_right
from collections.abc import Sequence

# A drafter's confidence falls into groups with these borders, and each group has a usual acceptance.
CONFIDENCE_BORDERS = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
CONFIDENCE_ACCEPTANCES = (0.25, 0.35, 0.52, 0.65, 0.8, 0.9, 0.96, 0.99)

# Probes may take this fraction of the decoding time, which halves with each of them.
FIRST_PROBE_FRACTION = 0.16
LEAST_PROBE_FRACTION = 0.02
PROBE_WEIGHT = 4  # how many trials the old evidence is worth against a probe

# Even a tiny model gets a third of the tokens right. One with next to none is damaged or mismatched.
HOPELESS_ACCEPTANCE = 0.04
HOPELESS_AFTER_TRIALS = 24


class AcceptanceRate:
    """This is a moving average. The prior counts for `weight` trials, and at most `max_weight` count."""

    def __init__(self, prior: float, weight: float, max_weight: float) -> None:
        self.value = prior
        self.weight = weight
        self._max_weight = max_weight

    def add(self, accepted: bool) -> None:
        self.weight = min(self.weight + 1, self._max_weight)
        self.value += (accepted - self.value) / self.weight


class GroupedRates:
    """Keeps a rate for each range of a predictor, such as a drafter's confidence or a match's length."""

    def __init__(self, borders: Sequence[float], priors: Sequence[float], max_weight: float) -> None:
        self._borders = borders
        self._rates = [AcceptanceRate(prior, 16, max_weight) for prior in priors]

    def at(self, predictor: float) -> AcceptanceRate:
        return self._rates[bisect_right(self._borders, predictor)]


class NetworkRates:
    def __init__(self, prior: float) -> None:
        self.overall = AcceptanceRate(prior, 8, 40)
        self.by_confidence = GroupedRates(CONFIDENCE_BORDERS, CONFIDENCE_ACCEPTANCES, 100)


class DrafterStats:
    """What `auto` has learnt about one drafter that runs a network."""

    def __init__(self, usual_acceptance: float) -> None:
        self.rates_by_greedy = {greedy: NetworkRates(usual_acceptance) for greedy in (False, True)}
        # These count from the load on, so a drafter that has ever worked outlasts a hard passage.
        self.num_tried = 0
        self.num_accepted = 0
        self.probe_budget_s = 0.0
        self._probe_fraction = FIRST_PROBE_FRACTION

    @property
    def is_hopeless(self) -> bool:
        is_known = self.num_tried >= HOPELESS_AFTER_TRIALS
        return is_known and self.num_accepted < HOPELESS_ACCEPTANCE * self.num_tried

    @property
    def is_resting(self) -> bool:
        """If so, it is not worth letting the drafter read a prompt in advance."""
        return self._probe_fraction <= LEAST_PROBE_FRACTION

    def take_lead(self) -> None:
        self._probe_fraction = FIRST_PROBE_FRACTION
        self.probe_budget_s = 0.0

    def earn(self, round_s: float) -> None:
        self.probe_budget_s += self._probe_fraction * round_s

    def end_probe(self, greedy: bool) -> None:
        self.rates_by_greedy[greedy].overall.weight = PROBE_WEIGHT
        self._probe_fraction = max(self._probe_fraction / 2, LEAST_PROBE_FRACTION)

    def count(self, greedy: bool, num_drafted: int, num_accepted: int, confidences: Sequence[float]) -> None:
        """Counts the tokens up to the first rejection, since only those were put to the test."""
        rates = self.rates_by_greedy[greedy]
        num_tried = min(num_accepted + 1, num_drafted)
        self.num_tried += num_tried
        self.num_accepted += num_accepted
        for index in range(num_tried):
            rates.overall.add(index < num_accepted)
            if index < len(confidences):
                rates.by_confidence.at(confidences[index]).add(index < num_accepted)
