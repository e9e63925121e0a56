"""A job whose ranks talk over TCP sockets of pxmap's own, where nothing else has tagged messages.

Not every pair of ranks needs a connection. In a ring of cables only neighbours can reach each
other, so a rank passes on what is meant for one further along.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import ipaddress
import json
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NoReturn, TypeAlias

import numpy as np

from pxmap.errors import UsageError
from pxmap.transport import diagnostics
from pxmap.transport.base import Buffers, Channel
from pxmap.transport.base_world import BaseWorld, Worker

Address: TypeAlias = tuple[str, int]

LOOPBACK = "127.0.0.1"
_HELLO = struct.Struct("!qIH")  # the job, the rank, and the port at which it listens
_HEADER = struct.Struct("!IIqQ")  # the source, the target, the tag, and the length
_NOTICE, _LOST = range(2)  # tags
# A frame is passed on only once it is whole, so short ones keep every cable of a route busy.
_FRAME_BYTES = 2**20
_ATTEMPT_SECONDS, _PATIENCE_SECONDS = 5, 10


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:8], signed=True)


def address_towards(hosts: Iterable[str]) -> str | None:
    """This host's address on the way to the first of `hosts` that is reached off loopback."""
    for host in hosts:
        with contextlib.suppress(OSError):
            family, kind, *_, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(target)  # UDP: nothing is sent
                if not ipaddress.ip_address(own := probe.getsockname()[0]).is_loopback:
                    return own
    return None


def connect_ring(rank: int, addresses: Sequence[Address]) -> dict[int, socket.socket]:
    """Connect to both neighbours. A rank's address is that at which the one before reaches it."""
    size, job = len(addresses), _digest(addresses)
    edges = [(1, 0)] if size == 2 else [(r, (r + 1) % size) for r in range(size)]
    with _listen(rank, addresses[rank]) as listener:
        callers = Worker().submit(
            lambda: _accept(listener, job, rank, [a for a, b in edges if b == rank])
        )
        dialled = {b: _dial(job, rank, b, addresses[b]) for a, b in edges if a == rank}
        return dialled | {r: link for r, (link, _) in callers.result().items()}


def connect_all(rank: int, size: int, first: Address) -> dict[int, socket.socket]:
    """Connect to every rank. Only rank 0's address is known, so it hands out the others'."""
    job, later = _digest((first, size)), range(rank + 1, size)
    if rank == 0:
        with _listen(rank, first) as listener:
            callers = _accept(listener, job, rank, later)
        table = json.dumps([first, *(callers[r][1] for r in later)]).encode()
        for link, _ in callers.values():
            link.sendall(len(table).to_bytes(4) + table)
        return {r: link for r, (link, _) in callers.items()}
    with _listen(rank, (address_towards([first[0]]) or LOOPBACK, 0)) as listener:
        links = {0: (link := _dial(job, rank, 0, first, listener.getsockname()[1]))}
        length = int.from_bytes(link.recv(4, socket.MSG_WAITALL))
        addresses = json.loads(link.recv(length, socket.MSG_WAITALL))
        links |= {r: _dial(job, rank, r, tuple(addresses[r])) for r in range(1, rank)}
        return links | {r: link for r, (link, _) in _accept(listener, job, rank, later).items()}


def _listen(rank: int, address: Address) -> socket.socket:
    try:
        return socket.create_server(address)
    except OSError as error:
        raise UsageError(
            f"rank {rank} cannot listen at {address[0]}:{address[1]}: {error.strerror}. The "
            "host file's \"ips\" must be addresses of that rank's host, and the port must be free."
        ) from None


def _accept(
    listener: socket.socket, job: int, rank: int, callers: Collection[int]
) -> dict[int, tuple[socket.socket, Address]]:
    """Each caller's connection, and where that rank listens. Strangers are dropped."""
    found: dict[int, tuple[socket.socket, Address]] = {}
    while len(found) < len(callers):
        link, (host, _) = listener.accept()
        with contextlib.suppress(OSError, struct.error):
            its_job, caller, port = _hear(link, _ATTEMPT_SECONDS)
            if its_job == job and caller in callers:
                link.sendall(_HELLO.pack(job, rank, 0))
                found[caller] = link, (host, port)
                continue
        link.close()
    return found


def _dial(job: int, rank: int, peer: int, address: Address, port: int = 0) -> socket.socket:
    """Try until the peer answers. The caller's deadline for joining ends a hopeless wait."""
    speak_at = time.monotonic() + _PATIENCE_SECONDS
    while True:
        link = socket.socket()
        try:
            link.settimeout(_ATTEMPT_SECONDS)
            link.connect(address)
            link.sendall(_HELLO.pack(job, rank, port))
            if _hear(link, None)[:2] == (job, peer):
                return link
        except (OSError, struct.error) as error:
            if time.monotonic() > speak_at:
                speak_at = float("inf")
                where = f"rank {peer} at {address[0]}:{address[1]}"
                diagnostics.say(f"pxmap: rank {rank} is still trying to reach {where}: {error}.\n")
        link.close()
        time.sleep(0.02)


