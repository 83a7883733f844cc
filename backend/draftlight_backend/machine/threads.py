"""This chooses how many threads to decode with.

Every kernel call ends when its slowest thread does. So a thread does harm if it shares a core, sits on a much
slower one, or makes the process run through its CPU quota and be paused.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from .linux_files import control_groups, read_or_empty

MOST_THREADS = 16  # decoding is bound by memory, which fewer cores than this saturate
ENOUGH_FAST_CORES = 4  # with fewer, the slow cores add more than they hold up
FAST_FRACTION = 0.7  # of the fastest core's capacity; an Arm chip's middle cores are above it


def automatic_threads() -> int:
    if sys.platform == "linux":
        return linux_threads(Path("/"), os.sched_getaffinity(0))
    cores = psutil.cpu_count(logical=False) or 1
    return _choose(cores, _apple_fast_cores() if sys.platform == "darwin" else 0)


def linux_threads(root: Path, allowed: set[int]) -> int:
    def about(cpu: int, name: str) -> str:
        return read_or_empty(root / f"sys/devices/system/cpu/cpu{cpu}" / name)

    def cores(cpus: set[int]) -> int:
        return len({about(cpu, "topology/thread_siblings_list") or cpu for cpu in cpus})

    capacity = {cpu: int(about(cpu, "cpu_capacity") or 1) for cpu in allowed}
    fast = {cpu for cpu in allowed if capacity[cpu] >= FAST_FRACTION * max(capacity.values())}
    fast -= _cpu_set(read_or_empty(root / "sys/devices/cpu_atom/cpus"))  # Intel's efficiency cores
    return min([_choose(cores(allowed), cores(fast)), *(max(int(quota), 1) for quota in _quotas(root))])


def _choose(cores: int, fast_cores: int) -> int:
    return min(fast_cores if fast_cores >= ENOUGH_FAST_CORES else cores, MOST_THREADS)


def _quotas(root: Path) -> Iterator[float]:
    """Yields each control group's quota, in CPUs."""
    for folder, is_version_1 in control_groups(root):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_version_1 else ("cpu.max",)
        match " ".join(read_or_empty(folder / file) for file in files).split():
            case [quota, period] if quota.isdecimal():
                yield int(quota) / int(period)


def _cpu_set(listing: str) -> set[int]:
    spans = [part.split("-") for part in listing.split(",") if part]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _apple_fast_cores() -> int:
    with contextlib.suppress(OSError, ValueError):
        query = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        return int(subprocess.run(query, capture_output=True, check=False).stdout)
    return 0
