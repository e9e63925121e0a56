"""Looking on while a rank works. `px.trace` and `px.explain` are built on this."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

from pxmap.mesh.group import Group
from pxmap.runtime import runtime

T = TypeVar("T")


class Watcher:
    """Stands between pxmap and each piece of work. It must do the work by calling `call`."""

    def communicate(
        self, group: Group, operation: str, counter: str, nbytes: int, call: Callable[[], T]
    ) -> T:
        """One call of a transport. `counter` is its name in `mesh.stats()`."""
        return call()

    def compute(self, name: str, call: Callable[[], T]) -> T:
        """One call of a transform, or of another of pxmap's functions."""
        return call()


@contextlib.contextmanager
def watched(watcher: Watcher) -> Iterator[None]:
    runtime.watchers.append(watcher)
    try:
        yield
    finally:
        runtime.watchers.remove(watcher)


def compute(name: str, call: Callable[[], T]) -> T:
    for watcher in runtime.watchers:
        call = functools.partial(watcher.compute, name, call)
    return call()
