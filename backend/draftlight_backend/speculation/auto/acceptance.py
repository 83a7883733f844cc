"""These counts say how often draft tokens have lately been accepted, by what was known beforehand."""

from bisect import bisect_right

from ..drafters.lookup import MATCH_ACCEPTANCES, match_group

# A drafter's confidence falls into groups with these borders, and each group has a usual acceptance.
CONFIDENCE_BORDERS = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
CONFIDENCE_ACCEPTANCES = (0.25, 0.35, 0.52, 0.65, 0.8, 0.9, 0.96, 0.99)


class AcceptanceRate:
    """This is a moving average. The prior counts for `weight` trials, and at most `max_weight` count."""

    def __init__(self, prior: float, weight: float, max_weight: float) -> None:
        self.value = prior
        self.weight = weight
        self._max_weight = max_weight

    def add(self, accepted: bool) -> None:
        self.weight = min(self.weight + 1, self._max_weight)
        self.value += (accepted - self.value) / self.weight


class NetworkRates:
    """These are the rates of one drafter that runs a network."""

    def __init__(self, prior: float) -> None:
        self.overall = AcceptanceRate(prior, 8, 40)
        self._by_confidence = [AcceptanceRate(usual, 16, 100) for usual in CONFIDENCE_ACCEPTANCES]

    def of_confidence(self, confidence: float) -> AcceptanceRate:
        """Gives the rate for a token to which the drafter gave this probability."""
        return self._by_confidence[bisect_right(CONFIDENCE_BORDERS, confidence)]


class MatchRates:
    """These are the rates of copying."""

    def __init__(self) -> None:
        self._by_match = [AcceptanceRate(prior, 16, 60) for prior in MATCH_ACCEPTANCES]

    def of_match(self, length: int) -> AcceptanceRate:
        """Gives the rate for a token that is copied after a match of this length."""
        return self._by_match[match_group(length)]
