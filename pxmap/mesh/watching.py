"""Looking on while a rank works. `px.trace` and `px.explain` are built on this."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from pxmap.mesh.group import Group

T = TypeVar("T")


class Watcher:
    """Stands between pxmap and each piece of work. It must do the work by calling `call`."""

    def communicate(
        self, group: "Group", operation: str, counter: str, nbytes: int, call: Callable[[], T]
    ) -> T:
        """One call of a transport. `counter` is its name in `mesh.stats()`."""
        return call()

    def compute(self, name: str, call: Callable[[], T]) -> T:
        """One call of a transform, or of another of pxmap's functions."""
        return call()


watchers: list[Watcher] = []


@contextlib.contextmanager
def watched(watcher: Watcher) -> Iterator[None]:
    watchers.append(watcher)
    try:
        yield
    finally:
        watchers.remove(watcher)


def communicate(
    group: "Group", operation: str, counter: str, nbytes: int, call: Callable[[], T]
) -> T:
    for watcher in watchers:
        call = functools.partial(watcher.communicate, group, operation, counter, nbytes, call)
    return call()


def compute(name: str, call: Callable[[], T]) -> T:
    for watcher in watchers:
        call = functools.partial(watcher.compute, name, call)
    return call()
