"""This is Gated DeltaNet in three launches. kernels/delta_rule.py gives the rule.

The backlog's bounds are read on the device, so one CUDA graph serves every outcome of the round before.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftlight_models.config.layers import DeltaNetSpec

from ...delta_rule import UNIT_EPSILON
from ...interface import DeltaWeights
from ...kv_cache import MAX_TREE_ROWS, DeltaCache, Placement

COLUMN_TILE = 16  # of a state; columns do not meet, so narrow tiles give a card enough programs
TREE_ROWS = tl.constexpr(MAX_TREE_ROWS)
EPSILON = tl.constexpr(UNIT_EPSILON)


@triton.jit
def _parent(slot: tl.tensor, start: tl.tensor, ancestors: tl.tensor) -> tl.tensor:
    """Gives the slot of the token before this one. Only a chain has rows past the last bit."""
    row = slot - start
    lanes = tl.arange(0, TREE_ROWS)
    bits = tl.load(ancestors + tl.maximum(row, 0)).to(tl.int32)
    latest = tl.max(tl.where((lanes < row) & (bits >> lanes & 1 != 0), lanes, -1), 0)
    return tl.where((row > 0) & (row < TREE_ROWS), start + latest, slot - 1)


@triton.jit
def _inputs(
    own: tl.tensor, logged: tl.tensor, channel: tl.tensor, is_own: tl.tensor, is_wanted: tl.tensor
) -> tl.tensor:
    """Reads a token's inputs from its row of the pass, or else from the log."""
    from_pass = tl.load(own + channel, mask=is_wanted & is_own, other=0.0)
    return (from_pass + tl.load(logged + channel, mask=is_wanted & ~is_own, other=0.0)).to(tl.float32)


@triton.jit(
    do_not_specialize=["rows", "capacity"], do_not_specialize_on_alignment=["slots", "ancestors", "bounds"]
)
def prepare_update(
    projected: tl.tensor,
    log: tl.tensor,
    convolution: tl.tensor,
    decay: tl.tensor,
    slots: tl.tensor,
    ancestors: tl.tensor,
    bounds: tl.tensor,
    vectors: tl.tensor,
    gates: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    TILED_HEADS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program convolves one token's query, key and value for one head, and works out its two gates."""
    CONVOLVED: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    LOGGED: tl.constexpr = CONVOLVED + 2 * HEADS
    head = tl.program_id(1)
    update = tl.program_id(0) * HEADS + head
    start = tl.load(slots).to(tl.int32)
    slot = tl.load(bounds).to(tl.int32) + tl.program_id(0)
    if slot < start + rows:
        key_head = head % KEY_HEADS if TILED_HEADS else head // (HEADS // KEY_HEADS)
        # The tile's rows are the query, the key and the value. The fourth only makes a power of two.
        part = tl.arange(0, 4)[:, None]
        dim = tl.arange(0, TILE)[None, :]
        is_real = tl.where(part < 2, dim < KEY_DIM, (part == 2) & (dim < VALUE_DIM))
        channel = part * KEY_HEADS * KEY_DIM + tl.where(part < 2, key_head * KEY_DIM, head * VALUE_DIM) + dim
        mixed = tl.zeros((4, TILE), tl.float32)
        for back in tl.static_range(TAPS):
            own = projected + (slot - start) * (LOGGED + HEADS * VALUE_DIM)
            logged = log + tl.maximum(slot, 0) % capacity * LOGGED
            if back == 0:
                strength = tl.sigmoid(_inputs(own, logged, CONVOLVED + head, slot >= start, slot >= 0))
                step = _inputs(own, logged, CONVOLVED + HEADS + head, slot >= start, slot >= 0)
                step += tl.load(decay + HEADS + head).to(tl.float32)
                softplus = tl.maximum(step, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(step)))
                tl.store(gates + 2 * update, strength)
                tl.store(gates + 2 * update + 1, tl.exp(-tl.load(decay + head).to(tl.float32) * softplus))
            weights = tl.load(convolution + (TAPS - 1 - back) * CONVOLVED + channel, mask=is_real, other=0.0)
            mixed += _inputs(own, logged, channel, slot >= start, is_real & (slot >= 0)) * weights.to(
                tl.float32
            )
            slot = _parent(slot, start, ancestors)
        mixed *= tl.sigmoid(mixed)
        to_unit = tl.rsqrt(tl.sum(mixed * mixed, 1)[:, None] + EPSILON)
        mixed *= tl.where(part < 2, to_unit, 1.0) * tl.where(part == 0, KEY_DIM**-0.5, 1.0)
        tl.store(vectors + (update * 3 + part) * TILE + dim, mixed, mask=part < 3)


