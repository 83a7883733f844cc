"""These kernels multiply by a quantised matrix: directly for a few rows, and through cuBLAS for many."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...kv_cache import MAX_TREE_ROWS
from ..formats import GROUP, row_chunks
from ..tiles import PANEL, Tiles
from .experts import Routes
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


@triton.jit
def _products(
    x: tl.tensor,
    row: tl.tensor,
    matrix: tl.tensor,
    panel: tl.tensor,
    groups: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    TYPE: tl.constexpr,
    OCTETS: tl.constexpr,
    IN_PAIRS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Gives [channel][row] for one panel, from step `first` to `end`. An empty TYPE means floats."""
    STEPS: tl.constexpr = TILE_OCTETS // OCTETS
    order = paired_order() if IN_PAIRS else tl.arange(0, 8 * OCTETS)
    inputs = row[None, :] * groups * INPUTS + order[:, None]
    if len(TYPE):
        tiles = panel_of(matrix, panel, groups, TYPE)
    else:
        channel = panel.to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
        tiles = matrix + channel * groups * INPUTS + order[None, :]
    total = tl.zeros((CHANNELS, row.shape[0]), tl.float32)
    # Naming the stages here has every load fetched ahead, the scales' too.
    for step in tl.range(first, end, num_stages=STAGES):
        values = tl.load(x + step * 8 * OCTETS + inputs)
        if not len(TYPE):
            weights = tl.load(tiles + step * 8 * OCTETS)
        elif IN_PAIRS:
            weights = paired_weights(tiles, step, values.dtype, TYPE)
        else:
            weights = float_weights(tiles, step // STEPS, step % STEPS * OCTETS, OCTETS, TYPE)
        total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
    return total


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
    first = split * groups // splits * STEPS
    end = (split + 1) * groups // splits * STEPS
    # Padding repeats the last row, which spares the loop a mask.
    total = _products(
        x, tl.minimum(row, rows - 1), matrix, panel, groups, first, end, TYPE, OCTETS, IN_PAIRS, STAGES
    )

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


@triton.jit(do_not_specialize=["experts", "rows", "picks_per_row", "groups"])
def multiply_experts(
    x: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    routes: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    picks_per_row: tl.tensor,
    groups: tl.tensor,
    TYPE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OCTETS: tl.constexpr,
    IN_PAIRS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One program sums one panel of one expert, for a tile of its picks. Those with no tile end at once."""
    counts, picks, tiles = routes
    if tl.program_id(0) >= tl.load(counts + experts):
        return
    first = tl.load(tiles + tl.program_id(0))
    expert = first // rows
    end = expert * rows + tl.load(counts + expert)
    place = first + tl.arange(0, ROW_TILE)
    pick = tl.load(picks + tl.minimum(place, end - 1))
    panel = expert * tl.num_programs(1) + tl.program_id(1)
    steps = groups * (TILE_OCTETS // OCTETS)
    total = _products(
        x, pick // picks_per_row, matrix, panel, groups, 0, steps, TYPE, OCTETS, IN_PAIRS, STAGES
    )
    channel = tl.arange(0, CHANNELS)[:, None]
    if bias is not None:
        total += tl.load(bias + panel * CHANNELS + channel).to(tl.float32)
    results = out + (pick[None, :] * tl.num_programs(1) + tl.program_id(1)) * CHANNELS + channel
    tl.store(results, total, mask=place[None, :] < end)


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
    row_tile = _row_tile(len(x), tensor_cores)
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
        **_constants(matrix, row_tile, tensor_cores),
    )


def routed_row_tile(rows: int, tensor_cores: bool) -> int:
    """Few of a round's rows share an expert, and many of a prompt's."""
    return _row_tile(rows if rows == 1 or rows > MAX_TREE_ROWS else 4, tensor_cores)


def multiply_routed(
    out: Tensor,
    x: Tensor,
    matrix: Tiles | Tensor,
    bias: Tensor | None,
    routes: Routes,
    row_tile: int,
    tensor_cores: bool,
) -> None:
    """`out` has a row for each pick. `x` has one for each pick too, or else for each row of the pass."""
    experts = len(routes.counts) - 1
    multiply_experts[len(routes.tiles), out.shape[1] // PANEL](
        x,
        pointers(matrix) if isinstance(matrix, Tiles) else matrix,
        *(
            bias,
            out,
            tuple(routes),
            experts,
            len(routes.picks) // experts,
            len(out) // len(x),
            x.shape[1] // GROUP,
        ),
        **_constants(matrix, row_tile, tensor_cores),
    )


def _row_tile(rows: int, tensor_cores: bool) -> int:
    """Tensor cores take 8 rows, or on AMD 16, in the time of one. Without them, padding costs time."""
    smallest, largest = (8 if torch.version.hip is None else 16, 32) if tensor_cores else (1, 16)
    return int(min(max(triton.next_power_of_2(rows), smallest), largest))


def _constants(matrix: Tiles | Tensor, row_tile: int, tensor_cores: bool) -> dict[str, object]:
    is_fast = tensor_cores and torch.version.hip is None
    return {
        "TYPE": described(matrix.type) if isinstance(matrix, Tiles) else (),
        "ROW_TILE": row_tile,
        "OCTETS": TILE_OCTETS.value if is_fast else (AMD_STEP if tensor_cores else FMA_STEP) // 8,
        "IN_PAIRS": is_fast and isinstance(matrix, Tiles),
        "STAGES": 4 if is_fast else 2,
        "num_warps": 4,
    }


def multiply_dequantised(out: Tensor, x: Tensor, matrix: Tiles, adds: bool) -> None:
    """Writes or adds matrix(x) to `out`, dequantising a part of the matrix at a time."""
    for rows in row_chunks(matrix.outputs, matrix.inputs):
        weights = x.new_empty((rows.stop - rows.start, matrix.inputs))
        dequantise_tiles[matrix.levels.shape[1], len(weights) // PANEL](
            pointers(matrix), weights, rows.start // PANEL, described(matrix.type)
        )
        columns = out[:, rows]
        columns.addmm_(x, weights[: columns.shape[1]].T, beta=int(adds))
