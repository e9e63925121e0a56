"""The process behind `pxmap run`: it starts the ranks, and ends them all when one fails.

Ranks inherit its standard streams, so they see the real terminal and no output is lost in
mpiexec when a job dies. They also inherit one end of a socket, on which they report (see
`rank.py`) and whose closing tells them that the supervisor is gone.
"""

import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack

from pxmap.launch.blas import NONE_FOUND
from pxmap.launch.environment import rank_environment
from pxmap.launch.mpiexec import local_command

# After one rank fails, the others may be about to print why.
FAILURE_GRACE_SECONDS = 2.0
# After Ctrl-C or SIGTERM, a script may want to save its work.
SIGNAL_GRACE_SECONDS = 10.0
SHOW_CURSOR = "\x1b[?25h"


def run_ranks(
    mpiexec: str, ranks: int, argv: Sequence[str], *, is_module: bool, restarts: int = 0
) -> int:
    """Run the script or module `argv[0]` on `ranks` local ranks, and return the exit status."""
    for restart in range(restarts + 1):
        if restart:
            print(f"pxmap: restart {restart} of {restarts}.", file=sys.stderr, flush=True)
        status, interrupted = _run_once(mpiexec, ranks, argv, is_module, restart)
        if status == 0 or interrupted:
            break
    return status


def _run_once(
    mpiexec: str, ranks: int, argv: Sequence[str], is_module: bool, restart: int
) -> tuple[int, bool]:
    with ExitStack() as stack:
        spec, log = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
        ours, theirs = map(stack.enter_context, socket.socketpair())
        token, writer = os.pipe()  # holds one byte: the rank that reads it prints its traceback
        os.write(writer, b"!")
        os.close(writer)
        streams = [os.dup(fd) for fd in (0, 1, 2)]  # mpiexec puts its own pipes on 0, 1 and 2
        for fd in (token, *streams):
            stack.callback(os.close, fd)

        # The arguments travel in a file, where mpiexec cannot read a meaning into them.
        job = {
            "argv": argv,
            "is_module": is_module,
            "streams": streams,
            "socket": theirs.fileno(),
            "token": token,
        }
        spec.write(json.dumps(job).encode())
        spec.flush()

        program = [sys.executable, "-P", "-m", "pxmap.launch.rank", str(spec.fileno())]
        process = subprocess.Popen(
            local_command(mpiexec, ranks, program),
            env=rank_environment(ranks, os.environ) | {"PXMAP_RESTART": str(restart)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[*streams, token, spec.fileno(), theirs.fileno()],
            start_new_session=True,  # so that Ctrl-C reaches it once, from here
        )
        supervisor = _Supervisor(process, ours)
        status = supervisor.wait()
        if status is None:  # no rank explained itself, so mpiexec's account is the only one
            log.seek(0)
            sys.stderr.write(log.read().decode(errors="replace"))
            status = process.returncode if process.returncode >= 0 else 128 - process.returncode
    if status and sys.stderr.isatty():
        sys.stderr.write(SHOW_CURSOR)  # a killed progress bar leaves it hidden
    return status, supervisor.interrupted


class _Supervisor:
    """Watches one job, and remembers the first thing that went wrong."""

    def __init__(self, process: subprocess.Popen[bytes], reports: socket.socket) -> None:
        self.process = process
        self.reports = reports
        self.status: int | None = None
        self.deadline = math.inf
        self.outside: dict[int, int] = {}  # the process of each rank that has not loaded MPI
        self.joined: set[int] = set()
        self.said_slow_blas = False
        self.interrupted = False

    def wait(self) -> int | None:
        """Return the first failure's exit status, or None if no failure was seen."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self.on_signal)
        unread = b""
        while time.monotonic() < self.deadline:
            running = self.process.poll() is None
            if select.select([self.reports], [], [], 0.02 if running else 0)[0]:
                *lines, unread = (unread + self.reports.recv(4096)).split(b"\n")
                for line in lines:
                    self.on_report(*json.loads(line))
            elif running:
                self.check_absent()
            else:
                break
        self.end()
        return self.status

    def on_report(self, rank: int, event: str, value: int) -> None:
        match event:
            case "started":
                self.outside[rank] = value
            case "joined":
                del self.outside[rank]
                self.joined.add(rank)
            case "failed":
                self.fail(value, f"rank {rank} exited with status {value}")
            case "slow_blas" if not self.said_slow_blas:
                self.said_slow_blas = True
                print(f"pxmap: {NONE_FOUND}.", file=sys.stderr, flush=True)

    def check_absent(self) -> None:
        """Fail if a rank waits in MPI_Init for one that has gone."""
        for rank, pid in self.outside.items():
            if self.joined and not _exists(pid):
                waiting = min(self.joined)
                self.fail(1, f"rank {rank} ended before joining rank {waiting}, which waits for it")

    def on_signal(self, number: int, frame: object) -> None:
        self.interrupted = True
        if self.status is not None:  # a second Ctrl-C does not wait
            self.deadline = 0
            return
        self.status = 128 + number
        self.deadline = time.monotonic() + SIGNAL_GRACE_SECONDS
        self.process.send_signal(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

    def fail(self, status: int, reason: str) -> None:
        if self.status is None:
            self.status = status
            self.deadline = time.monotonic() + FAILURE_GRACE_SECONDS
            print(f"pxmap: {reason}. Ending the job.", file=sys.stderr, flush=True)

    def end(self) -> None:
        self.reports.close()  # each rank then kills itself
        try:
            self.process.wait(timeout=1)
        except subprocess.TimeoutExpired:
            self.process.kill()  # its proxy then kills any rank too busy to notice
            self.process.wait()


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
