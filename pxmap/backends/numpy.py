"""numpy arrays: collectives and data parallelism, without autodiff."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from pxmap.backends import dtypes
from pxmap.backends.base import Backend
from pxmap.backends.serialization import Serializer
from pxmap.backends.types import Array, Shape

MASK_LOST = (
    "is a masked array, and its mask would be lost. Pass its .data and np.ma.getmaskarray() of it "
    "as two leaves, or its .filled()"
)


def is_masked(cls: type) -> bool:
    return "numpy.ma" in sys.modules and issubclass(cls, np.ma.MaskedArray)  # it is slow to import


class NumpyBackend(Backend):
    name = host_device = "numpy"
    serialization = Serializer()

    copy: Any = staticmethod(np.copy)
    detach = staticmethod(lambda x: x)
    broadcast_to = staticmethod(np.broadcast_to)
    concatenate = staticmethod(np.concatenate)
    maximum = staticmethod(np.maximum)
    minimum = staticmethod(np.minimum)

    def dtype(self, x: Array) -> np.dtype:
        return x.dtype if x.dtype.isnative else x.dtype.newbyteorder("=")

    def host(self, x: Array) -> np.ndarray:
        return np.asarray(x, self.dtype(x), order="C")

    def from_host(self, values: np.ndarray, device: str) -> Array:
        return values

    def pack(self, xs: Sequence[Array]) -> np.ndarray:
        return np.concatenate(xs, axis=None)

    def unpack(self, flat: np.ndarray, like: Sequence[Array]) -> list[Array]:
        parts, start = [], 0
        for x in like:
            parts.append(flat[start : start + x.size].reshape(x.shape))
            start += x.size
        return parts

    def sample(self, xs: Sequence[Array], positions: np.ndarray) -> bytes:
        taken = map(operator.getitem, map(operator.attrgetter("flat"), xs), positions)
        return np.concatenate(list(taken), axis=None).tobytes()

    def cast(self, x: Array, dtype: np.dtype) -> Array:
        return x.astype(dtype, copy=False)

    def zeros(self, shape: Shape, like: Array) -> Array:
        return np.zeros(shape, like.dtype)

    def sum_of_squares(self, xs: Sequence[Array]) -> Array:
        return sum(np.square(abs(self.cast(x, dtypes.wide(x.dtype)))).sum() for x in xs)

    def all_finite(self, xs: Sequence[Array]) -> Array:
        return np.all([np.isfinite(x).all() for x in xs])


backend = NumpyBackend()
