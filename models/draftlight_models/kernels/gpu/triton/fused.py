"""Each of these kernels does in one launch what takes PyTorch several small operations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftlight_models.config.layers import CLAMP, SWISH_SLOPE, AttentionSpec

from ...interface import AttentionWeights, PostNorm
from ...kv_cache import LEAST_SCALE, MOST_LEVEL, LayerCache, Placement

LEAST = tl.constexpr(LEAST_SCALE)
LEVELS = tl.constexpr(MOST_LEVEL)
ROUNDER = tl.constexpr(1.5 * 2**23)  # a float32 this large has no bits left for a fraction

GATE_TILE = 1024
LIMIT = tl.constexpr(CLAMP)
SLOPE = tl.constexpr(SWISH_SLOPE)
MOVED_CHANNELS = 128  # by one program


@triton.jit
def _normed(x: tl.tensor, gain: tl.tensor, width: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    channel = tl.arange(0, x.shape[0])
    gains = tl.load(gain + channel, mask=channel < width, other=0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 0) / width + epsilon) * gains


@triton.jit
def norm_row(
    x: tl.tensor, gain: tl.tensor, out: tl.tensor, width: tl.tensor, epsilon: tl.tensor, TILE: tl.constexpr
) -> None:
    channel = tl.arange(0, TILE)
    is_real = channel < width
    place = tl.program_id(0) * width + channel
    row = tl.load(x + place, mask=is_real, other=0.0).to(tl.float32)
    tl.store(out + place, _normed(row, gain, width, epsilon), mask=is_real)


def rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    out = torch.empty_like(x)
    rows, width = x.shape
    norm_row[(rows,)](x, gain, out, width, epsilon, TILE=triton.next_power_of_2(width), num_warps=8)
    return out


@triton.jit
def add_normed_group(
    residual: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    scale: tl.tensor,
    next_gain: tl.tensor,
    next_input: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    channel = tl.arange(0, TILE)
    is_real = channel < width
    place = tl.program_id(0) * width + channel
    total = _normed(tl.load(x + place, mask=is_real, other=0.0).to(tl.float32), gain, width, epsilon)
    total += tl.load(residual + place, mask=is_real, other=0.0).to(tl.float32)
    if scale is not None:
        total *= tl.load(scale + channel, mask=is_real, other=0.0).to(tl.float32)
    tl.store(residual + place, total, mask=is_real)
    if next_gain is not None:
        tl.store(next_input + place, _normed(total, next_gain, width, epsilon), mask=is_real)


def add_normed(residual: Tensor, x: Tensor, norm: PostNorm, epsilon: float) -> Tensor | None:
    """Adds to `residual` in place. If a norm is to follow, this gives its result."""
    width = len(norm.gain)
    tile = triton.next_power_of_2(width)
    next_input = None if norm.next_gain is None else torch.empty_like(x)
    add_normed_group[(x.numel() // width,)](
        residual, x, *norm, next_input, width, epsilon, TILE=tile, num_warps=8
    )
    return next_input


@triton.jit
def gate_tile(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    width: tl.tensor,
    GELU: tl.constexpr,
    CLAMPED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    channel = tl.program_id(1) * TILE + tl.arange(0, TILE)
    is_real = channel < width
    gate = tl.load(gates + row * gate_stride + channel, mask=is_real).to(tl.float32)
    up = tl.load(ups + row * up_stride + channel, mask=is_real).to(tl.float32)
    # In GELU's tanh form, (1 + tanh(y)) / 2 is the sigmoid of 2y.
    opening = gate * (1.5957691216 + 0.0713548163 * gate * gate) if GELU else gate
    if CLAMPED:
        gate = tl.minimum(gate, LIMIT)
        up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT) + 1
        opening = SLOPE * gate
    tl.store(out + row * width + channel, gate * tl.sigmoid(opening) * up, mask=is_real)


def gated(gate: Tensor, up: Tensor, gelu: bool, clamped: bool) -> Tensor:
    """Gives activation(gate) * up. Either may be some of the channels of a wider tensor."""
    rows, width = gate.shape
    out = gate.new_empty((rows, width))
    strides = (gate.stride(0), up.stride(0))
    gate_tile[rows, triton.cdiv(width, GATE_TILE)](
        gate, up, out, *strides, width, GELU=gelu, CLAMPED=clamped, TILE=GATE_TILE
    )
    return out


@triton.jit(
    do_not_specialize=["heads", "kv_heads", "row_heads", "capacity"],
    do_not_specialize_on_alignment=["positions", "slots"],
)
def rotate_head(
    qkv: tl.tensor,
    bias: tl.tensor,
    head_gains: tl.tensor,
    rotations: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    row_heads: tl.tensor,
    capacity: tl.tensor,
    epsilon: tl.tensor,
    HALF: tl.constexpr,
    WAVES: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program takes one head of one row. A query stays in place, and the rest go into the cache."""
    row = tl.program_id(0)
    head = tl.program_id(1)
    pair = tl.arange(0, TILE)
    is_real = pair < HALF
    # RoPE turns the first pairs. The channels after those are paired too, and are turned by no angle.
    is_turned = pair < WAVES
    low = tl.where(is_turned, pair, pair + WAVES)
    high = tl.where(is_turned, pair + WAVES, pair + HALF)
    source = qkv + (row * row_heads + head) * 2 * HALF
    first, second = _load_pairs(source, low, high, is_real)
    if bias is not None:
        first_bias, second_bias = _load_pairs(bias + head * 2 * HALF, low, high, is_real)
        first += first_bias
        second += second_bias

    inverse_rms = tl.rsqrt(tl.sum(first * first + second * second, 0) / (2 * HALF) + epsilon)
    if head < heads + kv_heads:
        if head_gains is not None:
            first_gain, second_gain = _load_pairs(head_gains + head * 2 * HALF, low, high, is_real)
            first *= inverse_rms * first_gain
            second *= inverse_rms * second_gain
        if rotations is not None:
            rotation = rotations + tl.load(positions + row) * 2 * WAVES + pair
            cosine = tl.load(rotation, mask=is_turned, other=1.0).to(tl.float32)
            sine = tl.load(rotation + WAVES, mask=is_turned, other=0.0).to(tl.float32)
            first, second = first * cosine - second * sine, second * cosine + first * sine
    elif VALUE_NORM:
        first *= inverse_rms
        second *= inverse_rms

    is_query = is_real & (head < heads)
    is_value = is_real & (head >= heads + kv_heads)
    is_key = is_real & ~is_query & ~is_value
    kv_head = tl.maximum(head - heads, 0) % kv_heads
    place = kv_head.to(tl.int64) * capacity + tl.load(slots + row) % capacity
    _store_pairs(source, low, high, first, second, is_query)
    if scales is not None:
        scale = tl.max(tl.maximum(tl.maximum(tl.abs(first), tl.abs(second)), LEAST), 0) / LEVELS
        tl.store(scales + 2 * place + (head >= heads + kv_heads), scale, mask=head >= heads)
        first = first / scale + ROUNDER - ROUNDER
        second = second / scale + ROUNDER - ROUNDER
    _store_pairs(keys + place * 2 * HALF, low, high, first, second, is_key)
    _store_pairs(values + place * 2 * HALF, low, high, first, second, is_value)


