"""A request to quit, from the system or from a closed terminal, ends a command as cleanly as Ctrl-C does."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Terminated(KeyboardInterrupt):
    """Unlike a Ctrl-C, this is never taken to mean only "stop the reply"."""


@contextmanager
def quitting_cleanly() -> Iterator[None]:
    def terminate(*_: object) -> None:
        raise Terminated

    def pass_on(*_: object) -> None:
        signal.raise_signal(signal.SIGTERM)  # which the web server takes over while it runs

    handlers = {"SIGTERM": terminate, "SIGBREAK": terminate, "SIGHUP": pass_on}
    numbers = {getattr(signal, name): handler for name, handler in handlers.items() if hasattr(signal, name)}
    # A signal that is being ignored stays so, as under nohup.
    taken = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, numbers[number])
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def exit_status(interrupt: KeyboardInterrupt) -> int:
    """Follows the shells' convention of 128 plus the signal's number."""
    return 128 + (signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT)
