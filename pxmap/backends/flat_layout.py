"""Flat buffers: many arrays as one, so that they cost one call, and recycled memory for them."""

import collections
import functools
import itertools
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from pxmap import backends
from pxmap.backends import Array, Backend
from pxmap.backends.types import Output, Shape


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
        if self.on_device:  # a copy from the host would wait for the device
            zero = self.memory.output((), np.dtype("f4"), device).host
        else:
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
        flat = self.view([backends.detach(arrays[0]), *arrays[1:]])
        return self.pack(arrays) if flat is None else flat

    def empty(self, pool: "BufferPool | None" = None) -> tuple[Array, Callable[[], list[Array]]]:
        """A buffer to fill, and a function that then gives its arrays. `pool` has host memory."""
        (backend, device), shape = self.places[0], self.shapes[0]
        if len(self.shapes) > 1:
            buffer = (
                self.memory.output((self.size,), self.dtype, device).host
                if self.on_device
                else np.empty(self.size, self.dtype)
            )
            return buffer, functools.partial(self.unpack, buffer)
        if pool is None or self.on_device:
            values, finish = self.memory.output(shape, self.dtype, device)
        else:
            values, finish = pool.output(backend, shape, self.dtype, device)
        return values.reshape(-1), lambda: [finish()]


# Work that repeats less often than this would hardly notice new pages.
_KEPT_SECONDS = 2


class _Idle(collections.defaultdict[int, list[np.ndarray]]):
    """Blocks by their size. Unlike a plain dict, it can be referred to weakly."""


class BufferPool:
    """Recycles blocks of at least `smallest` bytes, for work that repeats.

    malloc gives large blocks back to the system, so each step would get new pages, and the kernel
    takes about half as long to clear them as a collective takes to fill them.

    The idle blocks are freed when the requests stop, or when one comes that none of them fits. So
    the pool never holds more than was in use at one time.

    >>> pool, dtype = BufferPool(smallest=8), np.dtype("f4")
    >>> address = pool.empty((4,), dtype).ctypes.data
    >>> (kept := pool.empty((2, 2), dtype)[1:]).ctypes.data - address
    8
    >>> np.shares_memory(pool.empty((4,), dtype), kept)
    False
    """

    def __init__(self, smallest: int = 2**17) -> None:
        self.smallest, self._wanted = smallest, False
        self._idle: _Idle | None = None

    def empty(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < self.smallest:
            return np.empty(shape, dtype)
        self._wanted, idle = True, self._idle
        if idle is None:
            self._idle = idle = _Idle(list)
            threading.Thread(target=self._expire, name="pxmap-pool", daemon=True).start()
        try:
            block = idle[nbytes].pop()
        except IndexError:
            idle.clear()
            block = np.empty(nbytes, np.uint8)
        # Through a memoryview, so that every later view keeps `lent` alive, and not just `block`.
        lent = np.frombuffer(block.data, np.uint8)
        weakref.finalize(lent, _give_back, weakref.ref(idle), block).atexit = False
        return lent.view(dtype).reshape(shape)

    def output(self, backend: Backend, shape: Shape, dtype: np.dtype, device: str) -> Output:
        """`backend.output`, in recycled memory."""
        if backend.caches_memory:
            return backend.output(shape, dtype, device)
        values = self.empty(shape, dtype)
        return Output(values, lambda: backend.from_host(values, device))

    def _expire(self) -> None:
        while self._wanted:
            self._wanted = False
            time.sleep(_KEPT_SECONDS)
        self._idle = None


def _give_back(reference: weakref.ref[_Idle], block: np.ndarray) -> None:
    if (idle := reference()) is not None:
        idle[block.size].append(block)
