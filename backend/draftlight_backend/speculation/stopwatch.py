"""Splits a round's time between drafting and verifying, without making a CUDA card wait."""

import time

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks = [self._mark()] if device.type == "cuda" and torch.cuda.is_available() else []
        self._began = self._split = time.perf_counter()

    def split(self) -> None:
        if self._marks:
            self._marks.append(self._mark())
        elif self._device.type == "mps":
            torch.mps.synchronize()
        self._split = time.perf_counter()

    def stop(self) -> tuple[float, float]:
        """The seconds before and after the split. Call it after a host read, which the marks precede."""
        total = time.perf_counter() - self._began
        first = (
            self._marks[0].elapsed_time(self._marks[1]) / 1000 if self._marks else self._split - self._began
        )
        return min(first, total), max(total - first, 0)

    def _mark(self) -> torch.cuda.Event:
        mark = torch.cuda.Event(enable_timing=True)
        mark.record(torch.cuda.current_stream(self._device))
        return mark
