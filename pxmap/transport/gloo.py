"""Messages over Gloo, and the job that `torchrun` starts. Neither needs MPI.

pxmap makes process groups of its own, so torch's default group stays the user's.
"""

import atexit
import concurrent.futures
import contextlib
import datetime
import os
import queue
import socket
import sys
import threading
import weakref
import zlib
from collections.abc import Hashable, Sequence
from typing import TypeAlias

import numpy as np
import torch
import torch.distributed as dist

from pxmap.transport.base import Buffers, Channel, messages_of
from pxmap.transport.base_world import BaseWorld
from pxmap.transport.reduction import as_tensor

Future: TypeAlias = concurrent.futures.Future[None]
_Jobs: TypeAlias = queue.SimpleQueue[tuple[Sequence[dist.Work], Future] | None]

_NEVER = datetime.timedelta(days=365)  # pxmap's own deadline must come first: it can explain
_START = datetime.timedelta(seconds=600)
_HEADER_BYTES = 512  # a note's length and its start: most notes need no second message
_LOOK_SECONDS = 0.05


class GlooWorld(BaseWorld):
    def __init__(self, rank: int, size: int, one_host: bool, seconds: float) -> None:
        # The caller's own deadline comes first: it can explain.
        timeout = datetime.timedelta(seconds=min(seconds, _NEVER.total_seconds()) + 30)
        store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # a store may outlive its job
        self.store = dist.PrefixStore(f"pxmap/{attempt}", store)
        self.connection = Connection(self.store, range(size), rank, one_host)
        self._notices = self.store.clone()  # a client of its own, so that no wait holds it up
        super().__init__(rank, size, threaded=True)

    def post(self, rank: int, notice: bytes) -> None:
        self._notices.queue_push(f"to/{rank}", notice)

    def collect(self) -> list[bytes]:
        key = f"to/{self.rank}"
        return [self._notices.queue_pop(key) for _ in range(self._notices.queue_len(key))]

    def channel(self, ranks: Sequence[int], purpose: str) -> Channel:
        return GlooChannel(self, self.connection, ranks, purpose)


def open_store(world: BaseWorld, messages: Channel, name: str, one_host: bool) -> dist.Store:
    """Where these ranks can meet to make a process group. All of them call it."""
    if isinstance(world, GlooWorld):
        return dist.PrefixStore(f"{messages.ranks}/{name}", world.store)
    if messages.index:
        host, port = messages.share(b"")[0].decode().split()
        return world.with_deadline(
            lambda: dist.TCPStore(host, int(port), timeout=_START),
            messages.ranks[:1],
            messages.timeout,
        )
    # Given no socket, the store would listen on every interface.
    listener = socket.create_server(("127.0.0.1" if one_host else "", 0))
    host, port = "127.0.0.1" if one_host else socket.gethostname(), listener.getsockname()[1]
    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    store = dist.TCPStore(host, port, timeout=_START, **options)
    messages.share(f"{host} {port}".encode())
    return store


def gloo_group(store: dist.Store, index: int, size: int, one_host: bool) -> dist.ProcessGroupGloo:
    """A new process group. On one host it stays on loopback, unless the user chose an interface."""
    with contextlib.ExitStack() as undo:
        if one_host and "GLOO_SOCKET_IFNAME" not in os.environ:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
            undo.callback(os.environ.pop, "GLOO_SOCKET_IFNAME")
        return dist.ProcessGroupGloo(store, index, size, _NEVER)


class Waiter:
    """A thread that waits for Gloo's work, which can neither be polled nor interrupted."""

    def __init__(self) -> None:
        self._jobs: _Jobs = queue.SimpleQueue()
        threading.Thread(target=_serve, args=[self._jobs], name="pxmap-gloo", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, works: Sequence[dist.Work]) -> Future:
        self._jobs.put((works, future := Future()))
        return future


def _serve(jobs: _Jobs) -> None:
    while job := jobs.get():
        _complete(*job)
        del job  # it holds the buffers


def _complete(works: Sequence[dist.Work], future: Future) -> None:
    try:
        for work in works:
            work.wait()
    except RuntimeError as error:
        future.set_exception(error)
    else:
        future.set_result(None)


def wait(
    world: BaseWorld, future: Future, ranks: Sequence[int], timeout: float, arrival: bool = False
) -> None:
    """Wait for a `Waiter`'s job, which needs these ranks."""

    def late() -> Sequence[int]:
        try:
            broken = future.exception(_LOOK_SECONDS)
        except TimeoutError:
            return ranks
        return world.lost(ranks) if broken else ()

    world.wait(late, timeout, arrival)


class Connection:
    """One process group, which all channels among its `ranks` share: making one takes them all."""

    def __init__(self, store: dist.Store, ranks: Sequence[int], rank: int, one_host: bool) -> None:
        self.ranks, self.rank = ranks, rank
        self.group = gloo_group(store, ranks.index(rank), len(ranks), one_host)
        #: Notes that were looked for, and have not been taken.
        self.expected: set[Future] = set()
        atexit.register(self._close)

    def _close(self) -> None:
        # A thread that returned from Gloo during Python's shutdown would abort the process.
        if not all(future.done() for future in self.expected):
            peer = (self.ranks.index(self.rank) + 1) % len(self.ranks)
            with contextlib.suppress(RuntimeError):  # a timeout ends all of the group's waits
                work = self.group.recv([torch.empty(1, device="cpu")], peer, 0)
                work.wait(datetime.timedelta(milliseconds=1))
            concurrent.futures.wait(self.expected, timeout=1)


