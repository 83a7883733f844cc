"""This checks the static steps, and so captures or compiles each of their shapes. It overwrites the cache."""

import random
from collections.abc import Iterator, Sequence
from copy import copy
from itertools import product
from typing import Any

import torch
from torch import Tensor

from draftlight_backend.machine.graphs import upload
from draftlight_backend.steps.drafter import DrafterStep
from draftlight_backend.steps.interface import ROOT, Pass
from draftlight_backend.steps.static import StaticExecutor
from draftlight_backend.steps.step import Step
from draftlight_models.config.layers import LayerSpec
from draftlight_models.kernels.interface import Kernels
from draftlight_models.kernels.kv_cache import DeltaCache
from draftlight_models.network.transformer import Layer, run_layer

from .compare import GRAPH_LIMIT, LAYER_LIMITS, NETWORK_LIMITS, compare, compare_logits
from .kernels import check_moves
from .noise import level_scales, randomised

SHORT_START = 19


def check_graphs(step: Step, rows: int) -> float:
    """Compares each graph of this many rows with the same code run directly."""
    last = step.stages[-1]
    assert isinstance(last.from_tokens, StaticExecutor)
    direct = step.in_shapes(last.shapes)
    ends = (min(window, step.context) for window in last.from_tokens.windows)
    starts = [0, SHORT_START, *(end - rows for end in ends)]
    cache = step.cache
    differences = []
    for forward in _passes(step, rows, starts):
        before = cache.save_checkpoint(forward.start) if cache.is_recurrent else None
        replayed = step(forward)
        if before:
            cache.restore_checkpoint(before)
        differences.append(compare_logits(replayed, direct(forward), GRAPH_LIMIT))
    if rows == last.shapes.row_counts[0]:
        differences += [check_moves(stage) for stage in step.stages if not stage.is_native]
    return max(differences)


def check_drafter_graphs(step: DrafterStep) -> float:
    """Compares each graph with the same code run directly, on other inputs than it was captured with."""
    return _compare_routines(step, step, GRAPH_LIMIT)


def check_drafter_kernels(step: DrafterStep) -> float:
    """In a mixture, rounding may send a row to another expert, so it gets the widest limit."""
    dtype = torch.bfloat16 if step.network.spec.experts else step.network.final_norm.dtype
    return _compare_routines(step, _on_reference_kernels(step), NETWORK_LIMITS[dtype])


def run_plainly(steps: Sequence[Step], drafters: Sequence[DrafterStep]) -> None:
    """Runs every network once with no fast path, to see whether it raises."""
    for step in steps:
        step.on_reference_kernels()(Pass(upload([0], step.device), 0, 1))
        step.cache.clear()
    for drafter in map(_on_reference_kernels, drafters):
        drafter.clear()
        _compare_routines(drafter, drafter, torch.inf)


def _on_reference_kernels(step: DrafterStep) -> DrafterStep:
    twin = copy(step)
    twin.use_reference_kernels()
    twin.executors = twin.new_executors(None)
    return twin


def _compare_routines(step: DrafterStep, reference: DrafterStep, limit: float) -> float:
    generator = torch.Generator(step.device).manual_seed(0)
    differences = []
    for replayed, direct in zip(step.executors.values(), reference.new_executors(None).values(), strict=True):
        assert isinstance(replayed, StaticExecutor)
        if replayed.routine.in_pytorch and reference is not step:  # it has no kernels to compare
            continue
        for rows, window, gap in product(replayed.routine.row_counts, replayed.windows, (1, 0)):
            tokens = torch.randint(step.vocab_rows, [rows], generator=generator, device=step.device)
            states = torch.randn(rows, replayed.routine.width, generator=generator, device=step.device)
            forward = Pass(tokens, max(min(window, step.context) - rows - gap, 1), embeddings=states)
            # A clustered head leaves most logits at minus infinity.
            actual, expected = (
                torch.cat(run(forward), 1).nan_to_num(torch.nan, neginf=0) for run in (replayed, direct)
            )
            differences.append(compare(actual, expected, limit))
    return max(differences)


def check_compiled(step: Step, rows: int) -> float:
    """Compares each compiled layer with the eager one, on the same input."""
    differences = []

    def checked_layer(kernels: Kernels, spec: LayerSpec, weights: Layer, x: Tensor, *rest: Any) -> Tensor:
        placement, rotations, cache, next_gain = rest
        twin = DeltaCache(*map(torch.clone, cache)) if isinstance(cache, DeltaCache) else cache
        actual = step.stages[0].layer_function(kernels, spec, weights, x, *rest)
        expected = run_layer(kernels, spec, weights, x, placement, rotations, twin, next_gain)
        differences.append(compare(actual, expected, LAYER_LIMITS[x.dtype], given=x))
        return actual

    checked = step.in_shapes(step.stages[0].shapes, layer=checked_layer)
    for forward in _passes(step, rows, [0, SHORT_START]):
        checked(forward)
    return max(differences)


def _passes(step: Step, rows: int, starts: list[int]) -> Iterator[Pass]:
    """Chains and trees take turns."""
    starts = [max(min(start, step.context - rows), 0) for start in starts]
    for seed, tensor in enumerate(step.cache.tensors(), rows):
        generator = torch.Generator(tensor.device).manual_seed(seed)
        randomised(tensor[:, : max(starts)], generator)
    level_scales(step.cache.layers)
    chance = random.Random(rows)
    for turn, start in enumerate(starts):
        tokens = upload([chance.randrange(step.vocab_rows) for _ in range(rows)], step.device)
        parents = [chance.randrange(ROOT, row) for row in range(rows)] if turn % 2 else None
        step.cache.num_settled = max(start - rows, 0)  # as after a round like this one
        yield Pass(tokens, start, rows, parents)
