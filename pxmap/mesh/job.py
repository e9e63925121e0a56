"""Which job this process is in."""

import faulthandler
import functools
import os
import sys
from typing import TYPE_CHECKING

from pxmap import backends
from pxmap.errors import UsageError

if TYPE_CHECKING:
    from pxmap.transports.world import World

# What each launcher calls the number of ranks. A Slurm allocation alone starts no ranks.
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_SIZES = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "LOCAL_WORLD_SIZE")
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_START_SECONDS = 600


def _setting(names: tuple[str, ...]) -> tuple[str, int] | None:
    return next(((n, int(os.environ[n])) for n in names if os.environ.get(n, "").isdigit()), None)


@functools.cache
def size() -> int:
    """How many ranks the launcher started; 1 without a launcher."""
    found = _setting(_SIZES)
    return found[1] if found else 1


def rank() -> int:
    return world().rank if size() > 1 else 0


@functools.cache
def world() -> "World":
    """Join the launched job. The first call waits for every rank."""
    local_ranks = (_setting(_LOCAL_SIZES) or ("", size()))[1]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if local_ranks == size():
        os.environ.setdefault("UCX_TLS", "self,sysv")  # or every rank listens on the network
    if "OMPI_COMM_WORLD_SIZE" in os.environ and "MPI4PY_LIBMPI" not in os.environ:
        os.environ.setdefault("MPI4PY_MPIABI", "openmpi")
    # MPI's start-up has no deadline and holds the GIL, which only this watchdog does not need.
    faulthandler.dump_traceback_later(_START_SECONDS, exit=True, file=2)
    try:
        from pxmap.transports.world import MPI, World

        if MPI.COMM_WORLD.size != size():
            raise UsageError(
                f"the launcher started {size()} ranks ({(_setting(_SIZES) or '?')[0]} says so), "
                f"but MPI sees {MPI.COMM_WORLD.size}, so each would train alone. Start the script "
                f"with `pxmap run -n {size()}`, or with the mpiexec of the MPI that mpi4py loads."
            )
        joined = World(crowded=local_ranks > cores)
    finally:
        faulthandler.cancel_dump_traceback_later()
    if not any(name in os.environ for name in _THREAD_COUNTS):
        for framework in backends.loaded():
            framework.limit_threads(max(1, cores // local_ranks))
    return joined
