"""When a fast path fails in the middle of a reply, it is turned off and the reply goes on without it."""

from collections.abc import Callable, Iterator
from traceback import walk_tb
from typing import TypeVar

import torch

from draftlight_backend.backends.native import NativeBackend
from draftlight_backend.events import Notice
from draftlight_backend.machine import faults
from draftlight_backend.machine.device import is_out_of_card_memory, is_out_of_memory
from draftlight_backend.machine.findings import FastPath, first_line
from draftlight_backend.machine.graphs import GraphFailed
from draftlight_backend.sampling.judgement import NanScores
from draftlight_backend.steps.step import Step
from draftlight_models.errors import DraftlightError
from draftlight_models.kernels.gpu import triton as our_triton

from . import compiler
from .fast_paths import FastPaths
from .runner import Runner

T = TypeVar("T")

REPLANNING = "The models load again with less of it, so send the message again."
FASTEST_FIRST = (FastPath.COMPILED, FastPath.GRAPHS, FastPath.TRITON)
MODULES_OF = {FastPath.TRITON: our_triton.__name__, FastPath.COMPILED: compiler.__name__}


def with_step_down(
    fast_paths: FastPaths, tokens: list[int], work: Callable[[], Iterator[T]]
) -> Iterator[T | Notice]:
    """Yields what the round after `tokens` yields, and plays it again without any fast path that fails.

    If it fails all the same, those paths were not to blame, and go on again.
    """
    suspects: list[FastPath] = []
    while True:
        try:
            yield from work()
            return
        except Exception as error:
            _raise_if_faulted(fast_paths, error)
            path = _suspect(fast_paths, tokens, error)
            if path is None:
                for innocent in reversed(suspects):
                    yield Notice(fast_paths.turn_on_again(innocent))
                _raise_with_advice(fast_paths, error)
                raise
            suspects.append(path)
            yield Notice(fast_paths.turn_off(path, error))


def _raise_if_faulted(fast_paths: FastPaths, error: Exception) -> None:
    """A card reports a fault at some later call, so the traceback says nothing. Our own kernels go first."""
    device = fast_paths.plan.backend.device
    if device.has_faulted():
        path = next((each for each in FASTEST_FIRST[::-1] if each in fast_paths.active), FastPath.DEVICE)
        if not fast_paths.has_faulted:  # or each further message would count as another fault
            faults.record(device, path, f"the GPU faulted during a reply: {first_line(error)}")
        fast_paths.has_faulted = True
        raise faults.GpuFaulted(path, error) from error


def _suspect(fast_paths: FastPaths, tokens: list[int], error: Exception) -> FastPath | None:
    if isinstance(error, NanScores):
        return _cause_of_nan(fast_paths, tokens, error.drafted)
    if is_out_of_memory(error):  # a slower path needs no less
        return None
    if isinstance(error, GraphFailed) and FastPath.GRAPHS in fast_paths.active:
        return FastPath.GRAPHS
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    for path, package in MODULES_OF.items():
        if path in fast_paths.active and any(module.startswith(package) for module in modules):
            return path
    return None


def _cause_of_nan(fast_paths: FastPaths, tokens: list[int], drafted: list[int]) -> FastPath | None:
    """Repeats the pass with ever fewer fast paths. The one whose absence cures it is to blame."""
    if isinstance(fast_paths.plan.backend, NativeBackend):  # which has one way to run
        return None
    target = fast_paths.target

    def gives_nan(step: Step) -> bool:
        step.cache.clear()
        scores = Runner(step, target.context, target.vocabulary).score(tokens + drafted, len(drafted) + 1)
        return bool(scores.logits.sum().isnan())

    try:
        for path in FASTEST_FIRST:
            step = target.step.on_reference_kernels() if path is FastPath.TRITON else target.step.in_shapes()
            if path in fast_paths.active and not gives_nan(step):
                return path
        return None
    finally:
        fast_paths.clear_caches()  # or the NaN would spoil the next reply too


def _raise_with_advice(fast_paths: FastPaths, error: Exception) -> None:
    plan = fast_paths.plan
    if is_out_of_memory(error):
        if plan.forecast and is_out_of_card_memory(error):
            fast_paths.findings.too_many_bytes = plan.needed_bytes
            raise DraftlightError(f"The GPU ran out of memory. {REPLANNING}") from error
        where = "The GPU" if plan.backend.device.is_gpu else "This machine"
        raise DraftlightError(f"{where} ran out of memory. {plan.memory_advice}") from error
    if isinstance(error, NanScores):
        advice = "Its weights are probably damaged."
        if plan.backend.dtype == torch.float16:
            advice = "Its values probably overflow float16. Try --dtype bfloat16 or --dtype float32."
        raise DraftlightError(f"The model gave NaN scores. {advice}") from error
