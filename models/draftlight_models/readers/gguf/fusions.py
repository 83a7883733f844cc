"""A converter may stack the matrices that read one input into one tensor. This parts them again."""

from collections.abc import Sequence
from dataclasses import replace

from draftlight_models.config.layers import AttentionSpec, LayerSpec, MixerSpec

from .header import Header, TensorInfo


def unfused(header: Header, layers: Sequence[LayerSpec]) -> dict[str, TensorInfo]:
    """Gives the file's tensors, with each stack replaced by its parts, which are runs of its rows."""
    tensors = dict(header.tensors)
    for block, layer in enumerate(layers):
        for fused, parts in _fusions(layer.mixer).items():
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
