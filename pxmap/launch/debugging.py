"""`breakpoint()` on any rank: the ranks take turns at the terminal.

This wraps each stop of `pdb`, and so serves `pdb.set_trace` and debuggers built on it as well.
"""

import contextlib
import fcntl
import functools
import math
import os
import sys
import threading
import time
import types
from collections.abc import Iterator
from typing import Any

from pxmap.backends.imports import when_imported
from pxmap.errors import UsageError
from pxmap.mesh import job
from pxmap.runtime import runtime
from pxmap.transport.base_world import BaseWorld

#: On the launcher's own host, two descriptors: its input, and a file whose lock is the turn.
TERMINAL_VARIABLE = "PXMAP_RANK_TERMINAL"
# A rank keeps its turn through a quick step. A slow one may wait for a rank that needs a turn.
_KEPT_SECONDS = 0.5


class Terminal:
    """The launcher's own input, which only rank 0 has otherwise."""

    def __init__(self, source: int, lock: int) -> None:
        self.source, self.lock = source, lock
        self.release: threading.Timer | None = None
        for fd in source, lock:
            os.set_inheritable(fd, False)
        runtime.job_is_debugged = lambda: os.fstat(lock).st_size > 0

    @contextlib.contextmanager
    def turn(self, prompt: str) -> Iterator[str]:
        os.ftruncate(self.lock, 1)
        if self.release:
            self.release.cancel()
            self.release.join()
        fcntl.lockf(self.lock, fcntl.LOCK_EX)
        own = os.dup(0)
        os.dup2(self.source, 0)
        try:
            yield prompt
        finally:
            os.dup2(own, 0)
            os.close(own)
            self.release = threading.Timer(_KEPT_SECONDS, fcntl.lockf, [self.lock, fcntl.LOCK_UN])
            self.release.daemon = True
            self.release.start()


@contextlib.contextmanager
def _through_rank_0(prompt: str) -> Iterator[str]:
    """Across hosts, mpiexec passes its input to rank 0 alone, which then prompts for the others."""
    if not job.world.cache_info().currsize:
        if rank := job.launch().rank:
            raise UsageError(
                f"across hosts, rank {rank} gets the terminal through rank 0, and so only once the "
                "ranks have met. Put the breakpoint after the first px.Mesh, or use one host."
            )
        yield prompt
        return
    readline = functools.partial(job.world().read_line, prompt)
    own, sys.stdin = sys.stdin, types.SimpleNamespace(readline=readline)
    try:
        yield ""
    finally:
        sys.stdin = own


def share_terminal(rank: int) -> None:
    fds = os.environ.pop(TERMINAL_VARIABLE, "").split()
    turn = Terminal(*map(int, fds)).turn if fds else _through_rank_0

    def wrap(pdb: types.ModuleType) -> None:
        plain = pdb.Pdb.interaction

        @functools.wraps(plain)
        def interaction(debugger: Any, *args: Any) -> None:
            if runtime.forked or runtime.debugged_at == math.inf:  # or pdb's command `debug`
                return plain(debugger, *args)
            BaseWorld.tell("debugging")
            runtime.debugged_at, prompt = math.inf, debugger.prompt
            try:
                with turn(f"[rank {rank}] {prompt}") as debugger.prompt:
                    plain(debugger, *args)
            finally:
                runtime.debugged_at, debugger.prompt = time.monotonic(), prompt

        pdb.Pdb.interaction = interaction

    when_imported("pdb", wrap)
