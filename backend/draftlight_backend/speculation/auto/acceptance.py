"""How often guesses have lately been kept, by what was known about them beforehand."""

from bisect import bisect_right

# Where each class of match starts, and the chance that it is given until there is evidence.
MATCH_PRIORS = {0: 0.0, 1: 0.17, 2: 0.45, 3: 0.6, 4: 0.7, 6: 0.8, 9: 0.86, 14: 0.9, 24: 0.93}
MATCH_LENGTHS = tuple(MATCH_PRIORS)
CONFIDENCES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
CONFIDENCE_PRIORS = (0.25, 0.35, 0.52, 0.65, 0.8, 0.9, 0.96, 0.99)


class Share:
    """A mean of hits that forgets: the prior counts for `weight` trials, and no more than `memory` count."""

    def __init__(self, prior: float, weight: float, memory: float) -> None:
        self.value, self.weight, self._memory = prior, weight, memory

    def add(self, hit: bool) -> None:
        self.weight = min(self.weight + 1, self._memory)
        self.value += (hit - self.value) / self.weight


class Acceptance:
    def __init__(self) -> None:
        self.model = Share(0.72, 8, 40)
        self._by_confidence = [Share(prior, 16, 100) for prior in CONFIDENCE_PRIORS]
        self._by_match = [Share(prior, 16, 60) for prior in MATCH_PRIORS.values()]

    def of_confidence(self, confidence: float) -> Share:
        """For a token to which the draft model gave this probability."""
        return self._by_confidence[bisect_right(CONFIDENCES, confidence)]

    def of_match(self, length: int) -> Share:
        """For a token that followed the last `length` tokens before."""
        return self._by_match[bisect_right(MATCH_LENGTHS, length) - 1]
