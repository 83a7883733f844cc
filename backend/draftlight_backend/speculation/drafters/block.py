"""This drafter runs DFlash or DSpark, which score every position of a block in one pass.

DFlash draws each token from its own row, whatever was drawn before it. That row is then the true p.
"""

from torch import Tensor

from draftlight_backend.machine.graphs import upload
from draftlight_backend.requests import MAX_K
from draftlight_backend.running.runner import Runner
from draftlight_backend.running.steps.drafter import DrafterStep
from draftlight_backend.sampling.sampler import Sampler
from draftlight_models.network.drafters.block import BlockNetwork

from .trained import TrainedDrafter


class BlockDrafter(TrainedDrafter):
    # These are set for each round.
    _normed: Tensor
    _logits: Tensor
    _previous: Tensor  # the token before the one that is being drafted

    def __init__(self, step: DrafterStep, target: Runner, channels: slice) -> None:
        super().__init__(step, target, channels)
        assert isinstance(step.network, BlockNetwork)
        self._block = step.network.block
        self._confidence_head = step.network.confidence
        self.max_length = min(self._block.num_drafted, MAX_K)

    def read(self, count: int) -> None:
        slot = self._states.num_read
        self.step.run("read", None, self._states.take(count), slot)

    def first_logits(self, last_token: int, k: int) -> Tensor:
        block = self._block
        self.read(self._states.num_unread)
        tokens = upload([last_token] + [block.mask_token] * (block.size - 1), self.step.device)
        self._normed = self.step.run("block", tokens, None, self._states.num_read)[-block.num_drafted :]
        self._logits = self.step.logits(self._normed[:k])
        return self.next_logits(tokens[:1], 0)

    def next_logits(self, token: Tensor, index: int) -> Tensor:
        self._previous = token
        logits = self._logits[index : index + 1]
        return logits + self.step.run("bias", token, None) if self._block.markov_rank else logits

    def confidence(self, sampler: Sampler, index: int) -> float:
        if not self._confidence_head:
            return sampler.confidence(index)
        weights, offsets = self._confidence_head
        return float(
            (self._normed[index].float() @ weights + offsets[self._previous]).sigmoid().nan_to_num(0)
        )
