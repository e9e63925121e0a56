"""What `Mesh.stats` reports."""

import dataclasses
from collections.abc import Iterable
from typing import Protocol


class _Counted(Protocol):
    """A `Group`, or what the pool's caller keeps in its place."""

    name: str
    counters: dict[str, "Counter"]


@dataclasses.dataclass(slots=True)
class Counter:
    """One operation of one group."""

    calls: int = 0
    bytes: int = 0
    seconds: float = 0.0
    #: The part of `seconds` during which this rank went on with other work.
    hidden: float = 0.0
    #: The part of `bytes` that compression took away.
    saved: float = 0

    def report(self) -> dict[str, float]:
        return {
            "calls": self.calls,
            "bytes": self.bytes,
            "seconds": self.seconds,
            "waiting": max(self.seconds - self.hidden, 0.0),
            "compression": self.bytes / (self.bytes - self.saved) if self.saved else 1.0,
        }


def summary(groups: Iterable[_Counted], reset: bool) -> dict[str, dict[str, dict[str, float]]]:
    found: dict[str, dict[str, dict[str, float]]] = {}
    for group in groups:
        for operation, counter in list(group.counters.items()):  # another thread may add one
            found.setdefault(group.name, {})[operation] = counter.report()
        if reset:
            group.counters.clear()
    return found
