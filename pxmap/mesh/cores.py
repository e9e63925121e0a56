"""This host's processor, and how many of its cores can be used.

It imports only the standard library: the launcher's watchdog runs without site-packages.
"""

import math
import os
import sys
from pathlib import Path


def usable_cores() -> int:
    """Count the cores this process may run on, capped by its container's CPU quota."""
    if not hasattr(os, "sched_getaffinity"):
        # A thread on one of Apple's efficiency cores would hold up the others.
        return int.from_bytes(_sysctl("hw.perflevel0.physicalcpu"), "little") or os.cpu_count() or 1
    quota = cpu_quota(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return max(1, int(min(len(os.sched_getaffinity(0)), quota)))


def processor() -> str:
    """Such as "Linux x86_64". A Mac gives its chip, as in "Apple M2 Pro", which is its GPU too."""
    chip = _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(errors="replace")
    return chip or f"{os.uname().sysname} {os.uname().machine}"


def _sysctl(name: str) -> bytes:
    """One of macOS's facts about the machine, or nothing."""
    if sys.platform != "darwin":
        return b""
    import ctypes

    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return b"" if failed else value.raw[: size.value]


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
