"""This takes memory for the native kernels, straight from the operating system."""

import contextlib
import mmap
import sys

import torch
from torch import Tensor

SLAB_BYTES = 256 << 20
CACHE_LINE = 64


def untouched_zeros(size: int, *, huge_pages: bool = False) -> Tensor:
    """Returns bytes that take up memory only once they are written."""
    if sys.platform == "win32":
        pages = mmap.mmap(-1, size)
    else:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


class WeightArena:
    """Lays matrices end to end in huge pages, so that a pass reads long streams with few TLB misses."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._free):
            self._free = untouched_zeros(max(size, SLAB_BYTES), huge_pages=True)
        taken = self._free[:size]
        self._free = self._free[size + -size % CACHE_LINE :]
        return taken
