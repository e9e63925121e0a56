"""Ranks of one host, through an MPI-3 shared window.

Work goes in rounds. A rank writes into its own segment, raises its round counter, waits for the
others' counters, and reads their segments. Segments have two halves, used in turn: to write a
half again a rank must have passed the round between, which its readers entered only when done.
"""

import ctypes
import errno
import mmap
import os
import sys

import numpy as np
from mpi4py import MPI

from pxmap.transports.base import Buffers, Transport
from pxmap.transports.mpi import MpiTransport

_HEADER_BYTES = 128  # the counter has cache lines to itself
_NOTE_BYTES = 4096
_HALF_BYTES = 2**20  # small enough to stay in cache between the write and the read
_QUICK_LOOKS = 200
_MADV_POPULATE_WRITE = 23


class WindowTransport(Transport):
    name = "shm"
    in_place_bytes = 128 * 1024

    def __init__(self, messages: MpiTransport, window: MPI.Win, piece_bytes: int) -> None:
        self.messages, self.window, self.piece_bytes = messages, window, piece_bytes
        self.index, self.size, self.timeout = messages.index, messages.size, messages.timeout
        self.peers = messages.peers
        self.round = 0
        segments = [np.asarray(window.Shared_query(r)[0]) for r in range(self.size)]
        self.counters = [segment[:8].data.cast("q") for segment in segments]
        half = piece_bytes * self.size
        # halves[round % 2][writer], and slots[round % 2][writer][reader] within them
        self.halves = [[s[_HEADER_BYTES + h * half :][:half] for s in segments] for h in (0, 1)]
        self.slots = [[np.split(x, self.size) for x in halves] for halves in self.halves]
        self.notes = [[x[:_NOTE_BYTES].data for x in halves] for halves in self.halves]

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
        notes, room = self.notes[self.round % 2], _NOTE_BYTES - 8
        notes[self.index][: 8 + min(len(note), room)] = len(note).to_bytes(8) + note[:room]
        self._next_round()
        sizes = [int.from_bytes(x[:8]) for x in notes]
        if max(sizes) <= room:
            return [bytes(x[8 : 8 + size]) for x, size in zip(notes, sizes, strict=True)]
        recvs = [np.empty(size, np.uint8) for size in sizes]
        self.all_gather(np.frombuffer(note, np.uint8), recvs)
        return [x.tobytes() for x in recvs]

    def _post(self, sends: Buffers) -> list[list[np.ndarray]]:
        slots = self.slots[self.round % 2]
        for peer in self.peers:
            slots[self.index][peer][: sends[peer].nbytes] = sends[peer].view(np.uint8)
        self._next_round()
        return slots

    def swap(self, sends: Buffers) -> list[np.ndarray]:
        slots, own = self._post(sends), sends[self.index]
        return [
            own if r == self.index else slots[r][self.index][: own.nbytes].view(own.dtype)
            for r in range(self.size)
        ]

    def exchange(self, sends: Buffers, recvs: Buffers) -> None:
        sends, recvs = ([x.view(np.uint8) for x in xs] for xs in (sends, recvs))
        longest = max(self.share(max(x.size for x in sends).to_bytes(8)))
        for start in range(0, int.from_bytes(longest), self.piece_bytes):
            piece = slice(start, start + self.piece_bytes)
            slots = self._post([x[piece] for x in sends])
            for peer in self.peers:
                target = recvs[peer][piece]
                target[:] = slots[peer][self.index][: target.size]
        recvs[self.index][:] = sends[self.index]

    def all_gather(self, own: np.ndarray, recvs: Buffers) -> None:
        placed, own = recvs[self.index] is own, own.view(np.uint8)
        recvs, step = [x.view(np.uint8) for x in recvs], self.piece_bytes * self.size
        for start in range(0, max(x.size for x in recvs), step):
            halves = self.halves[self.round % 2]
            piece = own[start : start + step]
            halves[self.index][: piece.size] = piece
            if not placed:  # piece by piece, while it is in cache
                recvs[self.index][start : start + step] = piece
            self._next_round()
            for peer in self.peers:
                piece = recvs[peer][start : start + step]
                piece[:] = halves[peer][: piece.size]


def _communicator(messages: MpiTransport) -> MPI.Intracomm:
    """Call it right after a call that has a deadline: MPI's own have none."""
    world = messages.world.comm
    return MPI.Intracomm(world.Create_group(world.group.Incl(list(messages.ranks)), messages.tag))


def find_hosts(messages: MpiTransport) -> list[list[int]]:
    """The positions on each host. All ranks call it."""
    messages.share(b"")
    comm = _communicator(messages)
    host = comm.Split_type(MPI.COMM_TYPE_SHARED)
    first = host.group.Translate_ranks([0], comm.group)[0]
    host.Free()
    comm.Free()
    hosts: dict[bytes, list[int]] = {}
    for position, name in enumerate(messages.share(first.to_bytes(8))):
        hosts.setdefault(name, []).append(position)
    return list(hosts.values())


def open_window(messages: MpiTransport) -> WindowTransport | None:
    """A window among ranks of one host, if shared memory has room. All of them call it."""
    piece_bytes = max(_HALF_BYTES // messages.size // _NOTE_BYTES, 1) * _NOTE_BYTES
    own_bytes = _HEADER_BYTES + 2 * piece_bytes * messages.size
    if not _all(messages, _free_bytes() >= own_bytes * messages.size):
        return None
    host = _communicator(messages)
    window = MPI.Win.Allocate_shared(own_bytes, comm=host)
    memory = window.Shared_query(messages.index)[0]
    fits = _all(messages, _reserve(memory.address, own_bytes))
    if not fits:
        window.Free()
        host.Free()
        return None
    window.Lock_all(MPI.MODE_NOCHECK)
    memory[:_HEADER_BYTES] = bytes(_HEADER_BYTES)
    window.Sync()
    messages.share(b"")
    return WindowTransport(messages, window, piece_bytes)


def _all(messages: MpiTransport, condition: bool) -> bool:
    return all(note == b"\x01" for note in messages.share(bytes([condition])))


def _free_bytes() -> float:
    if not os.path.isdir("/dev/shm"):
        return float("inf")
    status = os.statvfs("/dev/shm")
    return status.f_bavail * status.f_frsize if status.f_blocks else float("inf")


def _reserve(address: int, size: int) -> bool:
    """Claim the pages now. Linux grants a window of any size, and sends SIGBUS on first use."""
    if sys.platform != "linux":
        return True
    start = address - address % mmap.PAGESIZE
    madvise = ctypes.CDLL(None, use_errno=True).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    failed = madvise(start, address + size - start, _MADV_POPULATE_WRITE)
    return not failed or ctypes.get_errno() == errno.EINVAL  # kernels before 5.14 cannot tell
