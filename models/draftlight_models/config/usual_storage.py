"""This estimates how a GGUF file stores a model from the name of its type alone, before any download."""

import re
from collections import Counter
from dataclasses import replace

from .spec import ModelSpec
from .storage import Matrices, Storage
from .tensors import EMBEDDING, MatrixShape, layer_stacks, vocabulary_tables

K_BLOCK = 256
# llama.cpp stores a matrix in these types if its rows are not whole blocks of 256.
FOR_OTHER_WIDTHS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


def stored_as(spec: ModelSpec, label: str | None) -> ModelSpec:
    """Follows llama.cpp's usual mixtures. A label of floats, or none, gives a model that is not quantised."""
    if not label or not (found := re.search(r"[IT]?Q\d_(K|\w+)|[MN][XV]FP4", label)):
        return replace(spec, storage=None)
    main = found[0]
    head = "Q8_0" if main == "Q8_0" else "Q6_K"
    sensitive = "Q6_K" if main in FOR_OTHER_WIDTHS and not label.endswith("_S") else main

    def matrix(kind: str, shape: MatrixShape, is_vocabulary: bool = False) -> Matrices:
        kind = FOR_OTHER_WIDTHS.get(kind, kind) if shape.inputs % K_BLOCK else kind
        return Matrices(kind, shape.outputs, shape.inputs, is_vocabulary)

    counts: Counter[Matrices] = Counter()
    for table in vocabulary_tables(spec):
        is_untied_embedding = table.name == EMBEDDING and not spec.tied_head
        counts[matrix(main if is_untied_embedding else head, table, is_vocabulary=True)] += 1
    for index, layer in enumerate(spec.layers):
        for stack in layer_stacks(spec, layer).values():
            # In half of the layers, the value and down projections get more bits.
            counts.update(
                matrix(sensitive if index % 2 and each.least_bits > 4 else main, each) for each in stack
            )
    matrices = tuple(each._replace(number=number) for each, number in counts.items())
    return replace(spec, storage=Storage(label, matrices))
