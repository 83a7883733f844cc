"""Work on fixed buffers is captured once as a CUDA graph, and replayed from then on."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

Work = Callable[[], None]
Capture = Callable[[Work], Work]  # gives what replays the work


class Replayer:
    def __init__(self, capture: Capture | None) -> None:
        self._capture = capture
        self._replays: dict[Hashable, Work] = {}

    def run(self, key: Hashable, work: Work) -> None:
        """`work` must read and write only buffers that outlive it, and be harmless to run twice.

        `key` must hold every Python value that it depends on, because a replay sees none of them again.
        """
        if self._capture and key not in self._replays:
            self._replays[key] = self._capture(work)
        self._replays.get(key, work)()


class CudaCapture:
    """All graphs share one memory pool. That is safe since each copies its results out before it ends."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        self._first: torch.cuda.CUDAGraph | None = None  # kept, because a pool dies with its last graph

    def __call__(self, work: Work) -> Work:
        self._stream = stream = self._stream or torch.cuda.Stream(self._device)
        graph = torch.cuda.CUDAGraph()
        pool = self._first.pool() if self._first else None
        stream.wait_stream(torch.cuda.current_stream(self._device))
        try:
            # This outer context restores the usual stream even when a failed capture does not.
            with torch.cuda.stream(stream):
                work()  # libraries set themselves up on first use, which a capture cannot hold
                with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                    work()
        finally:
            torch.cuda.synchronize(self._device)
        self._first = self._first or graph
        return graph.replay


def upload(values: Sequence[float], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A blocking copy would wait for all that is queued on the card. CUDA stages the values at once."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")
