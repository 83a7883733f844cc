"""These are the sizes of well-known targets and their drafts, for timing with random weights."""

from dataclasses import replace

from .layer_settings import FULL, SLIDING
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
    "qwen3.5-2b": (
        shape("qwen3_5", 248320, 2048, 6144, 24, 8, 2, 256, 262144, tied=True, linear_num_value_heads=16),
        QWEN35_DRAFT,
    ),
    "qwen3.5-9b": (shape("qwen3_5", 248320, 4096, 12288, 32, 16, 4, 256, 262144), QWEN35_DRAFT),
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
