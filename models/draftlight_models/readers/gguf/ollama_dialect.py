"""Ollama has a converter of its own. This puts the headers that it writes into llama.cpp's terms."""

from draftlight_models.config.values import Config, count

from .. import templates
from .header import Header, TensorInfo
from .pre_tokenizers import lacks_pre_tokenizer, pre_tokenizer_for

# Ollama keeps these in the language model's file.
UNUSED_PARTS = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")  # the last, if it is no whole head
GEMMA3_KEYS = {
    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
    "gemma3.rope.local.freq_base": "gemma3.rope.freq_base_swa",
    "gemma3.rope.scaling.beta_fast": "gemma3.rope.scaling.yarn_beta_fast",
    "gemma3.rope.scaling.beta_slow": "gemma3.rope.scaling.yarn_beta_slow",
}
# Only Ollama's converter writes these keys.
GEMMA3_SIGNS = {
    *GEMMA3_KEYS,
    "gemma3.vision.block_count",
    "gemma3.mm.tokens_per_image",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
}
GEMMA4_SIGNS = {"gemma4.vision.block_count", "tokenizer.ggml.pre"}
GEMMA3_1B_LAYERS = 26
GEMMA3_DEFAULTS = {"gemma3.attention.layer_norm_rms_epsilon": 1e-6, "gemma3.rope.freq_base": 1e6}
# The 4B and larger reach this context by linear scaling, which their files leave out.
GEMMA3_LONG_CONTEXT = 131072
GEMMA3_SCALING = {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}


def in_usual_terms(header: Header) -> Header:
    """Leaves a header of llama.cpp's as it is, unless it is too old to name its pre-tokenizer."""
    metadata = header.metadata
    tensors: dict[str, TensorInfo] = {
        f"{name}.bias" if name.endswith(".ssm_dt") else name: tensor
        for name, tensor in header.tensors.items()
        if not name.startswith(UNUSED_PARTS)
    }
    if metadata["general.architecture"] == "gemma3":
        metadata = _gemma3_settings(header)
    if metadata.get("tokenizer.ggml.pre") == "gemma4":  # its BPE is labelled as SentencePiece
        metadata = metadata | {"tokenizer.ggml.model": "gemma4"}
    if lacks_pre_tokenizer(metadata):
        metadata = metadata | {"tokenizer.ggml.pre": pre_tokenizer_for(metadata)}
    return Header(metadata, tensors)


def is_ollamas_gemma3(header: Header) -> bool:
    metadata = header.metadata
    return metadata["general.architecture"] == "gemma3" and bool(metadata.keys() & GEMMA3_SIGNS)


def stand_in_template(header: Header, in_library: bool) -> str | None:
    """Ollama has Gemma's chat formats in its code. Another file with no template is a base model's."""
    metadata = header.metadata
    if metadata.get("tokenizer.chat_template"):
        return None
    architecture = metadata["general.architecture"]
    # Ollama's migration drops the vision keys, and keeps the one that llama.cpp's converter does not write.
    if architecture == "gemma4" and (in_library or metadata.keys() & GEMMA4_SIGNS):
        is_e_model = metadata.get("gemma4.embedding_length_per_layer_input")
        return templates.GEMMA4_E if is_e_model else templates.GEMMA4
    return (
        templates.GEMMA3 if architecture == "gemma3" and (in_library or is_ollamas_gemma3(header)) else None
    )


def _gemma3_settings(header: Header) -> Config:
    metadata = {"tokenizer.ggml.add_space_prefix": False} | header.metadata
    context = count(metadata, "gemma3.context_length")
    # Google's Gemma 3 has no cap, yet Ollama's files state one, also after its migration has renamed their
    # keys. A model that only borrows the architecture, and has no real window, keeps its own.
    is_windowed = 0 < count(metadata, "gemma3.attention.sliding_window", 0, least=0) < context
    if is_windowed and (is_ollamas_gemma3(header) or metadata.get("gemma3.block_count") == GEMMA3_1B_LAYERS):
        metadata.pop("gemma3.final_logit_softcapping", None)
    if not is_ollamas_gemma3(header):
        return metadata
    renamed = {usual: metadata[own] for own, usual in GEMMA3_KEYS.items() if own in metadata}
    return GEMMA3_DEFAULTS | (GEMMA3_SCALING if context >= GEMMA3_LONG_CONTEXT else {}) | renamed | metadata
