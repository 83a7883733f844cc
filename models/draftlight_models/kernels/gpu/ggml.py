"""This takes GGUF's blocks apart into levels, scales and factors, and changes none of their numbers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from draftlight_models.config.block_types import GROUP as RUN


class Numbers(NamedTuple):
    """These are the numbers of some blocks. The first dimension counts the blocks."""

    levels: Tensor  # uint8 [block][weight]; in a type with a grid, the signs
    scales: Tensor  # 16 bits [block][1], or [block][2] with a minimum that is added to each weight
    factors: Tensor | None = None  # bytes [block][run][`BlockType.factor_bytes`]
    indices: Tensor | None = None  # uint8 [block][four weights], into a grid


def bit_fields(data: Tensor, bits: int) -> Tensor:
    """Splits each byte into fields, lowest first, along a new dimension before the last."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return data.unsqueeze(-2) >> shifts[:, None] & (1 << bits) - 1


def _halves(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _unpack_q8(blocks: Tensor) -> Numbers:
    return Numbers(blocks[:, 2:] ^ 128, _halves(blocks[:, :2]))  # the file's levels are signed


def _unpack_q4(blocks: Tensor) -> Numbers:
    return Numbers(bit_fields(blocks[:, -16:], 4).flatten(1), _halves(blocks[:, :-16]))


def _unpack_q5(blocks: Tensor) -> Numbers:
    high = bit_fields(blocks[:, -20:-16], 1).transpose(1, 2).flatten(1)
    levels = bit_fields(blocks[:, -16:], 4).flatten(1) | high << 4
    return Numbers(levels, _halves(blocks[:, :-20]))


def _unpack_q4_k(blocks: Tensor) -> Numbers:
    """Twelve bytes hold sixteen 6-bit factors: the last four runs borrow the top bits of the first four."""
    first_runs = blocks[:, 4:12].unflatten(1, (2, 4))
    last_runs = bit_fields(blocks[:, 12:16], 4) | first_runs >> 6 << 4
    factors = torch.cat([first_runs & 63, last_runs], dim=2).transpose(1, 2)
    scales = _halves(blocks[:, :4])
    scales[:, 1].neg_()  # the file subtracts its minimum
    levels = bit_fields(blocks[:, -128:].unflatten(1, (4, RUN)), 4).flatten(1)
    return Numbers(levels, scales, factors.view(torch.int8))


def _unpack_q5_k(blocks: Tensor) -> Numbers:
    numbers = _unpack_q4_k(blocks)
    return numbers._replace(levels=numbers.levels | bit_fields(blocks[:, 16:48], 1).flatten(1) << 4)


def _unpack_q6_k(blocks: Tensor) -> Numbers:
    low = bit_fields(blocks[:, :128].unflatten(1, (2, 64)), 4).flatten(1)
    high = bit_fields(blocks[:, 128:192].unflatten(1, (2, RUN)), 2).flatten(1)
    factors = blocks[:, 192:208].view(torch.int8).unflatten(1, (8, 2))
    return Numbers(low | high << 4, _halves(blocks[:, 208:]), factors)


def _two_bit_levels(data: Tensor) -> Tensor:
    return bit_fields(data.unflatten(1, (2, RUN)), 2).flatten(1)


def _in_order(data: Tensor, bits: int) -> Tensor:
    """Gives each byte's fields before the next byte's."""
    return bit_fields(data, bits).transpose(1, 2).flatten(1)


def _unpack_q2_k(blocks: Tensor) -> Numbers:
    scales = _halves(blocks[:, 80:])
    scales[:, 1].neg_()
    return Numbers(_two_bit_levels(blocks[:, 16:80]), scales, blocks[:, :16])


def _unpack_q3_k(blocks: Tensor) -> Numbers:
    levels = _two_bit_levels(blocks[:, 32:96]) | bit_fields(blocks[:, :32], 1).flatten(1) << 2
    factors = bit_fields(blocks[:, 96:104], 4).flatten(1) | bit_fields(blocks[:, 104:108], 2).flatten(1) << 4
    return Numbers(levels, _halves(blocks[:, 108:]), factors - 32)


def _unpack_iq4_xs(blocks: Tensor) -> Numbers:
    factors = _in_order(blocks[:, 4:8], 4) | _in_order(blocks[:, 2:4], 2) << 4
    levels = bit_fields(blocks[:, 8:].unflatten(1, (8, 16)), 4).flatten(1)
    return Numbers(levels, _halves(blocks[:, :2]), factors - 32)


def _unpack_mxfp4(blocks: Tensor) -> Numbers:
    """The exponent becomes a bfloat16."""
    return Numbers(bit_fields(blocks[:, 1:], 4).flatten(1), blocks[:, :1].short() << 7)


def _unpack_iq3_s(blocks: Tensor) -> Numbers:
    factors = torch.stack([1 + 2 * _in_order(blocks[:, 106:], 4), blocks[:, 66:74]], dim=2)
    return Numbers(_in_order(blocks[:, 74:106], 1), _halves(blocks[:, :2]), factors, blocks[:, 2:66])


def _unpack_iq3_xxs(blocks: Tensor) -> Numbers:
    """A run has a word: seven signs for each eight weights, whose last makes the negative ones even."""
    words = blocks[:, 66:].unflatten(1, (8, 4))
    signs = _in_order(blocks[:, 66:], 1).unflatten(1, (8, 32))[..., :28].unflatten(2, (4, 7))
    signs = torch.cat([signs, signs.sum(-1, keepdim=True, dtype=torch.uint8) & 1], dim=-1)
    return Numbers(signs.flatten(1), _halves(blocks[:, :2]), 1 + 2 * (words[..., 3] >> 4), blocks[:, 2:66])


UNPACKERS: dict[str, Callable[[Tensor], Numbers]] = {  # from [block][byte]
    "Q8_0": _unpack_q8,
    **dict.fromkeys(("Q4_0", "Q4_1", "IQ4_NL"), _unpack_q4),
    **dict.fromkeys(("Q5_0", "Q5_1"), _unpack_q5),
    "Q2_K": _unpack_q2_k,
    **dict.fromkeys(("Q3_K", "IQ2", "IQ1"), _unpack_q3_k),
    "Q4_K": _unpack_q4_k,
    "Q5_K": _unpack_q5_k,
    "Q6_K": _unpack_q6_k,
    "IQ4_XS": _unpack_iq4_xs,
    "MXFP4": _unpack_mxfp4,
    "IQ3_S": _unpack_iq3_s,
    "IQ3_XXS": _unpack_iq3_xxs,
}
