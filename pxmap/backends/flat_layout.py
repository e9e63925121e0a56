"""`FlatLayout`: many arrays as one flat buffer, so that they cost one call instead of one each."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from pxmap import backends
from pxmap.backends import Array, Backend
from pxmap.backends.types import Shape


def memory(backend: Backend, on_device: bool) -> Backend:
    """What turns a backend's arrays into flat buffers and back: on the host, or where they lie."""
    return backend.on_device if on_device and backend.name == "torch" else backend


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
        #: Arrays of several backends or devices meet as numpy arrays.
        self._mixed = len(set(places)) > 1
        self.memory = backends.named("numpy") if self._mixed else memory(places[0][0], on_device)
        self._on_device = memory(places[0][0], True)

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
        arrays = self.memory.unpack(buffer, self._blanks)
        if self._mixed:
            pairs = zip(self.places, arrays, strict=True)
            return [backend.from_host(x, device) for (backend, device), x in pairs]
        return arrays

    def view(self, arrays: Sequence[Array]) -> Array | None:
        """A buffer on the arrays' own memory, if they are tensors that lie end to end."""
        joined = None if self._mixed else getattr(self._on_device, "joined", None)
        flat = joined and joined(arrays, self._byte_offsets, self.size)
        return flat if flat is None or self.on_device else self.memory.host(flat)
