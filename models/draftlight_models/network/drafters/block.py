"""DFlash drafts a whole block in one pass, from mask tokens that attend to the target's hidden states.

DSpark (which is built on it) adds a bias from each token to the next, and predicts each token's acceptance.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from draftlight_models.config.drafters import BlockSpec
from draftlight_models.kernels.interface import Matrix
from draftlight_models.kernels.kv_cache import MaskSpec

from ..routine import Routine
from ..transformer import mix
from .interface import READ_ROWS, DrafterNetwork, Placements


class ConfidenceHead(NamedTuple):
    """It is linear before its sigmoid, so the share of each earlier token is worked out as it loads."""

    weights: Tensor  # [channel]
    offsets: Tensor  # [token]


@dataclass(frozen=True, kw_only=True)
class BlockNetwork(DrafterNetwork):
    block: BlockSpec
    mixing: Matrix  # from the tapped layers' outputs
    context_norm: Tensor
    markov_in: Matrix = None
    markov_out: Matrix = None
    confidence: ConfidenceHead | None = None

    def routines(self) -> dict[str, Routine]:
        block = self.block
        tapped = len(self.spec.taps) * self.spec.hidden
        masks = [
            MaskSpec(each, causal=causal) for each, causal in zip(block.windows, block.causal, strict=True)
        ]
        routines = {
            "read": Routine(self.read, tapped, (8, READ_ROWS), [MaskSpec(window=1)], only_writes=True),
            "block": Routine(self.draft_block, 0, (block.size,), masks),
        }
        return routines | ({"bias": Routine(self.bias, 0)} if block.markov_rank else {})

    def head_routine(self) -> Routine:
        return super().head_routine()._replace(row_counts=(self.block.num_drafted,))

    def read(self, tokens: Tensor, states: Tensor, placements: Placements) -> list[Tensor]:
        """Every layer takes its keys and values for the chat from the same mix of the target's states."""
        kernels = self.kernels
        context = kernels.norm(kernels.linear(states, self.mixing), self.context_norm)
        for spec, layer, rotations, cache in zip(
            self.spec.mixers, self.layers, self.rotations, self.caches, strict=True
        ):
            projected = kernels.linear(context, layer.mixer_in)
            mix(kernels, spec, layer.mixer, projected, placements[0], rotations, cache)
        return [context]

    def draft_block(self, tokens: Tensor, states: Tensor, placements: Placements) -> list[Tensor]:
        return [self.normed_output(tokens, self.kernels.embed(tokens, self.embedding), placements)]

    def bias(self, tokens: Tensor, states: Tensor, placements: Placements) -> list[Tensor]:
        return [self.kernels.linear(self.kernels.embed(tokens, self.markov_in), self.markov_out)]
