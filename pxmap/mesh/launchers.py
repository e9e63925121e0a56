"""Which launcher started this process, and joining the other ranks that it started.

An MPI library under another MPI's launcher either aborts or starts alone, as a job of one rank. So
the library is chosen before MPI starts, and the job's size is checked afterwards. MPI also waits
for ever for a rank that has died, so joining has a deadline.
"""

import atexit
import contextlib
import ctypes
import dataclasses
import enum
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from pxmap.errors import UsageError
from pxmap.runtime import runtime
from pxmap.transport import diagnostics, shared_files
from pxmap.transport.base_world import BaseWorld
from pxmap.transport.diagnostics import Stopwatch, name_ranks
from pxmap.transport.mlx_group import LINKS_VARIABLE, MlxLinks
from pxmap.transport.mlx_transport import MlxWorld

START_VARIABLE = "PXMAP_START_TIMEOUT"
SLOW_START = f"If that is only slow, set {START_VARIABLE} to more seconds."
#: `pxmap run` sets torchrun's variables for other libraries, with this name for the job.
OWN_RUN_ID = "pxmap-run"
_HYDRA_PROXY = "hydra_pmi_proxy"
_OPEN_MPI = "libmpi.40.dylib" if sys.platform == "darwin" else "libmpi.so.40"
_REMEDIES = {
    "hydra": "This launcher needs MPICH: unset MPI4PY_LIBMPI and MPI4PY_MPIABI, or point "
    "MPI4PY_LIBMPI at the launcher's own libmpi.",
    "openmpi": f"This launcher needs Open MPI: set MPI4PY_LIBMPI to its {_OPEN_MPI}, and enter "
    "a px.Mesh before anything else starts MPI.",
    "slurm": "Use `srun --mpi=pmi2`; or `srun --mpi=pmix` with MPI4PY_LIBMPI set to the "
    "cluster's own libmpi. To run alone, set SLURM_STEP_NUM_TASKS=1.",
    "mlx": "MLX_RANK needs the other variables that `mlx.launch` sets for its backend.",
    "unknown": "To connect through torch instead, set RANK, MASTER_ADDR and MASTER_PORT too.",
}


