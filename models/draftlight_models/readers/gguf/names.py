"""This finds each tensor that a spec implies in a GGUF file, which has names and shapes of its own."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from draftlight_models.config.drafters import DrafterSpec
from draftlight_models.config.families import Family
from draftlight_models.config.layers import (
    EXPERTS,
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    MatrixShape,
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
    vocabulary_tables,
)
from draftlight_models.errors import DraftlightError

from .header import Header, TensorInfo

EMBEDDING_IN_FILE = "token_embd.weight"
HEAD_IN_FILE = "output.weight"
ROPE_FACTORS = "rope_freqs.weight"
LONG_ROPE_FACTORS = ("rope_factors_short.weight", "rope_factors_long.weight")
FINAL_NORM = "model.norm.weight"
# A checkpoint interleaves these two.
GATE_UP_BIAS = f"{EXPERTS}gate_up_proj_bias"
GATE_BIAS, UP_BIAS = f"{EXPERTS}gate_proj_bias", f"{EXPERTS}up_proj_bias"

# Each table gives the file's name for transformers' name.
MODEL_NAMES = {
    EMBEDDING: EMBEDDING_IN_FILE,
    HEAD: HEAD_IN_FILE,
    FINAL_NORM: "output_norm.weight",
    PER_LAYER_EMBEDDING: "per_layer_token_embd.weight",
    PER_LAYER_PROJECTION: "per_layer_model_proj.weight",
    PER_LAYER_NORM: "per_layer_proj_norm.weight",
}
LAYER_NAMES = {
    "input_layernorm.weight": "attn_norm.weight",
    "self_attn.q_proj.weight": "attn_q.weight",
    "self_attn.k_proj.weight": "attn_k.weight",
    "self_attn.v_proj.weight": "attn_v.weight",
    "self_attn.q_proj.bias": "attn_q.bias",
    "self_attn.k_proj.bias": "attn_k.bias",
    "self_attn.v_proj.bias": "attn_v.bias",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    "self_attn.o_proj.bias": "attn_output.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
    "linear_attn.conv1d.weight": "ssm_conv1d.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm.weight": "ssm_norm.weight",
    "linear_attn.out_proj.weight": "ssm_out.weight",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "pre_feedforward_layernorm.weight": "ffn_norm.weight",
    "mlp.gate_proj.weight": "ffn_gate.weight",
    "mlp.up_proj.weight": "ffn_up.weight",
    "mlp.down_proj.weight": "ffn_down.weight",
    "mlp.router.weight": "ffn_gate_inp.weight",
    "mlp.router.bias": "ffn_gate_inp.bias",
    "mlp.router.scale": "ffn_gate_inp.scale",
    "mlp.router.per_expert_scale": "ffn_down_exps.scale",
    "mlp.shared_expert_gate.weight": "ffn_gate_inp_shexp.weight",
    **{f"{EXPERTS}{part}_proj.weight": f"ffn_{part}_exps.weight" for part in ("gate", "up", "down")},
    **{f"{EXPERTS}{part}_proj_bias": f"ffn_{part}_exps.bias" for part in ("gate", "up", "down")},
    "pre_feedforward_layernorm_2.weight": "pre_ffw_norm_2.weight",
    "post_feedforward_layernorm_1.weight": "post_ffw_norm_1.weight",
    "post_feedforward_layernorm_2.weight": "post_ffw_norm_2.weight",
    "post_feedforward_layernorm.weight": "post_ffw_norm.weight",
    "per_layer_input_gate.weight": "inp_gate.weight",
    "per_layer_projection.weight": "proj.weight",
    "post_per_layer_input_norm.weight": "post_norm.weight",
    "layer_scalar": "layer_output_scale.weight",
}
LLAMA_LAYER_NAMES = LAYER_NAMES | {"post_attention_layernorm.weight": "ffn_norm.weight"}
SHARED_EXPERT_NAMES = {
    f"mlp.{part}_proj.weight": f"ffn_{part}_shexp.weight" for part in ("gate", "up", "down")
}
MTP_NAMES = {  # within the first block after the model's own
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}
BLOCK = re.compile(r"blk\.(\d{1,9})\.(.*)")
ROTATED = ("attn_q.", "attn_k.")
KEYS_AND_VALUES = ("attn_k.", "attn_v.", "attn_k_norm.")


@dataclass(frozen=True)
class StoredTensor:
    name: str  # in the file
    info: TensorInfo
    rotated_head: int = 0  # the size of its heads, if RoPE turns its outputs


class Wanted(NamedTuple):
    name: str  # in the file
    shape: tuple[int, ...]
    rotated_head: int = 0


def find_tensors(header: Header, spec: ModelSpec, family: Family) -> dict[str, StoredTensor]:
    """Gives them by transformers' names."""
    stored = unfused(header, [*spec.layers, *_head_layers(spec)])
    wanted = _model_tensors(spec, family) | head_tensors(spec, family)
    return matched(stored, wanted, lambda name: _is_spare(name, header, spec))


