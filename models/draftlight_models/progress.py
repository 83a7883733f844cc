"""How slow work says how far it is."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    label: str
    done: int = 0
    total: int = 0  # 0 where the amount of work is unknown
    in_bytes: bool = False


Report = Callable[[Progress], None]


def ignore_progress(progress: Progress) -> None:
    """The `Report` for callers that show nothing."""
