"""Which job this process is in.

The processes that a rank starts inherit its launcher's variables. So a rank leaves its process id
in the environment, and a process that finds another's id there, under the same launcher, knows that
it is a child and never joins the job:

- A worker (forked, or started by `multiprocessing`) runs part of its parent's script. It answers
  with its parent's rank and mesh, and cannot communicate.
- Any other program is a job of one rank.
"""

import atexit
import ctypes
import dataclasses
import functools
import multiprocessing
import os
import pickle
import sys
import zlib
from collections.abc import Callable
from typing import Any

from pxmap import backends
from pxmap.backends.imports import when_imported
from pxmap.backends.mlx.memory import share_memory
from pxmap.errors import UsageError
from pxmap.mesh import launchers
from pxmap.mesh.cores import usable_cores
from pxmap.mesh.launchers import Launch
from pxmap.runtime import runtime
from pxmap.transport import mlx_group
from pxmap.transport.base_world import BaseWorld
from pxmap.transport.mlx_transport import MlxWorld

_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
OWNER_VARIABLE = "PXMAP_RANK_OWNER"
# A launcher that a rank starts gives its own ranks other values of these.
_JOB_NAMES = ("PMI_FD", "PMIX_NAMESPACE", "TORCHELASTIC_ERROR_FILE", "SLURM_STEP_ID")
_IMPORTED_BY = os.getpid()


def _identify() -> tuple[Launch, bool]:
    """This process's place in a job, and whether it is only a worker of that rank."""
    launch = launchers.detect()
    if launch.size == 1:
        return launch, False
    job = str(zlib.crc32(repr([launch, *map(os.environ.get, _JOB_NAMES)]).encode()))
    owned, _, owner = os.environ.get(OWNER_VARIABLE, "").partition(":")
    if owned != job or owner == str(os.getpid()):
        os.environ[OWNER_VARIABLE] = f"{job}:{os.getpid()}"
        _pass_on_the_mesh()
        _answer_for_mlx()
        return launch, False
    if owner and _runs_parents_script():
        return launch, True
    os.environ[OWNER_VARIABLE] = f"{job}:"  # its own workers belong to no rank either
    return Launch(), False


def _runs_parents_script() -> bool:
    # A spawned process has no parent on record yet while it imports the script again.
    starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    return starting or multiprocessing.parent_process() is not None or os.getpid() != _IMPORTED_BY


def _pass_on_the_mesh() -> None:
    """`multiprocessing` pickles these settings for each worker that it spawns, at that moment."""
    process: Any = multiprocessing.current_process()
    process._config["pxmap"] = _CurrentMesh()


class _CurrentMesh:
    """Unpickling it enters a mesh of the shape that was current when it was pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        mesh = runtime.scopes[-1].mesh
        return _enter, (mesh and type(mesh)(**mesh.shape),)


def _enter(mesh: Any) -> _CurrentMesh:
    runtime.scopes[0] = runtime.scopes[0]._replace(mesh=mesh)
    return _CurrentMesh()


@functools.cache
def _answer_for_mlx() -> None:
    mlx_group.intercept(_init_for_mlx)


@dataclasses.dataclass
class _MlxGroup:
    """The first group that `mx.distributed.init` gave, which is MLX's default from then on."""

    group: Any = None
    ends_mpi: bool = False


def _init_for_mlx(init: Callable[[], Any], backend: str) -> Any:
    """What `mx.distributed.init` does in a rank: it gives a group of the whole job, or raises."""
    if launch().size == 1:
        return init()
    default = runtime.state(_MlxGroup)
    if backend == "any" and default.group:
        return default.group
    # MLX can use Open MPI, but only if it finds the library and is the one to start it.
    by_mpi = backend == "any" and launch().name == "openmpi" and "mpi4py.MPI" not in sys.modules
    by_mpi = by_mpi and sys.modules["mlx.core"].distributed.is_available("mpi")
    if backend != "mpi" and not by_mpi:
        _start_mlx()
    group = init()
    if group.size() != size():
        raise UsageError(
            f'mx.distributed.init(backend="{backend}") finds {group.size()} of the job\'s {size()} '
            "ranks, so each would train alone. Leave `backend` out, or start the script with "
            "`pxmap run`, whose host file may name a backend."
        )
    if (backend == "mpi" or by_mpi) and not default.ends_mpi:
        default.ends_mpi = True
        # MLX finalizes MPI when its group is freed, and a thread that is left at exit prevents
        # that. So the group is never freed, and MPI ends as if pxmap had started it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
        atexit.register(launchers.finalize_mpi, os.getpid())
        world()
    default.group = default.group or group
    return group


@functools.cache
def _start_mlx() -> None:
    """Start the group on the job's links, or else on a ring that is made now. All ranks call it."""
    refuse_worker("mx.distributed.init")
    runtime.thread.call = "mx.distributed.init", "", None
    if isinstance(joined := world(), MlxWorld):
        if joined.group is None:
            versions = [version or "none" for version in joined.versions]
            raise UsageError(
                f"mx.distributed needs one version of MLX on all ranks, but they have {versions}"
            )
        return
    everyone = joined.channel(tuple(range(joined.size)), "mlx")
    everyone.timeout = launchers.start_timeout()
    ring = mlx_group.plan_ring(everyone, on_one_host())
    joined.before_exit.append(ring.hang_up)
    ring.start(joined.rank, everyone.timeout)


