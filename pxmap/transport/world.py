"""This process's place in an MPI job. Importing it starts MPI, unless that has been done."""

import os

from mpi4py import MPI

from pxmap.transport import shared_files
from pxmap.transport.base_world import BaseWorld

_NOTICE, FIRST_FREE_TAG = range(2)


class World(BaseWorld):
    def __init__(self, crowded: bool) -> None:
        self.comm = MPI.COMM_WORLD.Dup()  # the user's own messages can never match ours
        self.comm.Barrier()  # every rank has now opened MPI's shared files
        shared_files.unlink(shared_files.mapped_by(os.getpid()))
        self._sending: list[MPI.Request] = []
        # If the user finalizes MPI, this is deleted first, and the watcher must stop by then.
        self._key = MPI.Comm.Create_keyval(delete_fn=lambda *_: self._stop())
        MPI.COMM_SELF.Set_attr(self._key, True)
        threaded = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        super().__init__(self.comm.rank, self.comm.size, threaded=threaded, crowded=crowded)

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
