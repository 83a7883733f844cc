"""The thread count, on the files that Linux shows for various machines."""

import pytest

from draftlight_backend.machine.host import linux_threads

CPU = "sys/devices/system/cpu/cpu"


def siblings(cores):
    return {
        f"{CPU}{cpu}/topology/thread_siblings_list": f"{cpu // 2 * 2}-{cpu | 1}" for cpu in range(2 * cores)
    }


def capacities(*values):
    return {f"{CPU}{cpu}/cpu_capacity": str(value) for cpu, value in enumerate(values)}


def quotas(own, parent="max 100000"):
    limits = {"sys/fs/cgroup/a/b/cpu.max": own, "sys/fs/cgroup/a/cpu.max": parent}
    return {"proc/self/cgroup": "0::/a/b\n", **limits}


def old_quota(microseconds):
    return {
        "proc/self/cgroup": "5:memory:/docker/1\n4:cpu,cpuacct:/docker/1\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": microseconds,
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
    }


MACHINES = {
    "nothing to read": ({}, 6, 6),
    "two threads a core": (siblings(8), 16, 8),
    "pinned to two cores": (siblings(8), 4, 2),
    "a large server": (siblings(64), 128, 16),
    "6 performance and 8 efficiency cores": (siblings(6) | {"sys/devices/cpu_atom/cpus": "12-19"}, 20, 6),
    "2 performance and 8 efficiency cores": (siblings(2) | {"sys/devices/cpu_atom/cpus": "4-7,8-11"}, 12, 10),
    "big, middle and little": (capacities(1024, 860, 860, 860, 330, 330, 330, 330), 8, 4),
    "no quota": (quotas("max 100000"), 8, 8),
    "a quota of 2.5": (quotas("250000 100000"), 64, 2),
    "a quota under 1": (quotas("50000 100000"), 64, 1),
    "a tighter parent": (quotas("800000 100000", parent="300000 100000"), 64, 3),
    "cgroups version 1": (old_quota("400000"), 64, 4),
    "version 1 without a quota": (old_quota("-1"), 8, 8),
}


@pytest.mark.parametrize(("files", "cpus", "threads"), MACHINES.values(), ids=MACHINES)
def test_the_thread_count(tmp_path, files, cpus, threads):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert linux_threads(tmp_path, set(range(cpus))) == threads
