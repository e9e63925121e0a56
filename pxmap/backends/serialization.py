"""What the pool needs from a backend. This module is also numpy's version of it.

A framework's also has `reduce(obj)`, for its objects that do not pickle, `stand_in(x)`, which
reduces a weight to one without values, and `set_buffer(module, path, value)`.
"""

import contextlib
from typing import Any, Protocol

import numpy as np

from pxmap.backends import dtypes
from pxmap.backends.types import Array

#: Whether `restore` takes over the memory that it is given, rather than copying it.
shares_host_memory = True


class Serialization(Protocol):
    """The functions below say what each of these does."""

    shares_host_memory: bool

    def describe(self, x: Array) -> Any: ...

    def restore(self, values: np.ndarray, device: str, description: Any) -> Array: ...

    def attachments(self, x: Array) -> dict[str, Any]: ...

    def overwrite(self, x: Array, values: np.ndarray) -> np.ndarray | None: ...

    def modes(self) -> Any: ...

    def entered(self, wanted: Any) -> contextlib.AbstractContextManager[Any]: ...

    def reduce(self, obj: Any) -> Any: ...

    def stand_in(self, x: Array) -> Any: ...

    def set_buffer(self, module: Any, path: str, value: Array) -> None: ...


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
