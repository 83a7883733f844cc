"""Tiles hold a quantised matrix in the order that the Triton kernels read it. A file's numbers are kept.

All is packed in 32-bit words, the least that a card fetches ahead. Of the levels in a word, even inputs lie
in the low half and odd ones in the high half, so that one mask gives two neighbours as 16-bit floats.
"""

from functools import cache, lru_cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftlight_models.config.block_types import BLOCK_TYPES, BlockType

from ..blocks import BlockMatrix, grid_of
from ..interface import Matrix
from .formats import GROUP, WeightFormat, round_to_int4, round_to_int8, row_chunks
from .ggml import UNPACKERS, Numbers

PANEL = 64  # output channels in a tile, which has GROUP inputs


def _rounded_to_int8(weights: Tensor) -> Numbers:
    levels, scales = round_to_int8(weights.float(), torch.float16)
    return Numbers(levels.view(torch.uint8) ^ 128, scales[:, None])


def _rounded_to_int4(weights: Tensor) -> Numbers:
    levels, scales, zeros = round_to_int4(weights.float(), torch.float16)
    return Numbers(levels, torch.stack([scales, (-zeros * scales).half()], dim=1))


# Our own two types are blocks like a file's, whose numbers come from rounding floats.
TILE_TYPES = BLOCK_TYPES | {
    "int8": BlockType(8, GROUP, 66),
    "int4": BlockType(4, GROUP, 36, has_minimum=True),
}
TO_NUMBERS = UNPACKERS | {"int8": _rounded_to_int8, "int4": _rounded_to_int4}


@cache
def grid_words(name: str, device: torch.device) -> Tensor:
    """Gives each entry of a type's grid as a word of four 8-bit levels."""
    return _packed(grid_of(name), 8).flatten().to(device)


