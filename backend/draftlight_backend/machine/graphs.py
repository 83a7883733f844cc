"""Work on fixed buffers is captured once as a CUDA graph, and replayed from then on."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

Work = Callable[[], None]
Capture = Callable[[Work], Work]  # gives what replays the work


# Metal copies from the host's own memory when the queue gets there. A round has far fewer uploads than this,
# and ends by waiting for them all.
_on_their_way: deque[Tensor] = deque(maxlen=1024)


class GraphFailed(RuntimeError):
    """The work is sound, but could not be captured or replayed."""


class Replayer:
    def __init__(self, capture: Capture | None) -> None:
        self._capture = capture
        self._replays: dict[Hashable, Work] = {}

    def run(self, key: Hashable, work: Work) -> None:
        """`work` must read and write only buffers that outlive it, and be harmless to run twice.

        `key` must hold every Python value that it depends on, because a replay sees none of them again.
        """
        self.prepare(key, work)
        if not self._capture:
            work()
            return
        try:
            self._replays[key]()
        except Exception as error:
            raise GraphFailed(error) from error

    def prepare(self, key: Hashable, work: Work) -> None:
        """Captures the work if that has not been done, so that a later `run` only replays it."""
        if self._capture and key not in self._replays:
            try:
                self._replays[key] = self._capture(work)
            except Exception as error:
                work()  # if this fails too, the graph is not to blame
                raise GraphFailed(error) from error


class CudaCapture:
    """All graphs share one memory pool. That is safe since each copies its results out before it ends.

    They also share their stream's cuBLAS workspace, which PyTorch frees when any one of them is dropped
    (pytorch/pytorch#193402). So every graph, even one whose capture failed, lives as long as this object.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._pool: Any = None

    def __call__(self, work: Work) -> Work:
        self._stream = stream = self._stream or torch.cuda.Stream(self._device)
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        try:
            # This outer context restores the usual stream even when a failed capture does not.
            with torch.cuda.stream(stream):
                work()  # libraries set themselves up on first use, which a capture cannot hold
                with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                    work()
        finally:
            torch.cuda.synchronize(self._device)
        self._pool = graph.pool()
        return graph.replay


def upload(values: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A blocking copy would wait for all that is queued on the card. CUDA stages the values at once."""
    on_host = torch.tensor(values, dtype=dtype)
    if device.type == "mps":
        _on_their_way.append(on_host)
    return on_host.to(device, non_blocking=True)