@triton.jit
def _load_pairs(
    head: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(head + low, mask, 0.0).to(tl.float32), tl.load(head + high, mask, 0.0).to(tl.float32)


@triton.jit
def _store_pairs(
    head: tl.tensor, low: tl.tensor, high: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(head + low, first, mask=mask)
    tl.store(head + high, second, mask=mask)


def rotate_and_cache(
    spec: AttentionSpec,
    qkv: Tensor,
    weights: AttentionWeights,
    rotations: Tensor | None,
    cache: LayerCache,
    placement: Placement,
    epsilon: float,
) -> None:
    """Adds the bias, norms and rotates the queries and keys, and fills the cache."""
    half = spec.head_dim // 2
    rotate_head[len(qkv), spec.heads + 2 * spec.own_kv_heads](
        qkv,
        weights.bias,
        weights.head_gains,
        rotations,
        *cache,
        placement.positions,
        placement.slots,
        spec.heads,
        spec.kv_heads,
        spec.projected // spec.head_dim,
        cache.keys.shape[1],
        epsilon,
        HALF=half,
        WAVES=spec.rope.dims // 2 if spec.rope else 0,
        VALUE_NORM=spec.value_norm,
        TILE=triton.next_power_of_2(half),
        num_warps=1,
    )


@triton.jit(do_not_specialize=["capacity"])
def move_channels(
    tensors: tl.tensor,
    moves: tl.tensor,
    capacity: tl.tensor,
    width: tl.tensor,
    MOVES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program moves some channels of one head of one tensor."""
    tensor = tensors[0]
    for index in tl.static_range(1, len(tensors)):
        if tl.program_id(0) == index:
            tensor = tensors[index]
    channel = tl.program_id(2) * TILE + tl.arange(0, TILE)[None, :]
    head = tensor + tl.program_id(1).to(tl.int64) * capacity * width + channel
    source = tl.load(moves + tl.arange(0, MOVES)).to(tl.int32)[:, None] % capacity
    destination = tl.load(moves + MOVES + tl.arange(0, MOVES)).to(tl.int32)[:, None] % capacity
    is_moved = (source != destination) & (channel < width)
    values = tl.load(head + source * width, mask=is_moved)
    tl.debug_barrier()  # one move's source may be another's destination
    tl.store(head + destination * width, values, mask=is_moved)


def move_slots(tensors: tuple[Tensor, ...], moves: Tensor) -> None:
    """The tensors have one shape, [head][slot][channel], and one launch serves them all."""
    heads, capacity, width = tensors[0].shape
    move_channels[len(tensors), heads, triton.cdiv(width, MOVED_CHANNELS)](
        tensors, moves, capacity, width, MOVES=moves.shape[1], TILE=MOVED_CHANNELS
    )
