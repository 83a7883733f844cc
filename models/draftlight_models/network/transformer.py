"""The transformer is defined once, for every family and every set of kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from draftlight_models.config.layers import AttentionSpec, MixerSpec
from draftlight_models.config.spec import ModelSpec
from draftlight_models.kernels.interface import AttentionWeights, DeltaWeights, Kernels, Matrix, PostNorm
from draftlight_models.kernels.kv_cache import DeltaCache, LayerCache, Placement

MixerCache = LayerCache | DeltaCache


class Layer(NamedTuple):
    mixer_norm: Tensor
    mixer_in: Matrix
    mixer: AttentionWeights | DeltaWeights
    mixer_out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix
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
    if isinstance(spec, AttentionSpec):
        assert isinstance(layer.mixer, AttentionWeights) and isinstance(cache, LayerCache)
        mixed = kernels.attend(spec, projected, layer.mixer, rotations, cache, placement)
    else:
        assert isinstance(layer.mixer, DeltaWeights) and isinstance(cache, DeltaCache)
        mixed = kernels.delta_rule(spec, projected, layer.mixer, cache, placement)
    x = _add(kernels, x, mixed, layer.mixer_out, layer.mixer_post_norm, None, layer.mlp_norm)
    gated = kernels.norm_gated(x, layer.mlp_norm, layer.gate_up)
    if layer.input_gate is not None:  # the layer's last addition is yet to come
        return _add(kernels, x, gated, layer.down, layer.mlp_post_norm)
    return _add(kernels, x, gated, layer.down, layer.mlp_post_norm, layer.scale, next_gain)


def _add(
    kernels: Kernels, x: Tensor, inner: Tensor, matrix: Matrix, gain: Tensor | None, *rest: Tensor | None
) -> Tensor:
    if gain is None:
        return kernels.add_linear(x, inner, matrix)
    return kernels.add_normed(x, inner, matrix, PostNorm(gain, *rest))


@dataclass(frozen=True)
class Transformer:
    spec: ModelSpec
    kernels: Kernels
    embedding: Matrix
    layers: list[Layer]
    final_norm: Tensor
    head: Matrix
    per_layer: PerLayerEmbedding | None = None

    def hidden_states(
        self,
        tokens: Tensor,
        placements: Mapping[int | None, Placement],
        rotations: Sequence[Tensor | None],
        caches: Sequence[MixerCache],
        layer_function: Callable[..., Tensor] = run_layer,
        after_layer: Callable[[int, Tensor], None] | None = None,
    ) -> Tensor:
        """Takes a placement for each window, and rotations and a cache for each layer that is to run."""
        kernels = self.kernels
        x = kernels.embed(tokens, self.embedding, self.spec.embedding_scale)
        norms = [*(layer.mixer_norm for layer in self.layers), self.final_norm]
        inputs = self._per_layer_inputs(tokens)
        for index, (spec, layer, cache) in enumerate(
            zip(self.spec.mixers, self.layers, caches, strict=False)
        ):
            next_gain = norms[index + 1]
            x = layer_function(
                kernels, spec, layer, x, placements[spec.window], rotations[index], cache, next_gain
            )
            if inputs is not None:
                gated = kernels.gate_inputs(x, layer.input_gate, inputs, index)
                x = _add(kernels, x, gated, layer.input_out, layer.input_post_norm, layer.scale, next_gain)
            if after_layer:
                after_layer(index, x)
        return x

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
