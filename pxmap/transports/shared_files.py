"""The files behind MPI's shared memory, which it leaves in /dev/shm when a job is killed."""

import contextlib
import os
import re
from collections.abc import Iterable


def mapped_by(pid: int) -> set[str]:
    """MPICH's files that a process has mapped, and that still have names. Linux only."""
    try:
        with open(f"/proc/{pid}/maps", errors="replace") as maps:
            return set(re.findall(r"/dev/shm/mpich_\w+$", maps.read(), re.MULTILINE))
    except OSError:
        return set()


def unlink(names: Iterable[str]) -> None:
    """Mappings stay valid, and the memory is freed when the last process ends, however it ends."""
    for name in names:
        with contextlib.suppress(OSError):
            os.unlink(name)


def local_transports() -> str:
    """UCX's transports for ranks of one host. With TCP among them, every rank would listen.

    "posix" memory is open to its owner only. "sysv" is open to the owner's group too, but stays
    out of /dev/shm, which is small in containers.
    """
    if not os.path.isdir("/dev/shm"):
        return "self,sysv"
    status = os.statvfs("/dev/shm")
    return "self,sysv" if 0 < status.f_blocks * status.f_frsize < 2**30 else "self,posix"
