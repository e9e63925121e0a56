"""What `pxmap run` starts on each rank: it runs the user's script, and reports how that ended.

mpiexec ends a job only when a rank that has initialised MPI dies. One that leaves earlier would
keep the others waiting in MPI_Init for ever, so every rank reports to the supervisor.
"""

import faulthandler
import json
import os
import runpy
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType

from pxmap.launch.blas import load_fast_blas, mlx_needs_blas


class Supervisor:
    """This rank's connection to the `pxmap run` process."""

    def __init__(self, fd: int, rank: int) -> None:
        self.socket = socket.socket(fileno=fd)
        self.socket.set_inheritable(False)
        self.rank = rank
        self.pid = os.getpid()

    def report(self, event: str, value: int = 0) -> None:
        if os.getpid() == self.pid:  # a forked child's exit is not the rank's
            with suppress(OSError):
                self.socket.sendall(json.dumps([self.rank, event, value]).encode() + b"\n")


class BeforeImport:
    """An import hook that finds nothing, but calls a function before a module first loads."""

    def __init__(self, actions: dict[str, Callable[[], None]]) -> None:
        self.actions = actions

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if action := self.actions.pop(name, None):
            action()


def main(spec_fd: int) -> None:
    # All ranks share this descriptor's position, so none may move it.
    job = json.loads(os.pread(spec_fd, os.fstat(spec_fd).st_size, 0))
    os.close(spec_fd)
    rank = int(os.environ["PMI_RANK"])
    adopt_streams(job["streams"], rank)
    faulthandler.enable()  # a crash in native code gets a traceback too

    supervisor = Supervisor(job["socket"], rank)
    threading.Thread(target=die_when_closed, args=[job["socket"]], daemon=True).start()
    supervisor.report("started", os.getpid())

    def prepare_mlx() -> None:
        if load_fast_blas() is None and mlx_needs_blas():
            supervisor.report("slow_blas")

    hooks = {"mlx.core": prepare_mlx, "mpi4py.MPI": lambda: supervisor.report("joined")}
    sys.meta_path.insert(0, BeforeImport(hooks))

    def first_to_fail() -> bool:
        # Ranks often fail alike, on a typo or a missing file, and one account is enough.
        return bool(os.read(job["token"], 1))

    try:
        run_script(job["argv"], job["is_module"])
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            if status := (stop.code or 0) % 256:
                supervisor.report("failed", status)
            raise
        if first_to_fail():
            print(stop.code, file=sys.stderr)
            supervisor.report("failed", 1)
        sys.exit(1)
    except KeyboardInterrupt:
        supervisor.report("failed", 128 + signal.SIGINT)
        sys.exit(128 + signal.SIGINT)
    except BaseException as error:
        error.__traceback__ = without_runner(error.__traceback__)
        # Once a rank has joined the job, pxmap's own hook chooses the rank that reports.
        if sys.excepthook is not sys.__excepthook__ or first_to_fail():
            sys.excepthook(type(error), error, error.__traceback__)
            supervisor.report("failed", 1)
        sys.exit(1)


def adopt_streams(fds: list[int], rank: int) -> None:
    """Replace mpiexec's pipes with the supervisor's streams. Only rank 0 gets its input."""
    with open(os.devnull) as nothing:
        for standard, fd in enumerate([fds[0] if rank == 0 else nothing.fileno(), *fds[1:]]):
            # mpiexec takes the closing of its pipes for the rank's exit, so a copy stays open.
            os.dup(standard)
            os.dup2(fd, standard)
    for fd in fds:
        os.close(fd)
    # Whole lines keep the ranks' output apart, and leave nothing unwritten when one is killed.
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]


def die_when_closed(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)  # mpiexec gives each rank a process group, with its children


def run_script(argv: list[str], is_module: bool) -> None:
    sys.argv = argv
    if is_module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(argv[0])))
        runpy.run_path(os.path.abspath(argv[0]), run_name="__main__")


def without_runner(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and any(traceback.tb_frame.f_globals is g for g in (globals(), vars(runpy))):
        traceback = traceback.tb_next
    return traceback


if __name__ == "__main__":
    main(int(sys.argv[1]))
