"""The files behind MPI's shared memory, which it leaves in /dev/shm when a job is killed."""

import contextlib
import math
import os
import re
from collections.abc import Iterable

from pxmap.errors import UsageError

QUEUE_BYTES = 1040 * 1024  # what MPICH takes for each rank of a host when it starts


def mapped_by(pid: int) -> set[str]:
    """MPICH's files that a process has mapped, and that still have names. Linux only."""
    try:
        with open(f"/proc/{pid}/maps", errors="replace") as maps:
            return set(re.findall(r"/dev/shm/mpich_\w+$", maps.read(), re.MULTILINE))
    except OSError:
        return set()


def of_launcher(pid: int) -> str:
    """The file of the job that this mpiexec.gforker started, even if no living rank has it mapped.

    MPICH names it by the 32-bit FNV-1a hash of the launcher's name for the job.
    """
    digest = 0x811C9DC5
    for byte in f"kvs_{pid}_0".encode():
        digest = (digest ^ byte) * 0x01000193 % 2**32
    return f"/dev/shm/mpich_shm_{digest:x}_0"


def unlink(names: Iterable[str]) -> None:
    """Mappings stay valid, and the memory is freed when the last process ends, however it ends."""
    for name in names:
        with contextlib.suppress(OSError):
            os.unlink(name)


def _size_and_room() -> tuple[float, float]:
    status = os.statvfs("/dev/shm") if os.path.isdir("/dev/shm") else None
    if status is None or not status.f_blocks:  # the system manages it, or it has no limit
        return math.inf, math.inf
    return status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize


def free_bytes() -> float:
    return _size_and_room()[1]


def check_room(ranks: int) -> None:
    """Refuse to start MPICH for this many ranks of a host if that would end in a bus error."""
    if os.path.isdir("/dev/shm") and not os.access("/dev/shm", os.W_OK):
        problem = "is not writable"
    elif (free := free_bytes()) < ranks * QUEUE_BYTES:
        problem = f"has only {free / 2**20:.1f} MiB free"
    else:
        return
    raise UsageError(
        f"MPI needs {ranks * QUEUE_BYTES / 2**20:.1f} MiB of shared memory to start {ranks} "
        f"rank(s) on this host, but /dev/shm {problem}. Remove files from it or mount a larger one "
        "(with Docker, --shm-size=1g), or start the job with torchrun, which needs none."
    )


def local_transports() -> str:
    """UCX's transports for ranks of one host. With TCP among them, every rank would listen.

    "posix" memory is open to its owner only. "sysv" is open to the owner's group too, but stays
    out of /dev/shm, which is small in containers.
    """
    size, room = _size_and_room()
    roomy = os.path.isdir("/dev/shm") and size >= 2**30 and room >= 2**28
    return "self,posix" if roomy else "self,sysv"
