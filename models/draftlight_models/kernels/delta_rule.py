"""This is Gated DeltaNet in plain PyTorch. For each token, with a unit key k and a value v:

    state = decay * state
    state = state + strength * outer(k, v - k @ state)
    result = q @ state

All rows' corrections come from one triangular solve, so there is no loop, and the rows may form a tree.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftlight_models.config.layers import DeltaNetSpec

from .interface import DeltaWeights
from .kv_cache import DeltaCache, Placement

UNIT_EPSILON = 1e-6  # in the length of a query or a key


class Updates(NamedTuple):
    """Each of these is float32 [value head][row][channel]. The last two have one channel."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    strengths: Tensor
    log_decays: Tensor


def delta_rule(
    spec: DeltaNetSpec,
    projected: Tensor,
    weights: DeltaWeights,
    cache: DeltaCache,
    placement: Placement,
    epsilon: float,
) -> Tensor:
    assert placement.backlog is not None
    bounds, most_settled, most_replayed = placement.backlog
    slots = placement.slots
    if most_settled:
        _absorb(spec, weights, cache, bounds[0], bounds[1], most_settled)
    state = cache.state
    if most_replayed:
        state = state.clone()
        _absorb(spec, weights, cache._replace(state=state), bounds[1], slots[0], most_replayed)

    inputs = projected[:, : spec.logged]
    ancestry = placement.mask[:, slots]
    earlier = _logged(cache.log, slots[0] + torch.arange(1 - spec.taps, 0, device=slots.device))
    updates = _updates(spec, weights, torch.cat([earlier, inputs])[_taps_of_rows(ancestry, spec.taps)])
    corrections, decayed, between = _corrections(updates, state, ancestry)
    results = (
        decayed.exp() * (updates.queries @ state)
        + (updates.queries @ updates.keys.mT * between) @ corrections
    )
    cache.log[0, slots % cache.log.shape[1]] = inputs

    normed = F.rms_norm(results.transpose(0, 1), [spec.value_dim], eps=epsilon) * weights.gain
    return (normed.flatten(1) * F.silu(projected[:, spec.logged :].float())).to(projected.dtype)


def _absorb(
    spec: DeltaNetSpec, weights: DeltaWeights, cache: DeltaCache, first: Tensor, end: Tensor, most: int
) -> None:
    """Takes the state through these logged slots. The rows that pad them to `most` change nothing."""
    slots = first + torch.arange(most, device=first.device)
    taps = slots[:, None] + torch.arange(1 - spec.taps, 1, device=first.device)
    updates = _updates(spec, weights, _logged(cache.log, taps))
    is_real = (slots < end)[:, None]
    updates = updates._replace(strengths=updates.strengths * is_real, log_decays=updates.log_decays * is_real)
    corrections, decayed, between = _corrections(updates, cache.state, slots[:, None] >= slots)
    cache.state.mul_(decayed[:, -1:].exp()).baddbmm_(updates.keys.mT * between[:, -1:], corrections)


def _logged(log: Tensor, slots: Tensor) -> Tensor:
    """The convolution sees zeros before the first token."""
    return log[0, slots % log.shape[1]] * (slots >= 0)[..., None]


def _taps_of_rows(ancestry: Tensor, taps: int) -> Tensor:
    """Gives [row][tap] indices into the last `taps - 1` logged slots followed by the rows."""
    seen = F.pad(ancestry.int(), (taps - 1, 0), value=1)
    distances = seen.flip(1).cumsum(1).flip(1) * seen
    wanted = torch.arange(taps, 0, -1, device=seen.device)
    return (distances[:, None] == wanted[:, None]).int().argmax(-1)


def _updates(spec: DeltaNetSpec, weights: DeltaWeights, taps: Tensor) -> Updates:
    """`taps` holds [row][tap][logged channel], and ends with each row's own inputs."""
    mixed = F.silu((taps[..., : spec.convolved].float() * weights.convolution).sum(1))
    pairs = mixed[:, : -spec.width].unflatten(1, (2, spec.key_heads, spec.key_dim))
    pairs = pairs * (pairs.square().sum(-1, keepdim=True) + UNIT_EPSILON).rsqrt()
    heads = torch.arange(spec.value_heads, device=taps.device)
    key_heads = heads % spec.key_heads if spec.tiled_heads else heads // (spec.value_heads // spec.key_heads)
    queries, keys = pairs[:, :, key_heads].permute(1, 2, 0, 3)
    values = mixed[:, -spec.width :].unflatten(1, (spec.value_heads, -1)).transpose(0, 1)
    strengths, steps = taps[:, -1, spec.convolved :].float().T[..., None].chunk(2)
    rates, biases = weights.decay.float()[..., None, None]
    return Updates(
        queries * spec.key_dim**-0.5, keys, values, strengths.sigmoid(), -rates * F.softplus(steps + biases)
    )


def _corrections(updates: Updates, state: Tensor, ancestry: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives what each row writes, its log decay since `state`, and its decay since each ancestor."""
    decayed = ancestry.float() @ updates.log_decays
    between = torch.where(ancestry, decayed - decayed.mT, -torch.inf).exp()
    overlaps = updates.strengths * (updates.keys @ updates.keys.mT) * between
    errors = updates.strengths * (updates.values - decayed.exp() * (updates.keys @ state))
    corrections = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    return corrections, decayed, between
