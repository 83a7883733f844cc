"""A format stores quantised matrices on a GPU. This holds what all formats share, such as the rounding."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..interface import Matrix

GROUP = 64  # inputs that share a scale
CHUNK_VALUES = 1 << 24  # weights that are in floating point at any one time
CHUNK_MULTIPLE = 64  # rows; no format packs more of them together


class WeightFormat(NamedTuple):
    """A format's matrices have `linear(x)`, `part(outputs)` and, to embed, `rows(tokens, dtype)`."""

    store: Callable[[Tensor, torch.device, torch.dtype], Matrix]
    stored_bytes: Callable[[int, int], int]  # from the numbers of outputs and inputs


class FormatSet(NamedTuple):
    """These are the formats that one GPU has kernels for."""

    formats: Mapping[int, WeightFormat]  # by bits
    fast_quants: tuple[str, ...] = ()  # those that read the weights once for a whole draft, widest first


def round_to_int8(weights: Tensor, scale_type: torch.dtype) -> tuple[Tensor, Tensor]:
    """Gives the levels, and a scale for each run along the last dimension."""
    scales = (weights.abs().amax(-1) / 127).to(scale_type)
    return (weights / _divisor(scales)).round().clamp(-127, 127).to(torch.int8), scales


def round_to_int4(weights: Tensor, scale_type: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Gives levels from 0 to 15, and a scale and a zero for each run along the last dimension."""
    low = weights.amin(-1).clamp(max=0)
    high = weights.amax(-1).clamp(min=0)
    scales = ((high - low) / 15).to(scale_type)
    zeros = (-low[..., None] / _divisor(scales)).round().clamp(0, 15)
    levels = ((weights / _divisor(scales)).round() + zeros).clamp(0, 15).to(torch.uint8)
    return levels, scales, zeros.squeeze(-1)


def row_chunks(outputs: int, inputs: int) -> list[slice]:
    """Divides a matrix's rows into runs of at most about CHUNK_VALUES weights. The last may overshoot."""
    size = max(CHUNK_VALUES // (CHUNK_MULTIPLE * inputs), 1) * CHUNK_MULTIPLE
    end = outputs + -outputs % CHUNK_MULTIPLE
    return [slice(first, min(first + size, end)) for first in range(0, end, size)]


def _divisor(scales: Tensor) -> Tensor:
    return scales.float().clamp(min=1e-12).unsqueeze(-1)
