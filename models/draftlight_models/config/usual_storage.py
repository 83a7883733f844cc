"""This estimates how a GGUF file stores a model from the name of its type alone, before any download."""

import re
from collections import Counter
from dataclasses import replace
from itertools import chain

from .block_types import K_SPAN
from .layers import MatrixShape
from .spec import ModelSpec
from .storage import Matrices, Storage
from .tensors import EMBEDDING, layer_stacks, vocabulary_tables

# llama.cpp stores a matrix in these types if its rows are not whole blocks of 256.
FOR_OTHER_WIDTHS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
MAIN_TYPES = {"IQ3_M": "IQ3_S", "IQ3_XS": "IQ3_S", "IQ2_M": "IQ2_S", "IQ2_S": "IQ2_XS"}  # by the label
# The value and down projections get these: in half of the layers, and at under 4 bits in all of them.
WIDER_TYPES = {"Q2_K": "Q3_K", "Q3_K": "Q4_K", "Q4_K": "Q6_K", "Q5_K": "Q6_K"}


def stored_as(spec: ModelSpec, label: str | None) -> ModelSpec:
    """Follows llama.cpp's usual mixtures. A label of floats, or none, gives a model that is not quantised."""
    by_name = usual_matrices(spec, label)
    counts = Counter(by_name.values())
    types = {name: each.type for name, each in by_name.items()}
    matrices = tuple(each._replace(number=number) for each, number in counts.items())
    return replace(spec, storage=Storage(label, matrices, types) if label and matrices else None)


def usual_matrices(spec: ModelSpec, label: str | None) -> dict[str, Matrices]:
    """Gives each quantised matrix by its name."""
    if not label or not (found := re.search(r"[IT]?Q\d_(K|\w+)|[MN][XV]FP4", label)):
        return {}
    main = MAIN_TYPES.get(found[0], found[0])
    head = "Q8_0" if main in ("Q8_0", "MXFP4") else "Q6_K"
    sensitive = main if label.endswith("_S") else WIDER_TYPES.get(main, main)
    every = 2 if sensitive == "Q6_K" else 1

    def matrix(kind: str, shape: MatrixShape, is_vocabulary: bool = False) -> Matrices:
        if shape.inputs % K_SPAN:
            kind = "IQ4_NL" if kind.startswith("IQ") else FOR_OTHER_WIDTHS.get(kind, kind)
        return Matrices(kind, shape.outputs, shape.inputs, is_vocabulary)

    matrices = {}
    for table in vocabulary_tables(spec):
        is_untied_embedding = table.name == EMBEDDING and not spec.tied_head
        matrices[table.name] = matrix(main if is_untied_embedding else head, table, is_vocabulary=True)
    for index, layer in enumerate(spec.layers):
        for each in chain.from_iterable(layer_stacks(spec, layer).values()):
            kind = sensitive if (index + 1) % every == 0 and each.least_bits > 4 else main
            if main == "MXFP4" and spec.experts and each.experts == 1:
                kind = "Q8_0"
            elif (
                each.experts > 1 and spec.experts and spec.experts.clamped
            ):  # quantisers leave gpt-oss's alone
                kind = "MXFP4"
            matrices[f"model.layers.{index}.{each.name}"] = matrix(kind, each)
    return matrices
