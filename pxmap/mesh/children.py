"""Telling a rank from the processes that it starts, which inherit its launcher's variables.

A rank leaves its process id in the environment. A process that finds another's id there, under the
same launcher, is a child, and never joins the job:

- A worker (forked, or started by `multiprocessing`) runs part of its parent's script. It answers
  with its parent's rank and mesh, and cannot communicate.
- Any other program is a job of one rank.
"""

import multiprocessing
import os
import zlib
from typing import Any

from pxmap.mesh import launchers, scope
from pxmap.mesh.launchers import Launch

OWNER_VARIABLE = "PXMAP_RANK_OWNER"
# A launcher that a rank starts gives its own ranks other values of these.
_JOB_NAMES = ("PMI_FD", "PMIX_NAMESPACE", "TORCHELASTIC_ERROR_FILE", "SLURM_STEP_ID")
_IMPORTED_BY = os.getpid()


def identify() -> tuple[Launch, bool]:
    """This process's place in a job, and whether it is only a worker of that rank."""
    launch = launchers.detect()
    if launch.size == 1:
        return launch, False
    job = str(zlib.crc32(repr([launch, *map(os.environ.get, _JOB_NAMES)]).encode()))
    owned, _, owner = os.environ.get(OWNER_VARIABLE, "").partition(":")
    if owned != job or owner == str(os.getpid()):
        os.environ[OWNER_VARIABLE] = f"{job}:{os.getpid()}"
        _pass_on_the_mesh()
        return launch, False
    if owner and _is_worker():
        return launch, True
    os.environ[OWNER_VARIABLE] = f"{job}:"  # its own workers belong to no rank either
    return Launch(), False


def _is_worker() -> bool:
    # A spawned process has no parent on record yet while it imports the script again.
    starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    return starting or multiprocessing.parent_process() is not None or os.getpid() != _IMPORTED_BY


def _pass_on_the_mesh() -> None:
    """`multiprocessing` pickles these settings for each worker that it spawns, at that moment."""
    process: Any = multiprocessing.current_process()
    process._config["pxmap"] = _CurrentMesh()


class _CurrentMesh:
    def __reduce__(self) -> tuple[Any, ...]:
        mesh = scope.current().mesh
        return _enter, (mesh and type(mesh)(**mesh.shape),)  # type: ignore[arg-type]


def _enter(mesh: Any) -> _CurrentMesh:
    scope.stack[0] = scope.Scope(mesh=mesh)
    return _CurrentMesh()
