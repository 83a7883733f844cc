"""This says how much main memory and how many cores the process may use. `root` is "/", except in tests."""

import contextlib
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from draftlight_models.errors import DraftlightError

BUDGET_VARIABLE = "DRAFTLIGHT_PROMPT_CACHE_GB"
USUAL_BUDGET = 2e9
SHARE_OF_SPARE_MEMORY = 0.25
MOST_THREADS = 16  # decoding is bound by memory, which fewer cores than this saturate
ENOUGH_FAST_CORES = 4  # with fewer, the slow cores add more than they hold up
FAST_FRACTION = 0.7  # of the fastest core's capacity; an Arm chip's middle cores are above it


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


def prompt_cache_budget(spare_bytes: int) -> float:
    """Gives the bytes for the prompt cache, from those that a pair leaves free."""
    usual = min(USUAL_BUDGET, SHARE_OF_SPARE_MEMORY * max(spare_bytes, 0))
    return bytes_from_environment(BUDGET_VARIABLE, usual)


def bytes_from_environment(variable: str, usual: float) -> float:
    if (given := os.environ.get(variable, "").strip()) == "":
        return usual
    try:
        gigabytes = float(given)
    except ValueError:
        gigabytes = math.nan
    if not 0 <= gigabytes < math.inf:
        raise DraftlightError(f"{variable} must be a number of gigabytes, such as 2 or 0.5, not {given!r}.")
    return gigabytes * 1e9


def read_or_empty(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace").strip()
    return ""


def control_groups(root: Path) -> Iterator[tuple[Path, bool]]:
    """Yields the folder of each group that limits this process, and whether it is of cgroups version 1."""
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            yield root / "sys/fs/cgroup" / controllers / each, bool(controllers)


def automatic_threads() -> int:
    """A kernel waits for its slowest thread, so none may share a core, take a slow one, or pass a quota."""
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
