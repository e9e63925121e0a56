"""Host memory for large results, which is used again once no array refers to it any more.

malloc gives large blocks back to the system, so each step would get new pages, and the kernel takes
about half as long to clear them as a collective takes to fill them.
"""

import collections
import math
import threading
import time
import weakref

import numpy as np

from pxmap.backends.types import Shape

# Work that repeats less often than this would hardly notice new pages.
_KEPT_SECONDS = 2


class _Idle(collections.defaultdict[int, list[np.ndarray]]):
    """Blocks by their size. Unlike a plain dict, it can be referred to weakly."""


class BufferPool:
    """Recycles blocks of at least `smallest` bytes, for work that repeats.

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

    def _expire(self) -> None:
        while self._wanted:
            self._wanted = False
            time.sleep(_KEPT_SECONDS)
        self._idle = None


def _give_back(reference: weakref.ref[_Idle], block: np.ndarray) -> None:
    if (idle := reference()) is not None:
        idle[block.size].append(block)
