"""This reads a GGUF header into the same checked description of a model that config.json gives."""

from dataclasses import replace

from draftlight_models.config.families import Family
from draftlight_models.config.spec import ModelSpec, as_gemma, stretched_context
from draftlight_models.config.values import Config, count, positive
from draftlight_models.errors import DraftlightError

from .header import Header
from .layers import read_layers
from .names import EMBEDDING_IN_FILE, HEAD_IN_FILE, has_prediction_head

SAMPLING_KEYS = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}


def spec_of(header: Header, family: Family) -> ModelSpec:
    """Where a checkpoint stores a norm's gain less one, the converter has added the one already."""
    metadata = header.metadata
    name = metadata["general.architecture"]
    blocks = count(metadata, f"{name}.block_count")
    mtp_layers = count(metadata, f"{name}.nextn_predict_layers", 0, least=0)
    if "blk.0.attn_norm.weight" not in header.tensors and mtp_layers:
        raise DraftlightError("The file holds only a prediction head. Give the model that came with it.")
    if EMBEDDING_IN_FILE not in header.tensors or not mtp_layers < blocks <= len(header.tensors):
        raise DraftlightError("The file lacks the model's weights.")
    layers = read_layers(header, family, blocks, blocks - mtp_layers)
    spec = ModelSpec(
        vocab_rows=header.tensors[EMBEDDING_IN_FILE].shape[0],
        hidden=count(metadata, f"{name}.embedding_length"),
        layers=layers,
        max_context=stretched_context(layers, count(metadata, f"{name}.context_length")),
        norm_epsilon=positive(metadata, f"{name}.attention.layer_norm_rms_epsilon"),
        tied_head=HEAD_IN_FILE not in header.tensors,
        mtp_layers=mtp_layers,
    )
    if family.gemma:
        width = count(metadata, f"{name}.embedding_length_per_layer_input", 0, least=0)
        cap = f"{name}.final_logit_softcapping"
        spec = as_gemma(spec, family, width, positive(metadata, cap) if metadata.get(cap) else None)
    # A file may count a head that was stripped from it, and the model runs as well without.
    return spec if has_prediction_head(header, spec, family) else replace(spec, mtp_layers=0)


def sampling_of(metadata: Config) -> dict[str, float]:
    """Rounds away the noise of float32, which turns 0.6 into 0.6000000238."""
    given = {field: metadata[key] for key, field in SAMPLING_KEYS.items() if key in metadata}
    return {field: round(value, 6) if isinstance(value, float) else value for field, value in given.items()}
