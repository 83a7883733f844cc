"""This stands where Triton expects a card's driver. The compiler is the real one."""

import struct
from collections import Counter
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from tests.support.pretend_gpu import StandInGraph, pretend_gpu

from .ptx import Kernel

HAS_CARD = torch.cuda.is_available()


class Compiled(NamedTuple):
    name: str
    hash: str
    constants: tuple
    shared_bytes: int
    is_amd: bool

    def file(self, suffix):
        from triton.runtime.cache import get_cache_manager

        return Path(get_cache_manager(self.hash).get_file(f"{self.name}.{suffix}"))


@cache
def decoded(ptx):
    return Kernel(ptx)


class Card:
    """`arch` is a compute capability such as 86, or an AMD name. Without `executes`, it only compiles."""

    def __init__(self, arch, executes=True):
        self.arch = arch
        self.executes = executes
        self.launches = []
        self.bytes_touched = Counter()  # by the address of the tensor
        self.edit = None  # changes a kernel's PTX, to plant a fault
        self._chance = np.random.default_rng(0)
        self._kernels = {}

    def launch(self, compiled, grid, warps, arguments):
        self.launches.append(compiled)
        if not self.executes:
            return
        if compiled not in self._kernels:
            ptx = compiled.file("ptx").read_text()
            self._kernels[compiled] = decoded(self.edit(compiled.name, ptx) if self.edit else ptx)
        tensors = [each for each in arguments if torch.is_tensor(each)]
        ranges = [_addresses_in(tensor) for tensor in tensors if tensor.numel()]
        values = list(map(_bits_of, arguments))
        run = partial(
            self._kernels[compiled].run, grid, warps, compiled.shared_bytes, values, ranges, self._chance
        )
        self.bytes_touched.update({start: count for (start, _), count in zip(ranges, run(), strict=True)})
        if StandInGraph.capturing:
            StandInGraph.capturing.add_launch(run, tensors)

    # The rest is what Triton asks of a driver.

    @property
    def utils(self):
        return self

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda" if isinstance(self.arch, int) else "hip", self.arch, 32)

    def get_current_device(self):
        return self.arch  # Triton keeps compiled kernels by device

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": (99 if isinstance(self.arch, int) and self.arch >= 80 else 64) << 10}

    def load_binary(self, name, binary, shared, device):
        return name, name, 0, 0, 1024

    @staticmethod
    def launcher_cls(source, metadata):
        from triton.runtime import driver

        compiled = Compiled(
            metadata.name,
            metadata.hash,
            tuple(source.constants.values()),
            metadata.shared,
            metadata.target.backend == "hip",
        )

        def launch(x, y, z, stream, function, packed, details, on_enter, on_exit, *arguments):
            passed = _passed(tuple(source.signature.values()), arguments)
            driver.active.launch(compiled, (x, y, z), metadata.num_warps, passed)

        return launch


@contextmanager
def emulated(arch=86, executes=True):
    """Meanwhile Triton launches on this card, and fresh memory holds NaN."""
    from triton.runtime import driver

    before = driver._active
    driver.set_active(card := Card(arch, executes))
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield card
    finally:
        torch.use_deterministic_algorithms(False)
        driver.set_active(before)


def emulated_gpu(monkeypatch):
    """From here on, a load finds the card of `emulated(86)`. Returns its capture."""
    return pretend_gpu(monkeypatch, no_triton=None, dtype=torch.bfloat16, multiprocessors=4)


def _passed(kind, argument):
    if isinstance(kind, tuple):
        return [each for pair in zip(kind, argument, strict=True) for each in _passed(*pair)]
    return [] if kind == "constexpr" else [argument]


def _bits_of(argument):
    if torch.is_tensor(argument):
        return argument.data_ptr()
    return (
        struct.unpack("I", struct.pack("f", argument))[0] if isinstance(argument, float) else argument % 2**64
    )


def _addresses_in(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize
