"""What `pxmap run` starts on each rank: it runs the user's script, and reports how that ended.

Ranks often fail alike, on a typo or a missing file, so a traceback goes to the supervisor, which
prints only the first.
"""

import atexit
import faulthandler
import os
import runpy
import signal
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from pxmap.errors import RankError
from pxmap.launch import debugging, libraries
from pxmap.launch.blas import load_fast_blas, mlx_needs_blas
from pxmap.launch.watchdog import Reporter
from pxmap.mesh.launchers import Stage
from pxmap.runtime import runtime
from pxmap.transport import diagnostics
from pxmap.transport.mlx_group import LINKS_VARIABLE, MlxLinks


class BeforeImport:
    """An import hook that finds nothing, but calls a function before a module first loads."""

    def __init__(self, actions: dict[str, Callable[[], object]]) -> None:
        self.actions = actions

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if action := self.actions.pop(name, None):
            action()


def main(reports: int, kind: str, argv: list[str]) -> None:
    rank, size = int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"])
    os.set_inheritable(reports, False)
    report = Reporter(reports, rank)
    runtime.supervisor = report
    faulthandler.enable()  # a crash in native code gets a traceback too
    # Whole lines keep the ranks' output apart, and leave nothing unwritten when one is killed.
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]

    libraries.show_job(rank)
    debugging.share_terminal(rank)
    if LINKS_VARIABLE in os.environ and MlxLinks.read(os.environ).backend == "nccl":
        show_one_gpu(int(os.environ["MPI_LOCALRANKID"]))

    def prepare_mlx() -> None:
        if load_fast_blas() is None and mlx_needs_blas():
            report("slow_blas")

    @atexit.register  # first, so that it runs last
    def leave() -> None:
        report("exiting")
        try:
            sys.stderr.flush()
        except (OSError, ValueError, AttributeError):
            sys.stderr = None  # or a warning that the log had no room for would give status 120

    def fail(status: int, text: str, kind: str = "error") -> NoReturn:
        if os.getpid() != report.pid:  # a forked child
            sys.stderr.write(text)
        report.text(text)
        report("failed", status, kind)
        sys.exit(status)

    hook = BeforeImport(
        {"mlx.core": prepare_mlx, "mpi4py.MPI": lambda: report("reached", Stage.LOADING_MPI)}
    )
    sys.meta_path.insert(0, hook)
    try:
        run_script(argv, is_module=kind == "module")
    except SystemExit as stop:
        has_status = isinstance(stop.code, int | None)
        status = (stop.code or 0) % 256 if isinstance(stop.code, int | None) else 1
        if status and os.getpid() == report.pid:
            line = diagnostics.user_line(traceback.extract_tb(stop.__traceback__))
            said = "" if has_status else f"{stop.code}\n"
            text = f"{said}pxmap: rank {rank} exited with status {status}, at {line}.\n"
            fail(status, text, "exit" if has_status else "error")
        report("finished")
        raise
    except KeyboardInterrupt:
        fail(128 + signal.SIGINT, f"pxmap: rank {rank} was interrupted.\n", "exit")
    except BaseException as error:
        text = diagnostics.headline(rank, size, error)
        if sys.excepthook is sys.__excepthook__:
            text += diagnostics.traceback_text(error)
        else:
            sys.excepthook(type(error), error, error.__traceback__)
        fail(1, text, "waited" if isinstance(error, RankError) else "error")
    report("finished")


def show_one_gpu(local_rank: int) -> None:
    """As `mlx.launch` does. MLX's NCCL picks a GPU by the rank, and its arrays lie on the first."""
    gpus = (os.environ.get("CUDA_VISIBLE_DEVICES") or str(local_rank)).split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[local_rank % len(gpus)]


def run_script(argv: list[str], is_module: bool) -> None:
    """As `python` does it. runpy's public functions would take `__main__` away at the end, when
    threads and `atexit` functions may still need it to pickle the script's classes.
    """
    sys.argv, path = argv, os.path.abspath(argv[0])
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(path)))
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    if is_module:
        runpy._run_module_as_main(argv[0])  # type: ignore[attr-defined]
    elif path.endswith(".py"):
        module.__file__ = path
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
    else:  # perhaps a folder or an archive
        runpy.run_path(path, run_name="__main__")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
