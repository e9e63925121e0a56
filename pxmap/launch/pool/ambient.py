"""The state around a call that goes with it: generators, grad mode, the working directory."""

import contextlib
import importlib
import os
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pxmap import backends
from pxmap.backends import travel


def _names() -> list[str]:
    return ["numpy", *(framework.name for framework in backends.loaded())]


class Generators:
    """The global generators' states: Python's, and the named backends' or else all in use."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.states = {name: backends.named(name).random_state() for name in names or _names()}
        self.python = random.getstate()

    def mark(self) -> Any:
        """A value that is equal for equal states."""
        return self.python, [backends.named(n).random_bytes(x) for n, x in self.states.items()]

    def restore(self) -> None:
        random.setstate(self.python)
        for name, state in self.states.items():
            backends.named(name).set_random_state(state)


def modes() -> dict[str, Any]:
    return {name: travel.of(name).modes() for name in _names()}


@contextlib.contextmanager
def entered(wanted: dict[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, each in wanted.items():
            if each != travel.of(name).modes():
                stack.enter_context(travel.of(name).entered(each))
        yield


class Surroundings(NamedTuple):
    """What a process finds its files and modules by. It seldom changes."""

    folder: str | None
    path: list[str]
    argv: list[str]
    variables: dict[bytes, bytes]

    @classmethod
    def here(cls) -> "Surroundings":
        try:
            folder = os.getcwd()
        except FileNotFoundError:
            folder = None
        variables = dict(getattr(os.environb, "_data", os.environb))  # a hundred times quicker
        return cls(folder, sys.path.copy(), sys.argv.copy(), variables)

    def adopt(self, before: dict[bytes, bytes]) -> None:
        """Take these on. Variables that the caller did not change keep the rank's values."""
        if self.folder:
            os.chdir(self.folder)
        sys.path[:], sys.argv[:] = self.path, self.argv
        for name in before.keys() - self.variables.keys():
            os.environb.pop(name, None)
        os.environb.update(self.variables.items() - before.items())
        importlib.invalidate_caches()
