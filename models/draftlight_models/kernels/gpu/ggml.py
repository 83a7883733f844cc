"""This takes GGUF's blocks apart into levels, scales and factors, and changes none of their numbers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

RUN = 32  # weights in the smallest block
K_SPAN = 256


class Numbers(NamedTuple):
    """These are the numbers of some blocks. The first dimension counts the blocks."""

    levels: Tensor  # uint8 [block][weight]
    scales: Tensor  # float16 [block][1], or [block][2] with a minimum that is added to each weight
    factors: Tensor | None = None  # int8 [block][run][2], in the K types


class BlockType(NamedTuple):
    """A weight is level * scale + minimum or, in a type with no minimum, (level - middle) * scale.

    Two factors scale a run's scale and minimum. In a type with no minimum, they scale its two halves.
    """

    bits: int
    span: int  # weights in a block
    has_minimum: bool
    unpack: Callable[[Tensor], Numbers]  # from [block][byte]

    @property
    def has_factors(self) -> bool:
        return self.span == K_SPAN

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def high_bits(self) -> int:
        """Counts a level's bits above its nibble."""
        return self.bits % 4

    @property
    def low_bits(self) -> int:
        return self.bits - self.high_bits

    @property
    def block_bytes(self) -> int:
        factor_bytes = self.has_factors * (12 if self.has_minimum else 16)
        return self.span * self.bits // 8 + 2 * (1 + self.has_minimum) + factor_bytes


def _fields(data: Tensor, bits: int) -> Tensor:
    """Splits each byte into fields, lowest first, along a new dimension before the last."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return data.unsqueeze(-2) >> shifts[:, None] & (1 << bits) - 1


def _halves(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _unpack_q8(blocks: Tensor) -> Numbers:
    return Numbers(blocks[:, 2:] ^ 128, _halves(blocks[:, :2]))  # the file's levels are signed


def _unpack_q4(blocks: Tensor) -> Numbers:
    return Numbers(_fields(blocks[:, -16:], 4).flatten(1), _halves(blocks[:, :-16]))


def _unpack_q5(blocks: Tensor) -> Numbers:
    high = _fields(blocks[:, -20:-16], 1).transpose(1, 2).flatten(1)
    levels = _fields(blocks[:, -16:], 4).flatten(1) | high << 4
    return Numbers(levels, _halves(blocks[:, :-20]))


def _unpack_q4_k(blocks: Tensor) -> Numbers:
    """Twelve bytes hold sixteen 6-bit factors: the last four runs borrow the top bits of the first four."""
    first_runs = blocks[:, 4:12].unflatten(1, (2, 4))
    last_runs = _fields(blocks[:, 12:16], 4) | first_runs >> 6 << 4
    factors = torch.cat([first_runs & 63, last_runs], dim=2).transpose(1, 2)
    scales = _halves(blocks[:, :4])
    scales[:, 1].neg_()  # the file subtracts its minimum
    levels = _fields(blocks[:, -128:].unflatten(1, (4, RUN)), 4).flatten(1)
    return Numbers(levels, scales, factors.view(torch.int8))


def _unpack_q5_k(blocks: Tensor) -> Numbers:
    numbers = _unpack_q4_k(blocks)
    return numbers._replace(levels=numbers.levels | _fields(blocks[:, 16:48], 1).flatten(1) << 4)


def _unpack_q6_k(blocks: Tensor) -> Numbers:
    low = _fields(blocks[:, :128].unflatten(1, (2, 64)), 4).flatten(1)
    high = _fields(blocks[:, 128:192].unflatten(1, (2, RUN)), 2).flatten(1)
    factors = blocks[:, 192:208].view(torch.int8).unflatten(1, (8, 2))
    return Numbers(low | high << 4, _halves(blocks[:, 208:]), factors)


BLOCK_TYPES = {
    "Q8_0": BlockType(8, RUN, False, _unpack_q8),
    "Q4_0": BlockType(4, RUN, False, _unpack_q4),
    "Q4_1": BlockType(4, RUN, True, _unpack_q4),
    "Q5_0": BlockType(5, RUN, False, _unpack_q5),
    "Q5_1": BlockType(5, RUN, True, _unpack_q5),
    "Q4_K": BlockType(4, K_SPAN, True, _unpack_q4_k),
    "Q5_K": BlockType(5, K_SPAN, True, _unpack_q5_k),
    "Q6_K": BlockType(6, K_SPAN, False, _unpack_q6_k),
}
