"""MLX's own process groups."""

import json
import os
import socket
from functools import cache
from pathlib import Path

import mlx.core as mx

from benchmarks import world
from benchmarks.workloads import RANKS


@cache
def join(backend):
    """The group of all ranks over "mpi" or "ring". Join "mpi" before anything else uses MPI."""
    if backend == "ring":
        _describe_ring()
    group = mx.distributed.init(strict=True, backend=backend)
    # With a group of one, `average_gradients` does nothing, very fast.
    if group.size() != RANKS:
        raise RuntimeError(f"MLX's {backend} group has {group.size()} ranks, not {RANKS}")
    return group


def _describe_ring():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        hosts = world.comm().allgather([f"127.0.0.1:{probe.getsockname()[1]}"])
    path = Path(os.environ["BENCHMARK_SCRATCH"], f"ring-{world.rank()}.json")
    path.write_text(json.dumps(hosts))
    os.environ.update(MLX_HOSTFILE=str(path), MLX_RANK=str(world.rank()))
