"""These tables hold all that GGUF names in its own way: the families, and their tensors."""

from dataclasses import dataclass

from draftlight_models.config.families import FAMILIES, Family
from draftlight_models.config.layers import AttentionSpec
from draftlight_models.config.spec import ModelSpec


@dataclass(frozen=True)
class Architecture:
    family: Family
    interleaved_rope: bool = False  # the rows of q and k put each rotated pair side by side


ARCHITECTURES = {  # by general.architecture
    "llama": Architecture(FAMILIES["llama"], interleaved_rope=True),  # Mistral is stored as this too
    "qwen2": Architecture(FAMILIES["qwen2"]),
    "qwen3": Architecture(FAMILIES["qwen3"]),
}

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"
ROPE_FACTORS = "rope_freqs.weight"


@dataclass(frozen=True)
class TensorRole:
    name: str  # as transformers has it, which is how the loader asks for it
    shape: tuple[int, ...]
    is_rotated: bool = False  # whether RoPE turns its outputs


def tensor_roles(spec: ModelSpec) -> dict[str, TensorRole]:
    """Gives every weight that such a model has, by its name in the file."""
    hidden = spec.hidden
    inner = spec.layers[0].intermediate
    mixer = spec.mixers[0]
    assert isinstance(mixer, AttentionSpec)
    queries = mixer.heads * mixer.head_dim
    keys = mixer.kv_heads * mixer.head_dim
    layer = {
        "attn_norm.weight": TensorRole("input_layernorm.weight", (hidden,)),
        "attn_q.weight": TensorRole("self_attn.q_proj.weight", (queries, hidden), is_rotated=True),
        "attn_k.weight": TensorRole("self_attn.k_proj.weight", (keys, hidden), is_rotated=True),
        "attn_v.weight": TensorRole("self_attn.v_proj.weight", (keys, hidden)),
        "attn_output.weight": TensorRole("self_attn.o_proj.weight", (hidden, queries)),
        "ffn_norm.weight": TensorRole("post_attention_layernorm.weight", (hidden,)),
        "ffn_gate.weight": TensorRole("mlp.gate_proj.weight", (inner, hidden)),
        "ffn_up.weight": TensorRole("mlp.up_proj.weight", (inner, hidden)),
        "ffn_down.weight": TensorRole("mlp.down_proj.weight", (hidden, inner)),
    }
    if mixer.qkv_bias:
        layer["attn_q.bias"] = TensorRole("self_attn.q_proj.bias", (queries,), is_rotated=True)
        layer["attn_k.bias"] = TensorRole("self_attn.k_proj.bias", (keys,), is_rotated=True)
        layer["attn_v.bias"] = TensorRole("self_attn.v_proj.bias", (keys,))
    if mixer.head_norms:
        layer["attn_q_norm.weight"] = TensorRole("self_attn.q_norm.weight", (mixer.head_dim,))
        layer["attn_k_norm.weight"] = TensorRole("self_attn.k_norm.weight", (mixer.head_dim,))

    roles = {
        EMBEDDING: TensorRole("model.embed_tokens.weight", (spec.vocab_rows, hidden)),
        "output_norm.weight": TensorRole("model.norm.weight", (hidden,)),
    }
    if not spec.tied_head:
        roles[HEAD] = TensorRole("lm_head.weight", (spec.vocab_rows, hidden))
    for index in range(len(spec.layers)):
        for name, role in layer.items():
            full_name = f"model.layers.{index}.{role.name}"
            roles[f"blk.{index}.{name}"] = TensorRole(full_name, role.shape, role.is_rotated)
    return roles
