"""Ollama has a converter of its own. This puts the headers that it writes into llama.cpp's terms."""

from draftlight_models.config.values import Config, count

from . import gemma_templates
from .header import Header, TensorInfo

# Ollama keeps these in the language model's file.
UNUSED_PARTS = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
GEMMA3_KEYS = {
    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
    "gemma3.rope.local.freq_base": "gemma3.rope.freq_base_swa",
    "gemma3.rope.scaling.beta_fast": "gemma3.rope.scaling.yarn_beta_fast",
    "gemma3.rope.scaling.beta_slow": "gemma3.rope.scaling.yarn_beta_slow",
}
GEMMA3_DEFAULTS = {"gemma3.attention.layer_norm_rms_epsilon": 1e-6, "gemma3.rope.freq_base": 1e6}
# The 4B and larger reach this context by linear scaling, which their files leave out.
GEMMA3_LONG_CONTEXT = 131072
GEMMA3_SCALING = {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}


def in_usual_terms(header: Header) -> Header:
    """Leaves a header of llama.cpp's as it is."""
    metadata = header.metadata
    tensors: dict[str, TensorInfo] = {
        f"{name}.bias" if name.endswith(".ssm_dt") else name: tensor
        for name, tensor in header.tensors.items()
        if not name.startswith(UNUSED_PARTS)
    }
    if is_ollamas_gemma3(header):
        metadata = _gemma3_settings(metadata)
    if metadata.get("tokenizer.ggml.pre") == "gemma4":  # its BPE is labelled as SentencePiece
        metadata = metadata | {"tokenizer.ggml.model": "gemma4"}
    return Header(metadata, tensors)


def is_ollamas_gemma3(header: Header) -> bool:
    metadata = header.metadata
    has_own_keys = bool(metadata.keys() & {*GEMMA3_KEYS, "gemma3.vision.block_count"})
    return metadata["general.architecture"] == "gemma3" and has_own_keys


def stand_in_template(header: Header) -> str | None:
    """Gives a template for a Gemma of Ollama's that has none. Another file with none is a base model's."""
    metadata = header.metadata
    if metadata.get("tokenizer.chat_template"):
        return None
    if metadata["general.architecture"] == "gemma4" and "gemma4.vision.block_count" in metadata:
        is_e_model = metadata.get("gemma4.embedding_length_per_layer_input")
        return gemma_templates.GEMMA4 + ("" if is_e_model else gemma_templates.EMPTY_THOUGHT)
    return gemma_templates.GEMMA3 if is_ollamas_gemma3(header) else None


def _gemma3_settings(metadata: Config) -> Config:
    renamed = {usual: metadata[own] for own, usual in GEMMA3_KEYS.items() if own in metadata}
    is_long = count(metadata, "gemma3.context_length") >= GEMMA3_LONG_CONTEXT
    return GEMMA3_DEFAULTS | (GEMMA3_SCALING if is_long else {}) | renamed | metadata
