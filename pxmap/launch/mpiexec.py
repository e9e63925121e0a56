"""Finding MPICH's launcher, and the command line that makes it start local ranks."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from importlib import metadata

# Plain "mpiexec" belongs to whichever MPI was installed last.
HYDRA = "mpiexec.hydra"
GFORKER = "mpiexec.gforker"


def find_mpiexec() -> str:
    """Return the path of MPICH's launcher, whether or not the virtual environment is active."""
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable)]
    # With --user or --system-site-packages, the wheel is not beside the interpreter.
    for wheel in metadata.distributions(name="mpich"):
        files = [file.locate() for file in wheel.files or () if file.name == HYDRA]
        folders += [os.path.dirname(file) for file in files]
    found = shutil.which(HYDRA, path=os.pathsep.join([*folders, *os.get_exec_path()]))
    if found is None:
        raise FileNotFoundError(
            f"MPICH's launcher, {HYDRA}, is neither in {folders[0]} nor on PATH. "
            f"Install it with: {sys.executable} -m pip install mpich"
        )
    return os.path.abspath(found)


def local_command(mpiexec: str, ranks: int, program: Sequence[str]) -> list[str]:
    """Return the command that runs `program` on `ranks` ranks, all on this host.

    mpiexec reads a lone ":" in `program` as a separator, so users' arguments do not belong there.
    """
    # Left to itself, mpiexec spreads over a Slurm allocation, and needs this host's name to
    # resolve, which on a laptop it often does not.
    here = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
    return [mpiexec, *here, "-n", str(ranks), *program]


def portless_command(ranks: int, program: Sequence[str]) -> list[str]:
    """Like `local_command`, but with MPICH's simplest launcher, if present, which opens no port.

    That one takes only `launcher_environment`, and cleans up after nothing: see `guard.py`.
    """
    hydra = find_mpiexec()
    if os.access(gforker := os.path.join(os.path.dirname(hydra), GFORKER), os.X_OK):
        return [gforker, "-n", str(ranks), *program]
    return local_command(hydra, ranks, program)


def launcher_environment(env: Mapping[str, str]) -> dict[str, str]:
    """What Python needs of `env` to start. The portless launcher refuses a large environment."""
    needed = ("PATH", "LD_LIBRARY_PATH", "DYLD_", "PYTHONHOME", "PYTHONUTF8", "LANG", "LC_")
    return {name: value for name, value in env.items() if name.startswith(needed)}
