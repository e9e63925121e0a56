"""What passes between the caller and the ranks. Fields of bytes come from a `Packer`.

The arrays' bytes go through a `Mailbox`. A request also carries the state of the caller's process:
its `Generators`, `Modes` and `Environment`.
"""

import _posixshmem
import collections
import contextlib
import dataclasses
import functools
import importlib
import linecache
import mmap
import os
import re
import secrets
import socket
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from pxmap import backends
from pxmap.backends import generators
from pxmap.errors import RankError
from pxmap.mesh.group import Counter, Watcher
from pxmap.pool import user_code
from pxmap.pool.pickling import Entry, Reference
from pxmap.pool.side_effects import Effects

#: "launch" wants rank 0's result and "each" every rank's. "direct" wants rank 0's, and the
#: function's side effects.
Kind: TypeAlias = Literal["launch", "each", "direct"]
#: Names what a rank keeps: a `Sharded` value by its call and position, or a cache by its id.
Key: TypeAlias = tuple[int, int] | int
#: The name of the handshake with which ranks that are done free those that wait in a collective.
ENDED = "the end of the call"
NEW_MAILBOX = "new mailbox"
_RECENT_MESSAGES = 16
_SMALLEST_BYTES = 2**20
_FRAME_WITHOUT_SOURCE = re.compile(r'  File "(.*)", line (\d+), in .*\n')
_OWN_FRAME = f'  File "{os.path.dirname(__file__)}{os.sep}'


def nameless_file(size: int) -> int:
    """Shared memory that only the holders of its descriptor can open, and that goes with them."""
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("pxmap")  # unlike /dev/shm, it has no size limit in a container
        os.fchmod(fd, 0o600)
    else:
        name = f"/pxmap-{secrets.token_hex(8)}"
        fd = _posixshmem.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
        _posixshmem.shm_unlink(name)
    os.ftruncate(fd, size)
    return fd


class Mailbox:
    """Shared memory that one process writes and others read. It holds one message at a time.

    macOS cannot resize shared memory. So the writer replaces it, and sends the readers the new one.
    """

    def __init__(self) -> None:
        self._fd: int | None = None
        self._mapped, self._is_new = np.empty(0, np.uint8), False
        self._recent: collections.deque[int] = collections.deque(maxlen=_RECENT_MESSAGES)

    def reserve(self, size: int) -> np.ndarray:
        """Room for the next message. Pages are kept, since new ones cost more than the copy."""
        self._recent.append(size)
        needed = max(*self._recent, _SMALLEST_BYTES)
        if not needed <= self._mapped.size <= 4 * needed:
            self._map(nameless_file(needed + needed // 4))
            self._is_new = True
        return self.view(size)

    def announce(self, channels: Iterable[Connection]) -> None:
        """Before a message: if the memory is new, readers get `NEW_MAILBOX`, and must `take` it."""
        for channel in channels if self._is_new else ():
            assert self._fd is not None
            with contextlib.suppress(ConnectionError), _socket_of(channel) as link:
                channel.send(NEW_MAILBOX)
                socket.send_fds(link, [b"."], [self._fd])
        self._is_new = False

    def take(self, channel: Connection) -> None:
        with _socket_of(channel) as link:
            fds = socket.recv_fds(link, 1, 1)[1]
        if not fds:
            raise EOFError
        os.set_inheritable(fds[0], False)
        self._map(fds[0])

    def _map(self, fd: int) -> None:
        self.close()
        size = os.fstat(fd).st_size  # `mmap` finds only a file's size by itself
        self._fd, self._mapped = fd, np.frombuffer(mmap.mmap(fd, size), np.uint8)

    def view(self, size: int) -> np.ndarray:
        return self._mapped[:size]

    def close(self) -> None:
        """Let go of the memory. The next message then gets new memory."""
        fd, self._fd, self._mapped, self._is_new = self._fd, None, np.empty(0, np.uint8), False
        if fd is not None:
            os.close(fd)


def _socket_of(channel: Connection) -> socket.socket:
    link = socket.socket(fileno=os.dup(channel.fileno()))
    link.setblocking(True)  # a default timeout would have made the channel non-blocking too
    return link


class Descriptors(NamedTuple):
    """The files that the ranks inherit."""

    #: Holds the number of the last call that each rank has finished.
    progress: int
    channels: list[int]

    def all(self) -> list[int]:
        return [self.progress, *self.channels]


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


class Failure(NamedTuple):
    """An exception on its way from the rank that raised it to another process."""

    rank: int
    #: Ways to make the exception again, best first.
    pickles: list[Any]
    summary: str
    #: As `traceback.format_exception` gives it, with one piece for each frame.
    traceback: list[str]
    #: Whether it only says that another rank is late or gone.
    is_rank_error: bool

    @classmethod
    def of(cls, error: BaseException, rank: int, dumps: Callable[[Any], Any]) -> "Failure":
        pickles = []
        if isinstance(error, Exception):  # a rank's SystemExit must not end the caller
            bare = functools.partial(Reference, "call", _without_init, type(error))
            for form in error, bare(error.args, vars(error)), bare((str(error),), {}):
                with contextlib.suppress(Exception):
                    pickles.append(dumps(form))
        pieces = [x for x in traceback.format_exception(error) if not x.startswith(_OWN_FRAME)]
        return cls(rank, pickles, _text(error), pieces, isinstance(error, RankError))

    def exception(self, size: int, loads: Callable[[Any], Any]) -> Exception:
        """The exception with its own type, and a note that has its rank and its traceback."""
        error: Exception = RankError(f"rank {self.rank} raised {self.summary}")
        for data in reversed(self.pickles):
            with contextlib.suppress(Exception):
                found = loads(data)
                # An __init__ with arguments of its own may build the message a second time.
                if not isinstance(error, type(found)) or _text(found) == self.summary:
                    error = found
        shown = "".join(map(_with_source, self.traceback)).rstrip()
        error.add_note(f"Raised on rank {self.rank} of {size}:\n{shown}")
        return error


def _without_init(cls: type[Exception], args: tuple[Any, ...], state: dict[str, Any]) -> Exception:
    error = cls.__new__(cls, *args)
    error.args = args
    vars(error).update(state)
    return error


def _text(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def _with_source(piece: str) -> str:
    """Add a frame's line if the rank could not read it, as it cannot a notebook's."""
    frame = _FRAME_WITHOUT_SOURCE.fullmatch(piece)
    line = frame and linecache.getline(frame[1], int(frame[2])).strip()
    return f"{piece}    {line}\n" if line else piece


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
