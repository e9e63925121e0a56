"""MLX's own process groups."""

from functools import cache

import mlx.core as mx

from benchmarks.workloads import RANKS


@cache
def join(backend):
    """The group of all ranks over "mpi" or "ring". Join "mpi" before anything else uses MPI."""
    group = mx.distributed.init(strict=True, backend=backend)
    # With a group of one, `average_gradients` does nothing, very fast.
    if group.size() != RANKS:
        raise RuntimeError(f"MLX's {backend} group has {group.size()} ranks, not {RANKS}")
    return group
