"""A trained drafter's network is a transformer with caches of its own, which runs as a few routines."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from draftlight_models.config.drafters import DrafterSpec
from draftlight_models.kernels.kv_cache import LayerCache, Placement

from ..routine import Routine
from ..transformer import Transformer

READ_ROWS = 32  # of the target's hidden states, at once
Placements = Sequence[Placement]


@dataclass(frozen=True, kw_only=True)
class DrafterNetwork(Transformer):
    spec: DrafterSpec
    rotations: Sequence[Tensor | None]
    caches: Sequence[LayerCache]

    def routines(self) -> dict[str, Routine]:
        """Gives all but the head's."""
        raise NotImplementedError

    def head_routine(self) -> Routine:
        return Routine(lambda tokens, normed, _: [self.kernels.linear(normed, self.head)], self.spec.hidden)

    def normed_output(self, tokens: Tensor, x: Tensor, placements: Placements) -> Tensor:
        (x,) = self.run_layers(tokens, x, placements, self.rotations, self.caches)
        return self.kernels.norm(x, self.final_norm)
