"""The transformer is defined once, for every family and every set of kernels."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from draftlight_models.config.layers import AttentionSpec, DeltaNetSpec, ExpertsSpec, LayerSpec, MixerSpec
from draftlight_models.config.spec import ModelSpec
from draftlight_models.kernels.interface import (
    AttentionWeights,
    DeltaWeights,
    ExpertWeights,
    Kernels,
    Matrix,
    MlpWeights,
    Offloaded,
    PostNorm,
)
from draftlight_models.kernels.kv_cache import DeltaCache, LayerCache, Placement

MixerWeights = AttentionWeights | DeltaWeights
MixerCache = LayerCache | DeltaCache


class MixtureWeights(NamedTuple):
    experts: ExpertWeights
    shared: MlpWeights | None = None
    # These are for parts that are normed apart.
    experts_norm: Tensor | None = None
    experts_post_norm: Tensor | None = None
    shared_post_norm: Tensor | None = None


class Layer(NamedTuple):
    mixer_norm: Tensor
    mixer_in: Matrix
    mixer: MixerWeights
    mixer_out: Matrix
    mlp_norm: Tensor
    feed_forward: MlpWeights | MixtureWeights
    mixer_out_bias: Tensor | None = None
    offloaded: Offloaded | None = None  # then `feed_forward` has only the matrices that are on the card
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
    spec: LayerSpec,
    layer: Layer,
    x: Tensor,
    placement: Placement,
    rotations: Tensor | None,
    cache: MixerCache,
    next_gain: Tensor | None = None,
) -> Tensor:
    """`next_gain` belongs to the norm that will read the result, if the caller knows it."""
    x = add_mixer(kernels, spec, layer, x, placement, rotations, cache)
    return add_feed_forward(kernels, spec, layer, x, placement.real_rows, next_gain)


def add_mixer(
    kernels: Kernels,
    spec: LayerSpec,
    layer: Layer,
    x: Tensor,
    placement: Placement,
    rotations: Tensor | None,
    cache: MixerCache,
) -> Tensor:
    projected = kernels.norm_linear(x, layer.mixer_norm, layer.mixer_in)
    mixed = mix(kernels, spec.mixer, layer.mixer, projected, placement, rotations, cache)
    if layer.mixer_post_norm is None:
        return kernels.add_linear(x, mixed, layer.mixer_out, layer.mixer_out_bias)
    norm = PostNorm(layer.mixer_post_norm, None, layer.mlp_norm)
    return kernels.add_normed(x, kernels.linear(mixed, layer.mixer_out), norm)


def add_feed_forward(
    kernels: Kernels,
    spec: LayerSpec,
    layer: Layer,
    x: Tensor,
    real_rows: Tensor | None = None,
    next_gain: Tensor | None = None,
) -> Tensor:
    weights, offloaded = layer.feed_forward, layer.offloaded
    if offloaded and (streamed := offloaded.streamed(len(x))):
        offloaded = None
        if isinstance(streamed, MlpWeights):
            weights = streamed
        elif isinstance(weights, MixtureWeights):
            weights = weights._replace(experts=streamed)
    post_norm = None
    if layer.mlp_post_norm is not None:
        is_last = layer.input_gate is None  # of the layer's additions
        post_norm = PostNorm(layer.mlp_post_norm, *(layer.scale, next_gain) if is_last else ())
    if isinstance(weights, MixtureWeights):
        assert isinstance(spec.feed_forward, ExpertsSpec)
        return add_mixture(
            kernels, spec.feed_forward, weights, x, layer.mlp_norm, post_norm, real_rows, offloaded
        )
    if offloaded:
        offloaded.send(kernels, x)
        return offloaded.receive(kernels, len(x))
    gate_up, down = weights
    gated = kernels.norm_gated(x, layer.mlp_norm, gate_up)
    if post_norm:
        return kernels.add_normed(x, kernels.linear(gated, down), post_norm)
    return kernels.add_linear(x, gated, down)


def add_mixture(
    kernels: Kernels,
    spec: ExpertsSpec,
    weights: MixtureWeights,
    x: Tensor,
    gain: Tensor,
    post_norm: PostNorm | None,
    real_rows: Tensor | None,
    offloaded: Offloaded | None,
) -> Tensor:
    experts, mlp, experts_norm, experts_post_norm, shared_post_norm = weights
    shared = kernels.linear(kernels.norm_gated(x, gain, mlp.gate_up), mlp.down) if mlp else None
    if not post_norm:
        return kernels.experts(spec, x, gain, experts, shared, real_rows, offloaded)
    assert shared is not None and shared_post_norm is not None
    assert experts_norm is not None and experts_post_norm is not None
    routed = kernels.experts(spec, x, experts_norm, experts, None, real_rows, offloaded)
    both = kernels.add_normed(kernels.norm(shared, shared_post_norm), routed, PostNorm(experts_post_norm))
    return kernels.add_normed(x, both, post_norm)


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


@dataclass(frozen=True)
class Transformer:
    """It may hold just one stage's layers. The last stage has the embedding and the head."""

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
        is_image: bool = False,
    ) -> list[Tensor]:
        """Runs a layer for each cache, and may overwrite `x`. Gives the last output, then the tapped ones."""
        kernels = self.kernels
        next_norms = [*(layer.mixer_norm for layer in self.layers[1:]), self.final_norm]
        inputs = self._per_layer_inputs(tokens, x if is_image else None)
        tapped = []
        for (index, spec), layer, next_norm, *context in zip(
            self.layer_specs.items(), self.layers, next_norms, placements, rotations, caches, strict=False
        ):
            x = layer_function(kernels, spec, layer, x, *context, next_norm)
            if inputs is not None and layer.input_post_norm is not None:
                gated = kernels.gate_inputs(x, layer.input_gate, inputs, index)
                norm = PostNorm(layer.input_post_norm, layer.scale, next_norm)
                x = kernels.add_normed(x, kernels.linear(gated, layer.input_out), norm)
            if index in taps:
                tapped.append(kernels.concat(x))
        return [x, *tapped]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.logits(hidden, self.final_norm, self.head)[:, : self.spec.vocab_rows]

    def tensors_read_each_pass(self) -> list[Tensor]:
        """Of a mixture's experts, the first few stand for those that one row picks."""
        projection = self.per_layer and self.per_layer.projection
        return tensors_in((*self.layers, projection, self.final_norm, self.head), self.spec.experts)

    def bytes_read_each_pass(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors_read_each_pass())

    def _per_layer_inputs(self, tokens: Tensor, image: Tensor | None) -> Tensor | None:
        """An image's rows are not divided by the embedding's scale, which the norm takes out."""
        if not self.per_layer:
            return None
        table, projection, gain, scale = self.per_layer
        looked_up = self.kernels.embed(tokens, table, self.spec.per_layer_width**0.5)
        embedded = self.kernels.embed(tokens, self.embedding) if image is None else image
        projected = self.kernels.linear(embedded, projection)
        return self.kernels.add_normed(looked_up, projected, PostNorm(gain, scale))


def tensors_in(part: object, experts: ExpertsSpec | None = None) -> list[Tensor]:
    if isinstance(part, ExpertWeights) and experts:
        own = (each.flatten() for each in tensors_in(part[1:]))
        return [part.router, *(each[: len(each) * experts.active // experts.count] for each in own)]
    if isinstance(part, tuple):
        return [tensor for each in part for tensor in tensors_in(each, experts)]
    return [part] if isinstance(part, Tensor) else []
