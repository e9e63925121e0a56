"""What the pool needs from a backend. This module is also numpy's version of it.

A framework's also has `reduce(obj)`, for its objects that do not pickle, `stand_in(x)`, which
reduces a weight to one without values, and `set_buffer(module, path, value)`.
"""

import contextlib
import functools
import importlib
from typing import Any

import numpy as np

from pxmap.backends import dtypes
from pxmap.backends.protocol import Array

#: Whether `restore` takes over the memory that it is given, rather than copying it.
shares_host_memory = True


@functools.cache
def of(backend: str) -> Any:
    """The module like this one for "numpy", "torch" or "mlx"."""
    name = __name__ if backend == "numpy" else f"pxmap.backends.{backend}.serialization"
    return importlib.import_module(name)


def describe(x: Array) -> Any:
    """What `restore` needs beside the values, or None for an array that must pickle itself."""
    plain = type(x) is np.ndarray and x.dtype.isnative and dtypes.is_number(x.dtype)
    return x.flags.writeable if plain else None


def restore(values: np.ndarray, device: str, description: Any) -> Array:
    values.flags.writeable = description
    return values


def attachments(x: Array) -> dict[str, Any]:
    """Attributes to set on the restored array."""
    return {}


def overwrite(x: Array, values: np.ndarray) -> np.ndarray | None:
    """Change `x` in place, or return the memory into which to copy the values to do so."""
    return x


def modes() -> Any:
    """The global settings that change what a call computes."""
    return np.geterr()


def entered(wanted: Any) -> contextlib.AbstractContextManager[Any]:
    """A context in which another process's `modes()` hold."""
    return np.errstate(**wanted)
