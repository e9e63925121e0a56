"""MPI among the ranks of one host: its settings, and its memory, which outlasts a killed job."""

import _posixshmem
import contextlib
import math
import os
import re
import sys
from collections.abc import Iterable

from pxmap.errors import UsageError

QUEUE_BYTES = 1040 * 1024  # what MPICH takes for each rank of a host when it starts


def mapped_by(pid: int) -> set[str]:
    """MPICH's segments that a process has mapped, and that still have names, if /proc tells."""
    try:
        with open(f"/proc/{pid}/maps", errors="replace") as maps:
            return set(re.findall(r"/dev/shm(/mpich_\w+)$", maps.read(), re.MULTILINE))
    except OSError:
        return set()


def of_launcher(pid: int) -> set[str]:
    """The segments of the job that this mpiexec.gforker started, even if no rank is left."""
    return _of_job(f"kvs_{pid}_0".encode(), hosts=1)


def of_this_rank() -> set[str]:
    """This rank's segments, once MPI has started and before any other thread uses it."""
    if os.path.exists("/proc/self/maps") or "PMI_FD" not in os.environ:
        return mapped_by(os.getpid())
    # The launcher knows the job's name. This is a request of PMI-1, which MPICH speaks to it.
    with (
        contextlib.suppress(OSError),
        open(int(os.environ["PMI_FD"]), "r+b", 0, closefd=False) as pmi,
    ):
        pmi.write(b"cmd=get_my_kvsname\n")
        if found := re.search(rb" kvsname=(\S+)", pmi.readline()):
            return _of_job(found[1], hosts=int(os.environ["PMI_SIZE"]))
    return set()


def _of_job(name: bytes, hosts: int) -> set[str]:
    """MPICH names them by the 32-bit FNV-1a hash of the job's name, and the host's number."""
    digest = 0x811C9DC5
    for byte in name:
        digest = (digest ^ byte) * 0x01000193 % 2**32
    return {f"/mpich_{kind}_{digest:x}_{n}" for kind in ("shm", "vci") for n in range(hosts)}


def unlink(names: Iterable[str]) -> None:
    """Mappings stay valid, and the memory is freed when the last process ends, however it ends."""
    for name in names:
        with contextlib.suppress(OSError):
            _posixshmem.shm_unlink(name)  # on macOS they are not files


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


def local_settings() -> dict[str, str]:
    """The variables that keep MPICH's ranks of one host off the network.

    On Linux it runs on UCX. Its "posix" memory is open to its owner only. "sysv" is open to the
    owner's group too, but stays out of /dev/shm, which is small in containers. On macOS it runs on
    libfabric, which always listens, and as it ends connects to the address that it listens at.
    """
    size, room = _size_and_room()
    roomy = os.path.isdir("/dev/shm") and size >= 2**30 and room >= 2**28
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {"UCX_TLS": "self,posix" if roomy else "self,sysv", "FI_SOCKETS_IFACE": loopback}