def _hear(link: socket.socket, seconds: float | None) -> tuple[int, int, int]:
    link.settimeout(seconds)
    return _HELLO.unpack(link.recv(_HELLO.size, socket.MSG_WAITALL))


@dataclasses.dataclass(slots=True)
class _Frame:
    """Bytes on their way in or out. `rest` has the parts that have still to cross."""

    rest: list[memoryview]
    data: memoryview

    def skip(self, count: int) -> None:
        while self.rest and count >= len(self.rest[0]):
            count -= len(self.rest.pop(0))
        if count:
            self.rest[0] = self.rest[0][count:]


def _room(data: memoryview) -> _Frame:
    return _Frame([data] if len(data) else [], data)


class _Link:
    """The connection to one neighbour."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.outgoing = connection, collections.deque[_Frame]()
        self.header = memoryview(bytearray(_HEADER.size))
        self.incoming = _room(self.header)


class _Queues(dict[tuple[int, int], collections.deque[_Frame]]):
    """Frames by source and tag. Subgroups come and go, so an empty queue is not kept."""

    def put(self, key: tuple[int, int], frame: _Frame) -> _Frame:
        self.setdefault(key, collections.deque()).append(frame)
        return frame

    def take(self, key: tuple[int, int]) -> _Frame | None:
        frame = queue.popleft() if (queue := self.get(key)) else None
        if frame and not queue:
            del self[key]
        return frame


class SocketWorld(BaseWorld):
    """A rank that waits moves the bytes itself. A thread does so while the rank computes."""

    def __init__(self, rank: int, size: int, connections: Mapping[int, socket.socket]) -> None:
        self.rank, self.size = rank, size
        self.links = {peer: _Link(connection) for peer, connection in connections.items()}
        #: The first rank whose connection broke. Any route may have led through it.
        self._lost: int | None = None
        self._open, self._lock = dict(self.links), threading.RLock()
        #: Frames that began to arrive before they were asked for, and the reverse.
        self._early, self._wanted = _Queues(), _Queues()
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        for connection in connections.values():  # a loader's worker would hide this rank's death
            os.register_at_fork(after_in_child=connection.close)
        threading.Thread(target=self._serve, name="pxmap-sockets", daemon=True).start()
        super().__init__(rank, size, threaded=True)

    def post(self, rank: int, notice: bytes) -> None:
        self.send(self.rank, rank, _NOTICE, memoryview(notice))

    def collect(self) -> list[bytes]:
        if self._lost is not None and self.rank in self._left:
            raise ConnectionError  # the news that the others have left may never come
        notices = []
        for rank in range(self.size):
            while self.has_arrived(rank, _NOTICE):
                notices.append(self.receive(rank, _NOTICE).data.tobytes())
        return notices

    def channel(self, ranks: Sequence[int], purpose: str) -> Channel:
        return SocketChannel(self, ranks, purpose)

    def wait(
        self, late: Callable[[], Sequence[int]], timeout: float, arrival: bool = False
    ) -> None:
        def look() -> Sequence[int]:
            if late():
                self._advance()
            if (ranks := late()) and self._lost is not None:
                self.lost(ranks)
            return ranks

        super().wait(look, timeout, arrival)

    def lost(self, ranks: Sequence[int]) -> NoReturn:
        self._advance()
        if self._lost is None:
            super().lost(ranks)
        fate = self._left.get(self._lost, "died or lost its link")
        raise diagnostics.departure(
            self.rank, diagnostics.Wait(0, ranks, False), [self._lost], fate
        )

    def send(self, source: int, target: int, tag: int, data: memoryview) -> _Frame:
        """Start sending, by the shorter way round if there is no connection to `target`."""
        step = 1 if (target - self.rank) % self.size <= self.size // 2 else -1
        link = self.links.get(target) or self.links[(self.rank + step) % self.size]
        frame = _Frame([memoryview(_HEADER.pack(source, target, tag, len(data))), data], data)
        with self._lock, contextlib.suppress(OSError):  # `_advance` finds a broken connection
            link.outgoing.append(frame)
            if len(link.outgoing) == 1:
                try:
                    self._write(link)
                except BlockingIOError:
                    self._bell.send(b"!")
        return frame

    def has_arrived(self, source: int, tag: int) -> bool:
        queue = self._early.get((source, tag))
        return bool(queue and not queue[0].rest)

    def receive(self, source: int, tag: int, into: memoryview | None = None) -> _Frame:
        """The next frame. It fills `into`, unless it has begun to arrive elsewhere."""
        with self._lock:
            if frame := self._early.take((source, tag)):
                return frame
            assert into is not None
            return self._wanted.put((source, tag), _room(into))

    def _serve(self) -> None:
        while True:
            poll = select.poll()
            poll.register(self._alarm, select.POLLIN)
            for link in list(self._open.values()):
                poll.register(link.socket, select.POLLIN | select.POLLOUT * bool(link.outgoing))
            if self._alarm.fileno() in dict(poll.poll()):
                self._alarm.recv(4096)
            self._advance()

    def _advance(self) -> None:
        """Move all that can move now."""
        with self._lock:
            for peer, link in list(self._open.items()):
                for move in self._read, self._write:
                    try:
                        move(link)
                    except BlockingIOError:
                        pass
                    except OSError:
                        self._open.pop(peer, None)
                        self._spread_loss(peer)

    def _spread_loss(self, rank: int) -> None:
        if self._lost is None:
            self._lost = rank
            for peer in self._open:
                self.send(rank, peer, _LOST, memoryview(b""))

    def _write(self, link: _Link) -> None:
        while link.outgoing:
            frame = link.outgoing[0]
            frame.skip(link.socket.sendmsg(frame.rest))
            if not frame.rest:
                link.outgoing.popleft()

    def _read(self, link: _Link) -> None:
        while True:
            frame = link.incoming
            while frame.rest:
                if not (count := link.socket.recv_into(frame.rest[0])):
                    raise ConnectionError
                frame.skip(count)
            source, target, tag, length = _HEADER.unpack(link.header)
            if frame.data is link.header:
                mine = target == self.rank
                wanted = self._wanted.take((source, tag)) if mine else None
                link.incoming = wanted or _room(np.empty(length, np.uint8).data)
                if mine and not wanted:
                    self._early.put((source, tag), link.incoming)
                continue
            link.incoming = _room(link.header)
            if target != self.rank:
                self.send(source, target, tag, frame.data)
            elif tag == _LOST:
                self._spread_loss(source)


def _frames_of(buffers: Buffers) -> list[memoryview]:
    raws = [buffer.view(np.uint8).data for buffer in buffers]
    return [raw[at : at + _FRAME_BYTES] for raw in raws for at in range(0, len(raw), _FRAME_BYTES)]


class SocketChannel(Channel):
    """Connects some of the world's `ranks`. Channels of different `purpose` never mix."""

    name = "tcp"
    piece_bytes, note_bytes = 2**21, 2048
    in_place_bytes = 2**20

    def __init__(self, world: SocketWorld, ranks: Sequence[int], purpose: str) -> None:
        super().__init__(ranks, world.rank)
        self.world, self.tag = world, _digest((tuple(ranks), purpose))
        self._sending: list[tuple[int, _Frame]] = []

    def post(self, peer: int, note: bytes | None, buffers: Buffers = ()) -> None:
        world, rank, parts = self.world, self.ranks[peer], _frames_of(buffers)
        for part in parts if note is None else [memoryview(note), *parts]:
            self._sending.append((rank, world.send(world.rank, rank, self.tag, part)))

    def has_note(self, peer: int) -> bool:
        return self.world.has_arrived(self.ranks[peer], self.tag)

    def take_note(self, peer: int) -> bytes:
        rank = self.ranks[peer]
        self.world.wait(lambda: () if self.has_note(peer) else [rank], self.timeout, True)
        return self.world.receive(rank, self.tag).data.tobytes()

    def _expect(self, buffers: Mapping[int, Buffers]) -> Callable[[], None]:
        """Start receiving each peer's buffers, and return the function that waits for them."""
        receive, ranks = self.world.receive, self.ranks
        parts = [(ranks[peer], part) for peer, own in buffers.items() for part in _frames_of(own)]
        frames = [(rank, receive(rank, self.tag, part)) for rank, part in parts]

        def finish() -> None:
            self.world.wait(functools.partial(_unfinished, frames), self.timeout)
            for (_, part), (_, frame) in zip(parts, frames, strict=True):
                if frame.data is not part:
                    part[:] = frame.data

        return finish

    def take(self, peer: int, buffers: Buffers) -> None:
        self._expect({peer: buffers})()

    def unfinished(self) -> list[int]:
        self._sending = [(rank, frame) for rank, frame in self._sending if frame.rest]
        return _unfinished(self._sending)

    def flush(self) -> None:
        if self.unfinished():
            self.world.wait(self.unfinished, self.timeout)

    def exchange(self, sends: Buffers, recvs: Buffers) -> None:
        finish = self._expect({peer: [recvs[peer]] for peer in self.peers})
        for peer in self.peers:
            self.post(peer, None, [sends[peer]])
        if recvs[self.index] is not sends[self.index]:
            recvs[self.index][:] = sends[self.index]
        finish()
        self.flush()


def _unfinished(frames: Sequence[tuple[int, _Frame]]) -> list[int]:
    return sorted({rank for rank, frame in frames if frame.rest})
