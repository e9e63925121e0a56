"""What the caller and the ranks say to each other. Fields of bytes come from a `Packer`."""

import dataclasses
from typing import Any, Literal, TypeAlias

from pxmap.pool.ambient import Surroundings
from pxmap.pool.failures import Failure
from pxmap.pool.packing import Entry
from pxmap.pool.retiring import Retired

#: "launch" wants rank 0's result and "each" every rank's. "direct" wants rank 0's, and accounts
#: for the changes made to the arrays that were sent.
Kind: TypeAlias = Literal["launch", "each", "direct"]
#: A buffer's `apply` and path, or a generator and None. The number is a position in `Packer.noted`.
Place: TypeAlias = tuple[int, str | None]
#: What ranks that are done claim to be in, to free those that still wait in a collective.
ENDED = "the end of the call"


@dataclasses.dataclass
class Request:
    number: int
    kind: Kind
    mesh: bytes
    call: bytes
    #: Empty if the generators and modes are those of the last call.
    ambient: bytes
    entries: list[Entry]
    size: int
    #: The user's modules that `call` names.
    imported: set[str]
    #: Only when they have changed.
    surroundings: Surroundings | None
    tracing: bool
    dropped: list[Any]
    #: The positions of the arrays that have the values of a module's own weights.
    shared: list[int]


@dataclasses.dataclass
class Reply:
    failure: Failure | None = None
    result: bytes = b""
    #: Empty if the call drew nothing.
    generators: bytes = b""
    entries: list[Entry] = dataclasses.field(default_factory=list)
    size: int = 0
    #: The paths of the result's `Sharded` leaves, which stay on the rank.
    held: list[str] = dataclasses.field(default_factory=list)
    #: For each argument that was changed in place, something that differs if the changes do.
    changed: dict[int, int] = dataclasses.field(default_factory=dict)
    #: The same for each buffer and generator that changed.
    marks: dict[Place, int] = dataclasses.field(default_factory=dict)
    #: For each list, dict or object that was edited, by pickle's number: a hash of its new arrays.
    edits: dict[int, int] = dataclasses.field(default_factory=dict)
    retired: Retired = dataclasses.field(default_factory=Retired)
    #: For each array to copy back: its position in the request, and in this reply.
    rewritten: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    #: The call's share of `mesh.stats()`: an axis, an operation and its counter's fields.
    counters: list[tuple[str, str, Any]] = dataclasses.field(default_factory=list)
    events: list[Any] = dataclasses.field(default_factory=list)
    seconds: float = 0


@dataclasses.dataclass
class Tidy:
    """Forget these values, and if `idle`, the memory kept for the next call. It has no reply."""

    dropped: list[Any]
    idle: bool


class Rejoin:
    """After a failed call: get back in step with the other ranks, and reply whether that worked."""
