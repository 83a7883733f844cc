"""This reads the RoPE settings of a GGUF header, as llama.cpp applies them."""

import math
import struct

from draftlight_models.config.rope_scaling import (
    FactorScaling,
    LongScaling,
    RopeScaling,
    RopeSpec,
    YarnScaling,
)
from draftlight_models.config.values import count, flag, positive, wrong_value
from draftlight_models.errors import DraftlightError

from .header import Header, TensorInfo
from .names import LONG_ROPE_FACTORS, ROPE_FACTORS

STILL = 1e30  # Gemma 4's files divide a frequency by this, where its wave is not to turn at all


def read_rope(header: Header, head_dim: int, is_windowed: bool, may_be_partial: bool) -> RopeSpec:
    """Gemma's windowed layers have a base of their own, and are never scaled."""
    metadata = header.metadata
    name = metadata["general.architecture"]
    suffix = "_swa" if is_windowed else ""
    dims = count(metadata, f"{name}.rope.dimension_count{suffix}", head_dim)
    if dims != head_dim and not may_be_partial:
        raise DraftlightError("RoPE over only a part of each head is not supported in this family.")
    if dims % 2 or dims > head_dim:
        raise wrong_value(f"{name}.rope.dimension_count", f"an even number up to {head_dim}", dims)
    base = f"{name}.rope.freq_base{suffix}"
    if (theta := positive(metadata, base, 1e4)) <= 1:
        raise wrong_value(base, "more than 1", theta)
    return RopeSpec(dims, theta, None if is_windowed else _scaling(header, name, dims))


def _scaling(header: Header, name: str, dims: int) -> RopeScaling | None:
    """Follows llama.cpp, in which a factor with no kind is linear and a factor of 0 means none."""
    metadata = header.metadata
    rope = f"{name}.rope"
    kind = metadata.get(f"{rope}.scaling.type", "linear")
    if header.tensors.keys() >= set(LONG_ROPE_FACTORS):
        short, long = (tuple(_stored_factors(header.tensors[each], dims // 2)) for each in LONG_ROPE_FACTORS)
        original = count(metadata, f"{rope}.scaling.original_context_length")
        return LongScaling(short, long, original, positive(metadata, f"{rope}.scaling.attn_factor", 1))
    if kind not in ("none", "linear", "yarn"):
        raise DraftlightError(f"RoPE scaling of the kind {kind!r:.80} is not supported.")
    keys = [key for key in (f"{rope}.scaling.factor", f"{rope}.scale_linear") if metadata.get(key)]
    factor = positive(metadata, keys[0]) if keys and kind != "none" else 1.0
    stored = header.tensors.get(ROPE_FACTORS)
    if factor == 1 and not stored:
        return None
    if kind != "yarn" or factor == 1:
        divisors = _stored_factors(stored, dims // 2) if stored else [1.0] * (dims // 2)
        return FactorScaling(tuple(each * factor for each in divisors))
    if stored or factor < 1:
        raise DraftlightError("YaRN is not supported with a factor below 1, or with stored RoPE factors.")
    context = count(metadata, f"{name}.context_length")
    growth = 0.1 * math.log(factor)
    damping = f"{rope}.scaling.yarn_log_multiplier"
    length = (1 + growth) / (1 + growth * (positive(metadata, damping) if metadata.get(damping) else 0))
    return YarnScaling(
        factor=factor,
        original_context=count(metadata, f"{rope}.scaling.original_context_length", context),
        attention_factor=length * positive(metadata, f"{rope}.scaling.attn_factor", 1),
        beta_fast=positive(metadata, f"{rope}.scaling.yarn_beta_fast", 32),
        beta_slow=positive(metadata, f"{rope}.scaling.yarn_beta_slow", 1),
        truncate=flag(metadata, f"{rope}.scaling.yarn_truncate", name != "gpt-oss"),
    )


def _stored_factors(tensor: TensorInfo, waves: int) -> list[float]:
    if (tensor.type, tensor.shape) != ("F32", (waves,)):
        raise DraftlightError(f"{ROPE_FACTORS} should hold {waves} numbers in float32.")
    factors = struct.unpack(f"<{waves}f", tensor.part.read(tensor.offset, tensor.size))
    return [math.inf if each >= STILL else positive({ROPE_FACTORS: each}, ROPE_FACTORS) for each in factors]
