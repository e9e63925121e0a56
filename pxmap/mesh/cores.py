"""How many cores this process can use. It imports only the standard library.

The launcher's watchdog uses it, and runs without site-packages.
"""

import math
import os
from pathlib import Path


def usable_cores() -> int:
    """Count the cores this process may run on, capped by its container's CPU quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    quota = cpu_quota(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return max(1, int(min(len(os.sched_getaffinity(0)), quota)))


def cpu_quota(membership: Path, mount: Path) -> float:
    """Return the tightest quota, in cores, on a process's control groups and their parents."""
    quotas = [math.inf]
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = mount / controllers / level
            version_1 = _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
            match (_read(folder / "cpu.max") or version_1).split():
                case [quota, period] if quota.isdecimal():  # no limit is "max" or -1
                    quotas.append(int(quota) / int(period))
    return min(quotas)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
