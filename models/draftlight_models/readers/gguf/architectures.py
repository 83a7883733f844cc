"""These are the families by GGUF's names for them. A file that is none of them is told what it is."""

from dataclasses import dataclass

from draftlight_models.config.families import FAMILIES, Family
from draftlight_models.config.values import Config
from draftlight_models.errors import DraftlightError

ENCODERS = ("bert", "embed", "t5encoder")  # parts of the names of architectures that write no text
ASSISTANT = "gemma4-assistant"
BLOCK_DRAFTER = "dflash"  # DSpark too


@dataclass(frozen=True)
class Architecture:
    family: Family
    interleaved_rope: bool = False  # the rows of q and k put each rotated pair side by side


ARCHITECTURES = {  # by general.architecture
    "llama": Architecture(FAMILIES["llama"], interleaved_rope=True),  # Mistral is stored as this too
    "mistral3": Architecture(FAMILIES["llama"], interleaved_rope=True),
    "phi3": Architecture(FAMILIES["phi3"]),
    "qwen2": Architecture(FAMILIES["qwen2"]),
    "qwen2vl": Architecture(FAMILIES["qwen2_vl"]),
    "qwen3": Architecture(FAMILIES["qwen3"]),
    "qwen3moe": Architecture(FAMILIES["qwen3_moe"]),
    "qwen3vl": Architecture(FAMILIES["qwen3_vl"]),
    "qwen3vlmoe": Architecture(FAMILIES["qwen3_vl_moe"]),
    "qwen35": Architecture(FAMILIES["qwen3_5"]),
    "qwen35moe": Architecture(FAMILIES["qwen3_5_moe"]),
    "granite": Architecture(FAMILIES["granite"], interleaved_rope=True),
    "granitemoe": Architecture(FAMILIES["granitemoe"], interleaved_rope=True),
    "gpt-oss": Architecture(FAMILIES["gpt_oss"]),
    "smollm3": Architecture(FAMILIES["smollm3"], interleaved_rope=True),
    "gemma3": Architecture(FAMILIES["gemma3"]),
    "gemma4": Architecture(FAMILIES["gemma4"]),  # the unified model too
    ASSISTANT: Architecture(FAMILIES["gemma4"]),
    BLOCK_DRAFTER: Architecture(FAMILIES["qwen3"]),
}


def architecture_of(metadata: Config, label: str) -> Architecture:
    """Names what the file is instead, if it is no model that can chat."""
    name = metadata.get("general.architecture")
    kind = metadata.get("general.type")
    if kind == "adapter" or "adapter.type" in metadata:
        raise DraftlightError(f"{label} is a LoRA adapter. Merge it into its base model, and give that file.")
    if kind in ("mmproj", "projector", "clip-vision") or name == "clip":
        raise DraftlightError(f"{label} is a vision projector. Give the language model that came with it.")
    if kind == "imatrix":
        raise DraftlightError(f"{label} is an importance matrix, which is used in quantising a model.")
    if not isinstance(name, str):
        raise DraftlightError(f"{label} names no architecture, so it is not a language model.")
    looks_ahead = metadata.get(f"{name}.attention.causal") is False and name != BLOCK_DRAFTER
    if looks_ahead or metadata.get(f"{name}.pooling_type") or any(word in name for word in ENCODERS):
        raise DraftlightError(f"{label} is an embedding model, which writes no text. Choose a chat model.")
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise DraftlightError(f"{label} has the architecture {name!r:.80}; Draftlight runs {known}.")
    if metadata.get(f"{name}.expert_count") and not ARCHITECTURES[name].family.experts:
        raise DraftlightError(
            f"{label} is a mixture of experts, which is not supported in the {name} architecture."
        )
    if "prism.hadamard.version" in metadata:  # its tensors have the usual names and shapes
        raise DraftlightError(f"{label} has weights under a Hadamard rotation, which is not supported.")
    return ARCHITECTURES[name]
