"""These are the formats of packed weights, and the choice among them. csrc/formats.h lays them out."""

from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.tensors import all_stacks, vocabulary_tables

PANEL = 16  # output channels
GROUP = 32  # inputs


class Format(NamedTuple):
    span: int  # inputs that share float16 scales
    span_bytes: int  # for one channel, as packed
    block_bytes: int  # the same in a GGUF file


# The names are those of the GGUF types whose numbers they hold, and the order is that of csrc/formats.h.
FORMATS = {
    "Q8_0": Format(32, 34, 34),
    "Q4_0": Format(32, 18, 18),
    "Q4_1": Format(32, 20, 20),
    "Q5_0": Format(32, 22, 22),
    "Q5_1": Format(32, 24, 24),
    "Q4_K": Format(256, 148, 144),
    "Q5_K": Format(256, 180, 176),
    "Q6_K": Format(256, 210, 210),
}
VOCABULARY_FORMAT = "Q8_0"  # the head's errors reach the logits undamped


class Segment(NamedTuple):
    """This is a run of a matrix's output channels that share a format."""

    format: str
    panels: Tensor  # uint8 [panel][byte]
    chosen: Tensor | None = None  # a count and that many panels, if only those are to be computed


PackedMatrix = tuple[Segment, ...]


def format_number(name: str) -> int:
    return list(FORMATS).index(name)


def packed_bytes(outputs: int, inputs: int, name: str) -> int:
    span, span_bytes, _ = FORMATS[name]
    return -(-outputs // PANEL) * PANEL * (inputs // span) * span_bytes


def rounded_format(bits: int, least_bits: int) -> str:
    """Chooses the format for a layer's matrix that comes as floats."""
    return f"Q{max(bits, least_bits)}_0"


def needs_rounding(spec: ModelSpec, keeps_blocks: bool) -> bool:
    """Says whether loading rounds any of the layers' weights, which takes far longer than moving them."""
    if not spec.storage or not keeps_blocks:
        return True
    return any(each.type not in FORMATS for each in spec.storage.matrices if not each.is_vocabulary)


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
