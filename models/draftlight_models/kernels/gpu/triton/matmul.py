"""These kernels multiply by a quantised matrix: directly for a few rows, and through cuBLAS for many."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import row_chunks
from ..tiles import PANEL, Tiles
from .tiles import (
    CHANNELS,
    INPUTS,
    TILE_OCTETS,
    described,
    float_weights,
    paired_order,
    paired_weights,
    panel_of,
    pointers,
)

PROGRAMS_PER_MULTIPROCESSOR = 3  # each has three tiles on their way, which together hide memory's latency
LEAST_GROUPS = 4  # a split that is shorter spends its time starting and ending
AMD_STEP = 32  # inputs; a whole tile of float32 weights would spill there
FMA_STEP = 16  # without tensor cores a dot keeps both operands in registers, so it must be short


@triton.jit(
    do_not_specialize=["rows", "outputs", "out_width", "groups", "adds"],
    do_not_specialize_on_alignment=["out"],
)
def multiply_tiles(
    x: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    partial_sums: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    out_width: tl.tensor,
    groups: tl.tensor,
    adds: tl.tensor,
    TYPE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OCTETS: tl.constexpr,
    IN_PAIRS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One program sums one panel over one split of the inputs, for one tile of rows.

    The weights are the dot's left operand, so that eight rows fill a tensor core.
    """
    row = tl.program_id(0) * ROW_TILE + tl.arange(0, ROW_TILE)
    panel = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    is_real = row[None, :] < rows

    STEPS: tl.constexpr = TILE_OCTETS // OCTETS  # in a tile
    tiles = panel_of(matrix, panel, groups, TYPE)
    # Padding repeats the last row, which spares the loop a mask.
    order = paired_order() if IN_PAIRS else tl.arange(0, 8 * OCTETS)
    inputs = tl.minimum(row, rows - 1)[None, :] * groups * INPUTS + order[:, None]
    total = tl.zeros((CHANNELS, ROW_TILE), tl.float32)
    first = split * groups // splits * STEPS
    # Naming the stages here has every load fetched ahead, the scales' too.
    for step in tl.range(first, (split + 1) * groups // splits * STEPS, num_stages=STAGES):
        values = tl.load(x + step * 8 * OCTETS + inputs)
        if IN_PAIRS:
            weights = paired_weights(tiles, step, values.dtype, TYPE)
        else:
            weights = float_weights(tiles, step // STEPS, step % STEPS * OCTETS, OCTETS, TYPE)
        total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")

    column = panel * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    is_last = splits == 1
    if splits > 1:
        # The last program to finish adds up the splits in their order, so its sum never varies.
        width = tl.num_programs(1) * CHANNELS
        own_sums = partial_sums + row[None, :] * width + column
        tl.store(own_sums + split * rows * width, total, mask=is_real)
        counter = arrivals + panel * tl.num_programs(0) + tl.program_id(0)
        tl.debug_barrier()  # every thread has stored its part before one of them says so
        is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == splits - 1
        if is_last:
            tl.store(counter, 0)
            total = tl.zeros((CHANNELS, ROW_TILE), tl.float32)
            for other in range(splits):
                # ".cg" reads past this multiprocessor's own cache, which other programs do not update.
                total += tl.load(own_sums + other * rows * width, is_real, 0.0, cache_modifier=".cg")
    if is_last:
        results = out + row[None, :] * out_width + column
        is_result = is_real & (column < outputs)
        total += tl.load(results, mask=is_result & (adds != 0), other=0.0).to(tl.float32)
        tl.store(results, total, mask=is_result)


@triton.jit(do_not_specialize=["first_panel"])
def dequantise_tiles(matrix: tl.tensor, out: tl.tensor, first_panel: tl.tensor, TYPE: tl.constexpr) -> None:
    """One program writes one tile's weights into a plain [output][input] matrix."""
    group = tl.program_id(0)
    groups = tl.num_programs(0)
    panel = tl.program_id(1)
    weights = float_weights(panel_of(matrix, first_panel + panel, groups, TYPE), group, 0, TILE_OCTETS, TYPE)
    channel = panel * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    tl.store(out + (channel * groups + group) * INPUTS + tl.arange(0, INPUTS)[None, :], weights)


def multiply_directly(
    out: Tensor, x: Tensor, matrix: Tiles, adds: bool, tensor_cores: bool, arrivals: Tensor
) -> None:
    """Writes or adds matrix(x) to `out`.

    `arrivals` holds a zero for each of the programs that would fill the card, and is left that way.
    """
    panels, groups = matrix.levels.shape[:2]
    is_amd = torch.version.hip is not None
    in_pairs = tensor_cores and not is_amd
    # Tensor cores take 8 rows, or on AMD 16, in the time of one. Without them every padding row is paid for.
    smallest, largest = (16 if is_amd else 8, 32) if tensor_cores else (1, 16)
    row_tile = min(max(triton.next_power_of_2(len(x)), smallest), largest)
    row_tiles = triton.cdiv(len(x), row_tile)
    splits = max(min(triton.cdiv(len(arrivals), panels * row_tiles), groups // LEAST_GROUPS), 1)
    partial_sums = x.new_empty((splits if splits > 1 else 0, len(x), panels * PANEL), dtype=torch.float32)
    multiply_tiles[row_tiles, panels, splits](
        x,
        pointers(matrix),
        out,
        partial_sums,
        arrivals,
        len(x),
        matrix.outputs,
        out.stride(0),
        groups,
        int(adds),
        TYPE=described(matrix.type),
        ROW_TILE=row_tile,
        OCTETS=TILE_OCTETS.value if in_pairs else (AMD_STEP if tensor_cores else FMA_STEP) // 8,
        IN_PAIRS=in_pairs,
        STAGES=4 if in_pairs else 2,
        num_warps=4,
    )


def multiply_dequantised(out: Tensor, x: Tensor, matrix: Tiles, adds: bool) -> None:
    """Writes or adds matrix(x) to `out`, dequantising a part of the matrix at a time."""
    for rows in row_chunks(matrix.outputs, matrix.inputs):
        weights = x.new_empty((rows.stop - rows.start, matrix.inputs))
        dequantise_tiles[matrix.levels.shape[1], len(weights) // PANEL](
            pointers(matrix), weights, rows.start // PANEL, described(matrix.type)
        )
        columns = out[:, rows]
        columns.addmm_(x, weights[: columns.shape[1]].T, beta=int(adds))
