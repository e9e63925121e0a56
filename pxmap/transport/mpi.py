"""The job that MPI starts, its messages and its shared windows. Importing this may start MPI.

Only non-blocking messages are used: unlike MPI's collectives, they can time out.
"""

import ctypes
import errno
import mmap
import operator
import os
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from mpi4py import MPI

from pxmap.runtime import runtime
from pxmap.transport import base, shared_files
from pxmap.transport.base import Buffer, Buffers, Channel, Transport, messages_of, split
from pxmap.transport.base_world import BaseWorld
from pxmap.transport.reduction import Reduction, working_dtype

T = TypeVar("T")

_HEADER_BYTES = 128  # the counter has cache lines to itself
_NOTE_BYTES = 4096
# Small enough to stay in cache between the write and the read.
_BOARD_BYTES, _ALL_SLOTS_BYTES = 2**19, 2**20
_QUICK_LOOKS = 200
_MADV_POPULATE_WRITE = 23
_as_bytes = operator.methodcaller("view", np.uint8)
# MPI does not say whether a test moved any data, but one that did took longer than this.
_IDLE_SECONDS = 8e-6
_TESTS_PER_LOOK = 64
_RELAXED_SECONDS, _RELAXED_LOOKS = 0.0007, 1000
_NOTICE, _FIRST_FREE_TAG = range(2)  # tags


class World(BaseWorld):
    def __init__(self) -> None:
        self.comm = MPI.COMM_WORLD.Dup()  # the user's own messages can never match ours
        self.comm.Barrier()  # every rank has now opened MPI's shared files
        shared_files.unlink(shared_files.of_this_rank())
        self._sending: list[MPI.Request] = []
        # If the user finalizes MPI, this is deleted first, and the watcher must stop by then.
        self._key = MPI.Comm.Create_keyval(delete_fn=lambda *_: self._stop())
        MPI.COMM_SELF.Set_attr(self._key, True)
        threaded = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        super().__init__(self.comm.rank, self.comm.size, threaded=threaded)

    def post(self, rank: int, notice: bytes) -> None:
        self._sending.append(self.comm.Isend(notice, rank, _NOTICE))

    def collect(self) -> list[bytes]:
        self._sending = [request for request in self._sending if not request.Test()]
        notices, status = [], MPI.Status()
        # A probe that finds nothing moves MPI along, so only a second one is conclusive.
        self.comm.Iprobe(MPI.ANY_SOURCE, _NOTICE)
        while message := self.comm.Improbe(MPI.ANY_SOURCE, _NOTICE, status):
            message.Recv(notice := bytearray(status.count))
            notices.append(bytes(notice))
        return notices

    def channel(self, ranks: Sequence[int], purpose: str) -> Channel:
        return MpiTransport(self, ranks, purpose)

    def abort(self, status: int) -> None:
        if not MPI.Is_finalized():
            self.comm.Abort(status)
        super().abort(status)

    def close(self) -> None:
        MPI.COMM_SELF.Delete_attr(self._key)
        MPI.Comm.Free_keyval(self._key)  # it would keep the script's objects, and MLX's group
        status = MPI.Status()  # UCX complains of messages that nobody took
        while message := self.comm.Improbe(MPI.ANY_SOURCE, MPI.ANY_TAG, status):
            message.Recv(bytearray(status.count))

    def _stop(self) -> None:
        if os.getpid() == self._pid:
            super().close()


