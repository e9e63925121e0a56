"""numpy arrays: collectives and data parallelism, without autodiff."""

import operator
import pickle
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from pxmap.backends import dtypes
from pxmap.backends.protocol import Array, Output, Shape

name = "numpy"
copy = compact = np.copy
broadcast_to = np.broadcast_to
concatenate = np.concatenate
maximum = np.maximum
minimum = np.minimum
set_random_state = np.random.set_state

MASK_LOST = (
    "is a masked array, and its mask would be lost. Pass its .data and np.ma.getmaskarray() of it "
    "as two leaves, or its .filled()"
)


def is_masked(cls: type) -> bool:
    return "numpy.ma" in sys.modules and issubclass(cls, np.ma.MaskedArray)  # it is slow to import


def signature(xs: Sequence[Array]) -> Hashable:
    return tuple([(x.shape, x.dtype) for x in xs])


def matcher(xs: Sequence[Array]) -> None:
    """Nothing is quicker than the signature."""


def dtype(x: Array) -> np.dtype:
    return x.dtype if x.dtype.isnative else x.dtype.newbyteorder("=")


def device(x: Array) -> str:
    return "numpy"


def find_device(name: str) -> str:
    return name


def evaluate(xs: Sequence[Array]) -> None:
    """numpy is not lazy."""


def host(x: Array) -> np.ndarray:
    return np.asarray(x, dtype(x), order="C")


def from_host(values: np.ndarray, device: str) -> Array:
    return values


def output(shape: Shape, dtype: np.dtype, device: str) -> Output:
    values = np.empty(shape, dtype)
    return Output(values, lambda: values)


def pack(xs: Sequence[Array]) -> np.ndarray:
    return np.concatenate(xs, axis=None)


def bytes_of(xs: Sequence[Array]) -> Any:
    return pack(xs).tobytes()


def sample(xs: Sequence[Array], positions: np.ndarray) -> bytes:
    """The bytes of each array's entries at its row of flat `positions`."""
    taken = map(operator.getitem, map(operator.attrgetter("flat"), xs), positions)
    return np.concatenate(list(taken), axis=None).tobytes()


def unpack(flat: np.ndarray, like: Sequence[Array]) -> list[Array]:
    parts, start = [], 0
    for x in like:
        parts.append(flat[start : start + x.size].reshape(x.shape))
        start += x.size
    return parts


def cast(x: Array, dtype: np.dtype) -> Array:
    return x.astype(dtype, copy=False)


def zeros(shape: Shape, like: Array) -> Array:
    return np.zeros(shape, like.dtype)


def sum_of_squares(xs: Sequence[Array]) -> Array:
    return sum(np.square(abs(cast(x, dtypes.wide(x.dtype)))).sum() for x in xs)


def all_finite(xs: Sequence[Array]) -> Array:
    return np.all([np.isfinite(x).all() for x in xs])


def detach(x: Array) -> Array:
    return x


def random_state() -> Any:
    return np.random.get_state(legacy=False)


def random_bytes(state: Any) -> bytes:
    return pickle.dumps(state)


def seed(seed: int) -> None:
    np.random.seed(seed % 2**32)
