"""Drafts by running a smaller model."""

from collections.abc import Iterator

from ..runner import Runner
from ..sampler import Sampler
from ..verify import Draft


class ModelDrafter:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.context: float = runner.context

    def prepare(self, tokens: list[int]) -> Iterator[object]:
        # After a fully accepted round it is two tokens behind, and reads both in its first step.
        return self.runner.prefill(tokens, unless_within=2)

    def propose(self, tokens: list[int], k: int, sampler: Sampler) -> Draft:
        length = min(k, self.runner.context - len(tokens) + 1)
        token = sampler.draw_draft_token(self.runner.logits(tokens), 0)
        for index in range(1, length):
            token = sampler.draw_draft_token(self.runner.logits_after(token), index)
        return sampler.draft(length)

    def reveal(self, draft: list[int]) -> None:
        self.runner.reveal(draft)
