"""Which job this process is in."""

import functools
import os
from typing import TYPE_CHECKING

from pxmap import backends
from pxmap.errors import UsageError
from pxmap.mesh import children, joining, launchers
from pxmap.mesh.cores import usable_cores

if TYPE_CHECKING:
    from pxmap.transport.base_world import BaseWorld

_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


_identity = functools.cache(children.identify)
# A script may set a launcher's variables after importing pxmap, so this answer is not kept. But
# processes that it starts before its first mesh must already find the rank's mark.
children.identify()


def launch() -> launchers.Launch:
    return _identity()[0]


@functools.cache
def size() -> int:
    """How many ranks the launcher started; 1 without a launcher."""
    return launch().size


def is_worker() -> bool:
    """Whether this is a rank's child process, such as a loader's worker. See `children.py`."""
    return _identity()[1]


def refuse_worker(what: str) -> None:
    if is_worker():
        raise UsageError(
            f"{what} needs the other ranks, but this is a worker process of rank {rank()}, and "
            "only the rank itself can reach them. Make the call in the rank's own process. A "
            "program that is started with `subprocess` is a job of its own, and may use pxmap."
        )


os.register_at_fork(after_in_child=_identity.cache_clear)


def rank() -> int:
    if size() == 1:
        return 0
    return launch().rank if is_worker() else world().rank


def has_mpi() -> bool:
    return launch().name != "torchrun"


def on_one_host() -> bool:
    # A script that sets torch's variables itself often leaves the host's rank count out.
    told = "LOCAL_WORLD_SIZE" in os.environ or has_mpi()
    local = os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1")
    return launch().local_size == size() and (told or local)


def has_spare_core() -> bool:
    """Whether this host has a core for each rank beyond those that compute."""
    chosen = [int(os.environ[n]) for n in _THREAD_COUNTS if os.environ.get(n, "").isdecimal()]
    return bool(chosen) and (max(chosen) + 1) * launch().local_size <= usable_cores()


def gpu_type() -> str | None:
    """The type of this rank's GPUs, such as "cuda", if a library like NCCL can connect them."""
    return next((b.accelerator() for b in backends.loaded() if b.has_process_group()), None)


@functools.cache
def world() -> "BaseWorld":
    """Join the launched job. The first call waits for every rank."""
    refuse_worker("this call")
    started, cores = launch(), usable_cores()
    crowded = started.local_size > cores
    joined = launchers.join_mpi(started, crowded) if has_mpi() else _join_gloo(started, crowded)
    if not any(name in os.environ for name in _THREAD_COUNTS):
        for framework in backends.loaded():
            framework.limit_threads(max(1, cores // started.local_size))
    for framework in backends.loaded():
        framework.take_gpu(started.local_rank)
    return joined


def _join_gloo(started: launchers.Launch, crowded: bool) -> "BaseWorld":
    try:
        from pxmap.transport.gloo import GlooWorld
    except ImportError as error:
        raise UsageError(
            f"these {started.size} ranks were started as torchrun does it, so only torch can "
            f"connect them, but: {error}. Install torch, or use `pxmap run -n {started.size}`."
        ) from None
    with joining.deadline_to_join(started.rank, started.local_size):
        return GlooWorld(
            started.rank, started.size, on_one_host(), crowded, joining.start_timeout()
        )
