"""This reads the RoPE settings of config.json, in their older and newer spellings."""

import math
from dataclasses import dataclass

from draftlight_models.errors import DraftlightError

from .values import Config, count, flag, positive, section, wrong_value

LARGEST_HEAD = 4096


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_context: int
    attention_factor: float  # multiplies both queries and keys
    beta_fast: float  # a wave with more turns than this in the original context stays as it is
    beta_slow: float  # one with fewer is stretched by the whole factor
    truncate: bool  # whether the ramp between the two starts and ends at whole dimensions


@dataclass(frozen=True)
class FactorScaling:
    """The linear and proportional kinds work out to this, and so does `llama3` in a GGUF file."""

    factors: tuple[float, ...]  # each frequency is divided by its own


@dataclass(frozen=True)
class LongScaling:
    """LongRoPE has factors for a context up to the original one, and others for a longer one."""

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_context: int
    attention_factor: float


RopeScaling = Llama3Scaling | YarnScaling | FactorScaling | LongScaling


@dataclass(frozen=True)
class RopeSpec:
    dims: int  # how many of a head's first channels are rotated
    theta: float = 10000.0
    scaling: RopeScaling | None = None


def read_rope(config: Config, head_dim: int, may_be_partial: bool = False) -> RopeSpec:
    newer = section(config, "rope_parameters")
    # The older spelling wins, since that is the one that model cards tell users to add.
    rope = section(config, "rope_scaling") or newer
    if nested := [name for name, value in rope.items() if isinstance(value, dict)]:
        raise DraftlightError(f"RoPE settings for each kind of layer ({nested[0]}) are not supported.")
    theta = positive(rope, "rope_theta", positive(newer, "rope_theta", positive(config, "rope_theta", 1e4)))
    if theta <= 1:
        raise wrong_value("rope_theta", "more than 1", theta)
    if head_dim > LARGEST_HEAD:
        raise wrong_value("head_dim", f"at most {LARGEST_HEAD}", head_dim)

    kind = rope.get("rope_type") or rope.get("type") or "default"
    share = positive(config | newer | rope, "partial_rotary_factor", 1)
    dims = int(head_dim * share)
    if kind == "proportional":  # the slower waves stand still
        factor = _stretch(rope, 1)
        factors = tuple(factor if wave < dims // 2 else math.inf for wave in range(head_dim // 2))
        return RopeSpec(head_dim, theta, FactorScaling(factors))
    if share != 1 and not may_be_partial:
        raise DraftlightError("Models of this family with a partial_rotary_factor are not supported.")
    if dims % 2 or not 0 < dims <= head_dim:
        raise wrong_value("partial_rotary_factor", "a share that leaves an even number of channels", share)
    return RopeSpec(dims, theta, _scaling(config, rope, kind, dims))


def _scaling(config: Config, rope: Config, kind: object, dims: int) -> RopeScaling | None:
    if kind in ("default", "mrope"):  # in text, all three axes have the same position
        return None
    if kind == "linear":
        return FactorScaling((_stretch(rope),) * (dims // 2))
    context = count(config, "max_position_embeddings")
    name = "original_max_position_embeddings"
    original_context = count(config, name, count(rope, name, context))
    if kind == "llama3":
        return _llama3(rope, original_context)
    if kind in ("longrope", "su") or (kind == "yarn" and "long_factor" in rope):
        return _longrope(rope, original_context, context, dims // 2)
    if kind == "yarn":
        return _yarn(rope, original_context, context)
    raise DraftlightError(
        f"RoPE scaling of the kind {kind!r} is not supported; linear, llama3, yarn and longrope are."
    )


def _longrope(rope: Config, original_context: int, context: int, waves: int) -> LongScaling:
    def factors(name: str) -> tuple[float, ...]:
        if not isinstance(listed := rope.get(name), list) or len(listed) != waves:
            raise wrong_value(name, f"a list of {waves} numbers", listed)
        return tuple(positive({name: each}, name) for each in listed)

    stretch = max(positive(rope, "factor", context / original_context), 1)
    usual = math.sqrt(1 + math.log(stretch, max(original_context, 2)))
    return LongScaling(
        factors("short_factor"),
        factors("long_factor"),
        original_context,
        positive(rope, "attention_factor", usual),
    )


def _llama3(rope: Config, original_context: int) -> Llama3Scaling:
    low = positive(rope, "low_freq_factor")
    high = positive(rope, "high_freq_factor")
    if high <= low:
        raise wrong_value("high_freq_factor", "more than low_freq_factor", high)
    return Llama3Scaling(_stretch(rope), low, high, original_context)


def _yarn(rope: Config, original_context: int, context: int) -> YarnScaling:
    """Other options, such as DeepSeek's attn_factor, have no effect in transformers, and have none here."""
    factor = _stretch(rope, context / original_context)
    growth = 0.1 * math.log(factor)
    attention_factor = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above = positive(rope, "mscale")
        below = positive(rope, "mscale_all_dim")
        attention_factor = (1 + growth * above) / (1 + growth * below)
    fast = positive(rope, "beta_fast", 32)
    slow = positive(rope, "beta_slow", 1)
    if fast < slow:
        raise wrong_value("beta_fast", "at least beta_slow", fast)
    attention_factor = positive(rope, "attention_factor", attention_factor)
    return YarnScaling(factor, original_context, attention_factor, fast, slow, flag(rope, "truncate", True))


def _stretch(rope: Config, default: float | None = None) -> float:
    if (factor := positive(rope, "factor", default)) < 1:
        raise wrong_value("The RoPE factor", "at least 1", factor)
    return factor
