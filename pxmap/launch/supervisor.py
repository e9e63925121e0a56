"""The process behind `pxmap run`: it follows the ranks, and gives one report of a failure."""

import contextlib
import dataclasses
import math
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from pxmap.launch.blas import NONE_FOUND
from pxmap.launch.guard import PASSED_SIGNALS
from pxmap.launch.reports import Reader, ending, readable
from pxmap.launch.starting import Job, fill_standard_streams
from pxmap.mesh.joining import SLOW_START, start_timeout
from pxmap.transports.waiting import name_ranks

# After one rank fails, the others may tidy up, and say where they were waiting for it.
FAILURE_GRACE_SECONDS = 2.0
# After Ctrl-C or SIGTERM, a script may want to save its work.
SIGNAL_GRACE_SECONDS = 10.0
SILENCE_SECONDS = 4.0
LAUNCH_SECONDS = 60.0
SHOW_CURSOR = "\x1b[?25h"
# After the cause of a failure, mpiexec names each of its own functions that returned.
_MPIEXEC_STACK = re.compile(rb"^\[mpiexec@\S+\] \w+ \(\S+\.c:\d+\): .*error.*\n", re.MULTILINE)


def supervise(start: Callable[[int], AbstractContextManager[Job]], restarts: int = 0) -> int:
    """Run the job that `start(restart)` gives until it succeeds, and return the exit status."""
    join_seconds = start_timeout()
    fill_standard_streams()
    sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)
    with _catching_signals() as signals:
        for restart in range(restarts + 1):
            if restart:
                _say(f"restart {restart} of {restarts}.")
            with start(restart) as job:
                watch = Watch(job, signals, join_seconds)
                watch.run()
            if watch.status and sys.stderr.isatty():
                sys.stderr.write(SHOW_CURSOR)  # a killed progress bar leaves it hidden
            sys.stderr.write(watch.report())
            sys.stderr.flush()
            if not watch.status or watch.interrupted or signals:
                break
    return watch.status


@contextlib.contextmanager
def _catching_signals() -> Iterator[list[int]]:
    signals: list[int] = []
    heeded = [n for n in PASSED_SIGNALS if signal.getsignal(n) != signal.SIG_IGN]  # nohup ignores
    earlier = {n: signal.signal(n, lambda number, _: signals.append(number)) for n in heeded}
    try:
        yield signals
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _say(text: str) -> None:
    print(f"pxmap: {text}", file=sys.stderr, flush=True)


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


@dataclasses.dataclass
class Rank:
    guard: int | None = None  # the process that leads its group
    heard: float = math.inf
    joined: float | None = None  # when it loaded MPI
    finished: bool = False  # whether its script returned
    ended: float | None = None
    text: str = ""
    awaits: tuple[list[int], str] = ([], "")


