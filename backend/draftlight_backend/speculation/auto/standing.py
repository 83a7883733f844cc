"""A standing holds what `auto` has learnt about one drafter that runs a network.

A probe is a round given to a drafter that is not the best at present, to see whether that has changed.
"""

from collections.abc import Sequence

from .acceptance import NetworkRates

# Probes may take this fraction of the decoding time, which halves with each of them.
FIRST_PROBE_FRACTION = 0.16
LEAST_PROBE_FRACTION = 0.02
PROBE_WEIGHT = 4  # how many trials the old evidence is worth against a probe

# Even a tiny model guesses a third of the tokens. One that gets next to none is damaged or mismatched.
HOPELESS_ACCEPTANCE = 0.04
HOPELESS_AFTER_TRIALS = 24


class Standing:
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
                rates.of_confidence(confidences[index]).add(index < num_accepted)
