"""This drafter runs the target's own MTP head: first on the target's last state, and then on its own."""

from torch import Tensor

from draftlight_backend.machine.graphs import upload

from .trained import TrainedDrafter


class MtpDrafter(TrainedDrafter):
    """A slot of its cache holds a state together with the token that came next.

    After an edit, the slot before the change keeps the old token, since its state is gone.
    """

    usual_acceptance = 0.71  # under a fixed k, a draft that the user has named goes first
    _guessed: Tensor  # its guess at the state after the latest token

    def answers_to(self, wanted: str) -> bool:
        return wanted == self.name

    def read(self, count: int) -> None:
        first = self._states.num_read + 1
        self._run(self._states.tokens[first : first + count])

    def first_logits(self, last_token: int, k: int) -> Tensor:
        self._guessed = self._run([*self._states.tokens[self._states.num_read + 1 :], last_token])[-1:]
        return self.step.logits(self._guessed)

    def next_logits(self, token: Tensor, index: int) -> Tensor:
        self._guessed = self.step.run("step", token, self._guessed, self._states.num_read + index - 1)
        return self.step.logits(self._guessed)

    def _run(self, next_tokens: list[int]) -> Tensor:
        slot = self._states.num_read
        states = self._as_the_head_sees(self._states.take(len(next_tokens)))
        return self.step.run("step", upload(next_tokens, self.step.device), states, slot)
