"""A fast BLAS for MLX on Linux, whose CPU wheel bundles only the slow reference one."""

import ctypes
import functools
import importlib.util
import os
import sys
from importlib import metadata

SYSTEM_LIBRARY = "libopenblas.so.0"
# A package, and the library inside it. Later scipy-openblas32 releases rename every symbol.
BUNDLED_LIBRARIES = {
    "scipy_openblas32": "lib/libopenblas_python.so",
    "torch": "lib/libtorch_cpu.so",
}
NONE_FOUND = (
    "no fast BLAS was found, so MLX will multiply matrices tens of times slower than it could. "
    "Install pxmap with its mlx extra, or the system's OpenBLAS (Debian: libopenblas0)"
)


@functools.cache
def load_fast_blas() -> str | None:
    """Make MLX multiply matrices with an optimised library, and return that library's path.

    Call it before `mlx.core` is imported. Returns None if it is too late, if this MLX needs no
    help, or if no library is found.

    MLX's wheel for Linux bundles the reference BLAS, which is tens of times slower. `pxmap run`
    makes this call by itself. It takes the system's OpenBLAS, else the one that the `mlx` extra
    installs, else torch's. On a CPU newer than 2023, prefer the system's.
    """
    if "mlx.core" in sys.modules or not mlx_needs_blas():
        return None
    for path in _candidates():
        try:
            library = ctypes.CDLL(path)
        except OSError:
            continue
        if hasattr(library, "sgemm_"):
            # The loader searches global libraries before those that MLX was linked with.
            ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)
            return path
    return None


def mlx_needs_blas() -> bool:
    """Whether the installed MLX is the CPU wheel for Linux. On macOS it uses Accelerate."""
    return sys.platform == "linux" and any(metadata.distributions(name="mlx-cpu"))


def _candidates() -> list[str]:
    paths = [SYSTEM_LIBRARY]
    for package, library in BUNDLED_LIBRARIES.items():
        if (spec := importlib.util.find_spec(package)) and spec.origin:
            paths.append(os.path.join(os.path.dirname(spec.origin), library))
    return paths
