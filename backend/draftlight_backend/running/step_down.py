"""When a fast path fails in the middle of a reply, it is turned off and the reply goes on without it."""

from collections.abc import Iterator
from typing import TypeVar

import torch

from draftlight_backend.events import Notice
from draftlight_backend.machine.findings import FastPath
from draftlight_backend.sampling.constraint import GrammarFailed
from draftlight_backend.sampling.judgement import NanScores
from draftlight_models.errors import DraftlightError

from .fast_paths import FastPaths
from .runner import Runner
from .steps.eager import EagerStep

T = TypeVar("T")

FASTEST_FIRST = (FastPath.COMPILED, FastPath.GRAPHS, FastPath.TRITON)


def with_step_down(fast_paths: FastPaths, tokens: list[int], work: Iterator[T]) -> Iterator[T | Notice]:
    """Yields what the round after `tokens` yields.

    If it fails, a fast path goes off, and the caller tries again.
    The error is raised if no fast path can be its cause.
    """
    try:
        yield from work
    except GrammarFailed:
        raise
    except torch.OutOfMemoryError as error:
        raise DraftlightError(f"The GPU ran out of memory. {fast_paths.plan.memory_advice}") from error
    except NanScores as error:
        path = _cause_of_nan(fast_paths, tokens, error.drafted)
        if path is None:
            raise DraftlightError(f"The model gave NaN scores. {_advice_on_nan(fast_paths)}") from error
        yield Notice(fast_paths.turn_off(path, error))
    except Exception as error:
        path = next((path for path in FASTEST_FIRST if path in fast_paths.active), None)
        if path is None:
            raise
        yield Notice(fast_paths.turn_off(path, error))


def _cause_of_nan(fast_paths: FastPaths, tokens: list[int], drafted: list[int]) -> FastPath | None:
    """Repeats the pass with ever fewer fast paths. The one whose absence cures it is to blame."""
    if not fast_paths.eager:
        return None
    target, eager = next(iter(fast_paths.eager.items()))

    def gives_nan(step: EagerStep) -> bool:
        step.cache.clear()
        scores = Runner(step, target.context, target.vocabulary).score(tokens + drafted, len(drafted) + 1)
        return bool(scores.logits.sum().isnan())

    try:
        for path in FASTEST_FIRST:
            step = eager.on_reference_kernels() if path is FastPath.TRITON else eager
            if path in fast_paths.active and not gives_nan(step):
                return path
        return None
    finally:
        fast_paths.clear_caches()  # or the NaN would spoil the next reply too


def _advice_on_nan(fast_paths: FastPaths) -> str:
    if fast_paths.plan.dtype == torch.float16 and not fast_paths.plan.pool:
        return "Its values probably overflow float16. Try --dtype bfloat16 or --dtype float32."
    return "Its weights are probably damaged."
