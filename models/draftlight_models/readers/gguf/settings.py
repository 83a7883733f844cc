"""This reads a GGUF header into the same checked description of a model that config.json gives."""

import math
import struct
from collections import Counter
from dataclasses import replace
from functools import cache

from draftlight_models.config.layers import AttentionSpec, LayerSpec
from draftlight_models.config.rope_scaling import FactorScaling, RopeScaling, RopeSpec, YarnScaling
from draftlight_models.config.spec import ModelSpec, stretched_context
from draftlight_models.config.storage import FLOAT_TYPES, Matrices, Storage
from draftlight_models.config.values import Config, count, flag, positive, wrong_value
from draftlight_models.errors import DraftlightError

from .header import Header, TensorInfo, unsupported_type
from .names import ARCHITECTURES, EMBEDDING, HEAD, ROPE_FACTORS, Architecture, tensor_roles

SAMPLING_KEYS = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}
ENCODERS = ("bert", "embed", "t5encoder")  # parts of the names of architectures that write no text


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
    is_pooled = metadata.get(f"{name}.pooling_type") or metadata.get(f"{name}.attention.causal") is False
    if is_pooled or any(word in name for word in ENCODERS):
        raise DraftlightError(f"{label} is an embedding model, which writes no text. Choose a chat model.")
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise DraftlightError(f"{label} has the architecture {name!r:.80}; Draftlight runs {known}.")
    if metadata.get(f"{name}.expert_count"):
        raise DraftlightError(f"{label} is a mixture of experts, which is not supported.")
    return ARCHITECTURES[name]


def spec_of(header: Header, architecture: Architecture, label: str) -> ModelSpec:
    try:
        spec = _sizes(header, architecture)
        _check_tensors(header, spec)
    except DraftlightError as error:
        raise DraftlightError(f"{error} ({label})") from None
    for name, tensor in header.tensors.items():
        if not _can_widen(tensor.type):
            raise unsupported_type(tensor.part, name, tensor.type)
    return replace(spec, storage=_storage(header))


def sampling_of(metadata: Config) -> dict[str, float]:
    """Rounds away the noise of float32, which turns 0.6 into 0.6000000238."""
    given = {field: metadata[key] for key, field in SAMPLING_KEYS.items() if key in metadata}
    return {field: round(value, 6) if isinstance(value, float) else value for field, value in given.items()}


