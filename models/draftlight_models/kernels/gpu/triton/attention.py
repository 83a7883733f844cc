"""This is attention over the filled part of the cache, with the keys split among many programs.

The filled length is read on the device, so one CUDA graph serves every length of chat.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftlight_models.config.layers import AttentionSpec

from ...kv_cache import MAX_TREE_ROWS, LayerCache, Placement
from .fused import LEVELS
from .matmul import FMA_STEP

PROGRAMS_PER_MULTIPROCESSOR = 2
LEAST_PROGRAMS = 128
MOST_SPLITS = 32  # for four key heads or more; fewer get as many programs in all
MERGED_TILE = 4096  # partial results that one program reads
KEYS_PER_QUERY = 4  # a split has at least this many, or its partial results would outweigh its keys
NO_WINDOW = 1 << 30
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit(
    do_not_specialize=["rows", "group", "row_heads", "capacity", "window", "lookahead"],
    do_not_specialize_on_alignment=["positions", "slots", "ancestors"],
)
def attend_to_split(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    ancestors: tl.tensor,
    out: tl.tensor,
    partial_out: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    rows: tl.tensor,
    group: tl.tensor,
    row_heads: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    lookahead: tl.tensor,
    scale: tl.tensor,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    DIM_STEP: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    LEAST_KEYS: tl.constexpr,
    TREE_ROWS: tl.constexpr,
    RING: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """One program takes one key head, one split of its keys, and a tile of the queries that share it.

    A query is a row with one of the `group` heads. The softmax is FlashAttention's running one, in base 2.
    A row sees `lookahead` later rows of its pass, which is none if attention is causal.
    """
    kv_head = tl.program_id(1)
    kv_heads = tl.num_programs(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    first_query = tl.program_id(0) * QUERY_TILE
    query = first_query + tl.arange(0, QUERY_TILE)
    row = tl.minimum(query // group, rows - 1)
    head = kv_head * group + query % group
    dim = tl.arange(0, DIM_TILE)[None, :]
    is_dim = dim < HEAD_DIM

    # The keys run from the first row's window to this tile's last row. A short chat leaves splits empty.
    start = tl.load(slots).to(tl.int32)
    first = tl.maximum(start - window + 1, 0)
    end = start + tl.minimum((first_query + QUERY_TILE - 1) // group + 1 + lookahead, rows)
    share = tl.maximum(tl.cdiv(end - first, splits * KEY_TILE) * KEY_TILE, LEAST_KEYS)
    first += split * share
    end = tl.minimum(first + share, end)

    queries = qkv + (row * row_heads + head)[:, None] * HEAD_DIM
    q = tl.load(queries + dim, is_dim, 0.0)
    oldest = tl.load(positions + row).to(tl.int32)[:, None] - window
    ancestor_bits = tl.load(ancestors + row).to(tl.int32)[:, None]
    last_seen = tl.minimum(row + lookahead, rows - 1)[:, None]
    head_start = kv_head.to(tl.int64) * capacity
    top = tl.full((QUERY_TILE,), -1e30, tl.float32)
    weight = tl.zeros((QUERY_TILE,), tl.float32)
    if sinks is not None:  # the first split starts as if it had seen a key with no value
        top = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * LOG2_E, top)
        weight = tl.where(split == 0, 1.0, weight)
    total = tl.zeros((QUERY_TILE, DIM_TILE), tl.float32)
    for tile in range(first, end, KEY_TILE):
        slot = tile + tl.arange(0, KEY_TILE)
        cached = head_start + (slot % capacity if RING else slot)
        place = cached[:, None] * HEAD_DIM
        is_filled = slot[:, None] < end
        v = tl.load(values + place + dim, mask=is_filled & is_dim, other=0.0).to(q.dtype)
        if DIM_STEP == DIM_TILE:
            k = tl.load(keys + place + dim, mask=is_filled & is_dim, other=0.0).to(q.dtype)
            products = tl.dot(q, tl.trans(k), input_precision="ieee")
        else:
            products = _products_in_steps(queries, keys + place, is_filled, HEAD_DIM, DIM_STEP)
        if scales is not None:
            products *= tl.load(scales + 2 * cached, slot < end, 0.0)[None, :]
        # Only a chain has rows past the last bit, and in a chain every bit is set.
        offset = slot[None, :] - start
        bit = ancestor_bits >> tl.minimum(tl.maximum(offset, 0), TREE_ROWS - 1) & 1
        is_seen = (slot[None, :] > oldest) & (offset <= last_seen) & ((offset < 0) | (bit != 0))
        scores = tl.where(is_seen, products * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p = tl.exp2(scores - new_top[:, None])
        decay = tl.exp2(top - new_top)
        weight = weight * decay + tl.sum(p, 1)
        if scales is not None:  # by a value's peak and not its scale, which float16 would flush to zero
            p *= (tl.load(scales + 2 * cached + 1, slot < end, 0.0) * LEVELS)[None, :]
        total = tl.dot(p.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        top = new_top

    is_real = query < rows * group
    has_keys = weight > 0
    weight = tl.where(has_keys, weight, 1.0)
    total = total / (weight if scales is None else weight * LEVELS)[:, None]
    if GATED:  # a row ends with its gates; they scale each split's result as they would the average
        gates = tl.load(queries + (row_heads - kv_heads * group) * HEAD_DIM + dim, is_dim, 0.0)
        total *= tl.sigmoid(gates.to(tl.float32))
    result = row * kv_heads * group + head
    if splits == 1:
        tl.store(out + result[:, None] * HEAD_DIM + dim, total, mask=is_real[:, None] & is_dim)
    else:
        part = result * splits + split
        tl.store(log_sums + part, tl.where(has_keys, top + tl.log2(weight), -float("inf")), mask=is_real)
        tl.store(partial_out + part[:, None] * HEAD_DIM + dim, total, (is_real & has_keys)[:, None] & is_dim)


@triton.jit
def _products_in_steps(
    queries: tl.tensor, keys: tl.tensor, is_filled: tl.tensor, HEAD_DIM: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """Multiplies queries by keys a few dimensions at a time. Both are columns of pointers to heads."""
    products = tl.zeros((queries.shape[0], keys.shape[0]), tl.float32)
    for first in range(0, HEAD_DIM, STEP):
        dim = first + tl.arange(0, STEP)[None, :]
        q = tl.load(queries + dim, mask=dim < HEAD_DIM, other=0.0)
        k = tl.load(keys + dim, mask=is_filled & (dim < HEAD_DIM), other=0.0).to(q.dtype)
        products = tl.dot(q, tl.trans(k), products, input_precision="ieee")
    return products


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    partial_out: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
) -> None:
    """One program averages some channels of one query's splits, each by its share of the softmax."""
    result = tl.program_id(0)
    split = tl.arange(0, SPLIT_TILE)
    dim = tl.program_id(1) * DIM_TILE + tl.arange(0, DIM_TILE)
    part = result * splits + split
    log_sum = tl.load(log_sums + part, mask=split < splits, other=-float("inf"))
    weight = tl.exp2(log_sum - tl.max(log_sum, 0))
    was_written = (log_sum != -float("inf"))[:, None] & (dim < HEAD_DIM)[None, :]
    parts = tl.load(partial_out + part[:, None] * HEAD_DIM + dim[None, :], mask=was_written, other=0.0)
    merged = tl.sum(parts.to(tl.float32) * weight[:, None], 0) / tl.sum(weight, 0)
    tl.store(out + result * HEAD_DIM + dim, merged, mask=dim < HEAD_DIM)


