"""The transformer is defined once, for every family and every set of kernels."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from draftlight_models.config.layers import AttentionSpec, DeltaNetSpec, LayerSpec, MixerSpec
from draftlight_models.config.spec import ModelSpec
from draftlight_models.kernels.interface import (
    AttentionWeights,
    DeltaWeights,
    Kernels,
    Matrix,
    MlpWeights,
    PostNorm,
)
from draftlight_models.kernels.kv_cache import DeltaCache, LayerCache, Placement

MixerWeights = AttentionWeights | DeltaWeights
MixerCache = LayerCache | DeltaCache


class Layer(NamedTuple):
    mixer_norm: Tensor
    mixer_in: Matrix
    mixer: MixerWeights
    mixer_out: Matrix
    mlp_norm: Tensor
    feed_forward: MlpWeights
    # The rest are Gemma's.
    mixer_post_norm: Tensor | None = None
    mlp_post_norm: Tensor | None = None
    input_gate: Matrix = None
    input_out: Matrix = None
    input_post_norm: Tensor | None = None
    scale: Tensor | None = None  # the layer's one number, for each channel


class PerLayerEmbedding(NamedTuple):
    """Gemma 4's E models give each layer an input of its own, from the token and its usual embedding."""

    table: Matrix
    projection: Matrix
    gain: Tensor
    scale: Tensor


def run_layer(
    kernels: Kernels,
    spec: MixerSpec,
    layer: Layer,
    x: Tensor,
    placement: Placement,
    rotations: Tensor | None,
    cache: MixerCache,
    next_gain: Tensor | None = None,
) -> Tensor:
    """`next_gain` belongs to the norm that will read the result, if the caller knows it."""
    projected = kernels.norm_linear(x, layer.mixer_norm, layer.mixer_in)
    mixed = mix(kernels, spec, layer.mixer, projected, placement, rotations, cache)
    x = _add(kernels, x, mixed, layer.mixer_out, layer.mixer_post_norm, None, layer.mlp_norm)
    gate_up, down = layer.feed_forward
    gated = kernels.norm_gated(x, layer.mlp_norm, gate_up)
    if layer.input_gate is not None:  # the layer's last addition is yet to come
        return _add(kernels, x, gated, down, layer.mlp_post_norm)
    return _add(kernels, x, gated, down, layer.mlp_post_norm, layer.scale, next_gain)


def mix(
    kernels: Kernels,
    spec: MixerSpec,
    weights: MixerWeights,
    projected: Tensor,
    placement: Placement,
    rotations: Tensor | None,
    cache: MixerCache,
) -> Tensor:
    if (
        isinstance(spec, AttentionSpec)
        and isinstance(weights, AttentionWeights)
        and isinstance(cache, LayerCache)
    ):
        return kernels.attend(spec, projected, weights, rotations, cache, placement)
    if isinstance(spec, DeltaNetSpec) and isinstance(weights, DeltaWeights) and isinstance(cache, DeltaCache):
        return kernels.delta_rule(spec, projected, weights, cache, placement)
    raise TypeError("a mixer's spec, weights and cache must be of one kind")


def _add(
    kernels: Kernels, x: Tensor, inner: Tensor, matrix: Matrix, gain: Tensor | None, *rest: Tensor | None
) -> Tensor:
    if gain is None:
        return kernels.add_linear(x, inner, matrix)
    return kernels.add_normed(x, inner, matrix, PostNorm(gain, *rest))


@dataclass(frozen=True)
class Transformer:
    """It may hold just one stage's layers. The first stage has the embedding, and the last the head."""

    spec: ModelSpec
    kernels: Kernels
    embedding: Matrix
    layers: list[Layer]
    final_norm: Tensor
    head: Matrix
    per_layer: PerLayerEmbedding | None = None
    first_layer: int = 0

    @property
    def layer_specs(self) -> dict[int, LayerSpec]:
        """Gives the specs of the layers that it holds, by their number in the model."""
        return dict(enumerate(self.spec.layers[self.first_layer :][: len(self.layers)], self.first_layer))

    def embed(self, tokens: Tensor) -> Tensor:
        return self.kernels.embed(tokens, self.embedding, self.spec.embedding_scale)

    def run_layers(
        self,
        tokens: Tensor,
        x: Tensor,
        placements: Sequence[Placement],
        rotations: Sequence[Tensor | None],
        caches: Sequence[MixerCache],
        taps: Collection[int] = (),
        layer_function: Callable[..., Tensor] = run_layer,
    ) -> list[Tensor]:
        """Runs a layer for each cache, and may overwrite `x`. Gives the last output, then the tapped ones."""
        kernels = self.kernels
        next_norms = [*(layer.mixer_norm for layer in self.layers[1:]), self.final_norm]
        inputs = self._per_layer_inputs(tokens)
        tapped = []
        for (index, spec), layer, next_norm, *context in zip(
            self.layer_specs.items(), self.layers, next_norms, placements, rotations, caches, strict=False
        ):
            x = layer_function(kernels, spec.mixer, layer, x, *context, next_norm)
            if inputs is not None:
                gated = kernels.gate_inputs(x, layer.input_gate, inputs, index)
                x = _add(kernels, x, gated, layer.input_out, layer.input_post_norm, layer.scale, next_norm)
            if index in taps:
                tapped.append(kernels.concat(x))
        return [x, *tapped]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.logits(hidden, self.final_norm, self.head)[:, : self.spec.vocab_rows]

    def tensors_read_each_pass(self) -> list[Tensor]:
        projection = self.per_layer and self.per_layer.projection
        return _tensors_in((*self.layers, projection, self.final_norm, self.head))

    def bytes_read_each_pass(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors_read_each_pass())

    def _per_layer_inputs(self, tokens: Tensor) -> Tensor | None:
        if not self.per_layer:
            return None
        table, projection, gain, scale = self.per_layer
        looked_up = self.kernels.embed(tokens, table, self.spec.per_layer_width**0.5)
        return self.kernels.add_normed(
            looked_up, self.kernels.embed(tokens, self.embedding), projection, PostNorm(gain, scale)
        )


def _tensors_in(part: object) -> list[Tensor]:
    if isinstance(part, tuple):
        return [tensor for each in part for tensor in _tensors_in(each)]
    return [part] if isinstance(part, Tensor) else []
