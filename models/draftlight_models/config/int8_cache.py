"""These are the models whose keys and values are known to bear rounding to int8.

How much that changes a model's output depends on its weights, and differs thirtyfold between those that were
tried. So a model is listed only once `tests.measure.cache_quality` has found a KL of 0.002 or less for it.
"""

from .spec import ModelSpec

# The rows of the vocabulary, the hidden size and the layers, which a model's fine-tunes and files share.
MEASURED = {
    (49152, 576, 30),  # SmolLM2-135M
    (49152, 960, 32),  # SmolLM2-360M
    (49152, 2048, 24),  # SmolLM2-1.7B
}


def suits_int8_cache(spec: ModelSpec) -> bool:
    return (spec.vocab_rows, spec.hidden, len(spec.layers)) in MEASURED
