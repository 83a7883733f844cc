"""This drafter runs a smaller model, one token at a time."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from draftlight_backend.events import Notice
from draftlight_backend.planning.costs import DraftCosts
from draftlight_backend.running.runner import Runner
from draftlight_backend.sampling.judgement import Judgement
from draftlight_backend.sampling.readout import likeliest
from draftlight_backend.sampling.sampler import Sampler
from draftlight_backend.sampling.verify import Draft
from draftlight_backend.speculation.drafters.interface import ChatView
from draftlight_backend.speculation.timings import measure_draft_model
from draftlight_backend.steps.interface import Scores

from .excerpt import Excerpt
from .interface import Branch, Drafter, Offer, ShouldContinue
from .shortlist import Shortlist

MODEL_ACCEPTANCE = 0.72
CONTEXT_IS_FULL = Notice("The draft model's context is full, so the reply goes on without it.")
# A runner-up's estimate is its share of the probability that the draft token leaves. On a GPU, where shares
# cannot be read, the usual share of each rank stands in.
USUAL_SHARES = (0.45, 0.14, 0.07)


class NetworkDrafter(Drafter):
    """The base of the drafters that run a network, whose output head a shortlist may limit."""

    def __init__(self, shortlist: Shortlist | None) -> None:
        self._shortlist = shortlist

    def assume_usual_text(self) -> None:
        if self._shortlist:
            self._shortlist.may_read_all = False

    def begin_reply(self, prompt: list[int], chat: ChatView) -> None:
        if self._shortlist:
            self._shortlist.clear()

    def paused(self) -> AbstractContextManager[None]:
        return self._shortlist.paused() if self._shortlist else nullcontext()

    def branches(self, tokens: list[int], chain: Draft, is_own: bool, can_read: bool) -> Iterator[Branch]:
        """Suggests the next likeliest tokens at each position of its own chain."""
        if not is_own:
            return
        others = chain.probabilities.scatter(1, chain.tokens.unsqueeze(1), 0.0)
        top = likeliest(others)[:, : 2 * len(USUAL_SHARES)]
        runners_up = top[:, ::2].long().clamp(max=others.shape[1] - 1)  # a tiny vocabulary is padded
        shares = [USUAL_SHARES] * len(top)
        if can_read:
            shares = (top[:, 1::2] / others.sum(1, keepdim=True)).nan_to_num(0).tolist()
        for depth, (row, row_shares) in enumerate(zip(runners_up, shares, strict=True)):
            for token, share in zip(row.split(1), row_shares, strict=True):
                yield Branch(depth, token, [share], self.name)

    def commit(self, judgement: Judgement, scores: Scores) -> None:
        if self._shortlist:
            self._shortlist.note_likely(scores.logits)


class ModelDrafter(NetworkDrafter):
    name = "model"

    def __init__(self, runner: Runner, shortlist: Shortlist | None = None) -> None:
        super().__init__(shortlist)
        self._runner = runner
        self._excerpt = Excerpt(runner)
        self._has_run = False  # in this round

    def measure_costs(self) -> DraftCosts:
        return measure_draft_model(self._runner)

    def begin_reply(self, prompt: list[int], chat: ChatView) -> None:
        self._excerpt.num_skipped, self._excerpt.images = 0, chat.images
        super().begin_reply(prompt, chat)

    @contextmanager
    def paused(self) -> Iterator[None]:
        own = self._excerpt.num_skipped, self._excerpt.images
        with super().paused(), self._runner.paused():
            yield
        self._excerpt.num_skipped, self._excerpt.images = own

    def offer(self, tokens: list[int]) -> Offer | Notice:
        tokens = self._excerpt.of(tokens)
        if len(tokens) > self._runner.context:
            return CONTEXT_IS_FULL
        return Offer(self, MODEL_ACCEPTANCE, num_uncached=self._runner.num_uncached(tokens))

    def skip_ahead(self, tokens: list[int], most_unread: int) -> None:
        self._excerpt.shorten(tokens, most_unread)

    def prefill(self, tokens: list[int]) -> Iterator[int]:
        return self._runner.prefill(self._excerpt.to_read(tokens))

    def propose(
        self, tokens: list[int], k: int, sampler: Sampler, should_continue: ShouldContinue | None
    ) -> Draft:
        if self._shortlist:
            self._shortlist.update(tokens)
        tokens = self._excerpt.to_read(tokens)
        longest = min(k, self._runner.context - len(tokens) + 1)
        self._has_run = False
        length = num_read = 0
        while True:
            # A token that a grammar forces takes no step of its own. The next step reads it along.
            if not sampler.draft_forced_token(length):
                unread = sampler.draft(length).tokens[num_read:]
                if self._has_run:
                    scores = self._runner.score_next(unread)
                else:
                    scores = self._runner.score(tokens, draft=unread if length else None)
                self._has_run = True
                num_read = length
                sampler.draw_draft_token(scores.logits[-1:], length)
            wanted = should_continue is None or should_continue(sampler.confidence(length))
            length += 1
            if length == longest or not wanted or not sampler.can_go_on(length):
                return sampler.draft(length)

    def commit(self, judgement: Judgement, scores: Scores) -> None:
        if self._has_run:
            self._runner.commit(judgement.drafted[: judgement.num_passed])
        super().commit(judgement, scores)
