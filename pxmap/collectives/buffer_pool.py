"""Memory for large results, used again once its last result has been dropped.

malloc does this itself below 32 MiB. Above, each result would get new pages, and the kernel takes
half as long to clear them as a reduction takes to fill them. At most one block is kept.
"""

import collections
import math
import weakref

import numpy as np

from pxmap.backends.types import Shape

SIZES = range(2**25, 2**28 + 1)

_kept: collections.deque[np.ndarray] = collections.deque(maxlen=1)


def empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    nbytes = math.prod(shape) * dtype.itemsize
    block = _kept.pop() if _kept else None
    if block is None or block.size != nbytes:
        block = np.empty(nbytes, np.uint8)
    # Through a memoryview, so that every later view keeps `lent` alive, and not just `block`.
    lent = np.frombuffer(block.data, np.uint8)
    weakref.finalize(lent, _kept.append, block).atexit = False
    return lent.view(dtype).reshape(shape)
