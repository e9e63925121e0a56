"""Telling the rounding of unlike hardware from a real difference between replicas."""

import functools
from typing import NamedTuple

import numpy as np

from pxmap import backends
from pxmap.backends import devices, dtypes
from pxmap.mesh.cores import processor

_SUMS = 64


def tolerance(itemsize: int) -> float:
    """The relative difference that counts as rounding.

    It is generous, since rounding grows with the depth of a computation, and a real difference is
    far larger.
    """
    return {1: 0.25, 2: 0.05}.get(itemsize, 1e-3)


@functools.cache
def hardware(device: str) -> str:
    """Such as "Apple M2" or "Linux x86_64 (NVIDIA H100)": what decides how a device rounds."""
    return f"{processor()} {devices.model(device) if devices.is_async(device) else ''}".strip()


class Sketch(NamedTuple):
    """A few sums that cover all of a float array, and are cheap to send in its place."""

    hardware: str
    itemsize: int
    sums: np.ndarray


def sketch(x: object) -> Sketch | None:
    """None, unless `x` is a float or an array of them."""
    x = np.array(x) if isinstance(x, float) else x
    if not (backend := backends.of_type(type(x))) or not dtypes.is_inexact(backend.dtype(x)):
        return None
    values = backend.host(x).reshape(-1)
    width = -(-values.size // _SUMS)
    rows = np.zeros(_SUMS * width, dtypes.wide(values.dtype))
    rows[: values.size] = values
    # With erratic weights, neither a common mean nor another order of the entries hides anything.
    weights = np.cos(np.arange(width, dtype=float) ** 2).astype(rows.dtype)
    with np.errstate(all="ignore"):
        sums = rows.reshape(_SUMS, width) @ weights
    return Sketch(hardware(backend.device(x)), values.itemsize, sums)


def explains(a: Sketch | None, b: Sketch | None) -> bool:
    """Whether unlike hardware explains that two arrays of one shape and dtype differ."""
    if not (a and b and a.hardware != b.hardware and np.isfinite([a.sums, b.sums]).all()):
        return False
    return bool(abs(a.sums - b.sums).max() <= tolerance(a.itemsize) * abs(a.sums).max())
