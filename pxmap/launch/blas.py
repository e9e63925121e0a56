"""A fast BLAS for MLX on Linux, whose CPU wheel bundles only the reference one."""

import ctypes
import functools
import importlib.util
import os
import sys


@functools.cache
def load_fast_blas() -> str | None:
    """Make MLX multiply matrices with an optimised library, and return that library's name.

    Call it before `mlx.core` is imported.
    """
    if sys.platform != "linux":
        return None
    candidates = ["libopenblas.so.0"]
    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        candidates.append(os.path.join(os.path.dirname(torch.origin), "lib", "libtorch_cpu.so"))
    for name in candidates:
        try:
            ctypes.CDLL(name, mode=ctypes.RTLD_GLOBAL)
        except OSError:
            continue
        return name
    return None
