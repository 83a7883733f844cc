"""How much main memory there is, and what a pair needs of it on the CPU."""

import ctypes
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from draftlight_models.config.spec import ModelSpec
from draftlight_models.errors import DraftlightError

from .budget import SHORT_CONTEXTS, Setting, held_bytes
from .linux_files import control_groups, read_or_empty

NATIVE_CACHE_BYTES = 2
OVERHEAD_BYTES = 300 << 20  # an allowance for buffers, and for the tensor being read


class HostMemory(NamedTuple):
    total: int
    free: int  # with swap. All of `total` on a system that grows its swap as needed


def host_memory() -> HostMemory:
    if sys.platform == "linux":
        return linux_memory(Path("/"))
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        total = int(status[1])
    else:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return HostMemory(total, total)


def linux_memory(root: Path) -> HostMemory:
    """Within the limits of this process's control groups, as in a container."""
    sizes = _figures(root / "proc/meminfo")
    total = sizes.get("MemTotal", sys.maxsize >> 10) << 10
    free = (sizes.get("MemAvailable", total >> 10) + sizes.get("SwapFree", 0)) << 10
    for folder, is_old in control_groups(root):
        limit = read_or_empty(folder / ("memory.limit_in_bytes" if is_old else "memory.max"))
        if limit.isdecimal():
            used = _figures(folder / "memory.stat").get("total_rss" if is_old else "anon", 0)
            total, free = min(total, int(limit)), min(free, max(int(limit) - used, 0))
    return HostMemory(total, free)


def _figures(path: Path) -> dict[str, int]:
    return {
        name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", read_or_empty(path), re.MULTILINE)
    }


@dataclass(frozen=True)
class HostBudget:
    """Checked beforehand, because Linux kills a process that outgrows memory instead of refusing it."""

    specs: Sequence[ModelSpec]  # the target, then the draft if there is one
    float_bytes: int
    free_bytes: int

    def needed(self, setting: Setting) -> int:
        cache_float = self.float_bytes if setting.quant == "none" else NATIVE_CACHE_BYTES
        return OVERHEAD_BYTES + held_bytes(self.specs, setting, self.float_bytes, cache_float)

    def check(self, setting: Setting) -> None:
        if (needed := self.needed(setting)) > self.free_bytes:
            raise DraftlightError(
                f"The models need {needed / 1e9:.1f} GB with {setting.flags()}, and this machine has "
                f"{self.free_bytes / 1e9:.1f} GB of memory free. {self.advice(setting)}"
            )

    def advice(self, failed: Setting) -> str:
        """Names a setting that fits, and is smaller than one that did not."""
        contexts = [failed.context, *(short for short in SHORT_CONTEXTS if short < failed.context)]
        smaller = [Setting(quant, context) for quant in ("int8", "int4") for context in contexts[:2]]
        for setting in (*smaller, *(Setting("int4", context) for context in contexts[2:])):
            if (needed := self.needed(setting)) <= min(self.free_bytes, 0.9 * self.needed(failed)):
                return f"Try {setting.flags()}, which needs {needed / 1e9:.1f} GB."
        return "Try a smaller model, or close other programs."
