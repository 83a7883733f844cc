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
    pattern: Literal["full", "mistral", "qwen", "smollm3", "gemma", "deltanet", "gpt-oss"] = "full"
    experts: Literal["granite", "qwen3", "qwen3.5", "gemma", "gpt-oss"] | None = None  # whose kind they are
    partial_rope: bool = False  # RoPE may turn only a part of each head
    multipliers: bool = False  # Granite scales its embeddings, scores, residuals and logits
    sinks: bool = False  # with them comes a bias on attention's output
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
GEMMA4 = Family("Gemma4", GEMMA4_DEFAULTS, "gemma", "gemma", head_norms=True, gemma=4)
UNIFIED_DEFAULTS = {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}

MISTRAL_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
MINISTRAL_DEFAULTS = {"head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": None}
PHI3_DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
QWEN2_VL_DEFAULTS = QWEN_DEFAULTS | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
QWEN3_VL_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5, "head_dim": 128}
QWEN3_MOE_DEFAULTS = QWEN_DEFAULTS | {
    "num_key_value_heads": 4,
    "max_window_layers": 0,
    "norm_topk_prob": False,
}
GPT_OSS_DEFAULTS = {
    "head_dim": 64,
    "sliding_window": 128,
    "sliding_window_pattern": 2,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1.5e5,
    "attention_bias": True,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}
QWEN35 = Family(
    "Qwen3_5",
    QWEN35_DEFAULTS,
    "deltanet",
    partial_rope=True,
    head_norms=True,
    gated_attention=True,
    zero_centred_norms=True,
)
GRANITE = Family("Granite", {"max_position_embeddings": 2048}, multipliers=True)

FAMILIES = {  # by model_type, without "_text"
    "llama": Family("Llama", {"max_position_embeddings": 2048}),
    "mistral": Family("Mistral", MISTRAL_DEFAULTS, "mistral"),
    "ministral3": Family("Ministral3", MISTRAL_DEFAULTS | MINISTRAL_DEFAULTS, "mistral"),
    "phi3": Family("Phi3", PHI3_DEFAULTS, "mistral", partial_rope=True),
    "qwen2": Family("Qwen2", QWEN_DEFAULTS, "qwen", qkv_bias=True),
    "qwen2_vl": Family("Qwen2VL", QWEN2_VL_DEFAULTS, "qwen", qkv_bias=True),
    "qwen2_5_vl": Family("Qwen2_5_VL", QWEN2_VL_DEFAULTS, "qwen", qkv_bias=True),
    "qwen3": Family("Qwen3", QWEN_DEFAULTS | {"head_dim": 128}, "qwen", head_norms=True),
    "qwen3_moe": Family("Qwen3Moe", QWEN3_MOE_DEFAULTS, "qwen", "qwen3", head_norms=True),
    "qwen3_vl": Family("Qwen3VL", QWEN3_VL_DEFAULTS, head_norms=True),
    "qwen3_vl_moe": Family(
        "Qwen3VLMoe", QWEN3_VL_DEFAULTS | {"head_dim": None}, experts="qwen3", head_norms=True
    ),
    "qwen3_5": QWEN35,
    "qwen3_5_moe": replace(
        QWEN35,
        model_class="Qwen3_5Moe",
        defaults=QWEN35_DEFAULTS | {"num_key_value_heads": 2},
        experts="qwen3.5",
    ),
    "granite": GRANITE,
    "granitemoe": replace(GRANITE, model_class="GraniteMoe", experts="granite"),
    "gpt_oss": Family("GptOss", GPT_OSS_DEFAULTS, "gpt-oss", "gpt-oss", sinks=True, qkv_bias=True),
    "smollm3": Family("SmolLM3", SMOLLM3_DEFAULTS, "smollm3"),
    "gemma3": Family("Gemma3", GEMMA3_DEFAULTS, "gemma", head_norms=True, zero_centred_norms=True, gemma=3),
    "gemma4": GEMMA4,
    "gemma4_unified": replace(
        GEMMA4, model_class="Gemma4Unified", defaults=GEMMA4_DEFAULTS | UNIFIED_DEFAULTS
    ),
}


HOLDERS = {"mistral3": "mistral", "idefics3": "llama", "smolvlm": "llama"}  # of a family that they name


def text_settings(config: Config) -> Config:
    """A model that also sees or hears keeps its language model's settings under text_config."""
    outer = ("model_type", "architectures", "tie_word_embeddings")
    given = {name: config[name] for name in outer if config.get(name) is not None}
    inner = section(config, "text_config")
    if usual := HOLDERS.get(str(config.get("model_type"))):
        given |= {"model_type": inner.get("model_type", usual), "architectures": None}
    return config | inner | given


def family_of(config: Config) -> Family:
    kind = config.get("model_type")
    known = ", ".join(FAMILIES)
    if kind is None:
        raise DraftlightError(f"model_type is missing; Draftlight runs {known}.")
    if not isinstance(kind, str) or not (family := FAMILIES.get(kind.removesuffix("_text"))):
        raise DraftlightError(f"The architecture {kind!r} is not supported; Draftlight runs {known}.")
    wanted = f"{family.model_class}ForCausalLM"
    classes = config.get("architectures") or [wanted]
    if classes not in ([wanted], [f"{family.model_class}ForConditionalGeneration"]):
        raise DraftlightError(f"The architecture {classes!r} is not supported; it must be {wanted}.")
    return family
