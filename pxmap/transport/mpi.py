"""The job that MPI starts, and messages over it. Importing this starts MPI, if nothing else has.

Only non-blocking messages are used: unlike MPI's collectives, they can time out.
"""

import os
import time
import zlib
from collections.abc import Sequence

import numpy as np
from mpi4py import MPI

from pxmap.runtime import runtime
from pxmap.transport import shared_files
from pxmap.transport.base import Buffers, Channel, messages_of
from pxmap.transport.base_world import BaseWorld

# MPI does not say whether a test moved any data, but one that did took longer than this.
_IDLE_SECONDS = 8e-6
_TESTS_PER_LOOK = 64
_RELAXED_SECONDS, _RELAXED_LOOKS = 0.0007, 1000
_NOTICE, _FIRST_FREE_TAG = range(2)  # tags


class World(BaseWorld):
    def __init__(self) -> None:
        self.comm = MPI.COMM_WORLD.Dup()  # the user's own messages can never match ours
        self.comm.Barrier()  # every rank has now opened MPI's shared files
        shared_files.unlink(shared_files.mapped_by(os.getpid()))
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