def matched(
    stored: dict[str, TensorInfo], wanted: dict[str, Wanted], is_spare: Callable[[str], bool]
) -> dict[str, StoredTensor]:
    """A tensor with no role is refused: the model would run and be wrong."""
    left_over = stored.keys() - {each.name for each in wanted.values()} - {ROPE_FACTORS, *LONG_ROPE_FACTORS}
    if unknown := [name for name in left_over if not is_spare(name)]:
        raise DraftlightError(f"Models with a tensor {min(unknown)!r:.80} are not supported.")
    for name, shape, _ in wanted.values():
        if name not in stored:
            raise DraftlightError(f"The tensor {name} is missing.")
        if not _is_shaped(found := stored[name].shape, shape):
            raise DraftlightError(f"{name} has the shape {found}, but the settings imply {shape}.")
    return {key: StoredTensor(name, stored[name], head) for key, (name, _, head) in wanted.items()}


def has_prediction_head(header: Header, spec: ModelSpec, family: Family) -> bool:
    stored = unfused(header, [*spec.layers, *_head_layers(spec)])
    wanted = head_tensors(spec, family).values()
    return bool(wanted) and all(
        name in stored and _is_shaped(stored[name].shape, shape) for name, shape, _ in wanted
    )


def _is_shaped(found: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Converters differ in whether a single row is a matrix."""
    return wanted in (found, (1, *found))


def named_matrices(spec: ModelSpec) -> list[MatrixShape]:
    """Gives each matrix but the vocabulary tables by its whole name, as often as it is loaded."""
    prefix = spec.tensor_prefix if isinstance(spec, DrafterSpec) else "model."
    matrices = [
        each._replace(name=f"{prefix}layers.{index}.{each.name}")
        for index, layer in enumerate(spec.layers)
        for stack in layer_stacks(spec, layer).values()
        for each in stack
    ]
    if spec.per_layer_width:
        matrices.append(MatrixShape(PER_LAYER_PROJECTION, spec.per_layer_channels, spec.hidden))
    return matrices


def _model_tensors(spec: ModelSpec, family: Family) -> dict[str, Wanted]:
    shapes: dict[str, tuple[int, ...]] = {each.name: each[1:3] for each in vocabulary_tables(spec)}
    shapes[FINAL_NORM] = (spec.hidden,)
    if spec.per_layer_width:
        shapes[PER_LAYER_PROJECTION] = (spec.per_layer_channels, spec.hidden)
        shapes[PER_LAYER_NORM] = (spec.per_layer_width,)
    wanted = {name: Wanted(MODEL_NAMES[name], shape) for name, shape in shapes.items()}
    for index, layer in enumerate(spec.layers):
        wanted |= layer_tensors(spec, family, layer, f"model.layers.{index}.", index)
    return wanted


def head_tensors(spec: ModelSpec, family: Family) -> dict[str, Wanted]:
    if not (layers := _head_layers(spec)):
        return {}
    first = len(spec.layers)
    hidden = spec.hidden
    wanted = {
        name: Wanted(f"blk.{first}.{in_file}", (hidden,) if "norm" in name else (hidden, 2 * hidden))
        for name, in_file in MTP_NAMES.items()
    }
    for index, layer in enumerate(layers):
        wanted |= layer_tensors(spec, family, layer, f"mtp.layers.{index}.", first + index)
    return wanted


def _head_layers(spec: ModelSpec) -> list[LayerSpec]:
    """A prediction head's layers are like the model's last attention layer."""
    return [layer for layer in spec.layers if isinstance(layer.mixer, AttentionSpec)][-1:] * spec.mtp_layers


def layer_tensors(
    spec: ModelSpec, family: Family, layer: LayerSpec, prefix: str, block: int
) -> dict[str, Wanted]:
    norms = ["input_layernorm", "post_attention_layernorm"]
    norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"] * spec.post_norms
    norms += ["post_per_layer_input_norm"] * bool(spec.per_layer_width)
    shapes = {f"{norm}.weight": (spec.hidden,) for norm in norms} | _mixer_vectors(layer.mixer)
    for each in (each for stack in layer_stacks(spec, layer).values() for each in stack):
        is_experts = each.name.startswith(EXPERTS)
        shapes[each.name] = (
            (each.experts, each.outputs // each.experts, each.inputs) if is_experts else each[1:3]
        )
    if isinstance(layer.feed_forward, ExpertsSpec):
        shapes |= _expert_vectors(layer.feed_forward, spec.hidden)
    if family.sinks:
        shapes["self_attn.o_proj.bias"] = (spec.hidden,)
    if spec.layer_scales:
        shapes["layer_scalar"] = (1,)
    names = LAYER_NAMES if family.pattern in ("gemma", "deltanet", "gpt-oss") else LLAMA_LAYER_NAMES
    if family.experts == "qwen3.5":
        names = names | SHARED_EXPERT_NAMES
    head = layer.mixer.head_dim if isinstance(layer.mixer, AttentionSpec) else 0
    return {
        prefix + name: Wanted(f"blk.{block}.{names[name]}", shape, head * names[name].startswith(ROTATED))
        for name, shape in shapes.items()
    }


def _mixer_vectors(mixer: MixerSpec) -> dict[str, tuple[int, ...]]:
    if not isinstance(mixer, AttentionSpec):
        return {
            "linear_attn.conv1d.weight": (mixer.convolved, mixer.taps),
            "linear_attn.A_log": (mixer.value_heads,),
            "linear_attn.dt_bias": (mixer.value_heads,),
            "linear_attn.norm.weight": (mixer.value_dim,),
        }
    shapes: dict[str, tuple[int, ...]] = {"self_attn.sinks": (mixer.heads,)} if mixer.sinks else {}
    for part, heads in {"q": mixer.heads, "k": mixer.own_kv_heads, "v": mixer.own_kv_heads}.items():
        if heads and mixer.qkv_bias:
            shapes[f"self_attn.{part}_proj.bias"] = (heads * mixer.head_dim,)
        if heads and mixer.head_norms and part != "v":
            shapes[f"self_attn.{part}_norm.weight"] = (mixer.head_dim,)
    return shapes


def _expert_vectors(spec: ExpertsSpec, hidden: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"mlp.router.weight": (spec.count, hidden)}
    if spec.router_outputs > spec.count:
        shapes["mlp.shared_expert_gate.weight"] = (1, hidden)
    if spec.normed_apart:
        norms = (
            "pre_feedforward_layernorm_2",
            "post_feedforward_layernorm_1",
            "post_feedforward_layernorm_2",
        )
        shapes |= {f"{norm}.weight": (hidden,) for norm in norms}
        shapes |= {"mlp.router.scale": (hidden,), "mlp.router.per_expert_scale": (spec.count,)}
    if spec.clamped:
        shapes |= {"mlp.router.bias": (spec.count,), f"{EXPERTS}down_proj_bias": (spec.count, hidden)}
        shapes |= dict.fromkeys((GATE_BIAS, UP_BIAS), (spec.count, spec.width))
    return shapes


def _is_spare(name: str, header: Header, spec: ModelSpec) -> bool:
    """Files keep the keys and values of layers that share another's, and a head's copies of the tables."""
    if not (found := BLOCK.fullmatch(name)):
        return False
    block = int(found[1])
    if block >= len(spec.layers):
        return bool(block < header.metadata[f"{header.metadata['general.architecture']}.block_count"])
    return spec.layers[block].mixer.kv_source is not None and found[2].startswith(KEYS_AND_VALUES)


def unfused(header: Header, layers: Sequence[LayerSpec]) -> dict[str, TensorInfo]:
    """Gives the file's tensors, with each stack replaced by its parts, which are runs of its rows."""
    tensors = dict(header.tensors)
    for block, layer in enumerate(layers):
        width = layer.feed_forward.width
        stacked = f"blk.{block}.ffn_gate_up_exps.weight"
        if stacked in tensors and tensors[stacked].shape[1:2] == (2 * width,):
            whole = tensors.pop(stacked)
            count, _, *inputs = whole.shape
            half = replace(whole, shape=(count, width, *inputs), size=whole.size // 2)
            run = max(half.size // max(count, 1), 1)
            for place, part in enumerate(("gate", "up")):
                starts = range(whole.offset + place * run, whole.offset + whole.size, 2 * run)
                tensors[stacked.replace("gate_up", part)] = replace(half, starts=starts)
        phi = (
            {}
            if f"blk.{block}.ffn_gate.weight" in tensors
            else {"ffn_up": {"ffn_gate": width, "ffn_up": width}}
        )
        for fused, parts in (_fusions(layer.mixer) | phi).items():
            for suffix in ("weight", "bias"):
                name = f"blk.{block}.{fused}.{suffix}"
                if name not in tensors or tensors[name].shape[0] != sum(parts.values()):
                    continue
                whole = tensors.pop(name)
                offset = whole.offset
                for part, rows in parts.items():
                    size = whole.size * rows // whole.shape[0]
                    shape = (rows, *whole.shape[1:])
                    tensors[f"blk.{block}.{part}.{suffix}"] = replace(
                        whole, shape=shape, offset=offset, size=size
                    )
                    offset += size
    return tensors


def _fusions(mixer: MixerSpec) -> dict[str, dict[str, int]]:
    """Gives the rows of each part, by the name of the stack."""
    if isinstance(mixer, AttentionSpec):
        keys = mixer.kv_heads * mixer.head_dim
        return {"attn_qkv": {"attn_q": mixer.width * (1 + mixer.gated), "attn_k": keys, "attn_v": keys}}
    return {
        "attn_qkv_gate": {"attn_qkv": mixer.convolved, "attn_gate": mixer.width},
        "ssm_beta_alpha": {"ssm_beta": mixer.value_heads, "ssm_alpha": mixer.value_heads},
    }
