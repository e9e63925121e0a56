"""The pool's processes, as the caller sees them: starting, talking to, keeping and ending them.

Everything between them is an inherited descriptor with no name: a socket for each rank, files
for arrays, and the job's reports, whose closing makes the ranks' watchdogs kill them.
"""

import atexit
import codecs
import collections
import contextlib
import json
import math
import os
import pickle
import selectors
import site
import socket
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from pxmap.errors import RankError
from pxmap.launch import watchdog
from pxmap.launch.blas import NONE_FOUND
from pxmap.launch.starting import fill_standard_streams, start_here
from pxmap.mesh import stopping
from pxmap.mesh.mesh import Mesh
from pxmap.pool.messages import (
    NEW_MAILBOX,
    Descriptors,
    Environment,
    Key,
    Mailbox,
    Rejoin,
    Reply,
    Request,
    Tidy,
    nameless_file,
)
from pxmap.pool.user_code import Patches

_START_SECONDS = 300
_PIPE_BYTES = 2**16
# After one rank has failed, how long the others get to end the call before they are killed.
_GRACE_SECONDS = 3.5
# A pool has one size. Work that moves between two sizes should not start ranks at every turn.
_SIZES_KEPT = 2
_TIDY_SECONDS, _IDLE_SECONDS = 0.5, 5


class Pool:
    """The ranks of one size."""

    def __init__(self, size: int) -> None:
        self.size, self.calls = size, 0
        #: Why the ranks are gone, once they are.
        self.ended: str | None = None
        #: Keys of values that the ranks hold and the caller no longer does.
        self.dropped: collections.deque[Key] = collections.deque()
        #: The ids of the caches that the ranks keep.
        self.caches: set[int] = set()
        #: What the ranks were last sent, so that it need not be sent again.
        self.environment: Environment | None = None
        self.process_state: object = None
        self.patches: Patches | None = None
        #: When the last call ended, unless the memory kept for the next has since been freed.
        self.last_used = math.inf
        self._meshes = weakref.WeakKeyDictionary[Mesh, bytes]()
        self._reader, self._last_words = watchdog.Reader(), ""
        self._pids: dict[int, int] = {}
        #: The ranks that have called `px.should_stop` in this call.
        self._listening: list[int] = []
        self._files = contextlib.ExitStack()
        try:
            self._start()
            waiting, deadline = set(range(size)), time.monotonic() + _START_SECONDS
            while waiting:
                if time.monotonic() > deadline:
                    raise RankError(f"rank {min(waiting)} did not start in {_START_SECONDS} s")
                waiting -= {rank for rank, _ in self._receive(deadline)}
        except BaseException:
            self.close("they did not start")
            raise

    def _start(self) -> None:
        fill_standard_streams()
        keep = self._files.enter_context
        self._selector = keep(selectors.DefaultSelector())
        with contextlib.ExitStack() as theirs:
            self.channels, channels = [], []
            for rank in range(self.size):
                ours, other = socket.socketpair()
                self.channels.append(keep(Connection(ours.detach())))
                channels.append(theirs.enter_context(other).fileno())
                self._selector.register(self.channels[-1], selectors.EVENT_READ, rank)
            self._decoders, streams = {}, [theirs.enter_context(open(os.devnull)).fileno()]
            for name in "stdout", "stderr":
                reader, writer = os.pipe()
                self._files.callback(os.close, reader)
                theirs.callback(os.close, writer)
                streams.append(writer)
                self._selector.register(reader, selectors.EVENT_READ, name)
                self._decoders[name] = codecs.getincrementaldecoder("utf-8")("replace")
            boxes = [keep(contextlib.closing(Mailbox())) for _ in range(self.size + 1)]
            self.inbox, *self.outboxes = boxes
            theirs.callback(os.close, progress := nameless_file(8 * self.size))

            files = Descriptors(progress, channels)
            program = ["module", f"{__package__}.worker", json.dumps(files)]
            options: dict[str, Any] = {"streams": streams, "pass_fds": files.all(), "linger": False}
            self._job = keep(start_here(self.size, program, _environment(), **options))
        self._selector.register(self._job.reports, selectors.EVENT_READ, "reports")

    def alive(self) -> bool:
        """Whether every rank is still there. Only between calls."""
        if self.ended is None:
            try:
                list(self._receive(0))
            except RankError as error:
                self.close(str(error))
        return self.ended is None

    def take_dropped(self) -> list[Key]:
        return [self.dropped.popleft() for _ in range(len(self.dropped))]

    def drop_cache(self, key: int) -> None:
        self.caches.discard(key)
        self.dropped.append(key)

    def pickled(self, mesh: Mesh) -> bytes:
        return self._meshes.get(mesh) or self._meshes.setdefault(mesh, cloudpickle.dumps(mesh))

    def tidy(self) -> None:
        """Between calls: free memory that no later call may come to free."""
        idle = time.monotonic() - self.last_used > _IDLE_SECONDS
        if not self.ended and (idle or self.dropped):
            self._tell(Tidy(self.take_dropped(), idle))
            if idle:
                self.last_used = math.inf
                for box in self.inbox, *self.outboxes:
                    box.close()

    def _tell(self, message: Request | Tidy | Rejoin, ranks: Iterable[int] | None = None) -> None:
        data = pickle.dumps(message, 5)
        for rank in range(self.size) if ranks is None else ranks:
            with contextlib.suppress(ConnectionError):  # reading will tell why
                self.channels[rank].send_bytes(data)

    def ask(self, request: Request) -> tuple[dict[int, Reply], bool]:
        """The replies in the order of their arrival, and whether the ranks are still in step."""
        self._listening.clear()
        self.inbox.announce(self.channels)
        self._tell(request)
        replies: dict[int, Reply] = {}
        asked: set[int] = set()
        rejoined, deadline = 0, math.inf
        try:
            while len(replies) < self.size or (asked and rejoined < self.size):
                if time.monotonic() > deadline:
                    return replies, False
                for rank, message in self._receive(deadline):
                    if isinstance(message, Reply):
                        replies[rank] = message
                    elif message:  # the answer to Rejoin
                        rejoined += 1
                    else:
                        deadline = 0
                if failures := [reply.failure for reply in replies.values() if reply.failure]:
                    if any(failure.is_rank_error for failure in failures):
                        return replies, False
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
                    self._tell(Rejoin(), replies.keys() - asked)
                    asked = set(replies)
        finally:
            stopping.pass_requests_to([])
        return replies, True

    def _receive(self, deadline: float) -> Iterator[tuple[int, Reply | bool | None]]:
        """Wait for messages, and meanwhile pass on what the ranks print."""
        seconds = None if deadline == math.inf else max(0, deadline - time.monotonic())
        ready = {key.data: key.fd for key, _ in self._selector.select(seconds)}
        for name in self._decoders.keys() & ready.keys():
            self._forward(name, ready.pop(name))
        if ready.pop("reports", None) is not None:
            self._read_reports()
        for rank in sorted(ready):
            try:
                if (message := pickle.loads(self.channels[rank].recv_bytes())) == NEW_MAILBOX:
                    self.outboxes[rank].take(self.channels[rank])
                else:
                    yield rank, message
            except (EOFError, OSError):
                while True:  # the watchdogs say why, or are gone too
                    self._read_reports()

    def forward_output(self) -> None:
        for key, _ in self._selector.select(0):
            if key.data in self._decoders:
                self._forward(key.data, key.fd)

    def _forward(self, name: str, fd: int) -> None:
        # Through sys.stdout and in the calling thread, which is how a notebook knows the cell.
        text = self._decoders[name].decode(os.read(fd, _PIPE_BYTES))
        if text and (stream := getattr(sys, name)):
            with contextlib.suppress(OSError, ValueError):
                stream.write(text)
                stream.flush()

    def _read_reports(self) -> None:
        """Raise if a rank has ended."""
        data, death = b"", None
        with contextlib.suppress(ConnectionError):
            data = os.read(self._job.reports, _PIPE_BYTES)
        for rank, event, *details in self._reader.feed(data)[0]:
            if event == "slow_blas" and rank == 0:
                print(f"pxmap: {NONE_FOUND}.", file=sys.stderr)
            elif event == "text" and rank == 0:
                self._last_words += details[0]
            elif event == "started":
                self._pids[rank] = details[1]
            elif event == "listening":
                self._listening.append(self._pids[rank])
                stopping.pass_requests_to(self._listening)
            elif event == "ended":
                death = death or f"rank {rank} {watchdog.ending(details[0])}"
        if death or not data:
            self.forward_output()
            death = death or f"the ranks' launcher ended. {self._job.log()}"
            raise RankError(f"{death}\n{self._last_words}".strip())

    def close(self, reason: str) -> None:
        """Kill the ranks, and wait until they are gone. A forked child only lets go of them."""
        self.ended = self.ended or reason
        self._files.close()


