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


def generators(names: Iterable[str] = ()) -> dict[str, Any]:
    """The states of Python's generator, and of the named backends' or else of all in use."""
    states = {name: backends.named(name).random_state() for name in names or _names()}
    return {"python": random.getstate(), **states}


def set_generators(states: dict[str, Any]) -> None:
    for name, state in states.items():
        (random.setstate if name == "python" else backends.named(name).set_random_state)(state)


def modes() -> dict[str, Any]:
    return {name: travel.of(name).modes() for name in _names()}


@contextlib.contextmanager
def entered(wanted: dict[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, each in wanted.items():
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
