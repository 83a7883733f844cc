"""This predicts `auto`'s speedup, by letting the real chooser play a replay on the cost model's clock."""

import random
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

import torch

from draftlight_backend.events import Notice
from draftlight_backend.machine.graphs import upload
from draftlight_backend.machine.timing import Timing
from draftlight_backend.planning.costs import CostModel, DraftCosts
from draftlight_backend.requests import AUTO, Speculation
from draftlight_backend.running.prompt_cache import shared_prefix
from draftlight_backend.sampling.judgement import Judgement
from draftlight_backend.sampling.sampler import Sampler
from draftlight_backend.sampling.tree import Tree
from draftlight_backend.sampling.verify import Draft
from draftlight_backend.speculation.chooser import Chooser
from draftlight_backend.speculation.drafters.interface import Branch, ChatView, Drafter, Offer, ShouldContinue
from draftlight_backend.speculation.drafters.lookup import LookupDrafter
from draftlight_backend.speculation.drafters.model import CONTEXT_IS_FULL, MODEL_ACCEPTANCE, USUAL_SHARES
from draftlight_backend.speculation.outcome import Generation, Outcome
from draftlight_backend.speculation.pair import Decoder

from .replay import Pause, Replay, Transcript


class DraftToken(NamedTuple):
    id: int
    confidence: float
    runners_up: dict[int, float]  # each with its share of the probability that is left


class ReplayedDrafter(Drafter):
    """Drafts what a replay found. After a miss it goes on as if it had been right, which costs the same."""

    name = "model"

    def __init__(
        self, replies: Sequence[Transcript], replays: Sequence[Replay], costs: DraftCosts, max_length: int
    ) -> None:
        chance = random.Random(0)
        pairs = zip(replies, replays, strict=True)
        self._in_turn = cycle([list(_draft_tokens(each.reply, replay, chance)) for each, replay in pairs])
        self._costs = costs
        self._max_length = max_length

    def measure_costs(self) -> DraftCosts:
        return self._costs

    def begin_reply(self, prompt: list[int], chat: ChatView) -> None:
        self._drafted = next(self._in_turn)
        self._start = self._num_read = len(prompt)

    def offer(self, tokens: list[int]) -> Offer | Notice:
        if len(tokens) - self._start >= len(self._drafted):
            return CONTEXT_IS_FULL
        num_uncached = max(len(tokens) - self._num_read, 1)
        return Offer(self, MODEL_ACCEPTANCE, num_uncached=num_uncached, max_length=self._max_length)

    def propose(
        self, tokens: list[int], k: int, sampler: Sampler, should_continue: ShouldContinue | None
    ) -> Draft:
        ids = []
        for token in self._drafted[len(tokens) - self._start :][:k]:
            ids.append(token.id)
            if should_continue and not should_continue(token.confidence):
                break
        self._num_read = len(tokens) + len(ids) - 1
        return Draft(upload(ids, sampler.device), torch.empty(0))

    def branches(self, tokens: list[int], chain: Draft, is_own: bool, can_read: bool) -> Iterator[Branch]:
        drafted = self._drafted[len(tokens) - self._start :][: len(chain.tokens) * is_own]
        for depth, token in enumerate(drafted):
            for (other, share), usual in zip(token.runners_up.items(), USUAL_SHARES, strict=False):
                chance = share if can_read else usual
                yield Branch(depth, upload([other], chain.tokens.device), [chance], self.name)


def _draft_tokens(reply: list[int], replay: Replay, chance: random.Random) -> Iterator[DraftToken]:
    for at, (real, acceptance) in enumerate(zip(reply, replay.chances, strict=False)):
        p = replay.beliefs[at] if replay.beliefs else {}
        wrong = next((token for token in p if token != real), int(not real))
        drafted = real if chance.random() < acceptance else wrong
        rest = max(1 - p.get(drafted, 0), 1e-9)
        runners_up = {token: min(each / rest, 1) for token, each in p.items() if token != drafted}
        yield DraftToken(drafted, p.get(drafted, MODEL_ACCEPTANCE), runners_up)


def auto_speedup(
    pair: Decoder,
    replies: Sequence[Transcript],
    replayed: Sequence[Drafter],
    verify: list[float],
    pause: Pause,
    *,
    tree: bool,
) -> float:
    """Lookup drafts beside any `replayed` drafter. As under a reply, the first token is in no figure."""
    drafters = [LookupDrafter(), *replayed]
    costs = CostModel(verify, {each.name: each.measure_costs() for each in drafters})
    chooser = Chooser(lambda: costs, drafters, pair.sampler)
    speculation = Speculation(AUTO, tree=tree)
    seconds = 0.0
    for prompt, reply, _, sampling, chat in replies:
        pause()
        pair.sampler.begin_reply(sampling, prompt)
        for drafter in drafters:
            drafter.begin_reply(prompt, chat)
        generation = Generation(list(prompt), len(prompt), len(prompt) + len(reply), pair.target.context)
        while generation.num_remaining:
            choice = chooser.choose(generation, speculation)
            draft = choice.propose(generation.tokens, pair.sampler)
            judgement = _judged(draft, reply[-generation.num_remaining :])
            k = len(judgement.drafted)
            offer = choice.offer
            draft_s = costs.drafts[offer.drafter.name].seconds(k, offer.num_uncached or 0) if offer else 0
            timing = Timing(draft_s, verify[k + len(draft.nodes)])
            seconds += 0 if generation.at_first_token else timing.total_s
            outcome = Outcome(judgement, speculation, None, len(generation.tokens), timing)
            chooser.learn(generation, choice, draft, outcome)
            generation.tokens += judgement.committed
    return verify[0] * sum(len(each.reply) - 1 for each in replies) / seconds


def _judged(draft: Tree, rest_of_reply: list[int]) -> Judgement:
    ids = draft.tokens().tolist()
    chain = ids[: len(draft.chain.tokens)]
    alternatives = draft.tried(ids)
    paths = {each.tokens for each in alternatives}
    accepted = passed = shared_prefix(chain, rest_of_reply[:-1])
    while accepted + 1 < len(rest_of_reply) and tuple(rest_of_reply[: accepted + 1]) in paths:
        accepted += 1
    return Judgement(chain, alternatives, rest_of_reply[: accepted + 1], passed, [], [], [], [])
