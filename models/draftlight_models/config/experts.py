"""This reads a layer's mixture of experts from config.json."""

from draftlight_models.errors import DraftlightError

from .families import Family
from .layers import CLAMP, SWISH_SLOPE, ExpertsSpec, FeedForwardSpec, MlpSpec
from .values import Config, count, flag, positive, wrong_value

MOST_EXPERTS = 1024
MOST_ACTIVE = 16


def read_feed_forward(config: Config, family: Family, layer: int, widening: int = 1) -> FeedForwardSpec:
    if not _has_experts(config, family, layer):
        return MlpSpec(widening * count(config, "intermediate_size"))
    if not flag(config, "norm_topk_prob", True):
        raise DraftlightError("A mixture of experts without norm_topk_prob is not supported.")
    if family.experts == "gpt-oss":
        for name, usual in (("swiglu_limit", CLAMP), ("swiglu_alpha", SWISH_SLOPE)):
            if positive(config, name, usual) != usual:
                raise wrong_value(name, str(usual), config[name])
    shared = 0
    if family.experts in ("qwen3.5", "gemma"):
        shared = widening * count(
            config, "intermediate_size" if family.gemma else "shared_expert_intermediate_size"
        )
    return experts_spec(
        family,
        count(config, "num_experts" if config.get("num_local_experts") is None else "num_local_experts"),
        count(config, "top_k_experts" if family.gemma else "num_experts_per_tok"),
        count(
            config,
            "intermediate_size" if family.experts in ("granite", "gpt-oss") else "moe_intermediate_size",
        ),
        shared,
    )


def experts_spec(family: Family, number: int, active: int, width: int, shared_width: int) -> ExpertsSpec:
    if number > MOST_EXPERTS or active > min(number, MOST_ACTIVE):
        raise DraftlightError(
            f"A mixture that uses {active} of {number} experts is not supported. "
            f"The limits are {MOST_ACTIVE} for a token, and {MOST_EXPERTS} in a layer."
        )
    return ExpertsSpec(
        number,
        active,
        width,
        MlpSpec(shared_width) if shared_width else None,
        normed_apart=family.experts == "gemma",
        clamped=family.experts == "gpt-oss",
    )


def _has_experts(config: Config, family: Family, layer: int) -> bool:
    if family.experts == "gemma":
        return flag(config, "enable_moe_block")
    if family.experts != "qwen3":
        return bool(family.experts)
    if not isinstance(dense := config.get("mlp_only_layers") or [], list):
        raise wrong_value("mlp_only_layers", "a list of layers", dense)
    return layer not in dense and (layer + 1) % count(config, "decoder_sparse_step", 1) == 0
