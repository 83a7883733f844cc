"""This tells from a GGUF header how the model's matrices are stored, and whether their types can be read."""

from collections import Counter
from collections.abc import Iterable
from functools import cache

from draftlight_models.config.drafters import DrafterSpec
from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.storage import FLOAT_TYPES, Matrices, Storage
from draftlight_models.config.tensors import vocabulary_tables
from draftlight_models.config.values import Config

from .header import unsupported_type
from .names import StoredTensor, named_matrices


def storage_of(spec: ModelSpec, tensors: dict[str, StoredTensor], metadata: Config) -> Storage | None:
    """Counts what the target loads. A file of floats has no storage, and loads as safetensors do."""
    for tensor in tensors.values():
        if not _can_widen(tensor.info.type):
            raise unsupported_type(tensor.info.part, tensor.name, tensor.info.type)
    # A drafter's few further matrices are counted apart, at 8 bits.
    tables = [] if isinstance(spec, DrafterSpec) else vocabulary_tables(spec)
    kinds = Counter(
        Matrices(tensors[each.name].info.type, each.outputs, each.inputs, each in tables)
        for each in (*tables, *named_matrices(spec))
    )
    if all(each.type in FLOAT_TYPES for each in kinds):
        return None
    matrices = tuple(each._replace(number=number) for each, number in kinds.items())
    types = {name: tensor.info.type for name, tensor in tensors.items()}
    return Storage(_label(metadata, matrices), matrices, types)


def _label(metadata: Config, matrices: Iterable[Matrices]) -> str:
    """Gives the name that the file gives to its mixture of types, or else its most common type."""
    import gguf

    try:
        label = gguf.LlamaFileType(metadata.get("general.file_type", -1)).name.partition("_")[2]
    except ValueError:
        label = ""
    weights: Counter[str] = Counter()
    for each in matrices:
        weights[each.type] += each.weights
    return label if label and label not in FLOAT_TYPES else max(weights, key=weights.__getitem__)


@cache
def _can_widen(kind: str) -> bool:
    import gguf
    import numpy as np

    number = gguf.GGMLQuantizationType[kind]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[number][1]), np.uint8), number)
    except NotImplementedError:
        return False
    return True
