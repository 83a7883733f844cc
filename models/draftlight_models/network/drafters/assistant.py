"""Gemma 4's assistant is a small transformer with no keys of its own: it attends to its target's cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftlight_models.kernels.interface import Matrix

from .interface import DrafterNetwork, Placements, Routine, Sight


class Clusters(NamedTuple):
    """The smaller assistants sort the vocabulary into clusters, and score only the likeliest of them."""

    centroids: Tensor  # [cluster][channel]
    members: Tensor  # [cluster][place]: token ids
    rows: Tensor  # [token][channel]: the output head


@dataclass(frozen=True)
class AssistantNetwork(DrafterNetwork):
    embedding_scale: float  # the target's
    sights: Sequence[Sight]  # for each layer
    narrowing: Matrix
    widening: Matrix
    clusters: Clusters | None  # in place of `head`

    def routines(self) -> dict[str, Routine]:
        spec = self.spec
        head = self.clustered_logits if self.clusters else self.logits
        return {
            "step": Routine(self.step, spec.target_hidden, sights=self.sights, only_reads=True),
            "head": Routine(head, spec.hidden, in_pytorch=bool(self.clusters)),
        }

    def step(self, tokens: Tensor, states: Tensor, placements: Placements) -> Tensor:
        """Gives its own normed output, and beside it its guess at the target's next state."""
        kernels = self.kernels
        joined = self.glue.join(kernels.embed(tokens, self.embedding, self.embedding_scale), states)
        x = self.glue.join(kernels.linear(joined, self.narrowing))
        normed = self.run_layers(x, [placements[sight] for sight in self.sights])
        return self.glue.join(normed, kernels.linear(normed, self.widening))

    def clustered_logits(self, tokens: Tensor, normed: Tensor, placements: Placements) -> Tensor:
        assert self.clusters
        centroids, members, rows = self.clusters
        likeliest = F.linear(normed, centroids)[0].topk(self.spec.num_top_clusters).indices
        ids = members[likeliest].flatten()
        scored = F.linear(normed, rows[ids].to(normed.dtype))
        return normed.new_full((1, len(rows)), -torch.inf).index_copy_(1, ids, scored)
