"""How a framework's arrays, objects and settings move to another process, such as a pool's rank."""

import contextlib
from typing import Any

import numpy as np

from pxmap.backends import dtypes
from pxmap.backends.types import Array

#: Packages that patch their own classes as they run, and so do it in every process.
SELF_PATCHING = ("torch", "pxmap")
#: By package: the generator object behind its global random functions, for `pkgutil`.
GLOBAL_GENERATORS = {
    "random": "random:random.__self__",
    "numpy": "numpy.random:normal.__self__",
    "torch": "torch:default_generator",
}


class Serializer:
    """numpy's rules, and the base class of each framework's."""

    #: Whether `restore` takes over the memory that it is given, rather than copying it.
    shares_host_memory = True
    #: The extension modules whose objects pickle cannot handle without `reduce`.
    native_modules: tuple[str, ...] = ()

    def describe(self, x: Array) -> Any:
        """What `restore` needs beside the values, or None for an array that must pickle itself."""
        plain = type(x) is np.ndarray and x.dtype.isnative and dtypes.is_number(x.dtype)
        return x.flags.writeable if plain else None

    def restore(self, values: np.ndarray, device: str, description: Any) -> Array:
        values.flags.writeable = description
        return values

    def attachments(self, x: Array) -> dict[str, Any]:
        """Attributes to set on the restored array."""
        return {}

    def overwrite(self, x: Array, values: np.ndarray) -> np.ndarray | None:
        """Change `x` in place, or return the memory into which to copy the values to do so."""
        return x

    def reduce(self, obj: Any) -> Any:
        """Like pickle's `reducer_override`, for functions and for objects of `native_modules`."""
        return NotImplemented

    def reduce_without_values(self, weight: Array) -> Any:
        """How to pickle a module's weight so that only its shape and dtype arrive."""
        return NotImplemented

    def set_buffer(self, module: Any, path: str, value: Array) -> None:
        raise NotImplementedError

    def mark_donated(self, x: Array, reason: str) -> None:
        """Make any later use of `x` an error. Only torch reuses a donated array's memory."""

    def prepare_generators(self, state: Any) -> None:
        """Called before the backend's `set_random_state`, for a state from another process."""

    def modes(self) -> Any:
        """The global settings that change what a call computes."""
        return np.geterr()

    def entered(self, modes: Any) -> contextlib.AbstractContextManager[Any]:
        """A context in which another process's `modes()` hold."""
        return np.errstate(**modes)
