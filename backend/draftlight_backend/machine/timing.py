"""This times work on any device: a piece of work that can be repeated, or a round as it is played."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

Works = Sequence[Callable[[], object]]

REPEATS = 11


def synchronize(device: torch.device) -> None:
    """A GPU only queues the work that it is given. This waits until it is done."""
    if device.type in ("cuda", "mps") and torch.accelerator.is_available():
        torch.accelerator.synchronize(device)


def time_in_turns(
    works: Works, device: torch.device, repeats: int = REPEATS, enough_s: float = math.inf
) -> list[list[float]]:
    """Gives each piece of work's timings, in seconds. One that has taken `enough_s` is not repeated.

    They take turns, so that one stall cannot spoil all the timings of one.
    """
    timings: list[list[float]] = [[] for _ in works]
    for _ in range(repeats):
        for work, seconds in zip(works, timings, strict=True):
            if sum(seconds) < enough_s:
                began = time.perf_counter()
                work()
                synchronize(device)
                seconds.append(max(time.perf_counter() - began, 1e-9))
    return timings


def least_seconds(
    works: Works, device: torch.device, repeats: int = REPEATS, enough_s: float = math.inf
) -> list[float]:
    """Takes the least timing of each, since a stall or a cold start only ever adds time."""
    return list(map(min, time_in_turns(works, device, repeats, enough_s)))


class Timing(NamedTuple):
    draft_s: float
    verify_s: float
    host_s: float = 0.0  # the CPU's share of `verify_s`, in a model that is split with a card

    @property
    def total_s(self) -> float:
        return self.draft_s + self.verify_s


class Stopwatch:
    """Splits a round's time between drafting and verifying, without making a CUDA card wait."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events = [self._record_event()] if device.type == "cuda" and torch.cuda.is_available() else []
        self._began = time.perf_counter()
        self._drafted = self._began

    def end_draft(self) -> None:
        if self._events:
            self._events.append(self._record_event())
        elif self._device.type == "mps":
            torch.mps.synchronize()
        self._drafted = time.perf_counter()

    def stop(self) -> Timing:
        """Call this after a host read, so that the card has passed both events."""
        total_s = time.perf_counter() - self._began
        draft_s = self._drafted - self._began
        if self._events:
            draft_s = min(self._events[0].elapsed_time(self._events[1]) / 1000, total_s)
        return Timing(draft_s, total_s - draft_s)

    def _record_event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event
