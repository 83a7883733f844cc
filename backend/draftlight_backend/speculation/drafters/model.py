"""This drafter runs a smaller model, one token at a time."""

from collections.abc import Iterator

from draftlight_backend.events import Notice
from draftlight_backend.running.runner import Runner
from draftlight_backend.running.steps.interface import Scores
from draftlight_backend.sampling.sampler import Judgement, Sampler
from draftlight_backend.sampling.verify import Draft

from .interface import Drafter, Offer, ShouldContinue

MODEL_ACCEPTANCE = 0.72
USUAL_UNCACHED = 2  # after a fully accepted round, the draft model is two tokens behind


class ModelDrafter(Drafter):
    name = "model"

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def offer(self, tokens: list[int]) -> Offer | Notice:
        if len(tokens) > self._runner.context:
            return Notice("The draft model's context is full, so the reply goes on without it.")
        return Offer(self, MODEL_ACCEPTANCE, num_uncached=self._runner.num_uncached(tokens))

    def prefill(self, tokens: list[int]) -> Iterator[int]:
        return self._runner.prefill(tokens)

    def propose(
        self, tokens: list[int], k: int, sampler: Sampler, should_continue: ShouldContinue | None
    ) -> Draft:
        longest = min(k, self._runner.context - len(tokens) + 1)
        scores = self._runner.score(tokens)
        length = 0
        while True:
            token = sampler.draw_draft_token(scores.logits, length)
            wanted = should_continue is None or should_continue(sampler.confidence(length))
            length += 1
            if length == longest or not wanted:
                return sampler.draft(length)
            scores = self._runner.score_next(token)

    def commit(self, judgement: Judgement, scores: Scores) -> None:
        self._runner.commit(judgement.accepted)