class Tiles(NamedTuple):
    """`BlockType` says how the numbers make a weight. A type that lacks some has an empty tensor for them."""

    levels: Tensor  # [panel][group][channel][word]: their low bits, or else a grid's indices in order
    high_bits: Tensor  # [panel][group][channel][word]; with a grid, the signs
    scales: Tensor  # [panel][word][channel]: each block's 16-bit scale, and then any minimum
    factors: Tensor  # [panel][word][channel]: a byte each
    outputs: int  # channels before padding
    type: str

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.levels, self.high_bits, self.scales, self.factors

    @property
    def inputs(self) -> int:
        return self.levels.shape[1] * GROUP

    def part(self, outputs: slice) -> "Tiles":
        panels = slice(outputs.start // PANEL, outputs.stop // PANEL)
        levels, high_bits, scales, factors = (tensor[panels] for tensor in self.tensors)
        return Tiles(levels, high_bits, scales, factors, len(levels) * PANEL, self.type)

    def rows(self, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        kind = TILE_TYPES[self.type]
        where = (tokens // PANEL, slice(None), tokens % PANEL)
        scales = self.scales[where].view(torch.bfloat16 if kind.has_exponent else torch.float16)
        numbers = scales.unflatten(1, (-1, 1 + kind.has_minimum))[:, : self.inputs // kind.span, None].float()
        factors = self.factors[where].view(torch.int8)
        if kind.is_split and kind.has_minimum:
            factors = torch.stack([factors & 15, factors >> 4 & 15], dim=2)
        if kind.factor_bytes:
            own = factors[:, ::2] if kind.grid_bits > 8 else factors
            numbers = numbers * own.reshape(*numbers.shape[:2], -1, numbers.shape[3])
        values = self._values(where, factors).view(*numbers.shape[:3], -1)
        if kind.has_minimum:
            return torch.addcmul(numbers[..., 1:], values, numbers[..., :1]).flatten(1).to(dtype)
        return torch.mul(values, numbers / (1 << kind.unit_shift)).flatten(1).to(dtype)

    def _values(self, where: tuple[Tensor | slice, ...], factors: Tensor) -> Tensor:
        kind = TILE_TYPES[self.type]
        high = _fields(self.high_bits[where], kind.high_bits) if kind.high_bits else None
        if kind.grid_bits:
            assert high is not None
            indices = self.levels[where].view(torch.uint8).flatten(1).long()
            if kind.grid_bits > 8:
                indices |= (factors[:, 1::2, None] >> torch.arange(8, device=high.device) & 1).flatten(1) << 8
            return _fields(grid_words(self.type, high.device)[indices], 8) * (1 - 2 * high)
        levels = _fields(self.levels[where], kind.low_bits)
        if high is not None:
            levels |= high << kind.low_bits
        if kind.table:
            return _table_on(kind.table, levels.device)[levels.int()]
        return levels if kind.has_minimum else levels - kind.middle

    def linear(self, x: Tensor) -> Tensor:
        """Dequantises the weights and multiplies. This is the reference, and far too slow to decode with."""
        channels = torch.arange(self.outputs, device=x.device)
        chunks = row_chunks(self.outputs, self.inputs)
        return torch.cat([F.linear(x, self.rows(channels[rows], x.dtype)) for rows in chunks], dim=1)


def store_tiles(name: str, matrix: Matrix, device: torch.device, dtype: torch.dtype) -> Tiles:
    """Moves a few rows to the device at a time, so that a model that fits only when quantised does load."""
    kind = TILE_TYPES[name]
    outputs, inputs = matrix.shape
    tiles = empty_tiles(name, outputs, inputs, device)
    source = matrix.blocks if isinstance(matrix, BlockMatrix) else matrix
    for chunk in row_chunks(outputs, inputs):
        rows = source[chunk].to(device)
        rows = F.pad(rows, (0, 0, 0, -len(rows) % PANEL))
        fill_tiles(tiles, chunk, TO_NUMBERS[name](rows.view(len(rows) * inputs // kind.span, -1)))
    return tiles


def fill_tiles(tiles: Tiles, outputs: slice, numbers: Numbers) -> None:
    """Takes the numbers of these outputs, which fill whole panels."""
    kind = TILE_TYPES[tiles.type]
    count = outputs.stop - outputs.start
    levels, scales, factors, indices = numbers
    scales = scales.reshape(count, -1)
    if indices is None:
        low, high = _packed(levels & (1 << kind.low_bits) - 1, kind.low_bits), levels >> kind.low_bits
    else:
        low, high = indices.contiguous().view(torch.int32), levels
    words = (
        low,
        _packed(high, kind.high_bits) if kind.high_bits else None,
        F.pad(scales, (0, scales.shape[1] % 2)).contiguous().view(torch.int32),
        None if factors is None else factors.reshape(count, -1).contiguous().view(torch.int32),
    )
    for tensor, values in zip(tiles.part(outputs).tensors, words, strict=True):
        if values is not None:
            by_channel = tensor.transpose(1, 2)
            by_channel.copy_(values.view(by_channel.shape))


@lru_cache(maxsize=4096)  # the planner asks for every matrix of every model in the catalogue
def tile_bytes(name: str, outputs: int, inputs: int) -> int:
    return sum(each.nbytes for each in empty_tiles(name, outputs, inputs, torch.device("meta")).tensors)


def empty_tiles(name: str, outputs: int, inputs: int, device: torch.device) -> Tiles:
    kind = TILE_TYPES[name]
    groups = inputs // GROUP
    empty = partial(torch.empty, -(-outputs // PANEL), dtype=torch.int32, device=device)
    return Tiles(
        empty(groups, PANEL, GROUP * kind.low_bits // 32),
        empty(groups, PANEL, GROUP * kind.high_bits // 32),
        empty((inputs // kind.span * (1 + kind.has_minimum) + 1) // 2, PANEL),
        empty(groups * kind.factor_bytes // 2, PANEL),
        outputs,
        name,
    )


@cache
def _table_on(table: tuple[int, ...], device: torch.device) -> Tensor:
    """It is kept, since a CUDA graph cannot capture an upload."""
    return torch.tensor(table, dtype=torch.int16, device=device)


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 16, bits, dtype=torch.int16, device=device)[:, None]


def _packed(fields: Tensor, bits: int) -> Tensor:
    shifted = fields.reshape(-1, 16 // bits, 2).short() << _shifts(bits, fields.device)
    return shifted.sum(1, dtype=torch.int16).view(torch.int32)


def _fields(words: Tensor, bits: int) -> Tensor:
    halves = words.view(torch.int16).view(len(words), -1, 1, 2)
    return (halves >> _shifts(bits, words.device) & (1 << bits) - 1).flatten(1)


TILES = {
    bits: WeightFormat(partial(store_tiles, f"int{bits}"), partial(tile_bytes, f"int{bits}"))
    for bits in (8, 4)
}
