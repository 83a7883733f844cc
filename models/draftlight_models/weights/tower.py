"""This reads a vision tower from safetensors, under the names and in the layouts that llama.cpp gives it."""

import re

from torch import Tensor

from draftlight_models.config.vision import VisionSpec

from .checkpoint import Checkpoint

TOWERS = r"vision_tower\.vision_model|vision_tower|vision_model|visual|vision_embedder|embed_vision"
GGUF_NAMES = {  # each is applied in turn
    r".*(embedding_projection\.|mm_input_projection_)": "mm.input_projection.",
    r".*mm_soft_emb_norm": "mm.soft_emb_norm",
    r".*modality_projection\.proj": "mm.model.fc",
    rf"^(model\.)?({TOWERS})\.": "v.",
    r"^v\.(encoder\.layers|blocks)": "v.blk",
    r"^v\.merger\.linear_fc1": "mm.0",
    r"^v\.merger\.linear_fc2": "mm.2",
    r"^v\.(merger\.norm|post_layernorm)": "v.post_ln",
    r"^v\.(embeddings\.patch_embedding|patch_embed\.proj)": "v.patch_embd",
    r"^v\.(patch_embedder\.input_proj|patch_dense)": "v.patch_embd",
    r"^v\.(embeddings\.position_embedding|pos_embed)\.weight": "v.position_embd.weight",
    r"^v\.(patch_embedder\.position_embedding_table|pos_embedding)$": "v.position_embd.weight",
    r"^v\.patch_ln(\d)": r"v.patch_norm.\1",
    r"^v\.pos_norm": "v.patch_norm.3",
    r"\.linear\.weight": ".weight",
    r"(self_attn\.(out|o)_proj|attn\.proj)": "attn_out",
    r"self_attn\.([qkv])_proj": r"attn_\1",
    r"self_attn\.([qk]_norm)|attn\.(qkv)": r"attn_\1\2",
    r"mlp\.(fc1|linear_fc1|up_proj)": "ffn_up",
    r"mlp\.(fc2|linear_fc2|down_proj)": "ffn_down",
    r"mlp\.gate_proj": "ffn_gate",
    r"\.(layer_norm1|norm1|input_layernorm)\.": ".ln1.",
    r"\.(layer_norm2|norm2|pre_feedforward_layernorm)\.": ".ln2.",
    r"post_attention_layernorm": "attn_post_norm",
    r"post_feedforward_layernorm": "ffn_post_norm",
    r"linear_(fc\d)": r"\1",
}
IN_TOWER = re.compile("vision|visual|connector|multi_modal")


class CheckpointTower:
    def __init__(self, checkpoint: Checkpoint, spec: VisionSpec) -> None:
        self._checkpoint = checkpoint
        self._spec = spec
        self._stored = {self._gguf_name(name): name for name in checkpoint.names if IN_TOWER.search(name)}

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def __call__(self, name: str) -> Tensor | None:
        if not (stored := self._stored.get(name)):
            return None
        tensor = self._checkpoint.read(stored, *self._checkpoint.shape_of(stored))
        kind = self._spec.kind
        if name == "mm.soft_emb_norm.weight":
            return tensor.float() + 1
        if name == "v.patch_embd.weight" and kind == "qwen":  # an image is a film of two equal frames
            return tensor.float().sum(2)
        if name == "v.position_embd.weight" and kind == "gemma4_unified":
            return tensor.transpose(0, 1)
        if name.startswith(("v.patch_embd.weight", "v.patch_norm.1")) and kind.startswith("gemma4"):
            by_colour = tensor.reshape(*tensor.shape[:-1], -1, 3).transpose(-1, -2)
            return by_colour.flatten(-2)
        return tensor

    def _gguf_name(self, name: str) -> str:
        for pattern, replacement in GGUF_NAMES.items():
            name = re.sub(pattern, replacement, name)
        for place, layer in enumerate(self._spec.deepstack):
            name = name.replace(f"deepstack_merger_list.{place}.", f"deepstack.{layer}.")
        return name
