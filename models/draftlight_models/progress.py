"""Slow work says how far it is by calling a `Report` with its `Progress`."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    label: str
    done: int = 0
    total: int = 0  # 0 where the amount of work is unknown
    in_bytes: bool = False
    bytes_per_s: float | None = None


Report = Callable[[Progress], None]  # may raise Cancelled


def ignore_progress(progress: Progress) -> None:
    """This is the `Report` for callers that show nothing."""


def size_in_words(size: float) -> str:
    if size >= 995e6:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
