"""Keeping the stages' copies of an object alike, when a block changes it, as it does a KV cache.

The code around the blocks asks a cache for its length, which only the stage of some block knows.
So each change is repeated on the other stages, with a blank in place of each float array.
"""

import functools
import io
import math
import pickle
from typing import Any

import cloudpickle
import numpy as np

from pxmap import backends
from pxmap.backends import Array, Backend, dtypes, edits
from pxmap.backends.types import Shape
from pxmap.pipeline.mailbox import Home

_SMALL = 4096  # the most entries of an integer array that is watched for writes in place


def blank(home: Home, shape: Shape, dtype: np.dtype) -> Array:
    """It takes no memory, and is NaN, so that a use of it cannot pass for a result."""
    return home.backend.broadcast_to(_nan(home.backend, home.device, dtype), shape)


@functools.cache
def _nan(backend: Backend, device: str, dtype: np.dtype) -> Array:
    """It is kept, because a copy to a GPU makes the host wait."""
    return backend.from_host(np.full((), np.nan, dtype), device)


def _is_integers(x: Any) -> bool:
    return backends.is_array(x) and not dtypes.is_inexact(backends.of(x).dtype(x))


def _values(x: Array) -> np.ndarray:
    return backends.of(x).host(x).copy()


class Changes:
    """Make it before the block's call. All stages number what they reach in the same order."""

    def __init__(self, objects: list[Any], home: Home) -> None:
        self.home, self.watch = home, edits.Watch()
        self.watch.add(objects, functions=False)
        self.known = [x for x, _ in self.watch.before.values()]
        self.counters = [
            x
            for _, held in self.watch.before.values()
            for x in (held.values() if isinstance(held, dict) else held)
            if _is_integers(x) and math.prod(x.shape) <= _SMALL
        ]

    def start(self) -> None:
        """On the block's own stage."""
        self.counts = list(map(_values, self.counters))

    def dumps(self) -> bytes:
        numbers = {id(x): n for n, x in enumerate(self.known)}

        def refer(x: Any) -> Any:
            if backends.framework_of(x):
                return _values(x) if _is_integers(x) else (tuple(x.shape), backends.of(x).dtype(x))
            return numbers.get(id(x))

        pairs = enumerate(zip(map(_values, self.counters), self.counts, strict=True))
        counts = [(n, now) for n, (now, before) in pairs if not np.array_equal(now, before)]
        file = io.BytesIO()
        pickler = type("Pickler", (cloudpickle.Pickler,), {"persistent_id": staticmethod(refer)})
        pickler(file).dump((self.watch.edits(), counts))
        return file.getvalue()

    def repeat(self, data: bytes) -> None:
        """On another stage."""
        backend, device = self.home

        def load(x: Any) -> Any:
            if isinstance(x, np.ndarray):
                return backend.from_host(x, device)
            return self.known[x] if isinstance(x, int) else blank(self.home, *x)

        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(load)})
        changed, counts = unpickler(io.BytesIO(data)).load()
        for x, edit in changed:
            edits.apply(x, edit)
        for n, values in counts:
            self.counters[n][...] = backends.like(self.counters[n], values)
