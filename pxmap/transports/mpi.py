"""Plain MPI, on non-blocking messages: unlike MPI's collectives, they can time out."""

import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from mpi4py import MPI

from pxmap.transports.base import Buffers, Transport
from pxmap.transports.world import FIRST_FREE_TAG, World

_TAGS = 32767 - FIRST_FREE_TAG  # all that the standard promises
_MESSAGE_BYTES = 2**30  # some MPIs count in 32 bits


def _messages(buffer: np.ndarray) -> Iterator[np.ndarray]:
    raw = buffer.view(np.uint8)
    return (raw[start : start + _MESSAGE_BYTES] for start in range(0, raw.size, _MESSAGE_BYTES))


class MpiTransport(Transport):
    """Connects some of the world's `ranks`. Transports of different `purpose` never mix."""

    name = "mpi"
    piece_bytes = 2**21
    in_place_bytes = float("inf")

    def __init__(self, world: World, ranks: Sequence[int], purpose: str, timeout: float) -> None:
        self.world, self.ranks, self.timeout = world, ranks, timeout
        self.index, self.size = ranks.index(world.rank), len(ranks)
        self.peers = [r for r in range(self.size) if r != self.index]
        # A tag keeps it apart. A communicator would too, but making one can hang.
        self.tag = FIRST_FREE_TAG + zlib.crc32(repr((ranks, purpose)).encode()) % _TAGS
        self.pending: list[tuple[int, MPI.Request]] = []
        world.before_exit.append(self.flush)

    def post(self, peer: int, note: bytes | None, buffers: Buffers = ()) -> None:
        """Start sending a note, then buffers. They must not change until they have left."""
        rank = self.ranks[peer]
        parts = [part for buffer in buffers for part in _messages(buffer)]
        for part in parts if note is None else [note, *parts]:
            self.pending.append((rank, self.world.comm.Isend(part, rank, self.tag)))

    def has_note(self, peer: int) -> bool:
        self.unfinished()
        return self.world.comm.Iprobe(self.ranks[peer], self.tag)

    def take_note(self, peer: int) -> bytes:
        """Wait for the next note that `peer` posted."""
        comm, rank, status = self.world.comm, self.ranks[peer], MPI.Status()
        self.world.wait(lambda: () if comm.Iprobe(rank, self.tag, status) else [rank], self.timeout)
        note = np.empty(status.count, np.uint8)
        self.take(peer, [note], even_empty=True)
        return note.tobytes()

    def take(self, peer: int, buffers: Buffers, even_empty: bool = False) -> None:
        """Wait for the next buffers that `peer` posted."""
        rank = self.ranks[peer]
        parts = buffers if even_empty else [p for buffer in buffers for p in _messages(buffer)]
        requests = [self.world.comm.Irecv(part, rank, self.tag) for part in parts]
        self.world.wait(lambda: () if MPI.Request.Testall(requests) else [rank], self.timeout)

    def unfinished(self) -> list[int]:
        """The ranks with which a transfer is under way. Asking moves the transfers along."""
        self.pending = [(rank, request) for rank, request in self.pending if not request.Test()]
        return sorted({rank for rank, _ in self.pending})

    def flush(self) -> None:
        self.world.wait(self.unfinished, self.timeout)

    def share(self, note: bytes) -> list[bytes]:
        for peer in self.peers:
            self.post(peer, note)
        notes = [note if r == self.index else self.take_note(r) for r in range(self.size)]
        self.flush()
        return notes

    def exchange(self, sends: Buffers, recvs: Buffers) -> None:
        for peer in self.peers:
            rank = self.ranks[peer]
            for part in _messages(recvs[peer]):
                self.pending.append((rank, self.world.comm.Irecv(part, rank, self.tag)))
        for peer in self.peers:
            self.post(peer, None, [sends[peer]])
        if recvs[self.index] is not sends[self.index]:
            recvs[self.index][:] = sends[self.index]
        self.flush()
