"""These are the architectures that the one transformer runs, and how each differs from Llama."""

from dataclasses import dataclass, replace
from typing import Literal

from draftlight_models.errors import DraftlightError

from .values import Config, section


@dataclass(frozen=True)
class Family:
    model_class: str  # without "ForCausalLM"
    defaults: Config  # what transformers takes for a key that config.json leaves out
    # Which layers slide or recur, unless layer_types says so.
    pattern: Literal["full", "mistral", "qwen", "smollm3", "gemma", "deltanet"] = "full"
    qkv_bias: bool = False
    head_norms: bool = False
    gated_attention: bool = False
    zero_centred_norms: bool = False  # a norm's gain is stored less one
    gemma: Literal[0, 3, 4] = 0


QWEN_DEFAULTS = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
QWEN35_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
SMOLLM3_DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
}
# Gemma 3's larger models leave out most of their text_config, so even the sizes have defaults.
GEMMA3_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
GEMMA4_DEFAULTS = GEMMA3_DEFAULTS | {
    "vocab_size": 262144,
    "sliding_window": 512,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
}
GEMMA4 = Family("Gemma4", GEMMA4_DEFAULTS, "gemma", head_norms=True, gemma=4)
UNIFIED_DEFAULTS = {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}

FAMILIES = {  # by model_type, without "_text"
    "llama": Family("Llama", {"max_position_embeddings": 2048}),
    "mistral": Family(
        "Mistral",
        {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
        "mistral",
    ),
    "qwen2": Family("Qwen2", QWEN_DEFAULTS, "qwen", qkv_bias=True),
    "qwen3": Family("Qwen3", QWEN_DEFAULTS | {"head_dim": 128}, "qwen", head_norms=True),
    "qwen3_5": Family(
        "Qwen3_5", QWEN35_DEFAULTS, "deltanet", head_norms=True, gated_attention=True, zero_centred_norms=True
    ),
    "smollm3": Family("SmolLM3", SMOLLM3_DEFAULTS, "smollm3"),
    "gemma3": Family("Gemma3", GEMMA3_DEFAULTS, "gemma", head_norms=True, zero_centred_norms=True, gemma=3),
    "gemma4": GEMMA4,
    "gemma4_unified": replace(
        GEMMA4, model_class="Gemma4Unified", defaults=GEMMA4_DEFAULTS | UNIFIED_DEFAULTS
    ),
}
EXPERT_KEYS = ("enable_moe_block", "num_local_experts", "n_routed_experts")


def text_settings(config: Config) -> Config:
    """A model that also sees or hears keeps its language model's settings under text_config."""
    outer = ("model_type", "architectures", "tie_word_embeddings")
    given = {name: config[name] for name in outer if config.get(name) is not None}
    return config | section(config, "text_config") | given


def family_of(config: Config) -> Family:
    kind = config.get("model_type")
    known = ", ".join(FAMILIES)
    if kind is None:
        raise DraftlightError(f"model_type is missing; Draftlight runs {known}.")
    if "moe" in str(kind) or any(config.get(key) for key in EXPERT_KEYS):
        raise DraftlightError(
            f"This {kind!r:.80} model is a mixture of experts, which is not supported. Choose a dense model."
        )
    if not isinstance(kind, str) or not (family := FAMILIES.get(kind.removesuffix("_text"))):
        raise DraftlightError(f"The architecture {kind!r} is not supported; Draftlight runs {known}.")
    wanted = f"{family.model_class}ForCausalLM"
    classes = config.get("architectures") or [wanted]
    if classes not in ([wanted], [f"{family.model_class}ForConditionalGeneration"]):
        raise DraftlightError(f"The architecture {classes!r} is not supported; it must be {wanted}.")
    return family
