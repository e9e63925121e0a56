"""The parent of each rank of `pxmap run`: it says how the rank ended, and leaves nothing behind.

MPI's launchers overlook a rank that dies before MPI starts, do not say which rank a signal killed,
and leave ranks running when they are killed themselves. A thread in the rank could not make up
for that, since native code may hold the GIL. This file is run by its path, without site-packages.

Watchdogs and ranks report to `pxmap run` through a socket on its own host. From other hosts the
reports travel in standard error, between the script's own text, so each is marked, and short enough
to be written in one piece.
"""

import base64
import contextlib
import fcntl
import json
import os
import re
import select
import signal
import socket
import sys
import termios
import threading
import time
import types
import zlib
from collections.abc import Mapping
from typing import Any

if __name__ == "__main__":  # pxmap's __init__ would import numpy, once more for every rank
    sys.modules["pxmap"] = types.ModuleType("pxmap")
    sys.modules["pxmap"].__path__ = [os.path.dirname(os.path.dirname(__file__))]

from pxmap.launch.environment import thread_environment
from pxmap.transport import shared_files

JOB_VARIABLE = "PXMAP_JOB"
HEARTBEAT_SECONDS = 1.0
PASSED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
#: With those that pause a job and resume it.
JOB_SIGNALS = (*PASSED_SIGNALS, signal.SIGTSTP, signal.SIGCONT)
_MARK = b"\0pxmap:"
_REPORT = re.compile(re.escape(_MARK) + rb"([^\0\n]*)\n")
# In characters. JSON may need 12 bytes for one, and on macOS a pipe takes only 512 at once.
_PIECE = (select.PIPE_BUF - 64) // 12
_USUAL_CAUSES: dict[int, str] = {
    signal.SIGKILL: ", as happens when memory runs out",
    signal.SIGBUS: ", as happens when /dev/shm is full",
}


def readable(*fds: int, seconds: float) -> bool:
    """Wait until one has data or is closed. `select` would refuse descriptors from 1,024 up."""
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return bool(poll.poll(max(0, seconds) * 1000))


def ending(status: int) -> str:
    """How a process ended, from the status in its watchdog's report.

    >>> ending(3), ending(-11)
    ('exited with status 3', 'was killed by SIGSEGV')
    """
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    hint = _USUAL_CAUSES.get(-status, "")
    return f"was killed by {names.get(-status, f'signal {-status}')}{hint}"


class Reporter:
    def __init__(self, fd: int, rank: int) -> None:
        self.fd, self.rank, self.pid = fd, rank, os.getpid()

    def __call__(self, event: str, *details: object) -> bool:
        """Send a report, and return whether anyone is still listening."""
        if os.getpid() != self.pid:  # a forked child's fate is not the rank's
            return False
        try:
            os.write(self.fd, _MARK + json.dumps([self.rank, event, *details]).encode() + b"\n")
        except OSError:
            return False
        return True

    def text(self, text: str) -> None:
        for start in range(0, len(text), _PIECE):
            self("text", text[start : start + _PIECE])


class Reader:
    r"""Separates reports from the text around them.

    >>> reader = Reader()
    >>> reader.feed(b'50%\r\0pxmap:[1, "al'), reader.feed(b'ive"]\n51%')
    (([], b'50%\r'), ([[1, 'alive']], b'51%'))
    """

    def __init__(self) -> None:
        self.unread = b""

    def feed(self, data: bytes) -> tuple[list[list[Any]], bytes]:
        parts = _REPORT.split(self.unread + data)
        before, zero, after = parts[-1].rpartition(b"\0")
        self.unread = b""
        if zero and b"\n" not in after and _MARK.startswith((zero + after)[: len(_MARK)]):
            parts[-1], self.unread = before, zero + after
        reports = []
        for part in parts[1::2]:
            try:
                reports.append(json.loads(part))
            except ValueError:  # cut in two by another rank's output; what matters is repeated
                continue
        return reports, b"".join(parts[::2])


def pack(job: Mapping[str, object]) -> str:
    """The job as base64, which passes through mpiexec and a shell without quoting."""
    return base64.b64encode(zlib.compress(json.dumps(job).encode())).decode()


def main(arguments: list[str]) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, JOB_SIGNALS)  # a thread waits for them
    for number in *JOB_SIGNALS, signal.SIGCHLD:
        signal.signal(number, signal.SIG_DFL)
    rank, env = int(os.environ["PMI_RANK"]), dict(os.environ)
    if arguments:  # on the supervisor's host, where the job is in an inherited file
        # All watchdogs share the file's position, so each must say where it reads.
        spec = int(arguments[0])
        packed = os.pread(spec, os.fstat(spec).st_size, 0).decode()
        os.close(spec)
    else:
        packed = env.pop(JOB_VARIABLE)
    job = json.loads(zlib.decompress(base64.b64decode(packed)))
    if arguments:
        adopt_streams(job["streams"], rank)
        lifeline = reports = job["socket"]
        env = job["env"] | {name: env[name] for name in env if name.startswith("PMI_")}
        env |= {"MPI_LOCALRANKID": str(rank), "MPI_LOCALNRANKS": env["PMI_SIZE"]}
    else:
        lifeline, reports = fork_with_lifeline(job["usr1"]), os.dup(2)
        os.set_inheritable(reports, True)
        if rank:  # mpiexec gives these ranks an input that never ends
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        env |= thread_environment(int(env["MPI_LOCALNRANKS"]), env)
    with contextlib.suppress(PermissionError):  # it leads a session already
        os.setpgid(0, 0)
    program = [sys.executable, "-P", "-m", "pxmap.launch.rank", str(reports), *job["program"]]
    pid = os.posix_spawn(program[0], program, env, setsigmask=())
    watch(pid, lifeline, Reporter(reports, rank), job.get("linger", True))