def attend(
    qkv: Tensor,
    sinks: Tensor | None,
    cache: LayerCache,
    placement: Placement,
    spec: AttentionSpec,
    tensor_cores: bool,
    multiprocessors: int,
) -> Tensor:
    """Attends with the rotated queries in `qkv`. The placement's mask holds each row's ancestor bits."""
    rows = len(qkv)
    group = spec.heads // spec.kv_heads
    dim_tile = max(triton.next_power_of_2(spec.head_dim), 16)
    is_short_of_registers = not tensor_cores or torch.version.hip is not None
    smallest = 16 if tensor_cores or dim_tile == 256 else 4
    is_wide = dim_tile > 128
    # A tile's results must stay in registers, so wider heads get fewer queries.
    largest = min(max((4096 if is_short_of_registers and is_wide else 16384) // dim_tile, smallest), 64)
    query_tile = min(max(triton.next_power_of_2(rows * group), smallest), largest)
    most_for_four_warps = 16 if cache.scales is None else 4
    query_tiles = triton.cdiv(rows * group, query_tile)
    # Large tiles have large partial results, so they get half as many programs.
    programs = multiprocessors * PROGRAMS_PER_MULTIPROCESSOR // (2 if rows * group > 32 else 1)
    programs = max(programs, LEAST_PROGRAMS)
    most_splits = MOST_SPLITS * triton.next_power_of_2(triton.cdiv(4, spec.kv_heads))
    least_keys = KEYS_PER_QUERY * max(query_tile, 16)
    window = placement.spec.window or NO_WINDOW
    splits = min(
        triton.cdiv(programs, spec.kv_heads * query_tiles),
        most_splits,
        triton.cdiv(window + rows, least_keys),
    )

    out = qkv.new_empty((rows, spec.heads * spec.head_dim))
    log_sums = qkv.new_empty((rows * spec.heads, splits if splits > 1 else 0), dtype=torch.float32)
    partial_out = qkv.new_empty((*log_sums.shape, spec.head_dim))
    attend_to_split[query_tiles, spec.kv_heads, splits](
        qkv,
        *cache,
        placement.positions,
        placement.slots,
        placement.mask,
        out,
        partial_out,
        log_sums,
        sinks,
        rows,
        group,
        spec.projected // spec.head_dim,
        cache.keys.shape[1],
        window,
        0 if placement.spec.causal else rows,
        LOG2_E.value * spec.scale,
        HEAD_DIM=spec.head_dim,
        DIM_TILE=dim_tile,
        DIM_STEP=dim_tile if tensor_cores else FMA_STEP,
        QUERY_TILE=query_tile,
        KEY_TILE=16 if is_short_of_registers or is_wide else 32,
        LEAST_KEYS=least_keys,
        TREE_ROWS=MAX_TREE_ROWS,
        RING=bool(placement.spec.ring),
        GATED=spec.gated,
        num_warps=8 if is_wide or (query_tile > most_for_four_warps and is_short_of_registers) else 4,
        num_stages=1 if is_short_of_registers or dim_tile > 256 else 3,
    )
    if splits > 1:
        merged_dims = min(MERGED_TILE // most_splits, dim_tile)
        merge_splits[rows * spec.heads, triton.cdiv(spec.head_dim, merged_dims)](
            partial_out,
            log_sums,
            out,
            splits,
            HEAD_DIM=spec.head_dim,
            DIM_TILE=merged_dims,
            SPLIT_TILE=most_splits,
        )
    return out
