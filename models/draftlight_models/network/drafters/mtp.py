"""Qwen's head for multi-token prediction (MTP) joins a hidden state with the next token, and runs a layer."""

from dataclasses import dataclass

from torch import Tensor

from draftlight_models.kernels.interface import Matrix
from draftlight_models.kernels.kv_cache import MaskSpec

from ..routine import Routine
from .interface import READ_ROWS, DrafterNetwork, Placements


@dataclass(frozen=True, kw_only=True)
class MtpNetwork(DrafterNetwork):
    embedding_norm: Tensor
    state_norm: Tensor
    joining: Matrix

    def routines(self) -> dict[str, Routine]:
        return {"step": Routine(self.step, self.spec.hidden, (1, 8, READ_ROWS), [MaskSpec()])}

    def step(self, tokens: Tensor, states: Tensor, placements: Placements) -> list[Tensor]:
        """Takes the normed state before each token, and predicts the state after it."""
        kernels = self.kernels
        embedded = kernels.norm(kernels.embed(tokens, self.embedding), self.embedding_norm)
        joined = kernels.concat(embedded, kernels.norm(states, self.state_norm))
        return [self.normed_output(tokens, kernels.concat(kernels.linear(joined, self.joining)), placements)]
