"""Plain MPI, on non-blocking messages: unlike MPI's collectives, they can time out."""

import time
import zlib
from collections.abc import Sequence

import numpy as np
from mpi4py import MPI

from pxmap.transport.base import Buffers, Channel, messages_of, pace
from pxmap.transport.world import FIRST_FREE_TAG, World

# MPI does not say whether a test moved any data, but one that did took longer than this.
_IDLE_SECONDS = 8e-6
_TESTS_PER_LOOK = 64
_RELAXED_SECONDS, _RELAXED_LOOKS = 0.0007, 1000


class MpiTransport(Channel):
    """Connects some of the world's `ranks`. Transports of different `purpose` never mix."""

    name = "mpi"
    piece_bytes, note_bytes = 2**21, 2048

    def __init__(self, world: World, ranks: Sequence[int], purpose: str, timeout: float) -> None:
        super().__init__(ranks, world.rank, timeout)
        self.world = world
        # Each transport gets its own MPI tag, so that its messages cannot match another's. A
        # separate communicator would also do, but creating one blocks if a rank has died.
        tags = min(MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767, 2**22) - FIRST_FREE_TAG
        self.tag = FIRST_FREE_TAG + zlib.crc32(repr((ranks, purpose)).encode()) % tags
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
        # Every look interrupts the thread that computes, while the kernel's buffers feed the link.
        for _ in range(_RELAXED_LOOKS):
            if not pace.relaxed() or not self._advance():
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
