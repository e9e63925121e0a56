"""What retired on the ranks' copies in a direct call must retire in the caller too."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from pxmap import backends
from pxmap.backends import Array
from pxmap.backends.absent import is_absent
from pxmap.sharding import origins


@dataclasses.dataclass
class Retired:
    """Arrays are named by their positions in the request, and each `apply` by its number."""

    updated: set[int] = dataclasses.field(default_factory=set)
    #: With the error that using each one gives.
    donated: dict[int, str] = dataclasses.field(default_factory=dict)
    differentiated: set[int] = dataclasses.field(default_factory=set)

    def repeat(self, arrays: list[Array], noted: list[Any]) -> None:
        """In the caller."""
        for n in self.differentiated:
            noted[n].ownership.differentiated_on_pool(noted[n].weights, arrays)
        origins.was_updated([arrays[k] for k in self.updated])
        for k, reason in self.donated.items():
            if not is_absent(arrays[k]):
                absent: Any = backends.named("torch.absent")
                absent.forbid(arrays[k], reason)


class _CallersWeight:
    """Stands for a weight in the caller's process that shares its values with a sent array."""

    label = ""

    def __init__(self, position: int, updated: set[int]) -> None:
        self.position, self.updated = position, updated

    def occupant(self) -> Any:
        return self

    def is_current(self) -> bool:
        return self.position not in self.updated

    def retire(self, reason: str) -> None:
        self.updated.add(self.position)

    def withhold(self, reason: str) -> Callable[[], None]:
        return lambda: None

    def attributes(self) -> dict[str, Any]:
        return {}


@contextlib.contextmanager
def recording(
    retired: Retired, arrays: dict[int, Array], shared: list[int], applies: dict[int, Any]
) -> Iterator[None]:
    """On a rank. `shared` are the arrays that have the values of a module's own weights."""
    for k in shared:
        origins.note(arrays[k], [_CallersWeight(k, retired.updated)])
    origins.differentiated_copies = modules = set[int]()
    try:
        yield
    finally:
        origins.differentiated_copies = None
    retired.donated = {k: x.absent_reason for k, x in arrays.items() if is_absent(x)}
    retired.differentiated = {n for n, apply in applies.items() if id(apply.module) in modules}
