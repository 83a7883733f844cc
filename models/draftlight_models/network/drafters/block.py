"""DFlash drafts a whole block in one pass, from mask tokens that attend to the target's hidden states.

DSpark (which is built on it) adds a bias from each token to the next, and predicts each token's acceptance.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from draftlight_models.config.drafters import BlockSpec, attention_of
from draftlight_models.kernels.interface import AttentionWeights, Matrix
from draftlight_models.kernels.kv_cache import Placement
from draftlight_models.kernels.pytorch import TorchKernels

from .interface import READ_ROWS, DrafterNetwork, Placements, Routine, Sight


class ConfidenceHead(NamedTuple):
    """It is linear before its sigmoid, so the share of each earlier token is worked out as it loads."""

    weights: Tensor  # [channel]
    offsets: Tensor  # [token]


@dataclass(frozen=True)
class BlockNetwork(DrafterNetwork):
    block: BlockSpec
    mixing: Matrix  # from the tapped layers' outputs
    context_norm: Tensor
    markov_in: Matrix = None
    markov_out: Matrix = None
    confidence: ConfidenceHead | None = None

    @property
    def sights(self) -> list[Sight]:
        return [Sight(*each) for each in zip(self.block.windows, self.block.causal, strict=True)]

    def routines(self) -> dict[str, Routine]:
        hidden = self.spec.hidden
        tapped = len(self.spec.taps) * hidden
        routines = {
            "read": Routine(
                self.read, tapped, (8, READ_ROWS), [Sight()], only_writes=True, plain_attention=True
            ),
            "block": Routine(self.draft_block, 0, (self.block.size,), self.sights, plain_attention=True),
            "head": Routine(self.logits, hidden, (self.block.num_drafted,)),
        }
        return routines | ({"bias": Routine(self.bias, 0)} if self.block.markov_rank else {})

    def read(self, tokens: Tensor, states: Tensor, placements: Placements) -> Tensor:
        """Every layer takes its keys and values for the chat from the same mix of the target's states."""
        context = self.glue.norm(self.kernels.linear(states, self.mixing), self.context_norm)
        for index, layer in enumerate(self.layers):
            self._attend(index, self.kernels.linear(context, layer.mixer_in), placements[Sight()])
        return context

    def draft_block(self, tokens: Tensor, states: Tensor, placements: Placements) -> Tensor:
        kernels = self.kernels
        x = kernels.embed(tokens, self.embedding)
        for index, (layer, sight) in enumerate(zip(self.layers, self.sights, strict=True)):
            projected = kernels.norm_linear(x, layer.mixer_norm, layer.mixer_in)
            x = kernels.add_linear(x, self._attend(index, projected, placements[sight]), layer.mixer_out)
            x = kernels.add_linear(x, kernels.norm_gated(x, layer.mlp_norm, layer.gate_up), layer.down)
        return self.glue.norm(x, self.final_norm)

    def bias(self, tokens: Tensor, states: Tensor, placements: Placements) -> Tensor:
        return self.kernels.linear(self.kernels.embed(tokens, self.markov_in), self.markov_out)

    def _attend(self, index: int, projected: Tensor, placement: Placement) -> Tensor:
        """The Triton kernel is causal, so on a GPU PyTorch's attention is used."""
        kernels = self.kernels.reference() if isinstance(self.kernels, TorchKernels) else self.kernels
        weights = self.layers[index].mixer
        assert isinstance(weights, AttentionWeights)
        spec = attention_of(self.spec.layers[index])
        return kernels.attend(spec, projected, weights, self.rotations[index], self.caches[index], placement)
