"""Chooses each round's drafter and length for the most tokens a second.

With a best rate of r tokens a second on offer, a round is worth its expected tokens less r times its seconds.
A choice never depends on the token that it is about, only on those before it, so the output stays exact.
"""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from draftlight_backend.requests import MAX_K

from .acceptance import Acceptance
from .costs import Costs

# The share of decoding time that may go on trying a draft model that does not pay. It halves with each try.
FIRST_PROBE_SHARE, LEAST_PROBE_SHARE = 0.16, 0.02
PROBE_WEIGHT = 4  # how many trials the old evidence is worth against a probe


class Choice(NamedTuple):
    drafter: str
    k: int  # with the draft model on a CPU, the most: `go_on` ends the draft


class Situation(NamedTuple):
    context: int
    room: int  # the most tokens that may be drafted
    match: int  # how many of the last tokens stand earlier in the chat; 0 rules lookup out
    behind: int | None  # how many tokens the draft model has yet to read; None rules it out
    greedy: bool
    reads_confidence: bool


class Policy:
    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        self._acceptances = {False: Acceptance(), True: Acceptance()}  # by greediness
        self._probe_share, self._probe_credit_s, self._probing = FIRST_PROBE_SHARE, 0.0, False
        self._acceptance, self._prices = self._acceptances[True], costs.at(0).prices()
        self._rate = 0.0
        self._confidences: list[float] = []

    def avoids_the_model(self) -> bool:
        """Then it is not worth reading a prompt with it in advance."""
        return self._probe_share <= LEAST_PROBE_SHARE

    def choose(self, now: Situation) -> Choice:
        self._acceptance, self._prices = self._acceptances[now.greedy], self.costs.at(now.context).prices()
        self._confidences, self._probing = [], False
        prices, usual = self._prices, self._acceptance.model.value
        by_model = self._rounds([usual] * MAX_K * (now.behind is not None), prices.draft_step)
        self._rate = max(tokens / seconds for tokens, seconds in by_model)
        pays = self._rate > 1 / prices.verify[0]
        if pays:
            self._probe_share, self._probe_credit_s = FIRST_PROBE_SHARE, 0.0

        if self.costs.plain_is_stale():
            return Choice("lookup", 0)
        copying = (
            [self._acceptance.of_match(now.match + i).value for i in range(now.room)] if now.match else []
        )
        worth, k = self._best(copying, prices.draft_catch_up * pays)  # the model has to read them later
        choice = Choice("lookup", k)
        if now.behind is None or not now.room:
            return choice
        if pays:
            model_worth, k = self._best([usual] * now.room, prices.draft_step)
            if k and model_worth >= worth:
                return Choice("model", now.room if now.reads_confidence else k)
        elif not k and self._probe_credit_s >= (price := self._probe_price(now.behind)):
            self._probe_credit_s -= price
            self._probing = True
            return Choice("model", 1)
        return choice

    def go_on(self, confidence: float) -> bool:
        """Told the draft model's confidence in each token that it draws: is another worth drafting?"""
        self._confidences.append(confidence)
        reach, drafted = 1.0, len(self._confidences)
        for each in self._confidences:
            reach *= self._acceptance.of_confidence(each).value
        prices, gain = self._prices, 0.0
        for k in range(drafted + 1, MAX_K + 1):
            reach *= self._acceptance.model.value
            gain += reach
            seconds = (k - drafted) * prices.draft_step + prices.verify[k] - prices.verify[drafted]
            if gain > self._rate * seconds:
                return True
        return False

    def learn(self, drafter: str | None, drafted: int, accepted: int, seconds: float) -> None:
        """Only the tokens up to the first rejection were put to the test."""
        self._probe_credit_s += self._probe_share * seconds
        if drafter != "model":
            return
        if self._probing:
            self._acceptance.model.weight = PROBE_WEIGHT
            self._probe_share = max(self._probe_share / 2, LEAST_PROBE_SHARE)
            if accepted:  # try again at once, unless even a perfect draft would lose
                self._probe_credit_s += self._probe_price(2) * (self._probe_price(2) < self._prices.verify[0])
        for index in range(min(accepted + 1, drafted)):
            self._acceptance.model.add(index < accepted)
            if index < len(self._confidences):
                self._acceptance.of_confidence(self._confidences[index]).add(index < accepted)

    def learn_lookup(self, match: int, hit: bool) -> None:
        """Whether lookup would have been right costs nothing to see, so it needs no probes."""
        self._acceptance.of_match(match).add(hit)

    def _rounds(self, chances: Sequence[float], draft_step: float) -> list[tuple[float, float]]:
        """For each k from 0: the tokens to expect, and the seconds."""
        tokens = accumulate(accumulate(chances, mul, initial=1.0))
        return [(count, k * draft_step + self._prices.verify[k]) for k, count in enumerate(tokens)]

    def _best(self, chances: Sequence[float], draft_step: float) -> tuple[float, int]:
        worths = [tokens - self._rate * seconds for tokens, seconds in self._rounds(chances, draft_step)]
        return max(worths), worths.index(max(worths))

    def _probe_price(self, behind: int) -> float:
        prices = self._prices
        return (
            behind * prices.draft_catch_up + prices.draft_step + max(prices.verify[1] - prices.verify[0], 0)
        )