def adopt_streams(fds: list[int], rank: int) -> None:
    """Replace mpiexec's pipes with the supervisor's streams. Only rank 0 gets its input."""
    with open(os.devnull) as nothing:
        for standard, fd in enumerate([fds[0] if rank == 0 else nothing.fileno(), *fds[1:]]):
            # mpiexec takes the closing of its pipes for the rank's exit, so a copy stays open.
            with contextlib.suppress(OSError):
                os.dup(standard)
            os.dup2(fd, standard)
    for fd in fds:
        os.close(fd)


def fork_with_lifeline(usr1: int) -> int:
    """Go on in a child, and return a pipe that closes when mpiexec kills the parent.

    Across hosts a job ends by mpiexec's SIGKILL, which would leave no time to clean up. It passes
    signals on by their numbers on its own host, and SIGUSR1 has another on macOS than on Linux.
    """
    lifeline, held = os.pipe()
    if (watchdog := os.fork()) == 0:
        os.close(held)
        return lifeline
    for number in PASSED_SIGNALS:
        signal.signal(number, lambda number, _: os.kill(watchdog, number))
    signal.signal(usr1, lambda *_: os.kill(watchdog, signal.SIGUSR1))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.waitpid(watchdog, 0)
    os._exit(1)


def watch(pid: int, lifeline: int, report: Reporter, linger: bool) -> None:
    """Report on the rank until `lifeline` closes, then kill it and remove its shared memory.

    The watchdog stays after its rank has ended. If it left, mpiexec would kill the other ranks
    before they could report. Without `linger`, it closes every watchdog's lifeline instead.
    """
    remote, group, launcher = report.fd != lifeline, os.getpid(), os.getppid()
    statuses: list[int] = []
    files = set() if remote else shared_files.of_launcher(launcher)
    ending, (signalled, alarm) = threading.Event(), os.pipe()
    # Leave the rank's process group, so that killing the group spares this process. mpiexec takes
    # much longer to end after one of its children was killed.
    with contextlib.suppress(OSError):
        if not remote and os.getsid(0) != group:
            os.setpgid(0, os.getsid(0))

    def listen() -> None:
        while True:
            number, sender = _next_signal()
            if remote and number in PASSED_SIGNALS:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            elif number == signal.SIGINT and sender in (launcher, None):  # sent on MPI_Abort
                os.write(alarm, b"!")
            else:  # a scheduler has signalled every process, so the rank needs no second signal
                report("signalled", number)

    def reap() -> None:
        while True:
            status = os.waitpid(pid, os.WUNTRACED | os.WCONTINUED)[1]
            if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                break
            if not ending.is_set():
                report("stopped", os.WIFSTOPPED(status))
        statuses.append(os.waitstatus_to_exitcode(status))
        while remote and _unread(1):  # the supervisor ends mpiexec on the last report
            time.sleep(0.01)
        if not ending.is_set():
            report("ended", *statuses)
        if not linger:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(lifeline)) as shared:
                shared.shutdown(socket.SHUT_RDWR)  # the socket is every lifeline

    reaper = threading.Thread(target=reap, daemon=True)
    report("started", group, pid)
    threading.Thread(target=listen, daemon=True).start()
    reaper.start()
    while not readable(lifeline, signalled, seconds=HEARTBEAT_SECONDS):
        if not statuses:  # a dying rank has no maps, so keep what earlier rounds found
            files |= shared_files.mapped_by(pid)
        # Writing also makes mpiexec notice if the supervisor is gone.
        if remote and not (report("alive") if reaper.is_alive() else report("ended", *statuses)):
            break
    ending.set()
    if not statuses:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)  # so that it maps nothing more
        files |= shared_files.mapped_by(pid)
    shared_files.unlink(files)
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)  # the rank and its children
    reaper.join(HEARTBEAT_SECONDS)


def _next_signal() -> tuple[int, int | None]:
    """Its number, and the process that sent it, where the system tells."""
    if sys.platform == "darwin":
        return signal.sigwait(JOB_SIGNALS), None
    info = signal.sigwaitinfo(JOB_SIGNALS)
    return info.si_signo, info.si_pid


def _unread(pipe: int) -> bool:
    with contextlib.suppress(OSError):
        return any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
    return False


if __name__ == "__main__":
    main(sys.argv[1:])
