"""This reads what Linux says of this machine and process. `root` is "/", except in tests."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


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