def _sizes(header: Header, architecture: Architecture) -> ModelSpec:
    metadata = header.metadata
    name = metadata["general.architecture"]
    hidden = count(metadata, f"{name}.embedding_length")
    heads = count(metadata, f"{name}.attention.head_count")
    kv_heads = count(metadata, f"{name}.attention.head_count_kv", heads)
    head_dim = count(metadata, f"{name}.attention.key_length", hidden // heads)
    if heads % kv_heads or head_dim % 2:
        raise DraftlightError(f"{heads} heads of size {head_dim} cannot share {kv_heads} key heads.")
    if count(metadata, f"{name}.rope.dimension_count", head_dim) != head_dim:
        raise DraftlightError("RoPE over only a part of each head is not supported.")
    layers = count(metadata, f"{name}.block_count")
    if EMBEDDING not in header.tensors or layers > len(header.tensors):
        raise DraftlightError("The file lacks the model's weights.")
    theta = positive(metadata, f"{name}.rope.freq_base", 1e4)
    if theta <= 1:
        raise wrong_value(f"{name}.rope.freq_base", "more than 1", theta)

    context = count(metadata, f"{name}.context_length")
    scaling = _rope_scaling(header, f"{name}.rope", context, head_dim)
    family = architecture.family
    rope = RopeSpec(head_dim, theta, scaling)
    mixer = AttentionSpec(
        heads, kv_heads, head_dim, rope, qkv_bias=family.qkv_bias, head_norms=family.head_norms
    )
    layer_specs = (LayerSpec(mixer, count(metadata, f"{name}.feed_forward_length")),) * layers
    return ModelSpec(
        vocab_rows=header.tensors[EMBEDDING].shape[0],
        hidden=hidden,
        layers=layer_specs,
        max_context=stretched_context(layer_specs, context),
        norm_epsilon=positive(metadata, f"{name}.attention.layer_norm_rms_epsilon"),
        tied_head=HEAD not in header.tensors,
    )


def _rope_scaling(header: Header, rope: str, context: int, head_dim: int) -> RopeScaling | None:
    """Follows llama.cpp, in which a factor with no kind is linear and a factor of 0 means none."""
    metadata = header.metadata
    kind = metadata.get(f"{rope}.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise DraftlightError(f"RoPE scaling of the kind {kind!r:.80} is not supported.")
    keys = [key for key in (f"{rope}.scaling.factor", f"{rope}.scale_linear") if metadata.get(key)]
    factor = positive(metadata, keys[0]) if keys and kind != "none" else 1.0
    stored = header.tensors.get(ROPE_FACTORS)
    if factor == 1 and not stored:
        return None
    if kind != "yarn" or factor == 1:
        divisors = _stored_factors(stored, head_dim // 2) if stored else [1.0] * (head_dim // 2)
        return FactorScaling(tuple(each * factor for each in divisors))
    if stored or factor < 1:
        raise DraftlightError("YaRN is not supported with a factor below 1, or with stored RoPE factors.")
    return YarnScaling(
        factor=factor,
        original_context=count(metadata, f"{rope}.scaling.original_context_length", context),
        attention_factor=(1 + 0.1 * math.log(factor)) * positive(metadata, f"{rope}.scaling.attn_factor", 1),
        beta_fast=positive(metadata, f"{rope}.scaling.yarn_beta_fast", 32),
        beta_slow=positive(metadata, f"{rope}.scaling.yarn_beta_slow", 1),
        truncate=flag(metadata, f"{rope}.scaling.yarn_truncate", True),
    )


def _stored_factors(tensor: TensorInfo, waves: int) -> list[float]:
    if (tensor.type, tensor.shape) != ("F32", (waves,)):
        raise DraftlightError(f"{ROPE_FACTORS} should hold {waves} numbers in float32.")
    factors = struct.unpack(f"<{waves}f", tensor.part.read(tensor.offset, tensor.size))
    return [positive({ROPE_FACTORS: each}, ROPE_FACTORS) for each in factors]


def _check_tensors(header: Header, spec: ModelSpec) -> None:
    """A tensor with no role is refused too: without it, the model would run and be wrong."""
    roles = tensor_roles(spec)
    if unknown := header.tensors.keys() - roles.keys() - {ROPE_FACTORS}:
        raise DraftlightError(f"Models with a tensor {min(unknown)!r:.80} are not supported.")
    for name, role in roles.items():
        if name not in header.tensors:
            raise DraftlightError(f"The tensor {name} is missing.")
        if (shape := header.tensors[name].shape) != role.shape:
            raise DraftlightError(f"{name} has the shape {shape}, but the settings imply {role.shape}.")


@cache
def _can_widen(kind: str) -> bool:
    import gguf
    import numpy as np

    number = gguf.GGMLQuantizationType[kind]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[number][1]), np.uint8), number)
    except NotImplementedError:
        return False
    return True


def _storage(header: Header) -> Storage | None:
    """A file of floats has none, and loads as safetensors do."""
    kinds = Counter(
        Matrices(tensor.type, tensor.shape[0], tensor.shape[1], name in (EMBEDDING, HEAD))
        for name, tensor in header.tensors.items()
        if len(tensor.shape) == 2
    )
    if all(each.type in FLOAT_TYPES for each in kinds):
        return None
    matrices = tuple(each._replace(number=number) for each, number in kinds.items())
    return Storage(type_label(header), matrices)


def type_label(header: Header) -> str:
    """Gives the name that the file gives to its mixture of types, or else its most common type."""
    import gguf

    sizes: Counter[str] = Counter()
    for tensor in header.tensors.values():
        sizes[tensor.type] += tensor.size
    try:
        label = gguf.LlamaFileType(header.metadata.get("general.file_type", -1)).name.partition("_")[2]
    except ValueError:
        label = ""
    is_plausible = label and (label in FLOAT_TYPES) == (sizes.keys() <= FLOAT_TYPES)
    return label if is_plausible else max(sizes, key=sizes.__getitem__)
