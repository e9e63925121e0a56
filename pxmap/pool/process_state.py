"""The state of the caller's process that goes with a call: generators, modes and environment."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

from pxmap import backends
from pxmap.backends import generators
from pxmap.pool import user_code


class Generators:
    """The states of the global generators of Python, numpy and some frameworks."""

    def __init__(self, frameworks: Iterable[str]) -> None:
        self.frameworks = list(frameworks)
        sources = self._sources()
        self.states = [source.random_state() for source in sources]
        #: Equal for equal states, in any process.
        self.key = [x.random_bytes(state) for x, state in zip(sources, self.states, strict=True)]

    def _sources(self) -> list[generators.Source]:
        return [*generators.HOST, *map(backends.named, self.frameworks)]

    def restore(self) -> None:
        for source, state in zip(self._sources(), self.states, strict=True):
            if isinstance(source, backends.Backend):
                source.serialization.prepare_generators(state)
            source.set_random_state(state)


class Modes(dict[str, Any]):
    """By backend: the global settings that change what a call computes, such as grad mode."""

    @classmethod
    def here(cls) -> Self:
        return cls(
            {x.name: x.serialization.modes() for x in (backends.named("numpy"), *backends.loaded())}
        )

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, modes in self.items():
                if modes != (serializer := backends.named(name).serialization).modes():
                    stack.enter_context(serializer.entered(modes))
            yield


class Environment(NamedTuple):
    """What a process finds its files and modules by."""

    folder: str | None
    path: list[str]
    argv: list[str]
    variables: dict[bytes, bytes]
    module_versions: dict[str, int]

    @classmethod
    def here(cls) -> "Environment":
        try:
            folder = os.getcwd()
        except FileNotFoundError:
            folder = None
        # Copying the mapping's own dict is a hundred times quicker than iterating over it.
        variables = dict(getattr(os.environb, "_data", os.environb))
        return cls(folder, sys.path.copy(), sys.argv.copy(), variables, user_code.versions())

    def adopt(self, before: "Environment") -> None:
        """Take it on. Variables that the caller has not changed since `before` are left alone."""
        if self.folder:
            os.chdir(self.folder)
        sys.path[:], sys.argv[:] = self.path, self.argv
        if self is before:
            return
        for name in before.variables.keys() - self.variables.keys():
            os.environb.pop(name, None)
        os.environb.update(self.variables.items() - before.variables.items())
        importlib.invalidate_caches()
        user_code.reload_changed(before.module_versions, self.module_versions)