class MpiTransport(Channel):
    """Connects some of the world's `ranks`. Transports of different `purpose` never mix."""

    name = "mpi"
    piece_bytes, note_bytes = 2**21, 2048

    def __init__(self, world: World, ranks: Sequence[int], purpose: str) -> None:
        super().__init__(ranks, world.rank)
        self.world = world
        # Each transport gets its own MPI tag, so that its messages cannot match another's. A
        # separate communicator would also do, but creating one blocks if a rank has died.
        tags = min(MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767, 2**22) - _FIRST_FREE_TAG
        self.tag = _FIRST_FREE_TAG + zlib.crc32(repr((ranks, purpose)).encode()) % tags
        self.pending: list[tuple[int, MPI.Request]] = []

    def post(self, peer: int, note: bytes | None, buffers: Buffers = ()) -> None:
        rank, parts = self.ranks[peer], messages_of(buffers)
        for part in parts if note is None else [note, *parts]:
            self.pending.append((rank, self.world.comm.Isend(part, rank, self.tag)))

    def has_note(self, peer: int) -> bool:
        self.unfinished()
        return self.world.comm.Iprobe(self.ranks[peer], self.tag)

    def take_note(self, peer: int) -> bytes:
        comm, rank, status = self.world.comm, self.ranks[peer], MPI.Status()
        self.world.wait(
            lambda: () if comm.Iprobe(rank, self.tag, status) else [rank], self.timeout, True
        )
        note = np.empty(status.count, np.uint8)
        self._receive(rank, [note])
        return note.tobytes()

    def take(self, peer: int, buffers: Buffers) -> None:
        self._receive(self.ranks[peer], messages_of(buffers))

    def _receive(self, rank: int, parts: Buffers) -> None:
        requests = [self.world.comm.Irecv(part, rank, self.tag) for part in parts]
        self.world.wait(lambda: () if MPI.Request.Testall(requests) else [rank], self.timeout)

    def unfinished(self) -> list[int]:
        self.pending = [(rank, request) for rank, request in self.pending if not request.Test()]
        return sorted({rank for rank, _ in self.pending})

    def flush(self) -> None:
        # Beside the backward pass, poll rarely: each poll interrupts the thread that computes, and
        # the kernel's buffers keep the link busy in between.
        for _ in range(_RELAXED_LOOKS):
            if not runtime.thread.relaxed() or not self._advance():
                break
            time.sleep(_RELAXED_SECONDS)
        self.world.wait(self._advance, self.timeout)

    def _advance(self) -> list[int]:
        """`unfinished`, after moving all that can move now. One test moves one segment at most."""
        for _ in range(_TESTS_PER_LOOK):
            start = time.perf_counter()
            if MPI.Request.Testall([request for _, request in self.pending]):
                self.pending = []
                return []
            if time.perf_counter() - start < _IDLE_SECONDS:
                break
        return self.unfinished()

    def exchange(self, sends: Buffers, recvs: Buffers) -> None:
        for peer in self.peers:
            rank = self.ranks[peer]
            for part in messages_of([recvs[peer]]):
                self.pending.append((rank, self.world.comm.Irecv(part, rank, self.tag)))
        for peer in self.peers:
            self.post(peer, None, [sends[peer]])
        if recvs[self.index] is not sends[self.index]:
            recvs[self.index][:] = sends[self.index]
        self.flush()


