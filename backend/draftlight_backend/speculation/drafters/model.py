"""Drafts by running a smaller model."""

from draftlight_backend.running.runner import Runner
from draftlight_backend.sampling.sampler import Sampler
from draftlight_backend.sampling.verify import Draft

from . import GoOn

READ_WITH_FIRST_STEP = 2  # after a fully accepted round it is two tokens behind


class ModelDrafter:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def propose(self, tokens: list[int], k: int, sampler: Sampler, go_on: GoOn | None = None) -> Draft:
        most, length = min(k, self.runner.context - len(tokens) + 1), 1
        token = sampler.draw_draft_token(self.runner.logits(tokens), 0)
        while (go_on is None or go_on(sampler.confidence(length - 1))) and length < most:
            token = sampler.draw_draft_token(self.runner.logits_after(token), length)
            length += 1
        return sampler.draft(length)

    def reveal(self, draft: list[int]) -> None:
        self.runner.reveal(draft)
