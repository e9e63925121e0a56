"""Messages over Gloo, and the job that `torchrun` starts. Neither needs MPI.

pxmap makes process groups of its own, so torch's default group stays the user's.
"""

import atexit
import collections
import concurrent.futures
import contextlib
import datetime
import functools
import ipaddress
import os
import socket
import time
import zlib
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future

import numpy as np
import torch
import torch.distributed as dist

from pxmap.transport.base import Buffers, Channel, messages_of
from pxmap.transport.base_world import BaseWorld, Worker
from pxmap.transport.reduction import as_tensor

NEVER = datetime.timedelta(days=365)  # pxmap's own deadline must come first: it can explain
LOOPBACK = "127.0.0.1"
_HEADER_BYTES = 512  # a note's length and its start: most notes need no second message


class GlooWorld(BaseWorld):
    def __init__(self, rank: int, size: int, one_host: bool, seconds: float) -> None:
        # The caller's own deadline comes first: it can explain.
        timeout = datetime.timedelta(seconds=min(seconds, NEVER.total_seconds()) + 30)
        store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
        attempt = _attempt(dist.PrefixStore("pxmap", store), rank, size)
        self.store = dist.PrefixStore(f"pxmap/{attempt}", store)
        self.address = LOOPBACK if one_host else _address_under_torchrun(self.store, rank, size)
        self.connection = Connection(self.store, self.address, range(size), rank)
        self._notices = self.store.clone()  # a client of its own, so that no wait holds it up
        self._collected = 0
        super().__init__(rank, size, threaded=True)

    def post(self, rank: int, notice: bytes) -> None:
        # Numbered keys, since the store's older server has no queues.
        self._notices.set(f"to/{rank}/{self._notices.add(f'to/{rank}', 1)}", notice.decode())

    def collect(self) -> list[bytes]:
        notices = []
        while self._notices.check([key := f"to/{self.rank}/{self._collected + 1}"]):
            notices.append(self._notices.get(key))
            self._notices.delete_key(key)
            self._collected += 1
        return notices

    def channel(self, ranks: Sequence[int], purpose: str) -> Channel:
        return GlooChannel(self, self.connection, ranks, purpose)


def _attempt(store: dist.Store, rank: int, size: int) -> int:
    """A number for this start of the job: a store outlives restarts, which each node counts apart.

    Every rank draws a ticket, and rank 0 answers all tickets with its own.
    """
    ticket, answered = store.add("tickets", 1), 0
    if rank:
        ticket = int(store.get(f"ticket/{ticket}"))
    store.add(f"joined/{ticket}", 1)
    while not rank and store.add(f"joined/{ticket}", 0) < size:
        if answered < store.add("tickets", 0):
            store.set(f"ticket/{(answered := answered + 1)}", str(ticket))
        else:
            time.sleep(0.005)
    return ticket


def _own_address(hosts: Iterable[str]) -> str | None:
    """This host's address on the way to the first of `hosts` that is reached off loopback."""
    for host in hosts:
        with contextlib.suppress(OSError):
            family, kind, *_, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(target)  # UDP: nothing is sent
                if not ipaddress.ip_address(own := probe.getsockname()[0]).is_loopback:
                    return own
    return None


def _address_under_torchrun(store: dist.Store, rank: int, size: int) -> str | None:
    """The master's own host may know its name as 127.0.1.1. It then asks how others reach it."""
    store.set(f"address/{rank}", (own := _own_address([os.environ["MASTER_ADDR"]])) or LOOPBACK)
    return own or _own_address(store.get(f"address/{r}").decode() for r in range(size))


def open_store(
    world: BaseWorld, messages: Channel, name: str, one_host: bool
) -> tuple[dist.Store, str | None]:
    """Where these ranks meet to make a process group, and this one's address. All call it."""
    if isinstance(world, GlooWorld):
        return dist.PrefixStore(f"{messages.ranks}/{name}", world.store), world.address
    # MPICH's launcher tells a rank by which name or address it reached the rank's host.
    own = os.environ.get("PMI_HOSTNAME") or socket.gethostname()
    others = [x.decode() for x in dict.fromkeys(messages.share(own.encode())) if x != own.encode()]
    address = LOOPBACK if one_host else _own_address(others)
    if messages.index:
        host, port = messages.share(b"")[0].decode().split()
        connect = functools.partial(dist.TCPStore, host, int(port), timeout=NEVER)
        return world.with_deadline(connect, messages.ranks[:1], messages.timeout), address
    # Given no socket, the store would listen on every interface.
    family = socket.AF_INET6 if ":" in (address or "") else socket.AF_INET
    listener = socket.create_server((address or "", 0), family=family)
    host, port = address or own, listener.getsockname()[1]
    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    store = dist.TCPStore(host, port, timeout=NEVER, **options)
    messages.share(f"{host} {port}".encode())
    return store, address


