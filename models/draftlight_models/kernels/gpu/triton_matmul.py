"""This multiplies a few rows by a quantised matrix, reading each weight once. It needs Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formats import GROUP, PANEL, QuantisedMatrix

ENOUGH_PROGRAMS = 512  # to keep a large card's memory busy; narrow matrices are split along their inputs
MOST_SPLITS = 8
LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 4}


@triton.jit  # type: ignore[untyped-decorator]
def multiply_tiles(
    x: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    GROUPS: tl.constexpr,
    SPLITS: tl.constexpr,
    ROW_TILE: tl.constexpr,
    PANEL: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_BYTES: tl.constexpr,
) -> None:
    """One program sums one panel over one split of the groups. The weights are the dot's left operand."""
    panel = tl.program_id(0)
    split = tl.program_id(1)
    channel = tl.arange(0, PANEL)
    byte = tl.arange(0, TILE_BYTES)
    row = tl.arange(0, ROW_TILE)
    is_real = row[None, :] < rows
    total = tl.zeros((PANEL, ROW_TILE), tl.float32)
    for step in range(GROUPS // SPLITS):
        group = split * (GROUPS // SPLITS) + step
        channels = (panel * GROUPS + group).to(tl.int64) * PANEL + channel
        tile = tl.load(levels + channels[:, None] * TILE_BYTES + byte[None, :])
        inputs = x + row[None, :] * (GROUPS * GROUP) + group * GROUP + byte[:, None]
        first = tl.load(inputs, mask=is_real, other=0.0)
        # Levels are small integers, exact in any float type, so the scale can wait until after the dot.
        if TILE_BYTES == GROUP:
            product = tl.dot(tile.to(first.dtype), first, input_precision="ieee")
        else:
            second = tl.load(inputs + TILE_BYTES, mask=is_real, other=0.0)
            zero = tl.load(zeros + channels).to(first.dtype)[:, None]
            product = tl.dot((tile & 15).to(first.dtype) - zero, first, input_precision="ieee")
            product = tl.dot((tile >> 4 & 15).to(first.dtype) - zero, second, product, input_precision="ieee")
        total += product * tl.load(scales + channels).to(tl.float32)[:, None]
    width = tl.num_programs(0) * PANEL
    tl.store(
        out + (split * rows + row[None, :]) * width + panel * PANEL + channel[:, None], total, mask=is_real
    )


def constants_for(rows: int, levels: Tensor) -> dict[str, int]:
    """The split depends on the matrix alone, so that the order of a sum does not change with the rows."""
    panels, groups, _, tile_bytes = levels.shape
    wanted = min(-(-ENOUGH_PROGRAMS // panels), MOST_SPLITS)
    return {
        "GROUPS": groups,
        "SPLITS": max(count for count in range(1, wanted + 1) if groups % count == 0),
        "ROW_TILE": 16 if rows <= 16 else 32,
        "PANEL": PANEL,
        "GROUP": GROUP,
        "TILE_BYTES": tile_bytes,
    }


def _empty_sums(x: Tensor, levels: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    splits = constants_for(len(x), levels)["SPLITS"]
    return x.new_empty((splits, len(x), len(levels) * PANEL), dtype=torch.float32)


@torch.library.custom_op("draftlight::partial_sums", mutates_args=())
def partial_sums(x: Tensor, levels: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """This is an operator of its own, so that torch.compile calls the kernel as it is."""
    out = _empty_sums(x, levels, scales, zeros)
    constants = constants_for(len(x), levels)
    arguments = (x.contiguous(), levels, scales, scales if zeros is None else zeros, out, len(x))
    multiply_tiles[len(levels), len(out)](*arguments, **constants, **LAUNCH_OPTIONS)
    return out


partial_sums.register_fake(_empty_sums)


def triton_linear(x: Tensor, matrix: QuantisedMatrix) -> Tensor:
    """Multiplies at most 32 rows by the matrix."""
    sums: Tensor = partial_sums(x, matrix.levels, matrix.scales, matrix.zeros)
    return sums.sum(0)[:, : matrix.outputs].to(x.dtype)
