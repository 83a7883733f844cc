"""This assembles a transformer from a model's weights, one tensor at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from draftlight_models.config.layers import (
    EXPERTS,
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LayerSpec,
    MatrixStack,
    MixerSpec,
)
from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.tensors import (
    EMBEDDING,
    HEAD,
    PER_LAYER_EMBEDDING,
    PER_LAYER_NORM,
    PER_LAYER_PROJECTION,
    layer_stacks,
)
from draftlight_models.kernels.blocks import BlockMatrix, as_floats
from draftlight_models.kernels.interface import (
    AttentionWeights,
    DeltaWeights,
    ExpertWeights,
    Kernels,
    Matrix,
    MlpWeights,
)
from draftlight_models.kernels.widening import kept_or_widened
from draftlight_models.network.transformer import Layer, MixtureWeights, PerLayerEmbedding, Transformer

from .checkpoint import Checkpoint, Weights

LARGEST_OUTLIER = 16  # times a norm's median gain; the weights take on no more


def load_transformer(
    weights: Weights,
    spec: ModelSpec,
    kernels: Kernels,
    on_layer: Callable[[int], None] = lambda done: None,
    keep_blocks: bool = False,
    stage: range | None = None,
    offloaded: "Mapping[int, TensorLoader] | None" = None,
) -> Transformer:
    """With `keep_blocks`, a quantised file's matrices reach the kernels as blocks, and not as floats.

    A `stage` names the layers to load, if not all. A layer that `offloaded` names has its MLP's or its
    experts' matrices stored by that loader.
    """
    loader = TensorLoader(weights, spec, kernels, keep_blocks)
    stage = stage or range(len(spec.layers))
    is_last = stage.stop == len(spec.layers)
    # The large tables come first, so that their passing copies do not add to a whole model's memory.
    per_layer = loader.per_layer_embedding() if spec.per_layer_width else None
    name = weights.tied_table() if spec.tied_head and isinstance(weights, Checkpoint) else EMBEDDING
    embedding = loader.table(name, spec.hidden) if is_last or per_layer else None
    head = None
    if is_last:
        head = embedding if spec.tied_head else loader.table(HEAD, spec.hidden)
    layers = []
    for index in stage:
        on_layer(index)
        host = (offloaded or {}).get(index)
        layers.append(loader.under(f"model.layers.{index}.").layer(spec.layers[index], host))
    final_norm = kernels.store_vector(loader.read_gain("model.norm.weight", spec.hidden) * spec.logit_scale)
    on_layer(stage.stop)
    return Transformer(spec, kernels, embedding, layers, final_norm, head, per_layer, stage.start)


@dataclass(frozen=True)
class TensorLoader:
    """This reads the tensors whose names start with `prefix`, and hands them to the kernels."""

    weights: Weights
    spec: ModelSpec
    kernels: Kernels
    keep_blocks: bool = False
    prefix: str = ""

    def under(self, prefix: str) -> "TensorLoader":
        return replace(self, prefix=self.prefix + prefix)

    def read_matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        return kept_or_widened(self.weights.read(self.prefix + name, outputs, inputs), self.keep_blocks)

    def read_vector(self, name: str, *shape: int) -> Tensor:
        return as_floats(self.weights.read(self.prefix + name, *shape)).view(shape)

    def read_gain(self, name: str, size: int) -> Tensor:
        return self.read_vector(name, size) + self.spec.zero_centred_norms

    def norm(self, name: str) -> Tensor:
        return self.kernels.store_vector(self.read_gain(name, self.spec.hidden))

    def table(self, name: str, width: int) -> Matrix:
        stored = self.weights.read_table(self.prefix + name, self.spec.vocab_rows, width)
        table: Matrix = kept_or_widened(stored, self.keep_blocks)
        return self.kernels.store_vocabulary(table)

    def per_layer_embedding(self) -> PerLayerEmbedding:
        spec = self.spec
        kernels = self.kernels
        return PerLayerEmbedding(
            self.table(PER_LAYER_EMBEDDING, spec.per_layer_channels),
            kernels.store_matrix(
                self.read_matrix(PER_LAYER_PROJECTION, spec.per_layer_channels, spec.hidden)
            ),
            kernels.store_vector(self.read_gain(PER_LAYER_NORM, spec.per_layer_width)),
            kernels.store_vector(torch.full([spec.per_layer_width], 0.5**0.5)),
        )

    def layer(self, spec: LayerSpec, host: "TensorLoader | None" = None) -> Layer:
        large = host.under(self.prefix) if host else self
        model = self.spec
        mixer = spec.mixer
        stacks = layer_stacks(model, spec)
        mlp_norm = f"{'pre_feedforward' if model.post_norms else 'post_attention'}_layernorm.weight"
        experts = spec.feed_forward
        gain = self.read_gain("input_layernorm.weight", model.hidden)
        inputs = self._parts(stacks["mixer_in"])
        if isinstance(experts, ExpertsSpec) and self.kernels.rounds_activations and not model.storage:
            gain, inputs = _smoothed(gain, inputs)
        layer = Layer(
            mixer_norm=self.kernels.store_vector(gain),
            mixer_in=self._mixer_in(mixer, stacks["mixer_in"], inputs),
            mixer=self._attention(mixer) if isinstance(mixer, AttentionSpec) else self._delta_net(mixer),
            mixer_out=self._stack(stacks["mixer_out"]),
            mlp_norm=self.norm(mlp_norm),
            feed_forward=self._mixture(experts, stacks, mlp_norm, large)
            if isinstance(experts, ExpertsSpec)
            else large._mlp(stacks),
        )
        if isinstance(mixer, AttentionSpec) and mixer.out_bias:
            layer = layer._replace(mixer_out_bias=self._vector("self_attn.o_proj.bias", model.hidden))
        if model.post_norms:
            layer = layer._replace(
                mixer_post_norm=self.norm("post_attention_layernorm.weight"),
                mlp_post_norm=self.norm("post_feedforward_layernorm.weight"),
            )
        if model.per_layer_width:
            layer = layer._replace(
                input_gate=self._stack(stacks["input_gate"]),
                input_out=self._stack(stacks["input_out"]),
                input_post_norm=self.norm("post_per_layer_input_norm.weight"),
            )
        if model.layer_scales:
            scale = self.read_vector("layer_scalar", 1).repeat(model.hidden)
            layer = layer._replace(scale=self.kernels.store_vector(scale))
        return layer

    def _vector(self, name: str, *shape: int) -> Tensor:
        return self.kernels.store_vector(self.read_vector(name, *shape))

    def _mlp(self, stacks: dict[str, MatrixStack]) -> MlpWeights:
        return MlpWeights(
            self.kernels.store_gated(*self._parts(stacks["gate_up"])), self._stack(stacks["down"])
        )

    def _mixture(
        self, spec: ExpertsSpec, stacks: dict[str, MatrixStack], mlp_norm: str, large: "TensorLoader"
    ) -> MixtureWeights:
        hidden = self.spec.hidden
        store = self.kernels.store_vector
        router = self.read_vector("mlp.router.weight", spec.count, hidden)
        if spec.router_outputs > spec.count:
            router = torch.cat([router, self.read_vector("mlp.shared_expert_gate.weight", 1, hidden)])
        if spec.normed_apart:
            gain = self.read_vector("mlp.router.scale", hidden) * hidden**-0.5
        else:
            gain = self.read_gain(mlp_norm, hidden)
        matrices = [large._stack(stacks[f"experts_{part}"]) for part in ("gate", "up", "down")]
        biases = []
        if spec.clamped:
            gate_up = self.read_vector(f"{EXPERTS}gate_up_proj_bias", spec.count, 2 * spec.width).view(-1, 2)
            down = self.read_vector(f"{EXPERTS}down_proj_bias", spec.count, hidden).flatten()
            biases = [
                self._vector("mlp.router.bias", spec.count),
                *map(large.kernels.store_vector, (*gate_up.T.contiguous(), down)),
            ]
        experts = ExpertWeights(store(router * gain), *matrices, *biases)
        shared = self._mlp(stacks) if spec.shared else None
        if not spec.normed_apart:
            return MixtureWeights(experts, shared)
        return MixtureWeights(
            experts._replace(scales=self._vector("mlp.router.per_expert_scale", spec.count)),
            shared,
            experts_norm=self.norm("pre_feedforward_layernorm_2.weight"),
            experts_post_norm=self.norm("post_feedforward_layernorm_2.weight"),
            shared_post_norm=self.norm("post_feedforward_layernorm_1.weight"),
        )

    def _parts(self, stack: MatrixStack) -> list[Matrix]:
        return [
            kept_or_widened(each, self.keep_blocks) for each in self.weights.read_stack(self.prefix, stack)
        ]

    def _stack(self, stack: MatrixStack) -> Matrix:
        return self.kernels.store_matrix(*self._parts(stack), least_bits=[each.least_bits for each in stack])

    def _mixer_in(self, mixer: MixerSpec, stack: MatrixStack, parts: list[Matrix]) -> Matrix:
        least_bits = [each.least_bits for each in stack]
        if isinstance(mixer, AttentionSpec) and mixer.gated:
            queries, gates = _unzipped(parts[0], mixer.heads)
            parts = [queries, *parts[1:], gates]
            least_bits.append(least_bits[0])
        return self.kernels.store_matrix(*parts, least_bits=least_bits)

    def _attention(self, spec: AttentionSpec) -> AttentionWeights:
        heads = {"q": spec.heads, "k": spec.own_kv_heads, "v": spec.own_kv_heads}
        bias = gains = None
        if spec.qkv_bias:
            biases = [
                self.read_vector(f"self_attn.{part}_proj.bias", n * spec.head_dim)
                for part, n in heads.items()
            ]
            bias = self.kernels.store_vector(torch.cat(biases))
        if spec.head_norms:  # repeated for each head, so that one operation serves queries and keys
            repeated = [
                self.read_gain(f"self_attn.{part}_norm.weight", spec.head_dim).expand(heads[part], -1)
                for part in "qk"
                if heads[part]
            ]
            gains = self.kernels.store_vector(torch.cat(repeated))
        return AttentionWeights(
            bias, gains, self._vector("self_attn.sinks", spec.heads) if spec.sinks else None
        )

    def _delta_net(self, spec: DeltaNetSpec) -> DeltaWeights:
        read = self.under("linear_attn.").read_vector
        convolution = read("conv1d.weight", spec.convolved, 1, spec.taps)[:, 0].T.contiguous()
        decay = torch.stack([read("A_log", spec.value_heads).exp(), read("dt_bias", spec.value_heads)])
        gain = read("norm.weight", spec.value_dim)  # unlike the family's other gains, it is stored whole
        return DeltaWeights(*map(self.kernels.store_vector, (convolution, decay, gain)))


def _smoothed(gain: Tensor, parts: list[Matrix]) -> tuple[Tensor, list[Matrix]]:
    """Shares a norm's outliers with the weights, so that both round better (SmoothQuant, Xiao et al., 2023).

    A mixture needs it, since a small error can send a row to another expert.
    """
    sizes = gain.abs()
    factors = (sizes / sizes.median().clamp(min=1e-6)).clamp(1, LARGEST_OUTLIER).sqrt()
    return gain / factors, [as_floats(part) * factors for part in parts]


def _unzipped(matrix: Matrix, heads: int) -> list[Matrix]:
    """Parts the rows of the queries from those of their gates, which follow them head by head."""
    is_blocks = isinstance(matrix, BlockMatrix)
    by_head = (matrix.blocks if is_blocks else matrix[:]).unflatten(0, (heads, 2, -1))
    halves = [half.flatten(0, 1).contiguous() for half in by_head.unbind(1)]
    return [replace(matrix, blocks=half) for half in halves] if is_blocks else halves
