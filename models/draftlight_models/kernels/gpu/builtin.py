"""These formats suit PyTorch's own quantised matmuls, for GPUs that cannot run Triton.

Those kernels are made for a few rows, and read the weights again for more. A prompt widens them instead.
"""

from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import GROUP, WeightFormat, round_to_int4, round_to_int8, row_chunks

MOST_DIRECT_ROWS = 128
OUTPUT_MULTIPLE = 32
INNER_TILES = GROUP // 16  # so that packing moves no weight out of its group
MIDDLE_LEVEL = 8  # the int4 kernel takes a weight to be (level - 8) * scale + zero
# Metal's int8 kernel reads the weights once for each row. From here on it takes a slower one that tiles them.
LEAST_TILED_ROWS = 12


class ChannelInt8Matrix(NamedTuple):
    """Each output channel has one scale. This is what `_weight_int8pack_mm` takes on an Apple GPU."""

    levels: Tensor  # int8 [output][input]
    scales: Tensor  # [output], in the activations' type
    outputs: int  # channels before padding
    pads_from: int  # rows; from here on it is quicker to pad them for the kernel that tiles

    def rows(self, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        return self.levels[tokens] * self.scales[tokens, None]

    def part(self, outputs: slice) -> "ChannelInt8Matrix":
        levels = self.levels[outputs]
        return self._replace(levels=levels, scales=self.scales[outputs], outputs=len(levels))

    def linear(self, x: Tensor) -> Tensor:
        rows = len(x)
        if rows > MOST_DIRECT_ROWS:
            chunks = row_chunks(*self.levels.shape)
            pieces = [F.linear(x, self.levels[chunk] * self.scales[chunk, None]) for chunk in chunks]
            return torch.cat(pieces, dim=1)[:, : self.outputs]
        if self.pads_from <= rows < LEAST_TILED_ROWS:
            x = F.pad(x, (0, 0, 0, LEAST_TILED_ROWS - rows))
        return torch._weight_int8pack_mm(x.contiguous(), self.levels, self.scales)[:rows, : self.outputs]


class PackedInt4Matrix(NamedTuple):
    """This is what `_weight_int4pack_mm` takes, on an NVIDIA or Apple GPU."""

    packed: Tensor  # in the device's own layout
    scales_and_zeros: Tensor  # [group][output][2], in the activations' type
    outputs: int  # channels before padding

    def part(self, outputs: slice) -> "PackedInt4Matrix":
        together = self.scales_and_zeros.shape[1] // len(self.packed)
        packed = self.packed[outputs.start // together : outputs.stop // together]
        return PackedInt4Matrix(
            packed, self.scales_and_zeros[:, outputs].contiguous(), len(packed) * together
        )

    def linear(self, x: Tensor) -> Tensor:
        if len(x) > MOST_DIRECT_ROWS:
            return self._linear_widened(x)[:, : self.outputs]
        products = torch._weight_int4pack_mm(x.contiguous(), self.packed, GROUP, self.scales_and_zeros)
        return products[:, : self.outputs]

    def _linear_widened(self, x: Tensor) -> Tensor:
        """Packing shuffles the inputs within a group. It is cheaper to shuffle `x` than to undo that."""
        interleaved, order = _packed_layout(x.device)
        groups, outputs, _ = self.scales_and_zeros.shape
        shuffled = x.unflatten(1, (groups, GROUP))[..., order].flatten(1)
        nibbles = _by_channel(self.packed, groups, interleaved)
        scales, zeros = self.scales_and_zeros.permute(2, 1, 0).unsqueeze(-1)
        pieces = []
        for chunk in row_chunks(outputs, groups * GROUP):
            levels = _levels(nibbles[chunk.start // interleaved : chunk.stop // interleaved])
            weights = x.new_empty(levels.shape)
            torch.addcmul(zeros[chunk] - MIDDLE_LEVEL * scales[chunk], levels, scales[chunk], out=weights)
            pieces.append(F.linear(shuffled, weights.flatten(1)))
        return torch.cat(pieces, dim=1)


def _pack(levels: Tensor) -> Tensor:
    return torch._convert_weight_to_int4pack(levels[:, ::2] << 4 | levels[:, 1::2], INNER_TILES)


def _by_channel(packed: Tensor, groups: int, interleaved: int) -> Tensor:
    """Views the packed bytes as [run of channels][channel][group][byte]."""
    return packed.view(torch.uint8).view(-1, groups, interleaved, GROUP // 2).transpose(1, 2)


def _levels(nibbles: Tensor) -> Tensor:
    """Gives [channel][group][input], with the inputs in their packed order."""
    levels = nibbles.new_empty((2, *nibbles.shape))
    torch.bitwise_and(nibbles, 15, out=levels[0])
    torch.bitwise_right_shift(nibbles, 4, out=levels[1])
    return torch.cat(levels.unbind(), dim=-1).flatten(0, 1)


@cache
def _packed_layout(device: torch.device) -> tuple[int, Tensor]:
    """Gives how many channels the device interleaves, and which input lies at each place in a group.

    PyTorch documents no layout, so the order is learnt by packing the two digits of each input's number.
    """
    interleaved = 1 if device.type == "mps" else 8
    inputs = torch.arange(GROUP, dtype=torch.uint8, device=device).repeat(OUTPUT_MULTIPLE, 2)
    low, high = (_levels(_by_channel(_pack(d), 2, interleaved))[0, 0] for d in (inputs & 15, inputs >> 4))
    return interleaved, (high << 4 | low).long()


def _padded_rows(matrix: Tensor, chunk: slice, device: torch.device) -> Tensor:
    rows = matrix[chunk].to(device).float()
    return F.pad(rows, (0, 0, 0, -len(rows) % OUTPUT_MULTIPLE))


def _store_int8(
    pads_from: int, matrix: Tensor, device: torch.device, dtype: torch.dtype
) -> ChannelInt8Matrix:
    outputs, inputs = matrix.shape
    levels = torch.empty(_padded(outputs), inputs, dtype=torch.int8, device=device)
    scales = torch.empty(len(levels), dtype=dtype, device=device)
    for chunk in row_chunks(outputs, inputs):
        levels[chunk], scales[chunk] = round_to_int8(_padded_rows(matrix, chunk, device), dtype)
    return ChannelInt8Matrix(levels, scales, outputs, pads_from)


def _store_int4(matrix: Tensor, device: torch.device, dtype: torch.dtype) -> PackedInt4Matrix:
    outputs, inputs = matrix.shape
    pieces = []
    scales_and_zeros = torch.empty(inputs // GROUP, _padded(outputs), 2, dtype=dtype, device=device)
    for chunk in row_chunks(outputs, inputs):
        rows = _padded_rows(matrix, chunk, device)
        levels, scales, zeros = round_to_int4(rows.unflatten(1, (-1, GROUP)), dtype)
        pieces.append(_pack(levels.flatten(1)))
        scales_and_zeros[:, chunk, 0] = scales.T
        scales_and_zeros[:, chunk, 1] = ((MIDDLE_LEVEL - zeros) * scales).T
    return PackedInt4Matrix(torch.cat(pieces), scales_and_zeros, outputs)


def _padded(outputs: int) -> int:
    return outputs + -outputs % OUTPUT_MULTIPLE


def channel_int8(pads_from: int) -> WeightFormat:
    return WeightFormat(
        partial(_store_int8, pads_from), lambda outputs, inputs: _padded(outputs) * (inputs + 2)
    )


CHANNEL_INT8 = channel_int8(pads_from=2)
PACKED_INT4 = WeightFormat(
    _store_int4, lambda outputs, inputs: _padded(outputs) * inputs // GROUP * (GROUP // 2 + 4)
)
