"""The chooser picks each round's drafter and length, and keeps the timings and counts that `auto` needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from draftlight_backend.events import Notice
from draftlight_backend.planning.costs import USUAL_UNCACHED, CostModel
from draftlight_backend.requests import AUTO, MAX_K, Speculation
from draftlight_backend.sampling.sampler import Sampler
from draftlight_backend.sampling.tree import Node, Tree
from draftlight_backend.sampling.verify import Draft

from .auto.policy import LEAST_READ, Policy, Situation
from .auto.tracker import CostTracker
from .auto.trees import choose_nodes, merged
from .drafters.interface import Drafter, Offer, ShouldContinue
from .outcome import Generation, Outcome
from .timings import PlainSpeed

LEAST_ACCEPTANCE = 0.3  # under a fixed k, a worse offer is not taken
NOT_LOADED = {
    "model": "No draft model is loaded, so drafts come from {}.",
    "mtp": "No prediction head is loaded with this model, so drafts come from {}.",
}
GIVEN_UP = (
    "The target accepted {} of the first {} tokens from the {} drafter, so auto has stopped using it. "
    "It may be damaged, or made for another model."
)


@dataclass(frozen=True)
class DraftChoice:
    """What one round drafts with. Without an offer, the round decodes plainly."""

    offer: Offer | None = None
    k: int = 0
    should_continue: ShouldContinue | None = None  # may end the draft before k
    to_prefill: Sequence[Drafter] = ()
    notices: Sequence[Notice] = ()
    branch_out: Callable[[Draft], Sequence[Node]] | None = None  # gives the alternatives to a chain

    def propose(self, tokens: list[int], sampler: Sampler) -> Tree:
        if not self.offer:
            return Tree(sampler.draft(0))
        drafter = self.offer.drafter
        chain = drafter.propose(tokens, self.k, sampler, self.should_continue)
        tree = Tree(chain, self.branch_out(chain) if self.branch_out else ())
        return tree.without_chain(drafter.name) if drafter.quotes_other_chats else tree


class Chooser:
    def __init__(
        self, measure: Callable[[], CostModel], drafters: Sequence[Drafter], sampler: Sampler
    ) -> None:
        self.plain_speed = PlainSpeed()
        self._measure = measure
        self._drafters = drafters
        self._sampler = sampler
        self._policy: Policy | None = None
        self._given_up: set[str] = set()

    def policy(self) -> Policy:
        """The first call measures the costs, which overwrites the models' caches."""
        if not self._policy:
            self._policy = Policy(CostTracker(self._measure(), self.plain_speed))
        return self._policy

    def choose(self, generation: Generation, speculation: Speculation) -> DraftChoice:
        if not speculation.k:
            return DraftChoice()
        policy = self.policy() if speculation.k == AUTO else None
        if policy and generation.at_first_token:
            policy.tracker.begin_reply()
        given_up = self._give_up_on_hopeless(policy) if policy else []
        offers, notices = self._gather_offers(generation, speculation)
        reads_confidence = self._sampler.host_reads_are_free
        if policy:
            situation = Situation(
                len(generation.tokens), generation.max_draft_length, self._sampler.is_greedy, reads_confidence
            )
            offer, k = policy.choose(offers, situation)
        else:
            offer = _likeliest(offers)
            k = min(int(speculation.k), generation.max_draft_length, offer.max_length if offer else 0)

        chosen = offer if k else None
        should_continue = policy.should_continue if policy and reads_confidence else None
        to_prefill = self._to_prefill(generation, offers, chosen, policy)
        is_tree = policy and speculation.tree and not policy.is_probing
        branch_out = partial(self._branch_out, generation, offers, chosen) if is_tree and chosen else None
        return DraftChoice(chosen, k, should_continue, to_prefill, given_up + notices, branch_out)

    def learn(self, generation: Generation, choice: DraftChoice, tree: Tree, outcome: Outcome) -> None:
        """Takes note of a round, before its tokens are added to the generation."""
        if not outcome.num_drafted:
            self.plain_speed.record(outcome.context, outcome.timing.total_s)
        if outcome.speculation.k != AUTO:
            return

        policy = self.policy()
        k = outcome.chain_length
        tree_size = k + len(outcome.judgement.alternatives)
        policy.tracker.record_verify(outcome.context, tree_size, outcome.timing.verify_s)
        if (offer := choice.offer) and offer.num_uncached is not None:
            backlog = 0 if offer.drafter in choice.to_prefill else offer.num_uncached
            policy.tracker.record_draft(
                outcome.context, offer.drafter.name, k, backlog, outcome.timing.draft_s
            )
        policy.learn(choice.offer, k, outcome.judgement.num_passed, outcome.timing.total_s)
        if k and not self._sampler.constraint:  # a grammar drops the nodes that it knows to be wrong
            policy.branch_rates.learn(tree.nodes, outcome.judgement)
        for drafter in self._allowed(outcome.speculation):
            for match_length, was_right in drafter.hindsight(generation.tokens, outcome.judgement.committed):
                policy.learn_match(drafter.name, match_length, was_right)

    def _branch_out(
        self, generation: Generation, offers: Sequence[Offer], chosen: Offer, chain: Draft
    ) -> list[Node]:
        can_read = self._sampler.host_reads_are_free
        branches = [
            branch
            for offer in offers
            for branch in offer.drafter.branches(generation.tokens, chain, offer is chosen, can_read)
        ]
        k = len(chain.tokens)
        policy = self.policy()
        return choose_nodes(
            policy.chain_chances(chosen, k),
            merged(branches) if can_read else branches,
            policy.branch_rates,
            generation.max_draft_length,
            partial(policy.rows_that_pay, k, generation.max_tree_size),
        )

    def _give_up_on_hopeless(self, policy: Policy) -> list[Notice]:
        """That holds for `auto` until the pair is loaded again. A fixed k does as it is told."""
        notices = []
        for name, stats in policy.stats.items():
            if stats.is_hopeless and name not in self._given_up:
                self._given_up.add(name)
                notices.append(Notice(GIVEN_UP.format(stats.num_accepted, stats.num_tried, name)))
        return notices

    def _gather_offers(
        self, generation: Generation, speculation: Speculation
    ) -> tuple[list[Offer], list[Notice]]:
        """Asks the drafter that is named, or all of them if none is. A reply gets each notice once."""
        named = [drafter for drafter in self._drafters if drafter.answers_to(speculation.drafter)]
        is_auto = speculation.k == AUTO
        usual = self._allowed(speculation)
        asked = [drafter for drafter in named or usual if not (is_auto and drafter.name in self._given_up)]
        answers = [self._ask(drafter, generation, may_skip=is_auto) for drafter in asked]
        if not named and speculation.drafter in NOT_LOADED:
            num_own = sum(not drafter.quotes_other_chats for drafter in usual)
            source = "the other drafters" if num_own > 1 else "context lookup"
            answers.append(Notice(NOT_LOADED[speculation.drafter].format(source)))
        notices = [
            each for each in answers if isinstance(each, Notice) and each not in generation.notices_given
        ]
        generation.notices_given.update(notices)
        return [each for each in answers if isinstance(each, Offer)], notices

    def _allowed(self, speculation: Speculation) -> list[Drafter]:
        has_history = speculation.k == AUTO and speculation.history
        return [drafter for drafter in self._drafters if has_history or not drafter.quotes_other_chats]

    def _ask(self, drafter: Drafter, generation: Generation, may_skip: bool) -> Offer | Notice:
        """Under a fixed k a drafter reads everything, since its draft must not hang on what is cached."""
        tokens = generation.tokens
        answer = drafter.offer(tokens)
        if may_skip and isinstance(answer, Offer) and (backlog := answer.num_uncached or 0) > LEAST_READ:
            most_unread = self.policy().worth_reading(drafter.name, len(tokens), generation.num_remaining)
            if backlog > most_unread:
                drafter.skip_ahead(tokens, most_unread)
                return drafter.offer(tokens)
        return answer

    def _to_prefill(
        self, generation: Generation, offers: list[Offer], chosen: Offer | None, policy: Policy | None
    ) -> list[Drafter]:
        if generation.at_first_token:
            # A drafter that is likely to be used reads the prompt now, so that no later round stalls.
            resting = {name for name, each in policy.stats.items() if each.is_resting} if policy else ()
            awake = [offer for offer in offers if offer.drafter.name not in resting]
            candidates = awake if generation.num_remaining > 1 else []
            taken_along = USUAL_UNCACHED
        else:
            # A few more rows cost little, so the first draft step takes a short backlog along.
            candidates = [chosen] if chosen else []
            taken_along = MAX_K + 1
        return [offer.drafter for offer in candidates if (offer.num_uncached or 0) > taken_along]


def _likeliest(offers: Sequence[Offer]) -> Offer | None:
    """Chooses for a fixed k. A seed must then repeat its text, so nothing measured may count."""
    worthwhile = [offer for offer in offers if offer.acceptance >= LEAST_ACCEPTANCE]
    return max(worthwhile, key=lambda offer: offer.acceptance, default=None)
