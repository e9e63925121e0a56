"""The environment variables of ranks that share this host."""

from collections.abc import Mapping

from pxmap.mesh.cores import usable_cores
from pxmap.transport.shared_files import local_settings

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# An enclosing job's variables would make the ranks take themselves for part of that job.
_LAUNCHERS = (
    "PMI_",
    "PMIX_",
    "OMPI_COMM_WORLD_",
    "MPI_LOCAL",
    "TORCHELASTIC_",
    "MLX_RANK",
    "PXMAP_RANK_",
)


def rank_environment(ranks: int, base: Mapping[str, str]) -> dict[str, str]:
    """Return `base` with defaults for `ranks` local ranks. Whatever the user set wins."""
    return local_settings() | without_launchers(base) | thread_environment(ranks, base)


def without_launchers(base: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in base.items() if not name.startswith(_LAUNCHERS)}


def thread_environment(ranks: int, base: Mapping[str, str]) -> dict[str, str]:
    """Thread counts that divide this host's cores among `ranks`, unless `base` has its own."""
    share = str(max(1, usable_cores() // ranks))
    # Libraries rank these variables differently (torch obeys MKL's over OpenMP's), so a count
    # of ours beside the user's could override it. The unset ones repeat the user's instead.
    chosen = next((base[name] for name in THREAD_VARIABLES if base.get(name)), share)
    return {name: base.get(name) or chosen.split(",")[0] for name in THREAD_VARIABLES}
