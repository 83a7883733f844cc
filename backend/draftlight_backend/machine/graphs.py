"""Work on fixed buffers is captured once as a CUDA graph, and replayed from then on."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from draftlight_models.kernels.handoff import Work, dividing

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
    """Each stretch of work between two hand-offs becomes a graph. A card's graphs share one memory pool,
    which is safe since each piece of work copies its results out before it ends.

    They also share their stream's cuBLAS workspace, which PyTorch frees when any one of them is dropped
    (pytorch/pytorch#193402). So every graph, even one whose capture failed, lives as long as this object.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._pools: dict[torch.device, Any] = {}

    def __call__(self, work: Work) -> Work:
        device = (
            torch.device("cuda", torch.cuda.current_device())
            if _is_one_of_several(self._device)
            else self._device
        )
        stream = self._streams[device] = self._streams.get(device) or torch.cuda.Stream(device)
        steps: list[Work] = []
        stretch = ExitStack()

        def begin() -> None:
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            steps.append(graph.replay)
            pool = self._pools.get(device)
            stretch.enter_context(torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"))

        def end() -> None:
            stretch.close()
            self._pools[device] = self._graphs[-1].pool()

        def divide(on_host: Work) -> None:
            end()
            steps.append(on_host)
            begin()

        def replay() -> None:
            for step in steps:
                step()

        stream.wait_stream(torch.cuda.current_stream(device))
        try:
            # This outer context restores the usual stream even when a failed capture does not.
            with torch.cuda.stream(stream), stretch:
                work()  # libraries set themselves up on first use, which a capture cannot hold
                begin()
                with dividing(divide):
                    work()
                end()
        finally:
            torch.cuda.synchronize(device)
        return replay


def working_on(device: torch.device) -> AbstractContextManager[object]:
    """Triton and graphs work on the thread's current card, whichever one holds their tensors."""
    return torch.cuda.device(device) if _is_one_of_several(device) else nullcontext()


def _is_one_of_several(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.device_count() > 1


def upload(values: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A blocking copy would wait for all that is queued on the card. CUDA stages the values at once."""
    on_host = torch.tensor(values, dtype=dtype)
    if device.type == "mps":
        _on_their_way.append(on_host)
    return on_host.to(device, non_blocking=True)
