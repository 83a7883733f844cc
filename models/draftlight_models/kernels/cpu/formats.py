"""These are the formats of packed weights, and the choice among them. csrc/formats.h lays them out."""

from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from draftlight_models.config.block_types import BLOCK_TYPES, GROUP
from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.tensors import all_stacks, vocabulary_tables

from ..blocks import grid_of

PANEL = 16  # output channels
VOCABULARY_FORMAT = "Q8_0"  # the head's errors reach the logits undamped


class Segment(NamedTuple):
    """This is a run of a matrix's output channels that share a format."""

    format: str
    panels: Tensor  # uint8 [panel][byte]
    chosen: Tensor | None = None  # a count and that many panels, if only those are to be computed


PackedMatrix = tuple[Segment, ...]


def format_number(name: str) -> int:
    return list(BLOCK_TYPES).index("IQ2" if name == "IQ1" else name)  # they differ only in their tables


def span_bytes(name: str) -> int:
    """Counts what a block takes once it is packed."""
    kind = BLOCK_TYPES[name]
    scale_bytes = 1 if kind.has_exponent else 2 * (1 + kind.has_minimum)
    return kind.span * kind.bits // 8 + kind.span // GROUP * kind.factor_bytes + scale_bytes


def packed_bytes(outputs: int, inputs: int, name: str) -> int:
    return -(-outputs // PANEL) * PANEL * (inputs // BLOCK_TYPES[name].span) * span_bytes(name)


@cache
def codebook(name: str) -> Tensor | None:
    """Gives a type's table or grid, as bytes in which zero is 128."""
    kind = BLOCK_TYPES[name]
    if kind.table:
        return (torch.tensor(kind.table).repeat(16 // len(kind.table)) + 128).byte()
    if not kind.grid_bits:
        return None
    grid = grid_of(name) + 128
    values, nibbles = grid.unique(return_inverse=True)  # for the AVX-512 kernels, as formats.h says
    codes = (nibbles[:, :2] | nibbles[:, 2:] << 4).byte()
    return torch.cat([grid.flatten(), codes.flatten(), values.repeat(16 // len(values))])


def rounded_format(bits: int, least_bits: int) -> str:
    """Chooses the format for a layer's matrix that comes as floats."""
    return f"Q{max(bits, least_bits)}_0"


def needs_rounding(spec: ModelSpec, keeps_blocks: bool) -> bool:
    """Says whether loading rounds any of the layers' weights, which takes far longer than moving them."""
    if not spec.storage or not keeps_blocks:
        return True
    return any(each.type not in BLOCK_TYPES for each in spec.storage.matrices if not each.is_vocabulary)


@lru_cache(maxsize=256)  # the catalogue asks for every model at several settings
def network_matrix_bytes(spec: ModelSpec, bits: int) -> int:
    """Gives what all the matrices of a model take once they are packed from floats."""
    layers = sum(
        packed_bytes(each.outputs, each.inputs, rounded_format(bits, each.least_bits))
        for stack in all_stacks(spec)
        for each in stack
    )
    return layers + sum(
        packed_bytes(each.outputs, each.inputs, VOCABULARY_FORMAT) for each in vocabulary_tables(spec)
    )
