"""This assembles a trained drafter's network from its weights, and from what it shares with its target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from draftlight_models.config.drafters import (
    CONVOLVED_PARTS,
    MARKOV_TABLES,
    OWN_EMBEDDING,
    SELECTOR_PROJECTION,
    SELECTOR_TABLES,
    DrafterSpec,
    attention_of,
    shared_layer,
)
from draftlight_models.config.tensors import EMBEDDING, HEAD
from draftlight_models.kernels.blocks import BlockMatrix, StoredMatrix, float_chunks
from draftlight_models.kernels.interface import Matrix
from draftlight_models.kernels.kv_cache import LayerCache, MaskSpec
from draftlight_models.network.drafters.assistant import AssistantNetwork, Clusters
from draftlight_models.network.drafters.block import BlockNetwork, ConfidenceHead, Convolution, Selector
from draftlight_models.network.drafters.interface import DrafterNetwork
from draftlight_models.network.drafters.mtp import MtpNetwork
from draftlight_models.network.rope import rotation_tables
from draftlight_models.network.transformer import MixerCache, Transformer

from .assembly import TensorLoader
from .checkpoint import Weights
from .random import RandomWeights

MTP_PREFIX = "mtp."
ROUNDING_ERROR = 0.2  # of a row's length; a row that was quantised to 4 bits is about half as far off


class LoadedTarget(NamedTuple):
    network: Transformer
    weights: Weights
    caches: Sequence[MixerCache]
    masks: Sequence[MaskSpec]


def has_mtp_head(weights: Weights) -> bool:
    """Fine-tunes and GGUF files often drop the head, and keep the setting that names it."""
    return f"{MTP_PREFIX}fc.weight" in weights


@dataclass(frozen=True)
class DrafterLoader:
    spec: DrafterSpec
    tensors: TensorLoader
    target: LoadedTarget
    capacity: int  # in slots
    on_layer: Callable[[int], None]

    def network(self) -> DrafterNetwork:
        if self.spec.kind == "mtp":
            return replace(self, tensors=self.tensors.under(MTP_PREFIX))._mtp()
        return self._assistant() if self.spec.kind == "assistant" else self._block()

    def _mtp(self) -> MtpNetwork:
        return MtpNetwork(
            **self._common(""),
            embedding=self.target.network.embedding,
            head=self.target.network.head,
            caches=self._new_caches(),
            embedding_norm=self.tensors.norm("pre_fc_norm_embedding.weight"),
            state_norm=self.tensors.norm("pre_fc_norm_hidden.weight"),
            joining=self._matrix("fc.weight"),
        )

    def _assistant(self) -> AssistantNetwork:
        spec = self.spec
        target = self.target
        shared = [shared_layer(attention_of(layer), target.network.spec) or 0 for layer in spec.layers]
        caches = [target.caches[index] for index in shared]
        head = EMBEDDING if spec.tied_head and EMBEDDING in self.tensors.weights else HEAD
        return AssistantNetwork(
            **self._common("model."),
            embedding=target.network.embedding,
            head=None if spec.num_clusters else self.tensors.table(head, spec.hidden),
            caches=[cache for cache in caches if isinstance(cache, LayerCache)],
            embedding_scale=target.network.spec.embedding_scale,
            masks=[target.masks[index] for index in shared],
            pre_projection=self._matrix("pre_projection.weight"),
            post_projection=self._matrix("post_projection.weight"),
            clusters=self._clusters(head) if spec.num_clusters else None,
        )

    def _clusters(self, head: str) -> Clusters:
        spec = self.spec
        tensors = self.tensors
        centroids = tensors.read_vector("masked_embedding.centroids.weight", spec.num_clusters, spec.hidden)
        centroids = tensors.kernels.store_vector(centroids)
        order = tensors.weights.read_ids("masked_embedding.token_ordering", spec.vocab_rows)
        rows = tensors.read_matrix(head, spec.vocab_rows, spec.hidden)[:]
        members = order.view(spec.num_clusters, -1)
        return Clusters(centroids, members.to(centroids.device), rows.to(centroids.device, copy=True))

    def _block(self) -> BlockNetwork:
        spec = self.spec
        assert spec.block
        markov = [
            self.tensors.table(name, rank) for name in MARKOV_TABLES if (rank := spec.block.markov_rank)
        ]
        target = self.target.network
        embedding = self._own_or_shared(OWN_EMBEDDING, EMBEDDING, target.embedding)
        return BlockNetwork(
            **self._common(""),
            embedding=embedding,
            head=self._own_or_shared(HEAD, EMBEDDING if target.spec.tied_head else HEAD, target.head),
            caches=self._new_caches(),
            block=spec.block,
            mixing=self._matrix("fc.weight"),
            context_norm=self.tensors.norm("hidden_norm.weight"),
            markov_in=markov[0] if markov else None,
            markov_out=markov[1] if markov else None,
            confidence=self._confidence() if spec.block.has_confidence else None,
            convolutions=[
                self._convolutions(at, taps)
                for at in range(len(spec.layers))
                if (taps := spec.block.conv_taps)
            ],
            selector=self._selector(spec.block.selector_rank) if spec.block.selector_rank else None,
        )

    def _convolutions(self, layer: int, taps: int) -> tuple[Convolution, ...]:
        tensors = self.tensors
        return tuple(
            Convolution(
                tensors.kernels.store_vector(
                    tensors.read_vector(f"{start}.base_kernel", 2, taps, self.spec.hidden)
                ),
                self._matrix(f"{start}.kernel_projection.weight"),
            )
            for start in (f"layers.{layer}.{part}" for part in CONVOLVED_PARTS)
        )

    def _selector(self, rank: int) -> Selector:
        predecessors, successors = (self.tensors.table(name, rank) for name in SELECTOR_TABLES)
        return Selector(predecessors, successors, self._matrix(SELECTOR_PROJECTION))

    def _confidence(self) -> ConfidenceHead:
        """It stays in main memory, since it is consulted only where host reads are free."""
        spec = self.spec
        assert spec.block
        read = self.tensors.read_vector
        rank = spec.block.markov_rank * spec.block.confidence_reads_token
        weights = read("confidence_head.proj.weight", 1, spec.hidden + rank)[0]
        offsets = read("confidence_head.proj.bias", 1).repeat(spec.vocab_rows)
        if rank:
            offsets += read(MARKOV_TABLES[0], spec.vocab_rows, rank) @ weights[spec.hidden :]
        return ConfidenceHead(weights[: spec.hidden].to("cpu", copy=True), offsets.cpu())

    def _common(self, prefix: str) -> dict[str, Any]:
        tensors = self.tensors.under(prefix)
        layers = []
        for index, layer in enumerate(self.spec.layers):
            self.on_layer(index)
            layers.append(tensors.under(f"layers.{index}.").layer(layer))
        return {
            "spec": self.spec,
            "kernels": tensors.kernels,
            "layers": layers,
            "rotations": rotation_tables(self.spec, self.capacity, tensors.kernels.store_vector),
            "final_norm": tensors.norm("norm.weight"),
        }

    def _matrix(self, name: str) -> Matrix:
        """Everything that the drafter knows passes through these, so they keep 8 bits."""
        outputs, inputs = next(each[1:3] for each in self.spec.further_matrices() if each.name == name)
        return self.tensors.kernels.store_matrix(
            self.tensors.read_matrix(name, outputs, inputs), least_bits=[8]
        )

    def _new_caches(self) -> list[LayerCache]:
        return [
            self.tensors.kernels.new_cache(attention_of(layer), self.capacity) for layer in self.spec.layers
        ]

    def _own_or_shared(self, name: str, targets_name: str, shared: Matrix) -> Matrix:
        """Some checkpoints hold a copy of the target's table, which would take its memory a second time."""
        weights = self.tensors.weights
        if isinstance(weights, RandomWeights) or name not in weights:
            return shared
        shape = (self.spec.vocab_rows, self.spec.hidden)
        theirs = self.target.weights
        if targets_name in theirs and _is_same_table(
            weights.read_table(name, *shape), theirs.read_table(targets_name, *shape)
        ):
            return shared
        return self.tensors.table(name, self.spec.hidden)


def _is_same_table(own: StoredMatrix, theirs: StoredMatrix) -> bool:
    """A GGUF file's table has been rounded, so each of its rows need only be close."""
    is_rounded = isinstance(own, BlockMatrix) or isinstance(theirs, BlockMatrix)
    for rows in float_chunks(own.shape[0], own.shape[1]):
        ours, other = (
            each.widen(rows) if isinstance(each, BlockMatrix) else each[rows] for each in (own, theirs)
        )
        if is_rounded:
            if ((other.float() - ours).norm(dim=1) > ROUNDING_ERROR * ours.float().norm(dim=1)).any():
                return False
        elif not torch.equal(ours.to(other.dtype), other):
            return False
    return True
