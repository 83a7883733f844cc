"""This says how much main memory the process may use."""

import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from .linux_files import control_groups, read_or_empty


class HostMemory(NamedTuple):
    total: int
    free: int  # with swap


def host_memory() -> HostMemory:
    memory = psutil.virtual_memory()
    if sys.platform != "linux":  # these systems grow their swap as it is needed
        return HostMemory(memory.total, memory.total)
    return within_control_groups(
        HostMemory(memory.total, memory.available + psutil.swap_memory().free), Path("/")
    )


def within_control_groups(memory: HostMemory, root: Path) -> HostMemory:
    """Applies the limits that a container sets, which psutil does not see."""
    total, free = memory
    for folder, is_version_1 in control_groups(root):
        limit = read_or_empty(folder / ("memory.limit_in_bytes" if is_version_1 else "memory.max"))
        if limit.isdecimal():
            statistics = dict(map(str.split, read_or_empty(folder / "memory.stat").splitlines()))
            used = int(statistics.get("total_rss" if is_version_1 else "anon", 0))
            total = min(total, int(limit))
            free = min(free, max(int(limit) - used, 0))
    return HostMemory(total, free)
