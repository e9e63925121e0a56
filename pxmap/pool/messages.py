"""What the caller and the ranks say to each other. Fields of bytes come from a `Packer`."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from pxmap.errors import RankError
from pxmap.mesh.group import Counter, Watcher
from pxmap.pool.pickling import Entry
from pxmap.pool.process_state import Environment
from pxmap.pool.side_effects import Effects

#: "launch" wants rank 0's result and "each" every rank's. "direct" wants rank 0's, and the
#: function's side effects.
Kind: TypeAlias = Literal["launch", "each", "direct"]
#: Names what a rank keeps: a `Sharded` value by its call and position, or a cache by its id.
Key: TypeAlias = tuple[int, int] | int
#: The name of the handshake with which ranks that are done free those that wait in a collective.
ENDED = "the end of the call"


_CAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"
_CONTEXT = "\nDuring handling of the above exception, another exception occurred:\n\n"


class Descriptors(NamedTuple):
    """The files that the ranks inherit."""

    #: Holds the number of the last call that each rank has finished.
    progress: int
    inbox: int
    outboxes: list[int]
    channels: list[int]

    def all(self) -> list[int]:
        return [self.progress, self.inbox, *self.outboxes, *self.channels]


class _Link(NamedTuple):
    """One exception of a chain, without source lines: only the caller can read a notebook's."""

    frames: list[tuple[str, int, str, None]]
    text: str
    joint: str


class Failure(NamedTuple):
    """An exception on its way from the rank that raised it to another process."""

    rank: int
    #: Ways to make the exception again, best first.
    pickles: list[Any]
    chain: list[_Link]
    #: Whether it only says that another rank is late or gone.
    is_rank_error: bool

    @classmethod
    def of(cls, error: BaseException, rank: int, dumps: Callable[[Any], Any]) -> "Failure":
        pickles = []
        if isinstance(error, Exception):  # a rank's SystemExit must not end the caller
            for form in (
                error,
                _Bare(error, error.args, vars(error)),
                _Bare(error, (str(error),), {}),
            ):
                with contextlib.suppress(Exception):
                    pickles.append(dumps(form))
        return cls(rank, pickles, _chain(error), isinstance(error, RankError))

    @property
    def summary(self) -> str:
        return self.chain[-1].text.strip()

    def exception(self, size: int, loads: Callable[[Any], Any]) -> Exception:
        """The exception with its own type, and a note that has its rank and its traceback."""
        error: Exception = RankError(f"rank {self.rank} raised {self.summary}")
        for data in reversed(self.pickles):
            with contextlib.suppress(Exception):
                found = loads(data)
                # An __init__ with arguments of its own may build the message a second time.
                if not isinstance(error, type(found)) or _text(found) == self.chain[-1].text:
                    error = found
        lines = [f"Raised on rank {self.rank} of {size}:\n"]
        for link in self.chain:
            stack = traceback.format_list(link.frames)
            lines += [link.joint, "Traceback (most recent call last):\n", *stack, link.text]
        error.add_note("".join(lines).rstrip())
        return error


class _Bare(NamedTuple):
    """Pickles as the exception, without calling its class's `__init__`."""

    error: Exception
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self.error), self.args, self.attributes)


def _rebuild(cls: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    error = cls.__new__(cls, *args)
    error.args = args
    vars(error).update(attributes)
    return error


def _text(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error))


def _chain(error: BaseException | None) -> list[_Link]:
    links: list[_Link] = []
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        frames = [
            (frame.f_code.co_filename, line, frame.f_code.co_name, None)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__package__") != __package__
        ]
        context = None if error.__suppress_context__ else error.__context__
        earlier = context if error.__cause__ is None else error.__cause__
        joint = "" if earlier is None else _CONTEXT if error.__cause__ is None else _CAUSE
        links.insert(0, _Link(frames, _text(error), joint))
        error = earlier
    return links


class RankWatcher(Watcher):
    """A watcher that follows calls onto the pool, where each rank has a new one of its class."""

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """The context of a rank's part of the call."""
        raise NotImplementedError

    def add_rank(self, rank: int, recorder: Self) -> None:
        """In the caller: take in what a rank's watcher saw."""
        raise NotImplementedError


@dataclasses.dataclass
class Request:
    number: int
    kind: Kind
    mesh: bytes
    call: bytes
    #: The generators and modes, or empty if they are those of the last call.
    process_state: bytes
    #: None if it is that of the last call.
    environment: Environment | None
    entries: list[Entry]
    size: int
    #: The user's modules that `call` names.
    imported: set[str]
    #: The positions of the arrays that have the values of a module's own weights.
    weights: list[int]
    recorders: list[RankWatcher]
    dropped: list[Key]


@dataclasses.dataclass
class Reply:
    failure: Failure | None = None
    #: The result, and for a direct call its `side_effects.Changes`.
    result: bytes = b""
    #: Empty if the call drew nothing.
    generators: bytes = b""
    entries: list[Entry] = dataclasses.field(default_factory=list)
    size: int = 0
    #: The paths of the result's `Sharded` leaves, which stay on the rank.
    sharded: list[str] = dataclasses.field(default_factory=list)
    #: Only for a direct call.
    effects: Effects | None = None
    #: The call's share of `mesh.stats()`, by axis and operation.
    counters: list[tuple[str, str, Counter]] = dataclasses.field(default_factory=list)
    recorders: list[RankWatcher] = dataclasses.field(default_factory=list)
    #: The time spent in the function itself.
    seconds: float = 0


@dataclasses.dataclass
class Tidy:
    """Forget these values, and if `idle`, collect all garbage. It has no reply."""

    dropped: list[Key]
    idle: bool


class Rejoin:
    """After a failed call: get back in step with the other ranks, and reply whether that worked."""
