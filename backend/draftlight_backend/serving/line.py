"""The line says whose turn it is. Replies go round, and work that needs the models alone waits for them."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING

from draftlight_backend.events import Event
from draftlight_backend.requests import Request, Steering

from .slot import Attempt

if TYPE_CHECKING:
    from draftlight_backend.reply.engine import ReplyEngine

MOST_BEGUN = 8  # replies that take turns; any more wait for one of them to end


@dataclass(eq=False)
class Job:
    request: Request
    steering: Steering
    deliver: Callable[[Event], None]  # called on the worker's thread, so it must be quick
    model: str | None = None  # the model that must answer, if the request was tokenised for one
    events: Iterator[Event] | None = None  # once it has begun
    has_finished: bool = False  # it may still be writing its prompt cache


@dataclass(frozen=True, eq=False)
class Task:
    """A task is work other than a reply that needs the models. It must heed its steering itself."""

    work: Callable[["ReplyEngine"], None]
    steering: Steering
    result: Future[None]


class Unload:
    """Frees the models."""


class Quit:
    """Ends the thread."""


Work = Job | Task | Attempt | Unload | Quit


def next_in(line: list[Work], running: Job | None = None) -> Work | None:
    """Nothing begins behind work that waits to run alone, or that might wait for ever."""
    begun = [work for work in line if isinstance(work, Job) and work.events] + ([running] if running else [])
    may_begin = len(begun) < MOST_BEGUN
    for work in line:
        if work in begun or not begun:
            return work
        if runs_alone(work):
            may_begin = False
        elif may_begin:
            return work
    return None


def runs_alone(work: Work) -> bool:
    """What is timed must not be interrupted, and what has been given up holds nobody up."""
    match work:
        case Job():
            return work.request.cold and not work.steering.cancelled
        case Task():
            return not work.steering.cancelled
        case Attempt():
            return not work.is_over
    return True