class GlooChannel(Channel):
    """Connects some of a connection's `ranks`. Channels of different `purpose` never mix."""

    name = "gloo"
    piece_bytes = 2**22

    def __init__(
        self, world: BaseWorld, connection: Connection, ranks: Sequence[int], purpose: str
    ) -> None:
        super().__init__(ranks, world.rank)
        self.world, self.connection = world, connection
        self.tag = 1 + zlib.crc32(repr((ranks, purpose)).encode()) % 2**30
        self._waiters: dict[Hashable, Waiter] = {}
        self._sending: list[tuple[int, Future]] = []
        self._headers: dict[int, tuple[np.ndarray, Future]] = {}

    def _start(self, verb: str, peer: int, buffers: Buffers) -> list[dist.Work]:
        start, rank = getattr(self.connection.group, verb), self.ranks[peer]
        position = self.connection.ranks.index(rank)
        try:
            return [start([as_tensor(x)], position, self.tag) for x in messages_of(buffers)]
        except RuntimeError:
            self.world.lost([rank])

    def _submit(self, lane: Hashable, works: Sequence[dist.Work]) -> Future:
        """Work that may outlast the call needs a lane of its own, or it would hold up the rest."""
        if lane not in self._waiters:
            self._waiters[lane] = Waiter()
        return self._waiters[lane].submit(works)

    def _finish(
        self, peers: Sequence[int], works: Sequence[dist.Work], arrival: bool = False
    ) -> None:
        if works:
            ranks = [self.ranks[peer] for peer in peers]
            wait(self.world, self._submit("now", works), ranks, self.timeout, arrival)

    def post(self, peer: int, note: bytes | None, buffers: Buffers = ()) -> None:
        works = self._start("send", peer, buffers if note is None else [*_framed(note), *buffers])
        self._sending.append((self.ranks[peer], self._submit(("send", peer), works)))

    def _header(self, peer: int) -> tuple[np.ndarray, Future]:
        if peer not in self._headers:
            header = np.empty(_HEADER_BYTES, np.uint8)
            future = self._submit(("recv", peer), self._start("recv", peer, [header]))
            self._headers[peer] = header, future
            self.connection.expected.add(future)
        return self._headers[peer]

    def has_note(self, peer: int) -> bool:
        return self._header(peer)[1].done()

    def take_note(self, peer: int) -> bytes:
        header, future = self._header(peer)
        wait(self.world, future, [self.ranks[peer]], self.timeout, arrival=True)
        self.connection.expected.remove(self._headers.pop(peer)[1])
        self.take(peer, [rest := _room_for_rest(header)])
        return _unframed(header, rest)

    def take(self, peer: int, buffers: Buffers) -> None:
        self._finish([peer], self._start("recv", peer, buffers))

    def unfinished(self) -> list[int]:
        # One that failed stays, for `flush` to report.
        self._sending = [(r, f) for r, f in self._sending if not f.done() or f.exception()]
        return sorted({rank for rank, _ in self._sending})

    def flush(self) -> None:
        while self._sending:
            rank, future = self._sending.pop(0)
            wait(self.world, future, [rank], self.timeout)

    def share(self, note: bytes) -> list[bytes]:
        header, rest = _framed(note)
        headers = [np.empty_like(header) for _ in range(self.size)]
        self._exchange([header] * self.size, headers, arrival=True)
        rests = list(map(_room_for_rest, headers))
        self._exchange([rest] * self.size, rests)
        return list(map(_unframed, headers, rests))

    def exchange(self, sends: Buffers, recvs: Buffers) -> None:
        self._exchange(sends, recvs)

    def _exchange(self, sends: Buffers, recvs: Buffers, arrival: bool = False) -> None:
        works = [work for r in self.peers for work in self._start("recv", r, [recvs[r]])]
        works += [work for r in self.peers for work in self._start("send", r, [sends[r]])]
        if recvs[self.index] is not sends[self.index]:
            recvs[self.index][:] = sends[self.index]
        self._finish(self.peers, works, arrival)


def _framed(note: bytes) -> list[np.ndarray]:
    """A header of fixed length, and the rest: Gloo must know a message's length beforehand."""
    framed = bytearray(len(note).to_bytes(8) + note).ljust(_HEADER_BYTES, b"\0")
    return np.split(np.frombuffer(framed, np.uint8), [_HEADER_BYTES])


def _room_for_rest(header: np.ndarray) -> np.ndarray:
    return np.empty(max(int.from_bytes(header[:8].data) + 8 - _HEADER_BYTES, 0), np.uint8)


def _unframed(header: np.ndarray, rest: np.ndarray) -> bytes:
    return header[8 : 8 + int.from_bytes(header[:8].data)].tobytes() + rest.tobytes()
