"""These kernels route rows to experts and sum the results. The host reads nothing, so a graph can hold them.

A row's choice of one expert is a pick, numbered row * active + its rank.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftlight_models.config.layers import ExpertsSpec

from ...interface import ExpertWeights

SCORED_TOGETHER = 8
CHANNEL_TILE = 256
RANKS = tl.constexpr(32)  # a warp's lanes, and at least as many as any row's picks


class Routes(NamedTuple):
    counts: Tensor  # each expert's picks, and then the number of tiles
    picks: Tensor  # [expert][place]
    tiles: Tensor  # where in `picks` each tile of rows starts


@triton.jit(do_not_specialize=["outputs", "experts"])
def score_experts(
    x: tl.tensor,
    router: tl.tensor,
    bias: tl.tensor,
    logits: tl.tensor,
    counts: tl.tensor,
    width: tl.tensor,
    outputs: tl.tensor,
    experts: tl.tensor,
    epsilon: tl.tensor,
    TOGETHER: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program scores a few experts for one row, in float32. The first row's also clear the counts."""
    row = tl.program_id(0)
    output = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)
    is_real = output < outputs
    products = tl.zeros((TOGETHER, TILE), tl.float32)
    squares = tl.zeros((1, TILE), tl.float32)
    for first in range(0, width, TILE):
        channel = first + tl.arange(0, TILE)[None, :]
        values = tl.load(x + row * width + channel, channel < width, 0.0).to(tl.float32)
        weights = tl.load(
            router + output[:, None] * width + channel, is_real[:, None] & (channel < width), 0.0
        )
        products += weights.to(tl.float32) * values
        squares += values * values
    scores = tl.sum(products, 1) * tl.rsqrt(tl.sum(squares) / width + epsilon)
    if bias is not None:
        scores += tl.load(bias + output, is_real, 0.0).to(tl.float32)
    tl.store(logits + row * outputs + output, scores, is_real)
    tl.store(counts + output, 0, (output <= experts) & (row == 0))


@triton.jit(do_not_specialize=["outputs", "experts", "active", "row_tile"])
def choose_experts(
    logits: tl.tensor,
    scales: tl.tensor,
    places: tl.tensor,
    real_rows: tl.tensor,
    shares: tl.tensor,
    routes: tl.tensor,
    outputs: tl.tensor,
    experts: tl.tensor,
    active: tl.tensor,
    row_tile: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """One program takes one row. Picks join their experts in any order, which changes no result."""
    row = tl.program_id(0)
    expert = tl.arange(0, TILE)
    rank = tl.arange(0, RANKS)
    scores = tl.load(logits + row * outputs + expert, expert < experts, 0.0)
    # Even NaN must leave different experts that are in range.
    scores = tl.where(expert < experts, tl.maximum(scores, -1e30), -float("inf"))
    chosen = tl.zeros((RANKS,), tl.int32)
    tops = tl.full((RANKS,), -float("inf"), tl.float32)
    for index in range(active):
        top = tl.max(scores, 0)
        best = -tl.max(tl.where(scores == top, -expert, -TILE), 0)
        chosen = tl.where(rank == index, best, chosen)
        tops = tl.where(rank == index, top, tops)
        scores = tl.where(expert == best, -float("inf"), scores)
    weights = tl.exp(tops - tl.max(tops, 0))
    weights /= tl.sum(weights, 0)
    if scales is not None:
        weights *= tl.load(scales + chosen).to(tl.float32)
    is_pick = (rank < active) & (row < tl.load(real_rows))
    tl.store(shares + row * active + rank, tl.where(is_pick, weights, 0.0), rank < active)

    if places is not None:
        chosen = tl.load(places + chosen)
        is_pick &= chosen >= 0
    counts, picks, tiles = routes
    place = tl.atomic_add(counts + chosen, 1, is_pick, sem="relaxed")
    where = chosen * tl.num_programs(0) + place
    tl.store(picks + where, row * active + rank, is_pick)
    starts_tile = is_pick & (place % row_tile == 0)
    tile = tl.atomic_add(counts + experts + 0 * rank, 1, starts_tile, sem="relaxed")
    tl.store(tiles + tile, where, starts_tile)


@triton.jit(do_not_specialize=["outputs", "active"])
def sum_experts(
    results: tl.tensor,
    shares: tl.tensor,
    shared: tl.tensor,
    logits: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    outputs: tl.tensor,
    active: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    channel = tl.program_id(1) * TILE + tl.arange(0, TILE)
    is_real = channel < width
    total = tl.zeros((TILE,), tl.float32)
    for pick in range(row * active, (row + 1) * active):
        share = tl.load(shares + pick)  # a padding row's are zero, and its results were never written
        total += share * tl.load(results + pick * width + channel, is_real & (share != 0), 0.0).to(tl.float32)
    if shared is not None:
        gate = tl.sigmoid(tl.load(logits + (row + 1) * outputs - 1))
        total += gate * tl.load(shared + row * width + channel, is_real, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + row * width + channel, is_real, 0.0).to(tl.float32)
    tl.store(out + row * width + channel, total, is_real)


def route(
    spec: ExpertsSpec, x: Tensor, weights: ExpertWeights, real_rows: Tensor, row_tile: int, epsilon: float
) -> tuple[Routes, Tensor, Tensor]:
    """Gives the routes, each pick's share, and the router's logits."""
    rows, width = x.shape
    outputs = len(weights.router)
    picks = rows * spec.active
    most_tiles = min(picks, spec.count + picks // row_tile)
    routes = Routes(
        *(x.new_empty(n, dtype=torch.int32) for n in (spec.count + 1, spec.count * rows, most_tiles))
    )
    logits = x.new_empty((rows, outputs), dtype=torch.float32)
    shares = logits.new_empty(picks)
    sizes = (outputs, spec.count)
    score_experts[rows, triton.cdiv(spec.count + 1, SCORED_TOGETHER)](
        *(x, weights.router, weights.router_bias, logits, routes.counts, width, *sizes, epsilon),
        TOGETHER=SCORED_TOGETHER,
        TILE=CHANNEL_TILE,
    )
    choose_experts[(rows,)](
        *(logits, weights.scales, weights.places, real_rows, shares, tuple(routes)),
        *(*sizes, spec.active, row_tile),
        TILE=max(triton.next_power_of_2(spec.count), RANKS.value),
        num_warps=1,
    )
    return routes, shares, logits


def summed(
    results: Tensor, shares: Tensor, logits: Tensor, residual: Tensor | None, shared: Tensor | None
) -> Tensor:
    rows, outputs = logits.shape
    width = results.shape[1]
    out = results.new_empty((rows, width)) if residual is None else residual
    sum_experts[rows, triton.cdiv(width, CHANNEL_TILE)](
        results, shares, shared, logits, residual, out, width, outputs, len(shares) // rows, TILE=CHANNEL_TILE
    )
    return out
