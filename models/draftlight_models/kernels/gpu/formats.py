"""This defines weight-only int8 and int4 matrices for GPUs, and their arithmetic in plain PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PANEL = 64  # output channels in a tile
GROUP = 64  # inputs in a tile; each channel has its own scale for them
CHUNK_VALUES = 1 << 24  # weights that are in floating point at any one time


class QuantisedMatrix(NamedTuple):
    """A weight is (level - zero) * scale. Tiles lie end to end, so a kernel reads whole memory lines."""

    levels: Tensor  # int8 [panel][group][channel][input]; for int4, input j + 32 is the high half of byte j
    scales: Tensor  # float16 [panel][group][channel]
    zeros: Tensor | None  # like the scales; None for int8, which is symmetric
    outputs: int  # channels before padding

    def inputs(self) -> int:
        return self.levels.shape[1] * GROUP


def stored_bytes(outputs: int, inputs: int, bits: int) -> int:
    per_group = GROUP + 2 if bits == 8 else GROUP // 2 + 4
    return (outputs + -outputs % PANEL) * (inputs // GROUP) * per_group


def quantise(matrix: Tensor, bits: int, device: torch.device) -> QuantisedMatrix:
    """Moves a few rows to the device at a time, so that a model that fits only when quantised does load."""
    outputs, inputs = matrix.shape
    shape = (-(-outputs // PANEL), inputs // GROUP, PANEL)
    levels = torch.empty(*shape, GROUP * bits // 8, dtype=torch.int8, device=device)
    scales = torch.empty(shape, dtype=torch.float16, device=device)
    zeros = torch.empty_like(scales) if bits == 4 else None
    for panels in _chunks(shape[0], inputs):
        rows = matrix[panels.start * PANEL : panels.stop * PANEL].to(device).float()
        tiles = F.pad(rows, (0, 0, 0, -len(rows) % PANEL)).view(-1, PANEL, shape[1], GROUP).transpose(1, 2)
        if zeros is None:
            scales[panels] = tiles.abs().amax(-1) / 127
            levels[panels] = (tiles / _divisor(scales[panels])).round().clamp(-127, 127).to(torch.int8)
            continue
        low = tiles.amin(-1).clamp(max=0)
        high = tiles.amax(-1).clamp(min=0)
        scales[panels] = (high - low) / 15
        zero = (-low[..., None] / _divisor(scales[panels])).round().clamp(0, 15)
        nibbles = ((tiles / _divisor(scales[panels])).round() + zero).clamp(0, 15).to(torch.uint8)
        zeros[panels] = zero.squeeze(-1)
        levels[panels] = (nibbles[..., : GROUP // 2] | nibbles[..., GROUP // 2 :] << 4).view(torch.int8)
    return QuantisedMatrix(levels, scales, zeros, outputs)


def rows_of(matrix: QuantisedMatrix, rows: Tensor, dtype: torch.dtype) -> Tensor:
    return _widen(matrix, (rows // PANEL, slice(None), rows % PANEL), dtype).flatten(1)


def reference_linear(x: Tensor, matrix: QuantisedMatrix) -> Tensor:
    """Widens the weights and multiplies: right for many rows, and slow for few."""
    pieces = [
        F.linear(x, _widen(matrix, (panels,), x.dtype).transpose(1, 2).reshape(-1, x.shape[1]))
        for panels in _chunks(len(matrix.levels), x.shape[1])
    ]
    return torch.cat(pieces, dim=1)[:, : matrix.outputs]


def _widen(matrix: QuantisedMatrix, where: tuple[Tensor | slice, ...], dtype: torch.dtype) -> Tensor:
    levels = matrix.levels[where]
    if matrix.zeros is not None:
        levels = torch.cat([levels & 15, levels >> 4 & 15], dim=-1) - matrix.zeros[where].unsqueeze(-1)
    return (levels.float() * matrix.scales[where].unsqueeze(-1)).to(dtype)


def _divisor(scales: Tensor) -> Tensor:
    return scales.float().clamp(min=1e-12).unsqueeze(-1)


def _chunks(panels: int, inputs: int) -> list[slice]:
    size = max(CHUNK_VALUES // (PANEL * inputs), 1)
    return [slice(first, first + size) for first in range(0, panels, size)]
