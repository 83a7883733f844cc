"""This checks the static steps, and so captures or compiles each of their shapes. It overwrites the cache."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from draftlight_backend.machine.graphs import upload
from draftlight_models.config.layers import MixerSpec
from draftlight_models.kernels.interface import Kernels
from draftlight_models.kernels.kv_cache import DeltaCache
from draftlight_models.network.transformer import Layer, run_layer

from ..steps.interface import ROOT, Pass
from ..steps.static import StaticStep
from .compare import LAYER_LIMITS, NETWORK_LIMITS, compare, compare_logits

SHORT_START = 19


def check_graphs(step: StaticStep, rows: int) -> float:
    """Compares each graph of this many rows with the same code run directly."""
    direct = StaticStep(step.eager, step.shapes)
    limit = NETWORK_LIMITS[step.eager.kernels.dtype]
    ends = (min(window, step.eager.context) for window in step.windows)
    starts = [0, SHORT_START, *(end - rows for end in ends)]
    cache = step.eager.cache
    differences = []
    for forward in _passes(step, rows, starts):
        before = cache.save_checkpoint(forward.start) if cache.is_recurrent else None
        replayed = step(forward)
        if before:
            cache.restore_checkpoint(before)
        differences.append(compare_logits(replayed, direct(forward), limit))
    return max(differences)


def check_compiled(step: StaticStep, rows: int) -> float:
    """Compares each compiled layer with the eager one, on the same input."""
    differences = []

    def checked_layer(kernels: Kernels, spec: MixerSpec, weights: Layer, x: Tensor, *rest: Any) -> Tensor:
        placement, rotations, cache, next_gain = rest
        twin = DeltaCache(*map(torch.clone, cache)) if isinstance(cache, DeltaCache) else cache
        actual = step.layer(kernels, spec, weights, x, *rest)
        expected = run_layer(kernels, spec, weights, x, placement, rotations, twin, next_gain)
        differences.append(compare(actual, expected, LAYER_LIMITS[x.dtype], given=x))
        return actual

    checked = StaticStep(step.eager, step.shapes, layer=checked_layer)
    for forward in _passes(step, rows, [0, SHORT_START]):
        checked(forward)
    return max(differences)


def _passes(step: StaticStep, rows: int, starts: list[int]) -> Iterator[Pass]:
    """Chains and trees take turns. The cache is random, since zeros would hide a wrong mask."""
    generator = torch.Generator(step.device).manual_seed(rows)
    starts = [max(min(start, step.eager.context - rows), 0) for start in starts]
    for tensor in step.eager.cache.tensors():
        tensor[:, : max(starts)].normal_(generator=generator)
    chance = random.Random(rows)
    for turn, start in enumerate(starts):
        tokens = upload([chance.randrange(step.vocab_rows) for _ in range(rows)], step.device)
        parents = [chance.randrange(ROOT, row) for row in range(rows)] if turn % 2 else None
        step.eager.cache.num_settled = max(start - rows, 0)  # as after a round like this one
        yield Pass(tokens, start, rows, parents)
