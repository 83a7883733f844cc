"""These are the architectures that the one transformer runs, and how each differs from Llama."""

from dataclasses import dataclass
from typing import Literal

from draftlight_models.errors import DraftlightError

from .values import Config


@dataclass(frozen=True)
class Family:
    model_class: str
    defaults: Config  # what transformers takes for a key that config.json leaves out
    sliding: Literal["never", "if sized", "if switched on"] = "never"
    qkv_bias: bool = False
    head_norms: bool = False


QWEN_DEFAULTS = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
FAMILIES = {  # by model_type
    "llama": Family("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": Family(
        "MistralForCausalLM",
        {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
        "if sized",
    ),
    "qwen2": Family("Qwen2ForCausalLM", QWEN_DEFAULTS, "if switched on", qkv_bias=True),
    "qwen3": Family("Qwen3ForCausalLM", QWEN_DEFAULTS | {"head_dim": 128}, "if switched on", head_norms=True),
}


def family_of(config: Config) -> Family:
    kind = config.get("model_type")
    known = ", ".join(FAMILIES)
    if kind is None:
        raise DraftlightError(f"model_type is missing; Draftlight runs {known}.")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise DraftlightError(f"The architecture {kind!r} is not supported; Draftlight runs {known}.")
    wanted = FAMILIES[kind].model_class
    if (classes := config.get("architectures") or [wanted]) != [wanted]:
        raise DraftlightError(f"The architecture {classes!r} is not supported; it must be {wanted}.")
    return FAMILIES[kind]
