"""This process's place in an MPI job, and how the job ends. Importing it starts MPI."""

import atexit
import contextlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from types import TracebackType

from mpi4py import MPI

from pxmap.transports import waiting

# Notices that a rank sends to all others. Tags from FIRST_FREE_TAG on are for data.
_EXITED, _FAILED, FIRST_FREE_TAG = range(3)
_EMPTY = b""


class World:
    def __init__(self, crowded: bool) -> None:
        self.comm = MPI.COMM_WORLD.Dup()  # the user's own messages can never match ours
        self.rank, self.size = self.comm.rank, self.comm.size
        self.threaded = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        # With more ranks than cores, a spinning rank takes time from the one that it waits for.
        self.spin_seconds = 0.0005 if crowded else 0.02
        self.notices: dict[int, int] = {}
        self.before_exit: list[Callable[[], None]] = []
        self._pid = os.getpid()
        sys.excepthook = self._fail
        atexit.register(self._exit)

    def wait(self, late: Callable[[], Sequence[int]], timeout: float) -> None:
        waiting.wait(late, timeout, self._read_notices, self.spin_seconds)

    def _read_notices(self) -> dict[int, int]:
        status = MPI.Status()
        for tag in _EXITED, _FAILED:
            while message := self.comm.Improbe(MPI.ANY_SOURCE, tag, status):
                message.Recv(bytearray())
                self.notices[status.source] = tag
        return self.notices

    def _notify(self, tag: int) -> list[MPI.Request]:
        return [self.comm.Isend(_EMPTY, r, tag) for r in range(self.size) if r != self.rank]

    def _exit(self) -> None:
        """Tell the others, so that one who waits for this rank fails instead of hanging."""
        if os.getpid() != self._pid or MPI.Is_finalized():
            return
        try:
            for finish in self.before_exit:
                finish()
        except Exception as error:
            self._fail(type(error), error, None)
        requests = self._notify(_EXITED)
        # MPI_Finalize would wait for the others too, but spinning.
        while len(self._read_notices()) < self.size - 1 or not MPI.Request.Testall(requests):
            time.sleep(0.002)

    def _fail(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        """End the whole job, with one traceback even when several ranks raise together."""
        report = "".join(traceback.format_exception(kind, error, trace))
        if os.getpid() != self._pid or MPI.Is_finalized():
            sys.stderr.write(report)
            return
        try:
            earlier = _FAILED in self._read_notices().values()
            self._notify(_FAILED)
            time.sleep(0.2)
            failed = [r for r, tag in self._read_notices().items() if tag == _FAILED]
            if earlier or any(r < self.rank for r in failed):
                time.sleep(2 + self.rank / self.size)  # the other rank reports, and ends this one
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            sys.stderr.write(f"pxmap: rank {self.rank} of {self.size} failed.\n{report}")
            sys.stderr.flush()
            time.sleep(0.1)  # the launcher drops output that it has not yet read
        finally:
            self.comm.Abort(130 if issubclass(kind, KeyboardInterrupt) else 1)
