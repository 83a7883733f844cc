"""The GPU path on a CPU: a stand-in for CUDA graphs, and a device that offers it."""

import ctypes
from functools import partial

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from draftlight_backend.loading import probe
from draftlight_backend.loading.speed_trial import Speeds
from draftlight_backend.machine.device import Device
from draftlight_models.kernels.handoff import dividing
from tests.support.backends import RATES

aten = torch.ops.aten
# A real capture fails on each of these: they wait for the card, or copy from the host's memory.
NOT_CAPTURABLE = {
    aten._local_scalar_dense,
    aten.item,
    aten.is_nonzero,
    aten.nonzero,
    aten.equal,
    aten.lift_fresh,
}


class StandInGraph(TorchDispatchMode):
    """Records operators and the emulated card's launches, and replays them on the same addresses.

    Like a CUDA graph, it reruns no Python, and keeps alive only what was allocated during its capture.
    """

    capturing = None

    def __init__(self):
        super().__init__()
        self._calls = []
        self._own = {}
        self._borrowed = {}

    def capture(self, work):
        StandInGraph.capturing = self
        try:
            with self, dividing(self._calls.append):
                work()
        finally:
            StandInGraph.capturing = None

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in NOT_CAPTURABLE:
            raise RuntimeError(f"{operator} is not permitted while capturing")
        result = operator(*args, **kwargs or {})
        args, kwargs = tree_map_only(torch.Tensor, self._by_address, (args, kwargs or {}))
        results = tree_leaves(result)
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in results}
        if any(address not in self._own and address not in self._borrowed for address in storages):
            self._own |= storages
            self._calls.append(partial(_repeat_into, results, operator, args, kwargs))
        elif operator._schema.is_mutable:  # a view has nothing to repeat
            self._calls.append(partial(operator, *args, **kwargs))
        return result

    def add_launch(self, launch, tensors):
        for tensor in tensors:
            self._note(tensor.untyped_storage())
        self._calls.append(launch)

    def replay(self):
        if any(storage.expired() for storage in self._borrowed.values()):
            raise RuntimeError("a graph uses memory that was freed after its capture")
        for call in self._calls:
            call()

    def _note(self, storage):
        if storage.nbytes() and storage.data_ptr() not in self._own:
            self._borrowed.setdefault(storage.data_ptr(), StorageWeakRef(storage))

    def _by_address(self, tensor):
        storage = tensor.untyped_storage()
        self._note(storage)
        if storage.data_ptr() not in self._borrowed:
            return tensor
        memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        values = torch.frombuffer(memory, dtype=tensor.dtype, count=storage.nbytes() // tensor.itemsize)
        return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _repeat_into(buffers, operator, args, kwargs):
    for buffer, result in zip(buffers, tree_leaves(operator(*args, **kwargs)), strict=True):
        buffer.copy_(result)


class StandInCapture:
    def __init__(self):
        self.captures = self.replays = 0

    def __call__(self, work):
        self.captures += 1
        work()
        graph = StandInGraph()
        graph.capture(work)

        def replay():
            self.replays += 1
            graph.replay()

        return replay


def pretend_gpu(monkeypatch, capture="stand-in", **changes):
    """From here on, a load finds this device whatever it asks for. Returns its capture."""
    capture = StandInCapture() if capture == "stand-in" else capture
    usual = {
        "is_gpu": True,
        "free_bytes": 10**10,
        "total_bytes": 10**10,
        "new_capture": capture and (lambda: capture),
        "no_triton": "there is none here",
    }
    device = Device(torch.device("cpu"), "Pretend GPU", **usual | changes)
    monkeypatch.setattr(probe, "open_device", lambda name: device)
    monkeypatch.setattr(probe, "trial_speeds", lambda gpu, cpu: Speeds(1, 2, 1e12))
    monkeypatch.setattr(probe, "measured_rates", lambda card, host: RATES)
    return capture
