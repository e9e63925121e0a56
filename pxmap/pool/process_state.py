"""The state around a call that goes with it: generators, grad mode, the working directory."""

import contextlib
import ctypes
import importlib
import os
import pkgutil
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pxmap import backends
from pxmap.pool import user_code

_TWISTER_BYTES = 625 * 4  # its key and its position
_GLOBAL_GENERATORS = {
    "random": "random:random.__self__",
    "numpy": "numpy.random:normal.__self__",
    "torch": "torch:default_generator",
}


def _names() -> list[str]:
    return ["numpy", *(framework.name for framework in backends.loaded())]


_numpy_seen: dict[bytes, tuple[Any, bytes]] = {}


def _state(name: str) -> tuple[Any, bytes]:
    """A generator's state, and its bytes. numpy is slow to give it, so look at its memory first."""
    backend, memory = backends.named(name), None
    bits = np.random.get_bit_generator() if name == "numpy" else None  # type: ignore[attr-defined]
    if type(bits) is np.random.MT19937:
        memory = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
        if memory in _numpy_seen:
            return _numpy_seen[memory]
    state = backend.random_state()
    found = state, backend.random_bytes(state)
    if memory and not state["has_gauss"]:  # a spare normal draw lies outside that memory
        _numpy_seen.clear()
        _numpy_seen[memory] = found
    return found


class Generators:
    """The global generators' states: Python's, and the named backends' or else all in use."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.python = random.getstate()
        self.states = {name: _state(name) for name in names or _names()}

    def mark(self) -> Any:
        """A value that is equal for equal states."""
        return self.python, [data for _, data in self.states.values()]

    def restore(self) -> None:
        random.setstate(self.python)
        for name, (state, _) in self.states.items():
            backends.named(name).set_random_state(state)


def is_generator(cls: type) -> bool:
    kinds = random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator
    return issubclass(cls, kinds) or (cls.__module__, cls.__name__) == ("torch._C", "Generator")


def global_name(generator: Any) -> str | None:
    """`from random import shuffle` holds the global generator, of which no copy should be made."""
    name = _GLOBAL_GENERATORS.get(type(generator).__module__.partition(".")[0])
    return name if name and pkgutil.resolve_name(name) is generator else None


def modes() -> dict[str, Any]:
    return {name: backends.named(name).serialization.modes() for name in _names()}


@contextlib.contextmanager
def entered(wanted: dict[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, each in wanted.items():
            if each != backends.named(name).serialization.modes():
                stack.enter_context(backends.named(name).serialization.entered(each))
        yield


class Surroundings(NamedTuple):
    """What a process finds its files and modules by. It seldom changes."""

    folder: str | None
    path: list[str]
    argv: list[str]
    variables: dict[bytes, bytes]
    versions: dict[str, int]

    @classmethod
    def here(cls) -> "Surroundings":
        try:
            folder = os.getcwd()
        except FileNotFoundError:
            folder = None
        variables = dict(getattr(os.environb, "_data", os.environb))  # a hundred times quicker
        return cls(folder, sys.path.copy(), sys.argv.copy(), variables, user_code.versions())

    def adopt(self, before: "Surroundings") -> None:
        """Take these on. Variables that the caller did not change keep the rank's values."""
        if self.folder:
            os.chdir(self.folder)
        sys.path[:], sys.argv[:] = self.path, self.argv
        if self is before:
            return
        for name in before.variables.keys() - self.variables.keys():
            os.environb.pop(name, None)
        os.environb.update(self.variables.items() - before.variables.items())
        importlib.invalidate_caches()
        user_code.reload_changed(before.versions, self.versions)
