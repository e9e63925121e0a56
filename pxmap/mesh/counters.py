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


def summary(groups: Iterable[_Counted], reset: bool) -> dict[str, dict[str, dict[str, float]]]:
    found: dict[str, dict[str, list[Counter]]] = {}
    for group in groups:
        for operation, counter in list(group.counters.items()):  # another thread may add one
            found.setdefault(group.name, {}).setdefault(operation, []).append(counter)
        if reset:
            group.counters.clear()
    return {axis: {op: _total(each) for op, each in ops.items()} for axis, ops in found.items()}


def _total(counters: list[Counter]) -> dict[str, float]:
    total = Counter(*map(sum, zip(*map(dataclasses.astuple, counters), strict=True)))
    return {
        "calls": total.calls,
        "bytes": total.bytes,
        "seconds": total.seconds,
        "waiting": max(total.seconds - total.hidden, 0.0),
        "compression": total.bytes / (total.bytes - total.saved) if total.saved else 1.0,
    }
