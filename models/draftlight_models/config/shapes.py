"""These are the sizes of well-known targets and their drafters, for estimates and for timing."""

from dataclasses import replace

from .drafters import DrafterSpec, attention_of, drafter_spec_from, extended, mtp_spec
from .layer_settings import FULL, SLIDING
from .layers import LayerSpec, MlpSpec
from .spec import ModelSpec, spec_from

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)

# Random weights can have these types.
FILE_TYPES = ["Q8_0", "Q6_K", "Q5_K_M", "Q5_1", "Q5_0", "Q4_K_M", "Q4_1", "Q4_0", "Q3_K_M", "Q2_K"]
FILE_TYPES += ["IQ4_XS", "IQ4_NL", "IQ3_S", "IQ3_XXS", "MXFP4"]
CLUSTERS = {"num_clusters": 2048, "num_top_clusters": 32}


def shape(model_type: str, *sizes: int, tied: bool = False, **settings: object) -> ModelSpec:
    """Gives the spec of a config.json that has these `SIZES` and settings."""
    config = dict(zip(SIZES, sizes, strict=True)) | {"model_type": model_type, "tie_word_embeddings": tied}
    return replace(spec_from(config | settings), zero_centred_norms=False)  # random gains are 1 as they are


SMOLLM2_DRAFT = shape("llama", 49152, 576, 1536, 30, 9, 3, 64, 8192, tied=True)  # 135M
QWEN3_DRAFT = shape("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, 40960, tied=True)  # 0.6B
QWEN35_DRAFT = shape(  # 0.8B
    "qwen3_5", 248320, 1024, 3584, 24, 8, 2, 256, 262144, tied=True, linear_num_value_heads=16
)
GEMMA_DRAFT = shape("gemma3", 262144, 640, 2048, 18, 4, 1, 256, 32768, tied=True, sliding_window=512)  # 270M
GEMMA4_E2B = {
    "layer_types": ([SLIDING] * 4 + [FULL]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30,
}
GEMMA4_31B = {
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 4,
    "final_logit_softcapping": 30,
}
QWEN3_EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
SHAPES = {
    "tiny": (
        shape("llama", 1024, 256, 512, 4, 4, 2, 64, 4096),
        shape("llama", 1024, 64, 128, 2, 2, 1, 32, 4096),
    ),
    "smollm2-1.7b": (shape("llama", 49152, 2048, 8192, 24, 32, 32, 64, 8192, tied=True), SMOLLM2_DRAFT),
    "smollm3-3b": (shape("smollm3", 128256, 2048, 11008, 36, 16, 4, 128, 65536, tied=True), SMOLLM2_DRAFT),
    "llama-2-7b": (
        shape("llama", 32000, 4096, 11008, 32, 32, 32, 128, 4096),
        shape("llama", 32000, 2048, 5632, 22, 32, 4, 64, 2048),  # TinyLlama-1.1B
    ),
    "qwen3-4b": (shape("qwen3", 151936, 2560, 9728, 36, 32, 8, 128, 40960, tied=True), QWEN3_DRAFT),
    "qwen3-8b": (shape("qwen3", 151936, 4096, 12288, 36, 32, 8, 128, 40960), QWEN3_DRAFT),
    "qwen3-30b-a3b": (
        shape("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 128, 40960, tied=False, **QWEN3_EXPERTS),
        QWEN3_DRAFT,
    ),
    "qwen3.5-2b": (
        shape("qwen3_5", 248320, 2048, 6144, 24, 8, 2, 256, 262144, tied=True, linear_num_value_heads=16),
        QWEN35_DRAFT,
    ),
    "qwen3.5-9b": (shape("qwen3_5", 248320, 4096, 12288, 32, 16, 4, 256, 262144), QWEN35_DRAFT),
    "gpt-oss-20b": (
        shape(
            "gpt_oss", 201088, 2880, 2880, 24, 64, 8, 64, 131072, num_local_experts=32, num_experts_per_tok=4
        ),
        SMOLLM2_DRAFT,
    ),
    "gemma-3-4b": (
        shape("gemma3", 262208, 2560, 10240, 34, 8, 4, 256, 131072, tied=True, sliding_window=1024),
        GEMMA_DRAFT,
    ),
    "gemma-4-e2b": (
        shape("gemma4", 262144, 1536, 6144, 35, 8, 1, 256, 131072, tied=True, **GEMMA4_E2B),
        GEMMA_DRAFT,
    ),
    "gemma-4-31b": (
        shape("gemma4", 262144, 5376, 21504, 60, 32, 16, 256, 262144, tied=True, **GEMMA4_31B),
        GEMMA_DRAFT,
    ),
}


def block_shape(
    target: ModelSpec, layers: int = 5, taps: int = 5, heads: int = 32, markov_rank: int = 0
) -> DrafterSpec:
    """The released block drafters have their target's widths, and 8 key heads of 128 channels."""
    config = {
        "architectures": ["Qwen3DSparkModel" if markov_rank else "DFlashDraftModel"],
        "vocab_size": target.vocab_rows,
        "hidden_size": target.hidden,
        "intermediate_size": 3 * target.hidden if target.experts else target.layers[0].feed_forward.width,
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
    layers = tuple(
        LayerSpec(replace(mixer, heads=heads, kv_source=0), MlpSpec(intermediate)) for mixer in mixers
    )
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
