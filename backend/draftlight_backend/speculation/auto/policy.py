"""The policy chooses each round's drafter and length for the most tokens a second.

With a best rate of r tokens a second on offer, a round's value is its expected tokens less r times its
seconds. A choice never depends on the token that it is about, only on those before it, so the output stays
exact. Of the drafters that run a network, the one with the best rate leads, and the others get probes.
Copying is weighed against the leader in every round.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from draftlight_backend.requests import MAX_K

from ..drafters.interface import DraftCosts, Offer
from .acceptance import MatchRates, NetworkRates
from .costs import CostModel
from .standing import Standing

BACKLOG_ROUNDS = 32  # a drafter takes the lead only if this many rounds would repay reading its backlog


class Situation(NamedTuple):
    context: int
    max_draft_length: int
    greedy: bool
    reads_confidence: bool  # whether `should_continue` will be asked after each of a network's tokens


class Prospect(NamedTuple):
    """This is what a round is expected to bring."""

    k: int
    tokens: float
    seconds: float

    @property
    def tok_s(self) -> float:
        return self.tokens / self.seconds


class Policy:
    def __init__(self, costs: CostModel) -> None:
        self.costs = costs
        self.standings: dict[str, Standing] = {}  # by the drafter's name
        self._match_rates = {greedy: MatchRates() for greedy in (False, True)}
        self._leader: str | None = None
        # `choose` sets the rest for each round.
        self._greedy = True
        self._forecast = costs.forecast(0)
        self._best_tok_s = 0.0
        self._running: Offer | None = None  # the chosen offer, if it runs a network
        self._confidences: list[float] = []
        self.is_probing = False

    def choose(self, offers: Sequence[Offer], situation: Situation) -> tuple[Offer | None, int]:
        """Returns the offer to take and the longest draft to ask for. A length of 0 decodes plainly."""
        networks = [offer for offer in offers if offer.runs_network]
        leader = self._begin_round(networks, situation)
        longest = situation.max_draft_length
        if self.costs.plain_is_stale() or not longest:
            return None, 0

        copies = [(offer, self._best_copy(offer, leader, longest)) for offer in offers if offer.match_length]
        chosen, prospect = max(copies, key=lambda copy: self._value(copy[1]), default=(None, self._plain()))
        if leader:
            led = max(self._prospects(leader, longest), key=self._value)
            if led.k and self._value(led) >= self._value(prospect):
                chosen, prospect = leader, led
        if chosen is leader or not prospect.k:
            for offer in networks:
                if offer is not leader and (k := self._start_probe(offer, longest)):
                    self._running = offer
                    return offer, k
        if not leader or chosen is not leader:
            return chosen, prospect.k
        self._running = leader
        return leader, min(longest, leader.max_length) if situation.reads_confidence else prospect.k

    def should_continue(self, confidence: float) -> bool:
        """Takes the drafter's confidence in its latest token, and says whether another would pay."""
        self._confidences.append(confidence)
        if not self._running or self.is_probing:
            return True
        rates = self._rates(self._running)
        step_s = self._draft_costs(self._running).step_s
        verify = self._forecast.verify
        num_drafted = len(self._confidences)
        all_accepted = 1.0  # the chance that the verifier gets past every token so far
        for each in self._confidences:
            all_accepted *= rates.of_confidence(each).value
        extra_tokens = 0.0
        for k in range(num_drafted + 1, self._running.max_length + 1):
            all_accepted *= rates.overall.value
            extra_tokens += all_accepted
            extra_s = (k - num_drafted) * step_s + verify[k] - verify[num_drafted]
            if extra_tokens > self._best_tok_s * extra_s:
                return True
        return False

    def chain_chances(self, offer: Offer, k: int) -> list[float]:
        """Gives the chance that each token of the offer's chain passes, once those before it have."""
        if not offer.runs_network:
            rates = self._match_rates[self._greedy]
            return [rates.of_match(offer.match_length + index).value for index in range(k)]
        known = [self._rates(offer).of_confidence(each).value for each in self._confidences[:k]]
        return known + [self._rates(offer).overall.value] * (k - len(known))

    def rows_that_pay(self, k: int, max_tree_size: int, chances: Sequence[float]) -> int:
        """Says how many alternatives to add to a chain of k, given each one's chance of winning."""
        gains = accumulate(chances[: max_tree_size - k], initial=0.0)
        values = [gain - self._best_tok_s * self._forecast.verify[size] for size, gain in enumerate(gains, k)]
        return values.index(max(values))

    def learn(self, offer: Offer | None, num_drafted: int, num_accepted: int, seconds: float) -> None:
        for standing in self.standings.values():
            standing.earn(seconds)
        if offer is None or not offer.runs_network:
            return
        standing = self._standing(offer)
        if self.is_probing:
            standing.end_probe(self._greedy)
            # A success earns another try at once, unless even a perfect draft would lose.
            cost_s = self._draft_costs(offer).seconds(1) + self._forecast.verify[1] - self._forecast.verify[0]
            if num_accepted and not self._leader and cost_s < self._forecast.verify[0]:
                standing.probe_budget_s += cost_s
        standing.count(self._greedy, num_drafted, num_accepted, self._confidences)

    def learn_match(self, length: int, was_right: bool) -> None:
        """Whether a copy would have been right costs nothing to see, so copying needs no probes."""
        self._match_rates[self._greedy].of_match(length).add(was_right)

    def _begin_round(self, networks: Sequence[Offer], situation: Situation) -> Offer | None:
        """Works out the best rate on offer, and returns its drafter if that beats plain decoding."""
        self._greedy = situation.greedy
        self._forecast = self.costs.forecast(situation.context)
        self._running = None
        self._confidences = []
        self.is_probing = False
        plain = self._plain()
        bests = [(offer, max(self._prospects(offer, MAX_K), key=_speed)) for offer in networks]
        paying = [(offer, best) for offer, best in bests if best.tok_s > plain.tok_s]
        leader, best = max(paying, key=lambda each: self._rate_with_backlog(*each), default=(None, plain))
        self._best_tok_s = best.tok_s
        self._leader = leader.drafter.name if leader else None
        if leader:
            self._standing(leader).take_lead()
        return leader

    def _rate_with_backlog(self, offer: Offer, best: Prospect) -> float:
        """The present leader's backlog is not held against it, since copying leaves one all the time."""
        backlog_s = 0.0 if offer.drafter.name == self._leader else self._backlog_seconds(offer)
        return best.tokens / (best.seconds + backlog_s / BACKLOG_ROUNDS)

    def _prospects(self, offer: Offer, longest: int) -> Iterator[Prospect]:
        chances = [self._rates(offer).overall.value] * min(longest, offer.max_length)
        costs = self._draft_costs(offer)
        yield self._plain()
        for k, tokens in enumerate(_expected_tokens(chances), 1):
            catch_up_s = tokens * costs.read_s if costs.reads_hidden_states else 0
            yield Prospect(k, tokens, costs.seconds(k) + catch_up_s + self._forecast.verify[k])

    def _best_copy(self, offer: Offer, leader: Offer | None, longest: int) -> Prospect:
        # The leader will have to read the copied tokens later.
        read_s = self._draft_costs(leader).read_s if leader else 0
        expected = enumerate(_expected_tokens(self.chain_chances(offer, longest)), 1)
        prospects = [Prospect(k, tokens, k * read_s + self._forecast.verify[k]) for k, tokens in expected]
        return max(self._plain(), *prospects, key=self._value)

    def _start_probe(self, offer: Offer, longest: int) -> int:
        """Spends the drafter's budget on a probe if it is enough for one, and gives that one's length."""
        standing = self._standing(offer)
        _, *drafted = self._prospects(offer, longest)
        if self._leader:
            probe = max(drafted, key=self._value)
            lost_s = max(-self._value(probe), 0) / self._best_tok_s
        else:
            probe = drafted[0]
            lost_s = probe.seconds - self._forecast.verify[0]
        lost_s += self._backlog_seconds(offer)
        # Costs from a busy spell could put a probe out of reach for ever, and only a probe can correct them.
        if self.costs.is_in_doubt(offer.drafter.name) and not standing.is_resting:
            lost_s = 0
        self.is_probing = standing.probe_budget_s >= lost_s
        if not self.is_probing:
            return 0
        standing.probe_budget_s -= lost_s
        return probe.k

    def _backlog_seconds(self, offer: Offer) -> float:
        return self._draft_costs(offer).backlog_seconds(offer.num_uncached or 0)

    def _plain(self) -> Prospect:
        return Prospect(0, 1, self._forecast.verify[0])

    def _value(self, prospect: Prospect) -> float:
        return prospect.tokens - self._best_tok_s * prospect.seconds

    def _draft_costs(self, offer: Offer) -> DraftCosts:
        return self._forecast.drafts[offer.drafter.name]

    def _standing(self, offer: Offer) -> Standing:
        if offer.drafter.name not in self.standings:
            self.standings[offer.drafter.name] = Standing(offer.acceptance)
        return self.standings[offer.drafter.name]

    def _rates(self, offer: Offer) -> NetworkRates:
        return self._standing(offer).rates_by_greedy[self._greedy]


def _speed(prospect: Prospect) -> float:
    return prospect.tok_s


def _expected_tokens(chances: Sequence[float]) -> Iterator[float]:
    """Gives a round's expected tokens for each k from 1."""
    return (1 + accepted for accepted in accumulate(accumulate(chances, mul)))