@triton.jit
def _advanced(
    state: tl.tensor,
    vectors: tl.tensor,
    gates: tl.tensor,
    update: tl.tensor,
    column: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    key = tl.load(vectors + (update * 3 + 1) * TILE + tl.arange(0, TILE))[:, None]
    value = tl.load(vectors + (update * 3 + 2) * TILE + column)
    state *= tl.load(gates + 2 * update + 1)
    correction = (value - tl.sum(key * state, 0)) * tl.load(gates + 2 * update)
    return state + key * correction[None, :]


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["slots", "ancestors", "bounds"])
def scan_columns(
    states: tl.tensor,
    vectors: tl.tensor,
    gates: tl.tensor,
    slots: tl.tensor,
    ancestors: tl.tensor,
    bounds: tl.tensor,
    results: tl.tensor,
    rows: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program takes some columns of one head's state through the backlog, and then through every row."""
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    dim = tl.arange(0, TILE)
    cells = states + (head * KEY_DIM + dim[:, None]) * VALUE_DIM + column[None, :]
    is_cell = (dim[:, None] < KEY_DIM) & (column[None, :] < VALUE_DIM)
    first = tl.load(bounds).to(tl.int32)
    settled = tl.load(bounds + 1).to(tl.int32) - first
    backlog = tl.load(slots).to(tl.int32) - first

    state = tl.load(cells, mask=is_cell, other=0.0)
    for index in range(settled):
        state = _advanced(state, vectors, gates, index * heads + head, column, TILE)
    tl.store(cells, state, mask=is_cell & (settled > 0))
    for index in range(settled, backlog):
        state = _advanced(state, vectors, gates, index * heads + head, column, TILE)

    before_pass = state
    for row in range(rows):
        # A row that starts a branch goes back, and replays its ancestors.
        bits = tl.load(ancestors + row).to(tl.int32)
        if (row > 0) & (bits >> tl.minimum(tl.maximum(row - 1, 0), TREE_ROWS - 1) & 1 == 0):
            state = before_pass
            for other in range(row):
                if bits >> other & 1 != 0:
                    state = _advanced(state, vectors, gates, (backlog + other) * heads + head, column, TILE)
        update = (backlog + row) * heads + head
        state = _advanced(state, vectors, gates, update, column, TILE)
        query = tl.load(vectors + update * 3 * TILE + dim)[:, None]
        tl.store(
            results + (row * heads + head) * VALUE_DIM + column, tl.sum(query * state, 0), column < VALUE_DIM
        )


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["slots"])
def gate_and_log(
    results: tl.tensor,
    projected: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    log: tl.tensor,
    slots: tl.tensor,
    capacity: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    LOGGED: tl.constexpr,
    TILE: tl.constexpr,
    LOG_TILE: tl.constexpr,
) -> None:
    """One program norms and gates one head of one row, and copies a share of that row into the log."""
    row = tl.program_id(0)
    head = tl.program_id(1)
    own = projected + row * (LOGGED + HEADS * VALUE_DIM)
    dim = tl.arange(0, TILE)
    is_real = dim < VALUE_DIM
    place = (row * HEADS + head) * VALUE_DIM + dim
    result = tl.load(results + place, mask=is_real, other=0.0)
    result *= tl.rsqrt(tl.sum(result * result, 0) / VALUE_DIM + epsilon)
    gate = tl.load(own + LOGGED + head * VALUE_DIM + dim, mask=is_real, other=0.0).to(tl.float32)
    result *= tl.load(gain + dim, mask=is_real, other=0.0).to(tl.float32) * gate * tl.sigmoid(gate)
    tl.store(out + place, result, mask=is_real)

    channel = head * LOG_TILE + tl.arange(0, LOG_TILE)
    inputs = tl.load(own + channel, mask=channel < LOGGED)
    tl.store(log + tl.load(slots + row) % capacity * LOGGED + channel, inputs, mask=channel < LOGGED)


def delta_rule(
    spec: DeltaNetSpec,
    projected: Tensor,
    weights: DeltaWeights,
    cache: DeltaCache,
    placement: Placement,
    epsilon: float,
) -> Tensor:
    """The placement's mask holds each row's ancestor bits."""
    assert placement.backlog
    bounds, most_settled, most_replayed = placement.backlog
    rows = len(projected)
    heads = spec.value_heads
    capacity = cache.log.shape[1]
    tile = triton.next_power_of_2(max(spec.key_dim, spec.value_dim, COLUMN_TILE))
    updates = most_settled + most_replayed + rows
    vectors = projected.new_empty((updates, heads, 3, tile), dtype=torch.float32)
    gates = vectors.new_empty((updates, heads, 2))
    results = vectors.new_empty((rows, spec.width))
    out = projected.new_empty((rows, spec.width))
    rows_of_pass = (placement.slots, placement.mask, bounds)
    prepare_update[updates, heads](
        *(
            projected,
            cache.log,
            weights.convolution,
            weights.decay,
            *rows_of_pass,
            vectors,
            gates,
            rows,
            capacity,
        ),
        *(spec.key_heads, heads, spec.key_dim, spec.value_dim, spec.taps, spec.tiled_heads, tile),
    )
    scan_columns[triton.cdiv(spec.value_dim, COLUMN_TILE), heads](
        *(cache.state, vectors, gates, *rows_of_pass, results, rows),
        *(spec.key_dim, spec.value_dim, tile, COLUMN_TILE),
        num_warps=2,
    )
    gate_and_log[rows, heads](
        *(results, projected, weights.gain, out, cache.log, placement.slots, capacity, epsilon),
        *(heads, spec.value_dim, spec.logged, tile, triton.next_power_of_2(triton.cdiv(spec.logged, heads))),
        num_warps=1,
    )
    return out
