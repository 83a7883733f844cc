"""The policy chooses each round's drafter, length and tree for the most tokens a second.

With a best rate of r tokens a second on offer, a round's value is its expected tokens less r times its
seconds. A choice never depends on the token that it is about, only on those before it, so the output stays
exact. Of the drafters that run a network, the one with the best rate leads, and the others get probes.
Copying is weighed against the leader in every round.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from draftlight_backend.planning.costs import DraftCosts, Prospect
from draftlight_backend.requests import MAX_K

from ..drafters.copying import MATCH_ACCEPTANCES, MATCH_BORDERS
from ..drafters.interface import Offer
from .acceptance import DrafterStats, GroupedRates, NetworkRates
from .tracker import CostTracker
from .trees import BranchRates

BACKLOG_ROUNDS = 32  # a drafter takes the lead only if this many rounds would repay reading its backlog
# A drafter's reading may take this share of the time that plain decoding would take over a usual reply.
READING_SHARE = 0.25
USUAL_REPLY = 256  # tokens
LEAST_READ = 256


class Situation(NamedTuple):
    context: int
    max_draft_length: int
    greedy: bool
    reads_confidence: bool  # whether `should_continue` will be asked after each of a network's tokens


class Policy:
    def __init__(self, tracker: CostTracker) -> None:
        self.tracker = tracker
        self.stats: dict[str, DrafterStats] = {}  # by the drafter's name
        # Rates are kept apart for greedy replies, and those of matches for each drafter.
        self._match_rates: defaultdict[tuple[str, bool], GroupedRates] = defaultdict(
            partial(GroupedRates, MATCH_BORDERS, MATCH_ACCEPTANCES, 60)
        )
        self._branch_rates = {greedy: BranchRates() for greedy in (False, True)}
        self._leader: str | None = None
        # `choose` sets the rest for each round.
        self._greedy = True
        self._costs = tracker.forecast(0)
        self._best_tok_s = 0.0
        self._running: Offer | None = None  # the chosen offer, if it runs a network
        self._confidences: list[float] = []
        self.is_probing = False

    @property
    def branch_rates(self) -> BranchRates:
        return self._branch_rates[self._greedy]

    def choose(self, offers: Sequence[Offer], situation: Situation) -> tuple[Offer | None, int]:
        """Returns the offer to take and the longest draft to ask for. A length of 0 decodes plainly."""
        networks = [offer for offer in offers if offer.runs_network]
        leader = self._begin_round(networks, situation)
        longest = situation.max_draft_length
        if self.tracker.plain_is_stale() or not longest:
            return None, 0

        copies = [(offer, self._best_copy(offer, leader, longest)) for offer in _with_matches(offers)]
        chosen, prospect = max(
            copies, key=lambda copy: self._value(copy[1]), default=(None, self._costs.plain)
        )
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

    def worth_reading(self, drafter: str, context: int, num_remaining: int) -> int:
        """Says how many tokens of its backlog a drafter should read."""
        costs = self.tracker.forecast(context)
        seconds = READING_SHARE * min(num_remaining, USUAL_REPLY) * costs.verify[0]
        return max(int(seconds / max(costs.drafts[drafter].read_s, 1e-9)), LEAST_READ)

    def should_continue(self, confidence: float) -> bool:
        """Takes the drafter's confidence in its latest token, and says whether another would pay."""
        self._confidences.append(confidence)
        if not self._running or self.is_probing:
            return True
        rates = self._rates(self._running)
        step_s = self._draft_costs(self._running).step_s
        verify = self._costs.verify
        num_drafted = len(self._confidences)
        all_accepted = 1.0  # the chance that the verifier gets past every token so far
        for each in self._confidences:
            all_accepted *= rates.by_confidence.at(each).value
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
            rates = self._match_rates[offer.drafter.name, self._greedy]
            return [rates.at(offer.match_length + index).value for index in range(k)]
        known = [self._rates(offer).by_confidence.at(each).value for each in self._confidences[:k]]
        return known + [self._rates(offer).overall.value] * (k - len(known))

    def rows_that_pay(self, k: int, max_tree_size: int, chances: Sequence[float]) -> int:
        """Says how many alternatives to add to a chain of k, given each one's chance of winning."""
        gains = accumulate(chances[: max_tree_size - k], initial=0.0)
        values = [gain - self._best_tok_s * self._costs.verify[size] for size, gain in enumerate(gains, k)]
        return values.index(max(values))

    def learn(self, offer: Offer | None, num_drafted: int, num_accepted: int, seconds: float) -> None:
        for stats in self.stats.values():
            stats.earn(seconds)
        if offer is None or not offer.runs_network:
            return
        stats = self._stats_of(offer)
        if self.is_probing:
            stats.end_probe(self._greedy)
            # A success earns another try at once, unless even a perfect draft would lose.
            cost_s = self._costs.round_seconds(self._draft_costs(offer), 1) - self._costs.verify[0]
            if num_accepted and not self._leader and cost_s < self._costs.verify[0]:
                stats.probe_budget_s += cost_s
        stats.count(self._greedy, num_drafted, num_accepted, self._confidences)

    def learn_match(self, drafter: str, length: int, was_right: bool) -> None:
        """Whether a copy would have been right costs nothing to see, so copying needs no probes."""
        self._match_rates[drafter, self._greedy].at(length).add(was_right)

    def _begin_round(self, networks: Sequence[Offer], situation: Situation) -> Offer | None:
        """Works out the best rate on offer, and returns its drafter if that beats plain decoding."""
        self._greedy = situation.greedy
        self._costs = self.tracker.forecast(situation.context)
        self._running = None
        self._confidences = []
        self.is_probing = False
        plain = self._costs.plain
        bests = [(offer, max(self._prospects(offer, MAX_K), key=attrgetter("tok_s"))) for offer in networks]
        paying = [(offer, best) for offer, best in bests if best.tok_s > plain.tok_s]
        leader, best = max(paying, key=lambda each: self._rate_with_backlog(*each), default=(None, plain))
        self._best_tok_s = best.tok_s
        self._leader = leader.drafter.name if leader else None
        if leader:
            self._stats_of(leader).take_lead()
        return leader

    def _rate_with_backlog(self, offer: Offer, best: Prospect) -> float:
        """The present leader's backlog is not held against it, since copying leaves one all the time."""
        backlog_s = 0.0 if offer.drafter.name == self._leader else self._backlog_seconds(offer)
        return best.tokens / (best.seconds + backlog_s / BACKLOG_ROUNDS)

    def _prospects(self, offer: Offer, longest: int) -> Iterator[Prospect]:
        chances = [self._rates(offer).overall.value] * min(longest, offer.max_length)
        return self._costs.prospects(self._draft_costs(offer), chances)

    def _best_copy(self, offer: Offer, leader: Offer | None, longest: int) -> Prospect:
        # Copying is free, but the leader will have to read the copied tokens later.
        copying = DraftCosts(step_s=self._draft_costs(leader).read_s if leader else 0)
        chances = self.chain_chances(offer, min(longest, offer.max_length))
        return max(self._costs.prospects(copying, chances), key=self._value)

    def _start_probe(self, offer: Offer, longest: int) -> int:
        """Spends the drafter's budget on a probe if it is enough for one, and gives that one's length."""
        stats = self._stats_of(offer)
        _, *drafted = self._prospects(offer, longest)
        if self._leader:
            probe = max(drafted, key=self._value)
            lost_s = max(-self._value(probe), 0) / self._best_tok_s
        else:
            probe = drafted[0]
            lost_s = probe.seconds - self._costs.verify[0]
        lost_s += self._backlog_seconds(offer)
        # Costs from a busy spell could put a probe out of reach for ever, and only a probe can correct them.
        if self.tracker.is_in_doubt(offer.drafter.name) and not stats.is_resting:
            lost_s = 0
        self.is_probing = stats.probe_budget_s >= lost_s
        if not self.is_probing:
            return 0
        stats.probe_budget_s -= lost_s
        return probe.k

    def _backlog_seconds(self, offer: Offer) -> float:
        return self._draft_costs(offer).backlog_seconds(offer.num_uncached or 0)

    def _value(self, prospect: Prospect) -> float:
        return prospect.tokens - self._best_tok_s * prospect.seconds

    def _draft_costs(self, offer: Offer) -> DraftCosts:
        return self._costs.drafts[offer.drafter.name]

    def _stats_of(self, offer: Offer) -> DrafterStats:
        if offer.drafter.name not in self.stats:
            self.stats[offer.drafter.name] = DrafterStats(offer.acceptance)
        return self.stats[offer.drafter.name]

    def _rates(self, offer: Offer) -> NetworkRates:
        return self._stats_of(offer).rates_by_greedy[self._greedy]


def _with_matches(offers: Sequence[Offer]) -> list[Offer]:
    """History also holds the chat's own replies. Those are left to lookup, whose guesses may be shown."""
    own = max((offer.match_length for offer in offers if not offer.drafter.quotes_other_chats), default=0)
    return [offer for offer in offers if offer.match_length > own * offer.drafter.quotes_other_chats]