class Watch:
    """Follows one job, and keeps the first thing that went wrong."""

    def __init__(self, job: Job, signals: list[int], join_seconds: float) -> None:
        self.job, self.signals, self.join_seconds = job, signals, join_seconds
        self.ranks = [Rank() for _ in job.hosts]
        self.began, self.deadline = time.monotonic(), math.inf
        self.status, self.interrupted = 0, False
        self.reason, self.failed_at = "", math.inf
        self.culprit: int | None = None
        self.waiters: dict[int, str] = {}
        self.silent: set[str] = set()
        self.said_slow_blas = False

    def run(self) -> None:
        reader = Reader()
        while time.monotonic() < self.deadline and not all(rank.ended for rank in self.ranks):
            while self.signals:
                self.on_signal(self.signals.pop(0))
            running = self.job.launcher.poll() is None
            data = b""
            if readable(self.job.reports, seconds=0.05):
                data = os.read(self.job.reports, 2**16)
                time.sleep(0 if data else 0.01)
            reports, text = reader.feed(data)
            if text:
                sys.stderr.buffer.write(_MPIEXEC_STACK.sub(b"", text))
                sys.stderr.flush()
            for index, *report in reports:
                self.on_report(index, report)
            if not data and not running:
                return self.fail(1, self.explain_launcher())
            self.check(idle=not data)

    def report(self) -> str:
        if not self.waiters:
            return self.reason
        first = min(self.waiters)
        where = self.waiters[first]
        return f"{self.reason}pxmap: rank {first} was waiting for rank {self.culprit} {where}.\n"

    def on_report(self, index: int, report: list[Any]) -> None:
        rank, now = self.ranks[index], time.monotonic()
        rank.heard = now
        match report:
            case ["started", pid]:
                rank.guard = pid
            case ["joined"]:
                rank.joined = now
            case ["finished"]:
                rank.finished = True
            case ["waiting", late, where]:
                rank.awaits = late, where
                self.note_waiters()
            case ["text", text]:
                rank.text += text
            case ["failed", status, at_fault]:
                self.fail(status, rank.text, index if at_fault else None)
            case ["ended", status] if not rank.ended:
                rank.ended = now
                if status:
                    self.on_death(index, status)
            case ["slow_blas"] if not self.said_slow_blas:
                self.said_slow_blas = True
                _say(f"{NONE_FOUND}.")

    def on_death(self, index: int, status: int) -> None:
        # A killed rank's neighbours may have noticed a broken connection first.
        just_failed = time.monotonic() < self.failed_at + 0.5 and not self.interrupted
        if status == -signal.SIGKILL and just_failed:
            self.status = 0
        reason = f"{self.who(index)} {ending(status)}.\n"
        self.fail(status if status > 0 else 128 - status, reason, index)

    def who(self, index: int) -> str:
        host = self.job.hosts[index]
        return f"pxmap: rank {index} on {host}" if host else f"pxmap: rank {index}"

    def on_signal(self, number: int) -> None:
        if number not in (signal.SIGUSR1, signal.SIGUSR2):  # a scheduler's warning ends nothing
            # A second Ctrl-C does not wait, and nor does one that some ranks would miss.
            wait = not self.status and all(rank.guard for rank in self.ranks)
            self.deadline = time.monotonic() + SIGNAL_GRACE_SECONDS * wait
            self.status, self.interrupted = self.status or 128 + number, True
            number = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
        for host, rank in zip(self.job.hosts, self.ranks, strict=True):
            if rank.guard and not rank.ended and not host:
                with contextlib.suppress(OSError):
                    os.killpg(rank.guard, number)
        if self.job.hosts[0] and number != signal.SIGUSR2:  # mpiexec does not pass that one on
            self.job.launcher.send_signal(number)

    def check(self, idle: bool) -> None:
        """Notice what no rank can: that one will never come."""
        if self.status:
            # Ranks that wait for a dead one never learn of it, and have said all that they will.
            living = {index for index, rank in enumerate(self.ranks) if not rank.ended}
            if living <= self.waiters.keys():
                self.deadline = 0
            return
        now, ranks = time.monotonic(), dict(enumerate(self.ranks))
        first_join = min((rank.joined for rank in self.ranks if rank.joined), default=math.inf)
        for index, rank in ranks.items():
            if idle and rank.guard and not self.job.hosts[index] and not _exists(rank.guard):
                with contextlib.suppress(OSError):
                    os.killpg(rank.guard, signal.SIGKILL)
                return self.fail(1, self.explain_launcher())
            if rank.ended and not rank.joined and first_join < now and idle:
                return self.fail(1, f"{self.who(index)} ended before joining the job.\n")
            if rank.ended and rank.joined and not rank.finished and now > rank.ended + 1:
                return self.fail(1, f"{self.who(index)} exited abruptly, with status 0.\n", index)
        if now > self.began + LAUNCH_SECONDS and not all(rank.guard for rank in self.ranks):
            self.fail(1, self.explain_launcher())
        elif now > first_join + self.join_seconds:
            if late := [index for index, rank in ranks.items() if not rank.joined]:
                problem = f"{name_ranks(late)} did not join the job within {self.join_seconds:g} s"
                self.fail(1, f"pxmap: {problem}. {SLOW_START}\n")
        elif idle:
            self.check_links(now)

    def explain_launcher(self) -> str:
        pairs = zip(self.job.hosts, self.ranks, strict=True)
        if hosts := sorted({host for host, rank in pairs if host and not rank.guard}):
            return (
                f"pxmap: no rank started on {', '.join(hosts)}. Each host must accept ssh with no "
                "password, be able to connect back to this one, and have "
                f"{sys.executable} and {os.getcwd()}.\n"
            )
        return f"{self.job.log()}pxmap: the job was ended from outside, or by MPI's launcher.\n"

    def check_links(self, now: float) -> None:
        """A cut link may heal, so the job goes on until a rank's own deadline."""
        heard = {host: rank.heard for host, rank in zip(self.job.hosts, self.ranks, strict=True)}
        silent = {host for host, last in heard.items() if host and now > last + SILENCE_SECONDS}
        for host in sorted(silent - self.silent):
            _say(f"nothing heard from {host} for {SILENCE_SECONDS:g} s. Is its link cut?")
        for host in sorted(self.silent - silent):
            _say(f"{host} answers again.")
        self.silent = silent

    def fail(self, status: int, reason: str, culprit: int | None = None) -> None:
        if not self.status:
            self.status, self.reason, self.culprit = status, reason, culprit
            self.failed_at, self.waiters = min(self.failed_at, time.monotonic()), {}
            self.deadline = self.failed_at + FAILURE_GRACE_SECONDS
            if culprit is None and not any(rank.text for rank in self.ranks):
                self.deadline = 0  # no rank has anything to add
            self.note_waiters()

    def note_waiters(self) -> None:
        for index, rank in enumerate(self.ranks):
            if self.culprit in rank.awaits[0]:
                self.waiters.setdefault(index, rank.awaits[1])
