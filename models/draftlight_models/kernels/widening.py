"""This moves a matrix whose type has no kernel into a type that has, or into floats."""

from functools import cache

import torch
from torch import Tensor

from draftlight_models.config.block_types import BLOCK_TYPES, GROUP, INT8_TYPE, K_SPAN, loaded_type

from .blocks import BlockMatrix, LazyMatrix, StoredMatrix, float_chunks

ODD_FACTORS = range(1, 32, 2)  # those of the IQ1 and IQ2 types


def kept_or_widened(matrix: StoredMatrix, keep_blocks: bool) -> StoredMatrix:
    """Gives blocks of a type that has a kernel if `keep_blocks` is set, and floats if it is not."""
    if not isinstance(matrix, BlockMatrix):
        return matrix
    if not keep_blocks:
        return LazyMatrix(matrix.shape, matrix.widen)
    if (name := loaded_type(matrix.type)) == matrix.type:
        return matrix
    kind = BLOCK_TYPES[name]
    blocks = torch.empty(len(matrix), matrix.columns // kind.span * kind.block_bytes, dtype=torch.uint8)
    for rows in float_chunks(*matrix.shape):
        weights = matrix.widen(rows).reshape(-1, kind.span)
        if name == INT8_TYPE:
            parts = _rounded_to_int8(weights)
        else:
            scales = _scales_of(matrix.type, matrix.blocks[rows].view(len(weights), -1))
            values = (weights / scales.float() * (1 << kind.unit_shift)).nan_to_num_(0, 0, 0).round_().long()
            parts = _with_table(values, scales, kind.table) if kind.table else _ternary(values, scales)
        blocks[rows] = torch.cat([part.view(torch.uint8) for part in parts], dim=1).view_as(blocks[rows])
    return BlockMatrix(name, blocks, matrix.columns)


def _rounded_to_int8(weights: Tensor) -> list[Tensor]:
    scales = (weights.abs().amax(-1, keepdim=True) / 127).half()
    return [scales, weights.div_(scales.float().clamp(min=1e-12)).round_().clamp_(-127, 127).to(torch.int8)]


def _scales_of(name: str, blocks: Tensor) -> Tensor:
    if name == "IQ1_M":  # its scale lies in the top nibbles of the last four pairs of bytes
        return _joined(blocks[:, -7::2].unflatten(1, (2, 2)).transpose(1, 2) >> 4, 4).view(torch.float16)
    return (blocks[:, -2:] if name.startswith("TQ") else blocks[:, :2]).contiguous().view(torch.float16)


def _ternary(values: Tensor, scales: Tensor) -> list[Tensor]:
    """Gives the parts of Q2_K blocks in which every factor is 1, and the minimum is minus the scale."""
    factors = torch.full((len(values), 16), 0x11, dtype=torch.uint8)
    return [factors, _two_bit_fields(values.add(1).byte()), scales, scales]


def _with_table(values: Tensor, scales: Tensor, table: tuple[int, ...]) -> list[Tensor]:
    """Gives the parts of Q3_K blocks. Each run of 16 values is an odd factor times entries of the table."""
    divisors_of, level_of = _factorings(table)
    runs = values.view(-1, K_SPAN // 16, 16)
    shared = divisors_of[runs.abs()]
    while shared.shape[-1] > 1:
        shared = shared[..., ::2] & shared[..., 1::2]
    least = (shared & -shared).clamp_(min=1).float().log2_().round_().long()
    levels = level_of[runs // (2 * least + 1)].flatten(1)
    factors = (2 * least + 1 + 32).byte().flatten(1)
    return [
        _joined(levels.unflatten(1, (8, GROUP)) >> 2, 1),
        _two_bit_fields(levels & 3),
        _joined(factors.unflatten(1, (2, 8)) & 15, 4),
        _joined(factors.unflatten(1, (4, 4)) >> 4, 2),
        scales,
    ]


@cache
def _factorings(table: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Gives, by a value's size, a bit for each odd factor that can make it; and each entry's level."""
    divisors = torch.zeros(max(table) * max(ODD_FACTORS) + 1, dtype=torch.int32)
    for bit, factor in enumerate(ODD_FACTORS):
        divisors[[abs(entry) * factor for entry in table]] |= 1 << bit
    levels = torch.zeros(256, dtype=torch.uint8)
    for level, entry in enumerate(table):
        levels[entry] = level
    return divisors, levels


def _two_bit_fields(levels: Tensor) -> Tensor:
    return _joined(levels.unflatten(1, (2, 4, GROUP)), 2).flatten(1)


def _joined(fields: Tensor, bits: int) -> Tensor:
    """Makes bytes of the fields along the dimension before the last, lowest first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
    return (fields << shifts[:, None]).sum(-2, dtype=torch.uint8).contiguous()
