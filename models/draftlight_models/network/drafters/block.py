"""DFlash drafts a whole block in one pass, from mask tokens that attend to the target's hidden states.

DSpark (which is built on it) adds a bias from each token to the next, and predicts each token's acceptance.
DFlash 2 adds convolutions along the block, and a selector that scores each token by the one before.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from draftlight_models.config.drafters import BlockSpec
from draftlight_models.kernels.interface import Matrix, MlpWeights
from draftlight_models.kernels.kv_cache import MaskSpec

from ..routine import Routine
from ..transformer import mix
from .interface import READ_ROWS, DrafterNetwork, Placements


class ConfidenceHead(NamedTuple):
    """It is linear before its sigmoid, so the share of each earlier token is worked out as it loads."""

    weights: Tensor  # [channel]
    offsets: Tensor  # [token]


class Convolution(NamedTuple):
    """It works on the input of a part of a layer, and again on that part's result."""

    base: Tensor
    projection: Matrix  # from the input to each row's offsets


class Selector(NamedTuple):
    predecessors: Matrix
    successors: Matrix
    projection: Matrix


@dataclass(frozen=True, kw_only=True)
class BlockNetwork(DrafterNetwork):
    block: BlockSpec
    mixing: Matrix  # from the tapped layers' outputs
    context_norm: Tensor
    markov_in: Matrix = None
    markov_out: Matrix = None
    confidence: ConfidenceHead | None = None
    convolutions: Sequence[tuple[Convolution, ...]] = ()  # for each layer's attention and MLP
    selector: Selector | None = None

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
        if self.selector:
            routines["gates"] = Routine(self.gates, self.spec.hidden, (block.num_drafted,))
            routines["codes"] = Routine(self.codes, 0, (1 + block.selector_top_k,))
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
        kernels = self.kernels
        x = self.embed(tokens)
        if not self.convolutions:
            return [self.normed_output(tokens, x, placements)]
        for spec, layer, (first, second), *context in zip(
            self.spec.mixers,
            self.layers,
            self.convolutions,
            placements,
            self.rotations,
            self.caches,
            strict=True,
        ):
            inner, offsets = self._convolved(x, layer.mixer_norm, first)
            mixed = mix(kernels, spec, layer.mixer, kernels.linear(inner, layer.mixer_in), *context)
            x = kernels.convolve(
                kernels.linear(mixed, layer.mixer_out), first.base, offsets, self.block.conv_group, x
            )
            assert isinstance(layer.feed_forward, MlpWeights)
            gate_up, down = layer.feed_forward
            inner, offsets = self._convolved(x, layer.mlp_norm, second)
            result = kernels.linear(kernels.norm_gated(inner, None, gate_up), down)
            x = kernels.convolve(result, second.base, offsets, self.block.conv_group, x)
        return [kernels.norm(x, self.final_norm)]

    def _convolved(self, x: Tensor, gain: Tensor, convolution: Convolution) -> tuple[Tensor, Tensor]:
        kernels = self.kernels
        normed = kernels.norm(x, gain)
        offsets = kernels.concat(kernels.linear(normed, convolution.projection))
        return kernels.convolve(normed, convolution.base, offsets, self.block.conv_group, None), offsets

    def gates(self, tokens: Tensor, normed: Tensor, placements: Placements) -> list[Tensor]:
        assert self.selector
        return [self.kernels.linear(normed, self.selector.projection)]

    def codes(self, tokens: Tensor, states: Tensor, placements: Placements) -> list[Tensor]:
        """Gives each token's code as the one before, and as the one after."""
        assert self.selector
        return [self.kernels.concat(self.kernels.embed(tokens, table)) for table in self.selector[:2]]

    def bias(self, tokens: Tensor, states: Tensor, placements: Placements) -> list[Tensor]:
        return [self.kernels.linear(self.kernels.embed(tokens, self.markov_in), self.markov_out)]
