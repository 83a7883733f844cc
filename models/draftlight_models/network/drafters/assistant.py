"""Gemma 4's assistant is a small transformer with no keys of its own: it attends to its target's cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftlight_models.kernels.interface import Matrix
from draftlight_models.kernels.kv_cache import MaskSpec

from ..routine import Routine
from .interface import DrafterNetwork, Placements


class Clusters(NamedTuple):
    """The smaller assistants sort the vocabulary into clusters, and score only the likeliest of them."""

    centroids: Tensor  # [cluster][channel]
    members: Tensor  # [cluster][place]: token ids
    rows: Tensor  # [token][channel]: the output head


@dataclass(frozen=True, kw_only=True)
class AssistantNetwork(DrafterNetwork):
    embedding_scale: float  # the target's
    masks: Sequence[MaskSpec]  # for each layer
    pre_projection: Matrix
    post_projection: Matrix
    clusters: Clusters | None  # in place of `head`

    def routines(self) -> dict[str, Routine]:
        return {"step": Routine(self.step, self.spec.target_hidden, masks=self.masks, only_reads=True)}

    def head_routine(self) -> Routine:
        if self.clusters:
            return Routine(self.clustered_logits, self.spec.hidden, in_pytorch=True)
        return super().head_routine()

    def step(self, tokens: Tensor, states: Tensor, placements: Placements) -> list[Tensor]:
        """Gives its own normed output, and its prediction of the target's next state."""
        kernels = self.kernels
        joined = kernels.concat(kernels.embed(tokens, self.embedding, self.embedding_scale), states)
        x = kernels.concat(kernels.linear(joined, self.pre_projection))
        normed = self.normed_output(tokens, x, placements)
        return [normed, kernels.linear(normed, self.post_projection)]

    def clustered_logits(self, tokens: Tensor, normed: Tensor, placements: Placements) -> list[Tensor]:
        assert self.clusters
        centroids, members, rows = self.clusters
        likeliest = F.linear(normed, centroids)[0].topk(self.spec.num_top_clusters).indices
        ids = members[likeliest].flatten()
        scored = F.linear(normed, rows[ids].to(normed.dtype))
        return [normed.new_full((1, len(rows)), -torch.inf).index_copy_(1, ids, scored)]
