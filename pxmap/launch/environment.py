"""The environment variables of ranks that share this host."""

import math
import os
from collections.abc import Mapping
from pathlib import Path

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def rank_environment(ranks: int, base: Mapping[str, str]) -> dict[str, str]:
    """Return `base` with defaults for `ranks` local ranks. Whatever the user set wins."""
    env = dict(base)
    share = str(max(1, usable_cores() // ranks))
    # Libraries rank these variables differently (torch obeys MKL's over OpenMP's), so a count
    # of ours beside the user's could override it. The unset ones repeat the user's instead.
    chosen = next((env[name] for name in THREAD_VARIABLES if env.get(name)), share)
    for name in THREAD_VARIABLES:
        env[name] = env.get(name) or chosen.split(",")[0]
    # With TCP among its transports, UCX listens on every interface. "sysv" also keeps it out of
    # /dev/shm, which is small in containers.
    env.setdefault("UCX_TLS", "self,sysv")
    return env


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
