"""This describes how a quantised file stores its matrices, so that their memory is known before a load."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .block_types import BLOCK_TYPES, INT8_TYPE, loaded_type

FLOAT_TYPES = frozenset({"F32", "F16", "BF16"})


class Matrices(NamedTuple):
    """These are all of a model's matrices of one type and shape."""

    type: str
    outputs: int
    inputs: int
    is_vocabulary: bool  # the embedding or the output head
    number: int = 1

    @property
    def weights(self) -> int:
        return self.number * self.outputs * self.inputs

    @property
    def loaded_type(self) -> str:
        """Floats are rounded to int8 beside a file's blocks."""
        return loaded_type(self.type)


@dataclass(frozen=True)
class Storage:
    label: str  # the name of the whole mixture of types, such as "Q4_K_M"
    matrices: tuple[Matrices, ...]
    types: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)  # by a matrix's name

    def widened_types(self) -> list[str]:
        return sorted({each.type for each in self.matrices if each.loaded_type != each.type} - FLOAT_TYPES)

    @property
    def is_rounded_again(self) -> bool:
        return any(loaded_type(name) == INT8_TYPE for name in self.widened_types())

    @property
    def is_four_bit(self) -> bool:
        """Says whether most of the layers' weights load in 4 bits or fewer."""
        layers = [each for each in self.matrices if not each.is_vocabulary]
        narrow = sum(each.weights for each in layers if BLOCK_TYPES[each.loaded_type].bits <= 4)
        return 2 * narrow > sum(each.weights for each in layers)
