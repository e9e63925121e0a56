"""`FlatLayout`: many arrays as one flat buffer, so that they cost one call instead of one each."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from pxmap import backends
from pxmap.backends import Array, Backend
from pxmap.backends.buffer_pool import BufferPool
from pxmap.backends.types import Shape


def memory(backend: Backend, on_device: bool) -> Backend:
    """What turns a backend's arrays into flat buffers and back: on the host, or where they lie."""
    return backend.on_device if on_device and backend.has_device_buffers else backend


class FlatLayout:
    """Where arrays of one dtype lie when they are put end to end. It holds none of their values.

    `places` has each array's backend and device. The buffer is a numpy array, or with `on_device`
    a tensor beside the arrays, which must then all be tensors on one device.

    >>> layout = FlatLayout.of(arrays := [np.zeros((2, 2)), np.ones(1)])
    >>> layout.unpack(layout.pack(arrays) + 1)[1]
    array([2.])
    """

    def __init__(
        self,
        shapes: Sequence[Shape],
        dtype: np.dtype,
        places: Sequence[tuple[Backend, str]],
        on_device: bool = False,
    ) -> None:
        self.shapes, self.dtype, self.places, self.on_device = shapes, dtype, places, on_device
        sizes = [math.prod(shape) * dtype.itemsize for shape in shapes]
        *self._byte_offsets, self.nbytes = itertools.accumulate(sizes, initial=0)
        self.size = self.nbytes // dtype.itemsize
        #: A host buffer, only to be read, on the memory of a `bytes`.
        self.from_bytes = functools.partial(np.frombuffer, dtype=dtype)
        #: Arrays of several backends or devices meet as numpy arrays.
        self._mixed = len(set(places)) > 1
        self.memory = backends.named("numpy") if self._mixed else memory(places[0][0], on_device)

    @classmethod
    def of(cls, arrays: Sequence[Array], on_device: bool = False) -> Self:
        """The layout of arrays like these."""
        places = [(backend := backends.of(x), backend.device(x)) for x in arrays]
        dtype = places[0][0].dtype(arrays[0])
        return cls([tuple(x.shape) for x in arrays], dtype, places, on_device)

    @functools.cached_property
    def _blanks(self) -> list[Array]:
        """Arrays of these shapes that take no memory, to tell a backend what to make."""
        backend, device = (self.memory, "numpy") if self._mixed else self.places[0]
        zero = backend.from_host(np.zeros((), "f4"), device)
        blanks = {shape: backend.broadcast_to(zero, shape) for shape in set(self.shapes)}
        return [blanks[shape] for shape in self.shapes]

    def pack(self, arrays: Sequence[Array]) -> Array:
        """A new buffer with the arrays' values. They may have any strides."""
        if self._mixed:
            arrays = [backends.of(x).host(x) for x in arrays]
        return self.memory.pack(arrays)

    def unpack(self, buffer: Array) -> list[Array]:
        """The arrays in a buffer. Where the framework allows it, they share its memory."""
        if len(self.shapes) == 1 and not self.on_device:
            return [self.memory.from_host(buffer.reshape(self.shapes[0]), self.places[0][1])]
        arrays = self.memory.unpack(buffer, self._blanks)
        if self._mixed:
            pairs = zip(self.places, arrays, strict=True)
            return [backend.from_host(x, device) for (backend, device), x in pairs]
        return arrays

    def view(self, arrays: Sequence[Array]) -> Array | None:
        """A buffer on the arrays' own memory, if they are tensors that lie end to end."""
        backend = self.places[0][0]
        if self._mixed or not backend.has_device_buffers:
            return None
        flat = backend.on_device.joined(arrays, self._byte_offsets, self.size)
        return flat if flat is None or self.on_device else backend.host(flat)

    def read(self, arrays: Sequence[Array]) -> Array:
        """A buffer with the arrays' values that is only to be read: it may be their own memory."""
        if len(arrays) == 1:
            return self.memory.host(arrays[0]).reshape(-1)
        flat = self.view(arrays)
        return self.pack(arrays) if flat is None else flat

    def empty(self, pool: BufferPool | None = None) -> tuple[Array, Callable[[], list[Array]]]:
        """A buffer to fill, and a function that then gives its arrays. `pool` has host memory."""
        (backend, device), shape = self.places[0], self.shapes[0]
        if len(self.shapes) > 1:
            buffer = (
                self.memory.output((self.size,), self.dtype, device).host
                if self.on_device
                else np.empty(self.size, self.dtype)
            )
            return buffer, functools.partial(self.unpack, buffer)
        if pool is None or self.on_device or backend.caches_memory:
            values, finish = self.memory.output(shape, self.dtype, device)
            return values.reshape(-1), lambda: [finish()]
        values = pool.empty(shape, self.dtype)
        return values.reshape(-1), lambda: [backend.from_host(values, device)]
