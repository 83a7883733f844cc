"""When a fast path fails in the middle of a reply, it is turned off and the reply goes on without it."""

from collections.abc import Iterator
from typing import TypeVar

import torch

from draftlight_backend.events import Notice
from draftlight_backend.machine.findings import FastPath
from draftlight_models.errors import DraftlightError

from .fast_paths import FastPaths

T = TypeVar("T")

FASTEST_FIRST = (FastPath.COMPILED, FastPath.GRAPHS, FastPath.QUANTISED_KERNEL)


def with_step_down(fast_paths: FastPaths, work: Iterator[T]) -> Iterator[T | Notice]:
    """Yields what `work` yields. If it fails, this turns off the fastest path, and the caller tries again.

    The error is raised if nothing slower is left to try.
    """
    try:
        yield from work
    except torch.OutOfMemoryError as error:
        raise DraftlightError(f"The GPU ran out of memory. {fast_paths.plan.memory_advice}") from error
    except Exception as error:
        path = next((path for path in FASTEST_FIRST if path in fast_paths.active), None)
        if path is None:
            raise
        yield Notice(fast_paths.turn_off(path, error))
