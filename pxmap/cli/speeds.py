"""How fast each rank of a job computes, and its link is: what `pxmap doctor` suggests shares by."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import pxmap as px
from pxmap import backends
from pxmap.backends import devices
from pxmap.mesh import job
from pxmap.mesh.cores import processor
from pxmap.mesh.group import group_of

_SECONDS = 0.3
_LINK_BYTES = 2**23
# Speeds within this factor are taken as equal, since a short measurement is no more exact.
_ALIKE = 1.15


def best_device() -> str:
    """A GPU if there is one, MLX's first, or else the CPU of a framework that is installed."""
    installed = {}
    for name in "mlx", "torch":
        with contextlib.suppress(ImportError):
            installed[name] = framework = backends.named(name)
            if framework.computes_on_gpu():
                return name
            if accelerator := framework.accelerator():
                return accelerator
    return "cpu" if "torch" in installed else next(iter(installed), "numpy")


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _gflops(device: str) -> float:
    """Matrices grow until a product takes long enough to hide the cost of starting it."""

    def multiply() -> None:
        backends.number((x @ x).sum())  # reading it waits for a GPU

    for size in 256, 512, 1024, 2048, 4096, 8192:
        x = px.convert(np.random.default_rng(0).random((size, size), np.float32), device)
        if min(_seconds(multiply) for _ in range(2)) > _SECONDS / 50:
            break
    px.barrier()  # ranks that share a processor must be measured together
    times = [_seconds(multiply)]
    while sum(times) < _SECONDS:
        times.append(_seconds(multiply))
    return 2 * size**3 * len(times) / sum(times) / 1e9


def measure() -> dict[str, Any] | None:
    """What each rank runs. Rank 0 returns the facts."""
    import psutil

    device = best_device()
    with px.Mesh(dp=-1, config=px.Config(timeout=60)) as mesh:
        own = {"device": device, "processor": processor()}
        gflops = _gflops(devices.resolve(device, job.local_rank()))
        figures = {"gflops": gflops, "gib": psutil.virtual_memory().total / 2**30}
        ranks = group_of(mesh, ("dp",)).all_gather_object("doctor", own | figures)
        values = np.ones(_LINK_BYTES // 4, np.float32)
        seconds = min(_seconds(lambda: px.psum(values, "dp")) for _ in range(3))
    return None if mesh.rank else {"ranks": ranks, "link": _LINK_BYTES / seconds}


def shares(speeds: Sequence[float]) -> tuple[int, ...]:
    """Small whole numbers in about the proportions of `speeds`.

    >>> shares([4.1, 27.0]), shares([10, 15, 15.5]), shares([9.5, 10])
    ((1, 7), (2, 3, 3), (1, 1))
    """
    ratios = np.array(speeds) / min(speeds)
    for least in range(1, 5):
        whole = np.round(least * ratios)
        if (errors := whole / ratios).max() < _ALIKE * errors.min():
            break
    return tuple(map(int, whole))
