"""A hand-off is the point in a pass at which a card needs work from the CPU.

What records or captures a pass divides it there, and repeats the CPU's work between the stretches.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Work = Callable[[], None]

_divide: ContextVar[Callable[[Work], None] | None] = ContextVar("divide", default=None)


def hand_off(work: Work) -> None:
    """Does the work now, unless the pass is only being recorded."""
    if divide := _divide.get():
        divide(work)
    else:
        work()


@contextmanager
def dividing(divide: Callable[[Work], None]) -> Iterator[None]:
    """Meanwhile each hand-off's work goes to `divide`, and is not done."""
    token = _divide.set(divide)
    try:
        yield
    finally:
        _divide.reset(token)