def _regions(size: int) -> list[int]:
    """The lengths in a rank's segment: the header, two notes, two boards, a slot for each peer."""
    slot = max(_ALL_SLOTS_BYTES // (size - 1) // _NOTE_BYTES, 1) * _NOTE_BYTES
    return [_HEADER_BYTES, *[_NOTE_BYTES] * 2, *[_BOARD_BYTES] * 2, *[slot] * (size - 1)]


class SharedWindow(Transport):
    """Ranks of one host, through an MPI-3 shared window.

    Work goes in rounds. A rank writes, raises its round counter, waits for the others' counters,
    and reads. There are three kinds of region:

    - A slot carries data to one peer. Each pair of ranks has two, and a rank writes into the one
      that it has just read, so it never overwrites what its peer is still reading.
    - A note carries a handshake, and a board a piece of an all-gather. All ranks read these, so
      there are two sets, used in turn. Before a set is written again a round has passed, which its
      readers entered only once they were done with it.

    No rank writes the same slot or board twice in a row. On an AMD EPYC that can take five times as
    long as writing over what it has read, probably when the two cores share no cache.
    """

    name = "shm"
    in_place_bytes = 128 * 1024
    note_bytes = 2048

    def __init__(self, messages: MpiTransport, window: MPI.Win) -> None:
        self.messages, self.window, self.peers = messages, window, messages.peers
        self.index, self.size, self.timeout = messages.index, messages.size, messages.timeout
        self.round = self.gathers = 0
        lengths, me = _regions(self.size), self.index
        self.piece_bytes, ends = lengths[-1], np.cumsum(lengths)
        ranks = [np.split(np.asarray(window.Shared_query(r)[0]), ends) for r in range(self.size)]
        self.counters = [regions[0].data.cast("q") for regions in ranks]
        self.note_lengths = [[regions[k][:8].data.cast("q") for regions in ranks] for k in (1, 2)]
        self.notes = [[regions[k][8:].data for regions in ranks] for k in (1, 2)]
        self.boards = [[regions[k] for regions in ranks] for k in (3, 4)]
        self.to_write = {r: ranks[me][4 + (r - me) % self.size] for r in self.peers}
        self.to_read = {r: ranks[r][4 + (me - r) % self.size] for r in self.peers}

    def _next_round(self) -> None:
        self.round = now = self.round + 1
        self.window.Sync()  # a memory fence: the data must be visible before the counter is
        self.counters[self.index][0] = now
        for peer in self.peers:
            counter = self.counters[peer]
            for _ in range(_QUICK_LOOKS):
                if counter[0] >= now:
                    break
            else:
                self.messages.world.wait(self._late, self.timeout, arrival=True)
        self.window.Sync()

    def _late(self) -> list[int]:
        return [self.messages.ranks[r] for r in self.peers if self.counters[r][0] < self.round]

    def share(self, note: bytes) -> list[bytes]:
        turn, me, room = self.round % 2, self.index, _NOTE_BYTES - 8
        notes, lengths, found = self.notes[turn], self.note_lengths[turn], [note] * self.size
        lengths[me][0] = size = len(note)
        if fits := size <= room:
            notes[me][:size] = note
        self._next_round()
        for peer in self.peers:
            size = lengths[peer][0]
            found[peer], fits = notes[peer][:size].tobytes(), fits and size <= room
        if fits:
            return found
        recvs = [np.empty(length[0], np.uint8) for length in lengths]
        self.all_gather(np.frombuffer(note, np.uint8), recvs)
        return [x.tobytes() for x in recvs]

    def _post(self, sends: Buffers) -> dict[int, np.ndarray]:
        """Send at most a piece to each peer, and return the slots that they have filled."""
        for peer, slot in self.to_write.items():
            slot[: sends[peer].nbytes] = sends[peer].view(np.uint8)
        self._next_round()
        self.to_write, self.to_read = self.to_read, self.to_write
        return self.to_write

    def swap(self, sends: Buffers) -> list[np.ndarray]:
        recvs, own = list(sends), sends[self.index]
        for peer, slot in self._post(sends).items():
            recvs[peer] = slot[: own.nbytes].view(own.dtype)
        return recvs

    def exchange(self, sends: Buffers, recvs: Buffers) -> None:
        sends, recvs = list(map(_as_bytes, sends)), list(map(_as_bytes, recvs))
        longest = max(self.share(max(map(len, sends)).to_bytes(8)))
        for start in range(0, int.from_bytes(longest), self.piece_bytes):
            piece = slice(start, start + self.piece_bytes)
            for peer, slot in self._post([x[piece] for x in sends]).items():
                target = recvs[peer][piece]
                target[:] = slot[: target.size]
        recvs[self.index][:] = sends[self.index]

    def all_gather(self, own: np.ndarray, recvs: Buffers) -> None:
        placed, own = recvs[self.index] is own, own.view(np.uint8)
        recvs, step = list(map(_as_bytes, recvs)), _BOARD_BYTES
        for start in range(0, max(map(len, recvs)), step):
            self.gathers += 1
            boards = self.boards[self.gathers % 2]
            boards.append(boards.pop(0))  # each rank takes over its neighbour's
            piece = own[start : start + step]
            boards[self.index][: piece.size] = piece
            if not placed:  # piece by piece, while it is in cache
                recvs[self.index][start : start + step] = piece
            self._next_round()
            for peer in self.peers:
                piece = recvs[peer][start : start + step]
                piece[:] = boards[peer][: piece.size]


def _communicator(messages: MpiTransport) -> MPI.Intracomm:
    world = messages.world.comm
    return MPI.Intracomm(world.Create_group(world.group.Incl(list(messages.ranks)), messages.tag))


def _together(messages: MpiTransport, call: Callable[[], T]) -> T:
    """MPI's calls that make communicators and windows would wait for ever for a stopped rank."""
    return messages.world.with_deadline(call, messages.ranks, messages.timeout)


def find_hosts(messages: MpiTransport) -> list[list[int]]:
    """The positions on each host. All ranks call it."""

    def first_of_host() -> int:
        comm = _communicator(messages)
        host = comm.Split_type(MPI.COMM_TYPE_SHARED)
        first = host.group.Translate_ranks([0], comm.group)[0]
        host.Free()
        comm.Free()
        return first

    messages.share(b"")
    first = _together(messages, first_of_host)
    hosts: dict[bytes, list[int]] = {}
    for position, name in enumerate(messages.share(first.to_bytes(8))):
        hosts.setdefault(name, []).append(position)
    return list(hosts.values())


def open_window(messages: MpiTransport) -> SharedWindow | None:
    """A window among ranks of one host, if shared memory has room. All of them call it."""
    own_bytes = sum(_regions(messages.size))
    if not _all(messages, shared_files.free_bytes() >= own_bytes * messages.size):
        return None
    host = _together(messages, lambda: _communicator(messages))
    window = _together(messages, lambda: MPI.Win.Allocate_shared(own_bytes, comm=host))
    memory = window.Shared_query(messages.index)[0]
    fits = _all(messages, _reserve(memory.address, own_bytes))
    if not fits:
        _together(messages, window.Free)
        host.Free()
        return None
    window.Lock_all(MPI.MODE_NOCHECK)
    memory[:_HEADER_BYTES] = bytes(_HEADER_BYTES)
    window.Sync()
    messages.share(b"")
    return SharedWindow(messages, window)


def _all(messages: MpiTransport, condition: bool) -> bool:
    return all(note == b"\x01" for note in messages.share(bytes([condition])))


def _reserve(address: int, size: int) -> bool:
    """Claim the pages now. Linux grants a window of any size, and sends SIGBUS on first use."""
    if sys.platform != "linux":
        return True
    start = address - address % mmap.PAGESIZE
    madvise = ctypes.CDLL(None, use_errno=True).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    failed = madvise(start, address + size - start, _MADV_POPULATE_WRITE)
    return not failed or ctypes.get_errno() == errno.EINVAL  # kernels before 5.14 cannot tell


class HostsTransport(base.Layered):
    """Ranks on several hosts: within a host first, so that each byte crosses the network once.

    `hosts` lists each host's positions. `near` joins this host's, and is None for a lone rank.
    The ranks that come i-th on their hosts form a row, which `far` joins. If some host has no
    i-th rank there is no such row, and `far` is None. `messages` joins all, and carries the rest.
    """

    name = "shm+mpi"

    def __init__(
        self,
        messages: Channel,
        hosts: Sequence[Sequence[int]],
        near: Transport | None,
        far: Transport | None,
    ) -> None:
        super().__init__(messages, near, far)
        self.hosts, self.near, self.far = hosts, near, far
        self.piece_bytes = messages.piece_bytes
        self.host = next(host for host in hosts if self.index in host)
        self.row, self.rows = self.host.index(self.index), min(map(len, hosts))
        self.even = self.rows * len(hosts) == self.size

    def exchange(self, sends: Buffers, recvs: Buffers) -> None:
        self.messages.exchange(sends, recvs)

    def all_reduce(self, source: Buffer, out: Buffer, reduction: Reduction) -> None:
        self.reduce_by(Transport.all_reduce, source, out, reduction)

    def reduce_by(
        self, method: base.Method, source: Buffer, out: Buffer, reduction: Reduction
    ) -> None:
        nothing = [out[:0]] * (len(self.host) - self.rows)
        results = split(out, self.rows) + nothing
        subtotal, between = self._within_host(split(source, self.rows) + nothing, reduction)
        if self.far:
            method(self.far, subtotal, results[self.row], between)
        if self.near:
            self.near.all_gather(results[self.row], results)

    def _within_host(self, sends: Buffers, reduction: Reduction) -> tuple[Buffer, Reduction]:
        """This host's reduction of this rank's part, and what is left to do between the hosts."""
        own, weights = sends[self.row], reduction.weights
        subtotal = np.empty(len(own), working_dtype(own.dtype))  # halves are rounded only once
        here = weights and [weights[r] for r in self.host]
        first = Reduction(reduction.op, here)
        if here and not any(here):
            subtotal[:] = 0  # the other hosts will not read it, but a codec will
        elif self.near:
            self.near.reduce_scatter(sends, subtotal, first)
        else:
            first(subtotal, [own])
        present = weights and [float(any(weights[r] for r in host)) for host in self.hosts]
        return subtotal, Reduction(reduction.op, present, reduction.divisor)

    def reduce_scatter(self, sends: Buffers, out: Buffer, reduction: Reduction) -> None:
        if not (self.even and self.far):
            return self.messages.reduce_scatter(sends, out, reduction)
        steps = [self._within_host([sends[r] for r in host], reduction) for host in self.hosts]
        self.far.reduce_scatter([subtotal for subtotal, _ in steps], out, steps[0][1])

    def all_gather(self, own: Buffer, recvs: Buffers) -> None:
        if not (self.even and self.far and self.near):
            return self.messages.all_gather(own, recvs)
        self.far.all_gather(own, [recvs[host[self.row]] for host in self.hosts])
        for host in self.hosts:
            self.near.all_gather(recvs[host[self.row]], [recvs[r] for r in host])
