"""This checks a trained drafter's graphs, and so captures each of their shapes. It overwrites the cache."""

from itertools import product

import torch

from draftlight_models.kernels.pytorch import TorchKernels

from ..steps.drafter import DrafterStep
from ..steps.routines import StaticRoutine
from .compare import NETWORK_LIMITS, compare


def check_drafter_graphs(step: DrafterStep) -> float:
    """Compares each graph with the same code run directly, on other inputs than it was captured with."""
    kernels = step.network.kernels
    assert isinstance(kernels, TorchKernels)
    generator = torch.Generator(step.device).manual_seed(0)
    differences = []
    for replayed in step.routines.values():
        assert isinstance(replayed, StaticRoutine)
        routine = replayed.routine
        direct = step.runner_of(routine, None)
        for rows, window, gap in product(routine.row_counts, replayed.windows, (1, 0)):
            tokens = torch.randint(step.vocab_rows, [rows], generator=generator, device=step.device)
            states = torch.randn(rows, routine.width, generator=generator, device=step.device)
            position = max(min(window, step.context) - rows - gap, 1)
            # A clustered head leaves most logits at minus infinity.
            results = [
                run(tokens, states, position).nan_to_num(torch.nan, neginf=0) for run in (replayed, direct)
            ]
            differences.append(compare(results[0], results[1], NETWORK_LIMITS[kernels.dtype]))
    return max(differences)