def gloo_group(store: dist.Store, index: int, size: int, address: str | None) -> dist.ProcessGroup:
    """A new process group, which listens at `address` unless the user chose an interface."""
    if address is None or "GLOO_SOCKET_IFNAME" in os.environ:
        return dist.ProcessGroupGloo(store, index, size, NEVER)
    options = dist.ProcessGroupGloo._Options()
    options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(address)], NEVER
    return dist.ProcessGroupGloo(store, index, size, options)


def wait_all(works: Sequence[dist.Work]) -> None:
    for work in works:
        work.wait()


def wait(
    world: BaseWorld,
    done: Future[None],
    ranks: Sequence[int],
    timeout: float,
    arrival: bool = False,
) -> None:
    """Wait for a `Worker` that waits for Gloo, which raises only if a connection breaks."""
    world.wait_for(done, ranks, timeout, arrival)
    if done.exception():
        world.lost(ranks)


class Connection:
    """One process group, which all channels among its `ranks` share: making one takes them all."""

    def __init__(self, store: dist.Store, address: str | None, ranks: Sequence[int], rank: int):
        self.ranks, self.rank = ranks, rank
        self.group = gloo_group(store, ranks.index(rank), len(ranks), address)
        #: Notes that were looked for, and have not been taken.
        self.expected: set[Future[None]] = set()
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
        self._workers: dict[Hashable, Worker] = collections.defaultdict(Worker)
        self._sending: list[tuple[int, Future[None]]] = []
        self._headers: dict[int, tuple[np.ndarray, Future[None]]] = {}

    def _start(self, verb: str, peer: int, buffers: Buffers) -> list[dist.Work]:
        start, rank = getattr(self.connection.group, verb), self.ranks[peer]
        position = self.connection.ranks.index(rank)
        try:
            return [start([as_tensor(x)], position, self.tag) for x in messages_of(buffers)]
        except RuntimeError:
            self.world.lost([rank])

    def _submit(self, lane: Hashable, works: Sequence[dist.Work]) -> Future[None]:
        """Work that may outlast the call needs a lane of its own, or it would hold up the rest."""
        return self._workers[lane].submit(functools.partial(wait_all, works))

    def _finish(self, peers: Sequence[int], works: Sequence[dist.Work]) -> None:
        if works:
            ranks = [self.ranks[peer] for peer in peers]
            wait(self.world, self._submit("now", works), ranks, self.timeout)

    def post(self, peer: int, note: bytes | None, buffers: Buffers = ()) -> None:
        if note is not None:  # a header and the rest: Gloo must know a message's length beforehand
            framed = bytearray(len(note).to_bytes(8) + note).ljust(_HEADER_BYTES, b"\0")
            buffers = [*np.split(np.frombuffer(framed, np.uint8), [_HEADER_BYTES]), *buffers]
        works = self._start("send", peer, buffers)
        self._sending.append((self.ranks[peer], self._submit(("send", peer), works)))

    def _header(self, peer: int) -> tuple[np.ndarray, Future[None]]:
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
        end = 8 + int.from_bytes(header[:8].data)
        self.take(peer, [rest := np.empty(max(end - _HEADER_BYTES, 0), np.uint8)])
        return header[8:end].tobytes() + rest.tobytes()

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

    def exchange(self, sends: Buffers, recvs: Buffers) -> None:
        works = [work for r in self.peers for work in self._start("recv", r, [recvs[r]])]
        works += [work for r in self.peers for work in self._start("send", r, [sends[r]])]
        if recvs[self.index] is not sends[self.index]:
            recvs[self.index][:] = sends[self.index]
        self._finish(self.peers, works)
