"""This estimates how a GGUF file stores a model from the name of its type alone, before any download."""

import re
from collections import Counter
from dataclasses import replace
from itertools import chain

from .layers import MatrixShape
from .spec import ModelSpec
from .storage import Matrices, Storage
from .tensors import EMBEDDING, layer_stacks, vocabulary_tables

K_BLOCK = 256
# llama.cpp stores a matrix in these types if its rows are not whole blocks of 256.
FOR_OTHER_WIDTHS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


def stored_as(spec: ModelSpec, label: str | None) -> ModelSpec:
    """Follows llama.cpp's usual mixtures. A label of floats, or none, gives a model that is not quantised."""
    counts = Counter(usual_matrices(spec, label).values())
    matrices = tuple(each._replace(number=number) for each, number in counts.items())
    return replace(spec, storage=Storage(label, matrices) if label and matrices else None)


def usual_matrices(spec: ModelSpec, label: str | None) -> dict[str, Matrices]:
    """Gives each quantised matrix by its name."""
    if not label or not (found := re.search(r"[IT]?Q\d_(K|\w+)|[MN][XV]FP4", label)):
        return {}
    main = found[0]
    head = "Q8_0" if main == "Q8_0" else "Q6_K"
    sensitive = "Q6_K" if main in FOR_OTHER_WIDTHS and not label.endswith("_S") else main

    def matrix(kind: str, shape: MatrixShape, is_vocabulary: bool = False) -> Matrices:
        kind = FOR_OTHER_WIDTHS.get(kind, kind) if shape.inputs % K_BLOCK else kind
        return Matrices(kind, shape.outputs, shape.inputs, is_vocabulary)

    matrices = {}
    for table in vocabulary_tables(spec):
        is_untied_embedding = table.name == EMBEDDING and not spec.tied_head
        matrices[table.name] = matrix(main if is_untied_embedding else head, table, is_vocabulary=True)
    for index, layer in enumerate(spec.layers):
        for each in chain.from_iterable(layer_stacks(spec, layer).values()):
            # In half of the layers, the value and down projections get more bits.
            kind = sensitive if index % 2 and each.least_bits > 4 else main
            matrices[f"model.layers.{index}.{each.name}"] = matrix(kind, each)
    return matrices
