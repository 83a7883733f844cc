"""These are the tensors that a spec implies, by transformers' names. Loading and every estimate read them."""

from typing import NamedTuple

from .layers import AttentionSpec, DeltaNetSpec, LayerSpec
from .spec import ModelSpec

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
PER_LAYER_EMBEDDING = "model.embed_tokens_per_layer.weight"
PER_LAYER_PROJECTION = "model.per_layer_model_projection.weight"
PER_LAYER_NORM = "model.per_layer_projection_norm.weight"


class MatrixShape(NamedTuple):
    name: str
    outputs: int
    inputs: int
    # At 4 bits, two thirds of the divergence would come from the value and down projections.
    least_bits: int = 4


MatrixStack = tuple[MatrixShape, ...]  # matrices that read one input, and are multiplied as one


def layer_stacks(spec: ModelSpec, layer: LayerSpec) -> dict[str, MatrixStack]:
    """Gives a layer's matrices by the field of `Layer` that holds them. Their names have no prefix."""
    hidden = spec.hidden
    mixer = layer.mixer
    is_attention = isinstance(mixer, AttentionSpec)
    out = "self_attn.o_proj.weight" if is_attention else "linear_attn.out_proj.weight"
    stacks = {
        "mixer_in": _attention_in(mixer, hidden)
        if isinstance(mixer, AttentionSpec)
        else _delta_in(mixer, hidden),
        "mixer_out": (MatrixShape(out, hidden, mixer.width),),
        "gate_up": tuple(
            MatrixShape(f"mlp.{part}_proj.weight", layer.intermediate, hidden) for part in ("gate", "up")
        ),
        "down": (MatrixShape("mlp.down_proj.weight", hidden, layer.intermediate, least_bits=5),),
    }
    if width := spec.per_layer_width:
        stacks["input_gate"] = (MatrixShape("per_layer_input_gate.weight", width, hidden),)
        stacks["input_out"] = (MatrixShape("per_layer_projection.weight", hidden, width),)
    return stacks


def all_stacks(spec: ModelSpec) -> list[MatrixStack]:
    """Gives every matrix that is not a vocabulary table."""
    stacks = [stack for layer in spec.layers for stack in layer_stacks(spec, layer).values()]
    if spec.per_layer_width:
        stacks.append((MatrixShape(PER_LAYER_PROJECTION, spec.per_layer_channels, spec.hidden),))
    return stacks


def vocabulary_tables(spec: ModelSpec) -> list[MatrixShape]:
    widths = {EMBEDDING: spec.hidden, HEAD: 0 if spec.tied_head else spec.hidden}
    widths[PER_LAYER_EMBEDDING] = spec.per_layer_channels
    return [MatrixShape(name, spec.vocab_rows, width) for name, width in widths.items() if width]


def weights_read_each_pass(spec: ModelSpec) -> int:
    """A pass reads the layers and the head, but only single rows of an embedding."""
    layers = sum(each.outputs * each.inputs for stack in all_stacks(spec) for each in stack)
    return layers + spec.vocab_rows * spec.hidden


def vector_values(spec: ModelSpec) -> int:
    """Counts the numbers that a loaded model holds outside its matrices."""
    each_layer = 2 + 2 * spec.post_norms + bool(spec.per_layer_width) + spec.layer_scales
    total = spec.hidden * (1 + each_layer * len(spec.layers)) + 2 * spec.per_layer_width
    for mixer in spec.mixers:
        if isinstance(mixer, AttentionSpec):
            total += mixer.qkv_bias * mixer.projected
            total += mixer.head_norms * (mixer.heads + mixer.own_kv_heads) * mixer.head_dim
        else:
            total += mixer.taps * mixer.convolved + 2 * mixer.value_heads + mixer.value_dim
    return total


def _attention_in(mixer: AttentionSpec, hidden: int) -> MatrixStack:
    """A gated layer's query projection holds the gates too."""
    queries = MatrixShape("self_attn.q_proj.weight", mixer.width * (1 + mixer.gated), hidden)
    if not mixer.own_kv_heads:
        return (queries,)
    keys = MatrixShape("self_attn.k_proj.weight", mixer.kv_heads * mixer.head_dim, hidden)
    name = keys.name if mixer.keys_are_values else "self_attn.v_proj.weight"
    return queries, keys, keys._replace(name=name, least_bits=8)


def _delta_in(mixer: DeltaNetSpec, hidden: int) -> MatrixStack:
    """An error in a write strength or a decay stays in the state, and their matrices are tiny."""
    return (
        MatrixShape("linear_attn.in_proj_qkv.weight", mixer.convolved, hidden),
        MatrixShape("linear_attn.in_proj_b.weight", mixer.value_heads, hidden, least_bits=8),
        MatrixShape("linear_attn.in_proj_a.weight", mixer.value_heads, hidden, least_bits=8),
        MatrixShape("linear_attn.in_proj_z.weight", mixer.width, hidden),
    )
