"""Qwen's head for multi-token prediction (MTP) joins a hidden state with the next token, and runs a layer."""

from dataclasses import dataclass

from torch import Tensor

from draftlight_models.kernels.interface import Matrix

from .interface import READ_ROWS, DrafterNetwork, Placements, Routine, Sight


@dataclass(frozen=True)
class MtpNetwork(DrafterNetwork):
    embedding_norm: Tensor
    state_norm: Tensor
    joining: Matrix

    def routines(self) -> dict[str, Routine]:
        hidden = self.spec.hidden
        return {
            "step": Routine(self.step, hidden, (1, 8, READ_ROWS), [Sight()]),
            "head": Routine(self.logits, hidden),
        }

    def step(self, tokens: Tensor, states: Tensor, placements: Placements) -> Tensor:
        """Takes the normed state before each token, and gives its own guess at the state after it."""
        glue = self.glue
        embedded = glue.norm(self.kernels.embed(tokens, self.embedding), self.embedding_norm)
        joined = glue.join(embedded, glue.norm(states, self.state_norm))
        return self.run_layers(glue.join(self.kernels.linear(joined, self.joining)), [placements[Sight()]])
