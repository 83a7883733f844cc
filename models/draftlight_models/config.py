"""config.json and generation_config.json to a checked description of a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import DraftlightError
from .files import read_json

SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class ModelSpec:
    vocab_rows: int  # rows of the embedding, which may be padded beyond the tokenizer's vocabulary
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_context: int
    norm_epsilon: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: Llama3Scaling | None = None
    tied_head: bool = False


@dataclass(frozen=True)
class GenerationDefaults:
    end_tokens: frozenset[int]
    sampling: dict[str, float]  # those of SAMPLING_FIELDS that the model's makers set


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    config = read_json(path)
    try:
        _refuse_unsupported(config)
        return _spec_from(config)
    except DraftlightError as error:
        raise DraftlightError(f"{error} ({path})") from None


def read_generation_defaults(folder: Path) -> GenerationDefaults:
    generation = read_json(folder / "generation_config.json", optional=True)
    end_tokens: set[int] = set()
    for source in (read_json(folder / "config.json"), generation):
        listed = source.get("eos_token_id")
        end_tokens.update(t for t in (listed if isinstance(listed, list) else [listed]) if isinstance(t, int))
    sampling = {name: generation[name] for name in SAMPLING_FIELDS if generation.get(name) is not None}
    return GenerationDefaults(frozenset(end_tokens), sampling)


def _refuse_unsupported(config: dict[str, Any]) -> None:
    if (kind := config.get("model_type")) != "llama":
        raise DraftlightError(f"The architecture {kind!r} is not supported; Draftlight runs 'llama' models.")
    if (classes := config.get("architectures") or ["LlamaForCausalLM"]) != ["LlamaForCausalLM"]:
        raise DraftlightError(f"The architecture {classes!r} is not supported; it must be LlamaForCausalLM.")
    if config.get("quantization_config"):
        raise DraftlightError("Pre-quantised checkpoints are not supported; choose the original model.")
    if (activation := config.get("hidden_act", "silu")) != "silu":
        raise DraftlightError(f"The activation {activation!r} is not supported.")
    for feature in ("attention_bias", "mlp_bias", "rope_interleaved"):
        if config.get(feature):
            raise DraftlightError(f"Models with {feature} are not supported.")


def _spec_from(config: dict[str, Any]) -> ModelSpec:
    hidden, heads = _count(config, "hidden_size"), _count(config, "num_attention_heads")
    kv_heads = _count(config, "num_key_value_heads", heads)
    head_dim = _count(config, "head_dim", hidden // heads)
    if heads % kv_heads or head_dim % 2:
        raise DraftlightError(f"{heads} heads of size {head_dim} cannot share {kv_heads} key heads.")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(rope, dict):
        raise DraftlightError(f"The RoPE settings should be an object, not {rope!r}.")
    return ModelSpec(
        vocab_rows=_count(config, "vocab_size"),
        hidden=hidden,
        intermediate=_count(config, "intermediate_size"),
        layers=_count(config, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_context=_count(config, "max_position_embeddings", 2048),
        norm_epsilon=_positive(config, "rms_norm_eps", 1e-6),
        rope_theta=_positive(rope, "rope_theta", _positive(config, "rope_theta", 10000.0)),
        rope_scaling=_rope_scaling(rope),
        tied_head=bool(config.get("tie_word_embeddings")),
    )


def _rope_scaling(rope: dict[str, Any]) -> Llama3Scaling | None:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return None
    if kind != "llama3":
        raise DraftlightError(f"RoPE scaling of the kind {kind!r} is not supported.")
    return Llama3Scaling(
        _positive(rope, "factor"),
        _positive(rope, "low_freq_factor"),
        _positive(rope, "high_freq_factor"),
        _count(rope, "original_max_position_embeddings"),
    )


def _positive(config: dict[str, Any], name: str, default: float | None = None) -> float:
    value = default if config.get(name) is None else config[name]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < float("inf"):
        raise DraftlightError(f"{name} should be a positive number, not {value!r}.")
    return value


def _count(config: dict[str, Any], name: str, default: int | None = None) -> int:
    value = _positive(config, name, default)
    if value != int(value):
        raise DraftlightError(f"{name} should be a whole number, not {value!r}.")
    return int(value)
