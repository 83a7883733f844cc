"""The stopwatch splits a round's time between drafting and verifying, without making a CUDA card wait."""

import time
from typing import NamedTuple

import torch


class Timing(NamedTuple):
    draft_s: float
    verify_s: float

    @property
    def total_s(self) -> float:
        return self.draft_s + self.verify_s


class Stopwatch:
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
