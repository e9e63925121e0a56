"""The write that goes on in the background. There is at most one, and its error is never lost."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable

from pxmap.collectives.calls import Handle
from pxmap.mesh import background, job
from pxmap.runtime import runtime

# A rank that has a thread of such a name at work is not taken for deadlocked.
_THREAD_NAME = "pxmap-communication-save"


class _Write(threading.Thread):
    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(name=_THREAD_NAME, daemon=False)  # Python waits for it before it exits
        self.work: Callable[[], None] | None = work
        self.error: BaseException | None = None
        self.depth, self.pid = len(runtime.scopes), os.getpid()
        #: Unlike `join`, a wait for it may be interrupted and begun again.
        self.ended = threading.Event()

    def run(self) -> None:
        try:
            assert self.work is not None
            self.work()
        except BaseException as error:
            error.add_note("This is the error of a px.save(..., wait=False).")
            self.error = error
        finally:
            self.work = None  # it holds the copy
            self.ended.set()

    def wait(self) -> None:
        self.ended.wait()
        if (pending := runtime.state(_Pending)).write is self:
            pending.write = runtime.on_leaving_mesh = None
        if self.error:
            raise self.error

    def leaving_mesh(self) -> None:
        if len(runtime.scopes) < self.depth:
            finish()


class _Pending:
    #: The write whose end nobody has waited for yet.
    write: _Write | None = None


def is_possible() -> bool:
    exiting = not threading.main_thread().is_alive()
    return not exiting and (job.size() == 1 or background.available())


def start(work: Callable[[], None]) -> Handle:
    write = _Write(work)
    write.start()
    runtime.state(_Pending).write, runtime.on_leaving_mesh = write, write.leaving_mesh
    return Handle(write.ended.is_set, write.wait)


def finish() -> None:
    """Wait for the write, and raise its error unless that has been raised already."""
    write = runtime.state(_Pending).write
    if write and write.pid == os.getpid():  # a forked child does not have the thread
        write.wait()


@atexit.register
def _finish_at_exit() -> None:
    try:
        finish()
    except Exception:
        try:
            traceback.print_exc()
            sys.stdout.flush()
        finally:
            os._exit(1)  # an error in an exit handler would leave the status at 0