@dataclasses.dataclass(frozen=True)
class Launch:
    """What the launcher told this process. `local_rank` and `local_size` are about its host."""

    name: str = "none"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def detect(env: Mapping[str, str] = os.environ) -> Launch:
    """Read the launcher's variables. Where launchers nest, the one that is usually inside wins."""

    def number(name: str, default: int) -> int:
        return int(env[name]) if env.get(name, "").isdecimal() else default

    def read(name: str, rank: str, size: str, local_rank: str, local_size: str) -> Launch:
        own, count = number(rank, 0), number(size, 1)
        return Launch(name, own, count, number(local_rank, own), number(local_size, count))

    torch = read("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if _is_torchrun(env) and "WORLD_SIZE" in env:
        return torch
    if "OMPI_COMM_WORLD_SIZE" in env:
        names = (f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
        return read("openmpi", *names)
    # srun sets PMI_SIZE too, and MPICH's launcher starts its helpers with srun.
    in_step = "SLURM_STEP_NUM_TASKS" in env  # an allocation alone starts no ranks
    if "PMI_SIZE" in env and ("MPI_LOCALNRANKS" in env or not in_step):
        name = "mlx" if LINKS_VARIABLE in env else "hydra"
        return read(name, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    if all(name in env for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return torch
    if "MLX_RANK" in env:
        rank, size = number("MLX_RANK", 0), number("MLX_WORLD_SIZE", 0) or _mlx_size(env)
        return Launch("mlx", rank, max(size, rank + 1), rank, max(size, rank + 1))
    if in_step and not ("SLURM_PTY_PORT" in env and _was_typed_at_a_prompt()):
        step = read("slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "")
        counts = _slurm_counts(env.get("SLURM_STEP_TASKS_PER_NODE", ""))
        here = counts[number("SLURM_NODEID", 0) :] or [step.size]
        return dataclasses.replace(step, local_size=here[0])
    return dataclasses.replace(torch, name="unknown") if torch.size > 1 else Launch()


def _is_torchrun(env: Mapping[str, str]) -> bool:
    return env.get("TORCHELASTIC_RUN_ID", OWN_RUN_ID) != OWN_RUN_ID


def _was_typed_at_a_prompt() -> bool:
    """Whether this is a command of the shell in `srun --pty bash`, which no other task runs.

    Slurm's variables cannot tell, since an `srun` at that prompt passes them on to its own tasks.
    But those have no terminal, and only an interactive shell gives each command a process group.
    """
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return os.getpgrp() != os.getsid(0)


def _slurm_counts(text: str) -> list[int]:
    """
    >>> _slurm_counts("2(x3),1")
    [2, 2, 2, 1]
    """
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def _mlx_size(env: Mapping[str, str]) -> int:
    try:
        return MlxLinks.read(env).size
    except (KeyError, OSError, TypeError, ValueError):
        return 1


def mlx_links(launch: Launch) -> MlxLinks:
    try:
        return MlxLinks.read(os.environ)
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise _refusal(launch, f"MLX's links cannot be read ({error!r})") from None


def join_mpi(launch: Launch) -> BaseWorld:
    """Start MPI with the launcher's own library. It waits for every rank."""
    if launch.name == "unknown":
        raise _refusal(launch, "that launcher gives MPI no way to connect them")
    if launch.local_size == launch.size:
        for name, value in shared_files.local_settings().items():
            os.environ.setdefault(name, value)
        for part, choice in ("pml", "ob1"), ("btl", "^tcp,ofi,uct"), ("osc", "sm"):
            os.environ.setdefault(f"OMPI_MCA_{part}", choice)  # the same, for Open MPI
    if "mpi4py.MPI" not in sys.modules:
        _choose_library(launch)
        if os.environ.get("MPI4PY_MPIABI") != "openmpi":
            shared_files.check_room(launch.local_size)
    with deadline_to_join(launch.rank, launch.local_size):
        _start_mpi()
        BaseWorld.tell("reached", Stage.MPI_STARTED)
        from pxmap.transport.mpi import MPI, World

        if MPI.COMM_WORLD.size != launch.size:
            raise _refusal(launch, f"MPI sees {MPI.COMM_WORLD.size} ({MPI.get_vendor()[0]})")
        return World()


def join_gloo(launch: Launch, one_host: bool) -> BaseWorld:
    """Connect ranks that were started as torchrun does it. It waits for every rank."""
    try:
        from pxmap.transport.process_groups import GlooWorld
    except ImportError as error:
        raise UsageError(
            f"these {launch.size} ranks were started as torchrun does it, so only torch can "
            f"connect them, but: {error}. Install torch, or use `pxmap run -n {launch.size}`."
        ) from None
    with deadline_to_join(launch.rank, launch.local_size):
        return GlooWorld(launch.rank, launch.size, one_host, start_timeout())


def join_mlx(launch: Launch) -> BaseWorld:
    """Connect ranks along MLX's links. It waits for every rank."""
    with deadline_to_join(launch.rank, launch.local_size):
        return MlxWorld(launch.rank, mlx_links(launch), start_timeout())


def _refusal(launch: Launch, problem: str) -> UsageError:
    return UsageError(
        f"the launcher started {launch.size} ranks, but {problem}, so each would train alone. "
        f"{_REMEDIES.get(launch.name, '')} Or start the script with `pxmap run -n {launch.size}`."
    )


def _choose_library(launch: Launch) -> None:
    chosen = os.environ.get("MPI4PY_LIBMPI")
    if launch.name == "openmpi":
        if not _load_open_mpi(chosen):
            raise _refusal(launch, "Open MPI's library was not found")
    elif launch.name == "slurm" and "PMIX_RANK" in os.environ and not chosen:
        # MPICH's wheel aborts under PMIx. A cluster's own MPICH may be built for it.
        if not _load_open_mpi(None) and any(Path(sys.prefix).glob("lib/mpich")):
            raise _refusal(launch, "MPICH's wheel cannot use PMIx, and Open MPI was not found")
    elif launch.name == "hydra" and _asks_for_open_mpi(chosen):
        for name in "MPI4PY_LIBMPI", "MPI4PY_MPIABI":  # mpi4py then finds MPICH's wheel
            os.environ.pop(name, None)


def _asks_for_open_mpi(chosen: str | None) -> bool:
    library = _open(chosen) if chosen else None
    return os.environ.get("MPI4PY_MPIABI") == "openmpi" or hasattr(library, "ompi_mpi_comm_self")


def _load_open_mpi(chosen: str | None) -> bool:
    # With MPI4PY_MPIABI set, mpi4py loads no library itself, and takes one that is loaded.
    for path in [*(chosen.split(os.pathsep) if chosen else []), *_open_mpi_paths()]:
        if hasattr(_open(path), "ompi_mpi_comm_self"):
            os.environ["MPI4PY_MPIABI"] = "openmpi"
            return True
    return False


def _open_mpi_paths() -> Iterator[str]:
    import psutil

    folders = [os.environ.get("OMPI_LIBDIR_LOC"), os.environ.get("DYLD_LIBRARY_PATH")]
    prefixes = [os.environ.get("OPAL_PREFIX")]
    with contextlib.suppress(psutil.Error, OSError):
        prefixes.append(str(Path(psutil.Process(os.getppid()).exe()).parent.parent))
    folders += [os.path.join(p, lib) for p in prefixes if p for lib in ("lib", "lib64")]
    yield from (os.path.join(folder, _OPEN_MPI) for folder in folders if folder)
    yield os.environ.get("MLX_MPI_LIBNAME") or _OPEN_MPI
    for prefix in sys.prefix, "/opt/homebrew", "/usr/local":
        yield os.path.join(prefix, "lib", _OPEN_MPI)


def _open(path: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(path)
    except OSError:
        return None


def _start_mpi() -> None:
    """Start MPI through ctypes. mpi4py would hold the GIL, and so stop the thread that watches."""
    import mpi4py

    os.environ.setdefault("MPIR_CVAR_SUPPRESS_ABORT_MESSAGE", "1")  # pxmap says why it aborts
    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc(initialize=False, finalize=False)
    from mpi4py import MPI

    if not MPI.Is_initialized():
        provided = ctypes.byref(ctypes.c_int())
        ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, MPI.THREAD_MULTIPLE, provided)
        for comm in MPI.COMM_WORLD, MPI.COMM_SELF:  # as mpi4py's own start does
            comm.Set_errhandler(MPI.ERRORS_RETURN)
        atexit.register(finalize_mpi, os.getpid())


def finalize_mpi(pid: int) -> None:
    from mpi4py import MPI

    # mpi4py would finalize in a forked child too, which ruins the parent's connections.
    if os.getpid() == pid and not MPI.Is_finalized():
        BaseWorld.tell("exiting")  # said now, since this waits for every other rank
        MPI.Finalize()


class Stage(enum.IntEnum):
    """How far a rank has come. From `LOADING_MPI` on, it needs the others to come as far."""

    STARTED = 0
    LOADING_MPI = 1  # perhaps by the script's own import, which may also start MPI
    JOINING = 2
    MPI_STARTED = 3
    JOINED = 4


def start_timeout() -> float:
    """The seconds for which ranks wait for each other to start."""
    text = os.environ.get(START_VARIABLE) or "600"
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise UsageError(f"{START_VARIABLE} must be a positive number of seconds, but is {text!r}")


@contextlib.contextmanager
def deadline_to_join(rank: int, local_size: int) -> Iterator[None]:
    """End this process, and so the job, if the body waits for a rank that will not come."""
    joined, timeout, seconds = threading.Event(), start_timeout(), Stopwatch()
    # `pxmap run` knows which rank is missing, so it goes first.
    deadline = timeout + (30 if runtime.supervisor else 0)

    def watch() -> None:
        while not joined.wait(0.5):
            siblings = _hydra_siblings()
            if 0 < len(siblings) < local_size:
                joined.wait(1)  # one may be starting
                siblings = _hydra_siblings()
            if 0 < len(siblings) < local_size and not joined.is_set():
                if siblings.get(min(siblings)) == rank:  # one report is enough
                    first = rank - min(siblings)
                    ended = [first + i for i in range(local_size) if i not in siblings]
                    give_up(f"{name_ranks(ended)} ended before joining the job.")
            elif seconds() > deadline and not runtime.job_is_debugged():
                joined.wait(min(rank, 2))
                give_up(f"not every rank joined the job within {timeout:g} s. {SLOW_START}")

    def give_up(reason: str) -> None:
        if not joined.is_set():
            where = f"Rank {rank} was waiting at {diagnostics.user_line()}."
            diagnostics.say(f"pxmap: {reason} {where}\n")
            time.sleep(0.1)  # the launcher drops output that it has not yet read
            shared_files.unlink(shared_files.mapped_by(os.getpid()))
            os._exit(1)

    threading.Thread(target=watch, name="pxmap-joining", daemon=True).start()
    if _is_torchrun(os.environ):
        threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    BaseWorld.tell("reached", Stage.JOINING)
    try:
        yield
        BaseWorld.tell("reached", Stage.JOINED)
    finally:
        joined.set()


def _end_with(parent: int) -> None:
    """torchrun leaves its ranks running when it is killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)  # with the rank's children
    os._exit(1)


def _hydra_siblings() -> dict[int, int]:
    """The living ranks that MPICH's launcher started on this host, by local rank.

    That launcher overlooks the death of a rank that has not started MPI.
    """
    if "MPI_LOCALRANKID" not in os.environ or runtime.supervisor:  # a watchdog would notice
        return {}
    import psutil

    siblings = {}
    with contextlib.suppress(psutil.Error, OSError, StopIteration):
        proxy = next(x for x in psutil.Process().parents() if x.name() == _HYDRA_PROXY)
        for child in proxy.children():
            with contextlib.suppress(psutil.Error, KeyError):  # a dead one has no environment
                env = child.environ()
                siblings[int(env["MPI_LOCALRANKID"])] = int(env["PMI_RANK"])
    return siblings