class Pools:
    """The pools that this process keeps. `runtime.state(Pools)` is the one instance."""

    def __init__(self) -> None:
        #: The most recently used comes last.
        self.by_size: dict[int, Pool] = {}
        #: The pool of each `RemoteSharded` that exists, by its id.
        self.handles: dict[int, Pool] = {}
        #: How many direct calls in a row have spent most of their time on sending.
        self.slow_calls = 0
        self._lock, self._is_tidying = threading.RLock(), False
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._after_fork)

    @contextlib.contextmanager
    def borrowed(self, size: int) -> Iterator[Pool]:
        """A live pool of this size, which no other thread uses meanwhile."""
        with self._lock:
            pools = self.by_size
            if size in pools and not pools[size].alive():
                del pools[size]
            if size not in pools:
                holding = set(self.handles.copy().values())
                spare = [n for n, pool in pools.items() if pool not in holding]
                for n in spare[: max(0, len(pools) + 1 - _SIZES_KEPT)]:
                    pools.pop(n).close("a pool of another size replaced them")
            if not self._is_tidying:
                self._is_tidying = True
                threading.Thread(target=self._keep_tidy, name="pxmap-pool", daemon=True).start()
            pools[size] = pool = pools.pop(size, None) or Pool(size)
            try:
                yield pool
            finally:
                pool.last_used = time.monotonic()

    def _keep_tidy(self) -> None:
        while True:
            time.sleep(_TIDY_SECONDS)
            with self._lock:
                for pool in self.by_size.values():
                    pool.tidy()

    def _close_all(self, reason: str) -> None:
        while self.by_size:
            self.by_size.popitem()[1].close(reason)

    def _at_exit(self) -> None:
        if self._lock.acquire(timeout=1):  # otherwise the end of this process ends the ranks
            try:
                self._close_all("the pool was closed")
            finally:
                self._lock.release()

    def _after_fork(self) -> None:
        self._lock, self._is_tidying = threading.RLock(), False
        self._close_all("they belong to the process that this one was forked from")


def _environment() -> dict[str, str]:
    """The caller may have found pxmap by a path of its own, which ranks need from the start."""
    root, env = str(Path(__file__).parents[2]), dict(os.environ)
    if root not in site.getsitepackages():
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), root]))
    return env
