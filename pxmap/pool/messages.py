"""What the caller and the ranks say to each other. Fields of bytes come from a `Packer`."""

import contextlib
import dataclasses
import pickle
import traceback
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from pxmap.errors import RankError
from pxmap.pool.pickling import Entry
from pxmap.pool.process_state import Surroundings
from pxmap.pool.side_effects import Place, Retired

#: "launch" wants rank 0's result and "each" every rank's. "direct" wants rank 0's, and accounts
#: for the changes made to the arrays that were sent.
Kind: TypeAlias = Literal["launch", "each", "direct"]
#: What ranks that are done claim to be in, to free those that still wait in a collective.
ENDED = "the end of the call"


_CAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"
_CONTEXT = "\nDuring handling of the above exception, another exception occurred:\n\n"


class _Link(NamedTuple):
    """One exception of a chain. Source lines are left to the reader: only it has a notebook's."""

    frames: list[tuple[str, int, str, None]]
    text: str
    joint: str


class Failure(NamedTuple):
    rank: int
    #: Ways to make the exception again, best first.
    pickles: list[bytes]
    chain: list[_Link]
    #: It only says that another rank is late or gone.
    is_rank_error: bool

    @classmethod
    def of(cls, error: BaseException, rank: int, dumps: Callable[[Any], bytes]) -> "Failure":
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

    def exception(self, size: int, loads: Callable[[bytes], Any] = pickle.loads) -> Exception:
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