_identity = functools.cache(_identify)
os.register_at_fork(after_in_child=_identity.cache_clear)
# A script may set a launcher's variables after importing pxmap, so this answer is not kept. But
# processes that it starts before its first mesh must already find the rank's id.
_identify()


def launch() -> Launch:
    return _identity()[0]


@functools.cache
def size() -> int:
    """How many ranks the launcher started; 1 without a launcher."""
    return launch().size


def is_worker() -> bool:
    """Whether this is a rank's child process, such as a loader's worker."""
    return _identity()[1]


def refuse_worker(what: str) -> None:
    if is_worker():
        raise UsageError(
            f"{what} needs the other ranks, but this is a worker process of rank {rank()}, and "
            "only the rank itself can reach them. Make the call in the rank's own process. A "
            "program that is started with `subprocess` is a job of its own, and may use pxmap."
        )


def rank() -> int:
    if size() == 1:
        return 0
    return launch().rank if is_worker() else world().rank


def has_mpi() -> bool:
    return launch().name not in ("torchrun", "mlx")


def on_one_host() -> bool:
    if launch().name == "mlx":
        return launchers.mlx_links(launch()).on_one_host()
    # A script that sets torch's variables itself often leaves the host's rank count out.
    told = "LOCAL_WORLD_SIZE" in os.environ or has_mpi()
    local = os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1")
    return launch().local_size == size() and (told or local)


@dataclasses.dataclass
class _Placement:
    """What this rank has learnt of its host on joining."""

    local_rank: int = 0
    #: Its share of the cores, which is under 1 if there are more ranks than cores.
    cores: float = 1
    job_name: str = ""


def name() -> str:
    """What all ranks of this job, and of no other, call it."""
    world()
    return runtime.state(_Placement).job_name


def local_rank() -> int:
    """This rank's position among those of its host."""
    if is_worker() or has_mpi() or "LOCAL_RANK" in os.environ:
        return launch().local_rank
    world()  # the launcher did not say, so only the ranks' hosts can tell
    return runtime.state(_Placement).local_rank


def has_spare_core() -> bool:
    """Whether this rank has a core beyond those that compute."""
    chosen = [int(os.environ[n]) for n in _THREAD_COUNTS if os.environ.get(n, "").isdecimal()]
    return bool(chosen) and max(chosen) + 1 <= runtime.state(_Placement).cores


def gpu_type() -> str | None:
    """The type of this rank's GPUs, such as "cuda", if a library like NCCL can connect them."""
    return next((b.accelerator() for b in backends.loaded() if b.has_process_group()), None)


@functools.cache
def world() -> BaseWorld:
    """Join the launched job. The first call waits for every rank."""
    refuse_worker("this call")
    started, placement = launch(), runtime.state(_Placement)
    if started.name == "torchrun":
        joined = launchers.join_gloo(started, on_one_host())
    else:
        joined = launchers.join_mpi(started) if has_mpi() else launchers.join_mlx(started)
    everyone = joined.channel(tuple(range(joined.size)), "name")
    everyone.timeout = launchers.start_timeout()
    placement.job_name = everyone.share(os.urandom(8))[0].hex()
    placement.local_rank, sharers = started.local_rank, started.local_size
    if runtime.supervisor is None:  # the ranks of `pxmap run` share all of their host's cores
        position, overlapping = _compare_hosts(joined)
        sharers = min(sharers, overlapping)  # two hosts may have one name
        if not has_mpi() and "LOCAL_RANK" not in os.environ:
            placement.local_rank = position
    placement.cores = usable_cores() / sharers
    if placement.cores >= 1:  # or else a spinning rank takes time from the one that it waits for
        joined.spin_seconds = 0.02
    for backend in backends.loaded():
        if not any(name in os.environ for name in _THREAD_COUNTS):
            backend.limit_threads(max(1, int(placement.cores)))
        backend.take_gpu(placement.local_rank)
    when_imported("mlx.core", functools.partial(share_memory, sharers))
    return joined


def _compare_hosts(joined: BaseWorld) -> tuple[int, int]:
    """This rank's position on its host, and how many ranks, itself included, may use its cores.

    Slurm and Open MPI bind each rank to cores of its own, which must not be divided again.
    """
    host = os.uname().nodename
    mask = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    channel = joined.channel(tuple(range(joined.size)), "placement")
    channel.timeout = launchers.start_timeout()
    places = enumerate(map(pickle.loads, channel.share(pickle.dumps((host, mask)))))
    others = {r: cores for r, (name, cores) in places if name == host and r != joined.rank}
    return sum(r < joined.rank for r in others), 1 + sum(bool(mask & x) for x in others.values())
