"""A routine is a part of a drafter's network that runs as a whole, like a transformer's pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from draftlight_models.config.drafters import DrafterSpec
from draftlight_models.kernels.glue import Glue
from draftlight_models.kernels.interface import Kernels, Matrix
from draftlight_models.kernels.kv_cache import LayerCache, Placement

from ..transformer import Layer, run_layer

READ_ROWS = 32  # of the target's hidden states, at once


class Sight(NamedTuple):
    """This says where the rows of one layer may look."""

    window: int | None = None
    causal: bool = True  # otherwise a row also sees the later rows of its pass
    ring: int | None = None  # the capacity of the cache, if that is a ring


Placements = Mapping[Sight, Placement]


class Routine(NamedTuple):
    function: Callable[[Tensor, Tensor, Placements], Tensor]  # from the rows' tokens and states
    width: int  # of the states
    row_counts: tuple[int, ...] = (1,)  # where shapes are fixed, the rows are padded to the next of these
    sights: Sequence[Sight] = ()
    only_writes: bool = False  # it fills the cache, and what its attention gives is not used
    only_reads: bool = False  # its row has no slot, and sees those before its position
    plain_attention: bool = False  # it takes PyTorch's masks, whatever the kernels are
    in_pytorch: bool = False  # it uses no kernels at all


@dataclass(frozen=True)
class DrafterNetwork:
    spec: DrafterSpec
    kernels: Kernels
    glue: Glue
    embedding: Matrix
    layers: Sequence[Layer]
    rotations: Sequence[Tensor | None]
    caches: Sequence[LayerCache]
    final_norm: Tensor
    head: Matrix

    def routines(self) -> dict[str, Routine]:
        raise NotImplementedError

    def logits(self, tokens: Tensor, normed: Tensor, placements: Placements) -> Tensor:
        return self.kernels.linear(normed, self.head)

    def run_layers(self, x: Tensor, placements: Sequence[Placement]) -> Tensor:
        """Gives the last layer's output after the final norm."""
        for spec, layer, placement, rotations, cache in zip(
            self.spec.mixers, self.layers, placements, self.rotations, self.caches, strict=True
        ):
            x = run_layer(self.kernels, spec, layer, x, placement, rotations, cache)
        return self.glue.norm(x, self.final_norm)
