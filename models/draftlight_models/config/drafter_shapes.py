"""These give a released drafter's spec from its target's and a few sizes, for estimates and for timing."""

from dataclasses import replace

from .drafters import DrafterSpec, attention_of, drafter_spec_from, extended, mtp_spec
from .layers import LayerSpec
from .shapes import SHAPES
from .spec import ModelSpec

CLUSTERS = {"num_clusters": 2048, "num_top_clusters": 32}


def block_shape(
    target: ModelSpec, layers: int = 5, taps: int = 5, heads: int = 32, markov_rank: int = 0
) -> DrafterSpec:
    """The released block drafters have their target's widths, and 8 key heads of 128 channels."""
    config = {
        "architectures": ["Qwen3DSparkModel" if markov_rank else "DFlashDraftModel"],
        "vocab_size": target.vocab_rows,
        "hidden_size": target.hidden,
        "intermediate_size": target.layers[0].intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": min(8, heads),
        "block_size": 7 if markov_rank else 16,
        "mask_token_id": 0,
        "markov_rank": markov_rank,
        "target_layer_ids": [at * len(target.layers) // taps for at in range(taps)],
    }
    return drafter_spec_from(config)


def assistant_shape(
    target: ModelSpec, hidden: int, intermediate: int, heads: int, clustered: bool = False
) -> DrafterSpec:
    """Each has three layers like its target's first, which slides, and one like its last, which is global."""
    mixers = [attention_of(layer) for layer in (*[target.layers[0]] * 3, target.layers[-1])]
    layers = tuple(LayerSpec(replace(mixer, heads=heads, kv_source=0), intermediate) for mixer in mixers)
    own = replace(target, hidden=hidden, layers=layers, per_layer_width=0, logit_cap=None, tied_head=True)
    return extended(own, kind="assistant", target_hidden=target.hidden, **CLUSTERS if clustered else {})


def drafter_shapes(name: str) -> list[DrafterSpec]:
    """Lists the trained drafters that exist for one of `SHAPES`. The tiny one gets every kind."""
    target = SHAPES[name][0]
    if name == "tiny":
        blocks = [block_shape(target, 2, 2, heads=2, markov_rank=rank) for rank in (0, 64)]
        return [mtp_spec(target), assistant_shape(target, 64, 128, 2), *blocks]
    if name in ("qwen3-4b", "qwen3-8b"):
        return [block_shape(target), block_shape(target, markov_rank=256)]
    if name == "qwen3.5-2b":
        return [mtp_spec(target)]
    if name == "qwen3.5-9b":
        return [mtp_spec(target), block_shape(target, layers=6, taps=8)]
    if name == "gemma-4-e2b":
        return [assistant_shape(target, 256, 2048, 4, clustered=True)]
    return [assistant_shape(target, 1024, 8192, 32)] if name == "gemma-4-31b" else []
