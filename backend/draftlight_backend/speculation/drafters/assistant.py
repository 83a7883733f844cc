"""This drafter runs Gemma 4's assistant, which has no cache of its own and so never falls behind."""

from torch import Tensor

from draftlight_backend.machine.graphs import upload

from .interface import Offer
from .trained import TrainedDrafter


class AssistantDrafter(TrainedDrafter):
    """All its steps in a round stand at the position of the chat's last token."""

    _guessed: Tensor  # the target's last state, or else its own guess at a later one

    def offer(self, tokens: list[int]) -> Offer:
        return super().offer(tokens)._replace(num_uncached=0)

    def read(self, count: int) -> None:
        self._states.drop(count)

    def first_logits(self, last_token: int, k: int) -> Tensor:
        self._guessed = self._as_the_head_sees(self._states.take(self._states.num_unread)[-1:])
        return self.next_logits(upload([last_token], self.step.device), 0)

    def next_logits(self, token: Tensor, index: int) -> Tensor:
        position = self._states.origin + self._states.num_read
        result = self.step.run("step", token, self._guessed, position)
        hidden = self.step.network.spec.hidden
        self._guessed = result[:, hidden:]
        return self.step.logits(result[:, :hidden])
