"""The process behind `pxmap run`: it follows the ranks, and gives one report of a failure."""

import atexit
import contextlib
import dataclasses
import math
import os
import re
import signal
import termios
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from pxmap.launch.blas import NONE_FOUND
from pxmap.launch.starting import Job, fill_standard_streams
from pxmap.launch.watchdog import JOB_SIGNALS, Reader, ending, readable
from pxmap.mesh.launchers import SLOW_START, Stage, start_timeout
from pxmap.transport import shared_files
from pxmap.transport.diagnostics import Stopwatch, name_ranks, say

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
# After one rank fails, the others may tidy up, and say where they were waiting for it.
FAILURE_GRACE_SECONDS = 2.0
# `timeout` and some schedulers send one signal twice, or to every process. Copies that come within
# this time count as one.
REPEAT_SECONDS = 0.1
REMINDER_SECONDS = 10.0
SILENCE_SECONDS = 4.0
LAUNCH_SECONDS = 60.0
SHOW_CURSOR = "\x1b[?25h"
# After the cause of a failure, mpiexec names each of its own functions that returned.
_MPIEXEC_STACK = re.compile(rb"^\[mpiexec@\S+\] \w+ \(\S+\.c:\d+\): .*error.*\n", re.MULTILINE)


def supervise(start: Callable[[int], AbstractContextManager[Job]], restarts: int = 0) -> int:
    """Run the job that `start(restart)` gives until it succeeds, and return the exit status."""
    join_seconds = start_timeout()
    fill_standard_streams()
    modes = termios.tcgetattr(0) if os.isatty(0) else None
    with _catching_signals() as signals:
        for restart in range(restarts + 1):
            if restart:
                say(f"pxmap: restart {restart} of {restarts}.\n")
            with start(restart) as job:
                supervisor = Supervisor(job, signals, join_seconds)
                supervisor.run()
            if supervisor.debugged and modes:  # a rank that is killed at a prompt leaves echo off
                with contextlib.suppress(termios.error):
                    termios.tcsetattr(0, termios.TCSANOW, modes)
            stop = supervisor.stop_signal
            status = supervisor.status or (128 + stop if stop in ENDING_SIGNALS else 0)
            if status and os.isatty(2):
                say(SHOW_CURSOR)  # a killed progress bar leaves it hidden
            say(supervisor.report())
            if not status or stop or set(signals) & set(ENDING_SIGNALS):
                break
    return status


@contextlib.contextmanager
def _catching_signals() -> Iterator[list[int]]:
    signals: list[int] = []
    heeded = [n for n in JOB_SIGNALS if signal.getsignal(n) != signal.SIG_IGN]  # nohup ignores
    earlier = {n: signal.signal(n, lambda number, _: signals.append(number)) for n in heeded}
    try:
        yield signals
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


@dataclasses.dataclass
class Rank:
    """What is known of one rank. Times are those of `Supervisor.clock`."""

    watchdog: int = 0  # its watchdog's pid, which is also the id of its process group
    pid: int = 0
    heard: float = math.inf  # when it last reported
    stage: int = Stage.STARTED
    stopped: float | None = None  # since when, by SIGSTOP or the like
    finished: bool = False  # whether its script has returned or raised
    exiting: bool = False  # whether its threads and `atexit` functions are done too
    ended: float | None = None
    text: str = ""  # its traceback
    awaits: tuple[list[int], str] = ([], "")  # the ranks that it waits for, and where
    #: When it last got each signal from someone else.
    signalled: dict[int, float] = dataclasses.field(default_factory=dict)

    def has_left(self) -> bool:
        """A rank that has started MPI does not end by itself: it waits in MPI_Finalize."""
        return bool(self.ended or self.exiting)

    def is_working(self) -> bool:
        joining = Stage.JOINING <= self.stage < Stage.JOINED
        return not (self.ended or self.finished or self.awaits[0] or joining)


class Supervisor:
    """Follows one job, and keeps the first thing that went wrong."""

    def __init__(self, job: Job, signals: list[int], join_seconds: float) -> None:
        self.job, self.signals, self.join_seconds = job, signals, join_seconds
        self.ranks, self.remote = [Rank() for _ in job.hosts], bool(job.hosts[0])
        self.clock, self.deadline = Stopwatch(), math.inf
        self.status, self.reason, self.failed_at = 0, "", math.inf
        self.culprit: int | None = None
        #: The ranks that were waiting for the culprit, and where.
        self.waiters: dict[int, str] = {}
        #: When the first rank reached each stage.
        self.reached: dict[int, float] = {}
        #: Whether the script calls `px.should_stop`.
        self.listening = False
        #: The signal that asked the job to stop. The deadline is then its sender's to set.
        self.stop_signal, self.remind_at = 0, math.inf
        #: When each signal came that the ranks have yet to get.
        self.unsent: dict[int, float] = {}
        #: The hosts that have stopped reporting.
        self.silent: set[str] = set()
        self.said_slow_blas = False
        #: Whether a rank has stopped in a debugger, so that someone is watching the job.
        self.debugged = False

    def run(self) -> None:
        reader = Reader()
        while self.clock() < self.deadline and self.living():
            running = self.job.launcher.poll() is None
            data = b""
            if readable(self.job.reports, seconds=0.05):
                data = os.read(self.job.reports, 2**16)
                time.sleep(0 if data else 0.01)
            self.take_signals()  # first, since they may be the cause of what is reported
            reports, text = reader.feed(data)
            if text:
                say(_MPIEXEC_STACK.sub(b"", text))
            for index, *report in reports:
                self.on_report(index, report)
            if not data and not running:
                return self.fail(1, self.explain_launcher())
            self.check(idle=not data)
            self.pass_signals()

    def living(self) -> list[int]:
        return [index for index, rank in enumerate(self.ranks) if not rank.ended]

    def report(self) -> str:
        if not self.waiters:
            return self.reason
        first = min(self.waiters)
        where = self.waiters[first]
        return f"{self.reason}pxmap: rank {first} was waiting for rank {self.culprit} {where}.\n"

    def on_report(self, index: int, report: list[Any]) -> None:
        rank, now = self.ranks[index], self.clock()
        rank.heard = now
        match report:
            case ["started", watchdog, pid]:
                rank.watchdog, rank.pid = watchdog, pid
            case ["reached", stage]:
                rank.stage = max(rank.stage, stage)
                self.reached.setdefault(stage, now)
            case ["temporary", path] if not self.remote:
                atexit.register(shared_files.unlink, [path])
            case ["debugging"]:
                self.debugged = True
            case ["listening"]:
                self.listening = True
            case ["stopped", stopped]:
                rank.stopped = now if stopped else None
            case ["signalled", number]:
                rank.signalled[number] = now
            case ["finished"]:
                rank.finished = True
            case ["exiting"]:
                rank.exiting = True
            case ["waiting", late, where]:
                rank.awaits = late, where
                self.note_waiters()
            case ["text", text]:
                rank.text += text
            case ["failed", status, kind]:
                rank.finished = True
                # KeyboardInterrupt, or a handler's sys.exit, is how other scripts obey a signal.
                if not (kind == "exit" and self.stop_signal and not self.listening):
                    self.fail(status, rank.text, None if kind == "waited" else index)
            case ["ended", status] if not rank.ended:
                rank.ended = now
                if status:
                    self.on_death(index, status)
            case ["slow_blas"] if not self.said_slow_blas:
                self.said_slow_blas = True
                say(f"pxmap: {NONE_FOUND}.\n")

    def on_death(self, index: int, status: int) -> None:
        reason = f"{self.who(index)} {ending(status)}.\n"
        if self.stop_signal and (status > 0 or -status in ENDING_SIGNALS):
            # That is what was asked for. Another rank may yet have a real failure to report.
            if not (self.status or self.reason or self.ranks[index].finished):
                self.reason, self.culprit = reason, index
                self.note_waiters()
            return
        # A killed rank's neighbours may have noticed a broken connection first.
        if status == -signal.SIGKILL and self.clock() < self.failed_at + 0.5:
            self.status = 0
        self.fail(status if status > 0 else 128 - status, reason, index)

    def who(self, index: int) -> str:
        host = self.job.hosts[index]
        return f"pxmap: rank {index} on {host}" if host else f"pxmap: rank {index}"

    def take_signals(self) -> None:
        while self.signals:
            number = self.signals.pop(0)
            passed = signal.SIGTERM if number == signal.SIGHUP else number
            if passed not in self.unsent:
                self.unsent[passed] = self.clock()
                # A scheduler's warning is a request to stop only if the script listens for one.
                if number in ENDING_SIGNALS or (self.listening and number in WARNING_SIGNALS):
                    self.on_stop_signal(number)

    def on_stop_signal(self, number: int) -> None:
        if number == signal.SIGINT and self.stop_signal in ENDING_SIGNALS:
            self.reason += f"pxmap: a second interrupt killed {name_ranks(self.living())}.\n"
            self.deadline = 0
        elif not all(rank.watchdog for rank in self.ranks):  # there is nothing to save yet
            self.deadline = 0
        elif number == signal.SIGINT:
            self.remind_at = self.clock() + REMINDER_SECONDS
        if self.stop_signal not in ENDING_SIGNALS:
            self.stop_signal = number

    def pass_signals(self) -> None:
        if self.unsent.pop(signal.SIGCONT, None):
            self.unsent.pop(signal.SIGTSTP, None)  # that pause is over already
        for number, came in list(self.unsent.items()):
            if self.clock() > came + REPEAT_SECONDS and all(rank.watchdog for rank in self.ranks):
                del self.unsent[number]
                if number == signal.SIGTSTP:
                    self.pause()
                else:
                    self.send(number, came)

    def send(self, number: int, came: float) -> None:
        """Signal the ranks, but not their children: a loader's workers must outlast the step."""
        if self.remote and number != signal.SIGUSR2:  # mpiexec does not pass that one on
            self.job.launcher.send_signal(number)
        for rank in () if self.remote else self.ranks:
            with contextlib.suppress(OSError):
                if not rank.ended and rank.signalled.get(number, -math.inf) < came - 1:
                    os.kill(rank.pid, number)
                if rank.stopped and number in ENDING_SIGNALS:
                    os.kill(rank.pid, signal.SIGCONT)  # or it would never act on it

    def pause(self) -> None:
        """Ctrl-Z: stop the ranks with their children, then this process, until it is continued."""
        groups = [] if self.remote else [self.ranks[index].watchdog for index in self.living()]
        if self.remote:
            say("pxmap: mpiexec cannot pause ranks across hosts, so they go on running.\n")
        for group in groups:
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGSTOP)
                os.kill(group, signal.SIGCONT)  # the watchdog must be able to clean up meanwhile
        if signal.SIGCONT not in self.signals:
            os.kill(os.getpid(), signal.SIGSTOP)
        for group in groups:
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGCONT)

    def check(self, idle: bool) -> None:
        """Find the failures that no rank can report, such as a rank that never joins the job."""
        now = self.clock()
        if self.stop_signal:
            return self.check_stopping(now)
        if self.status:
            # Ranks that wait for a dead one never learn of it, and have said all that they will.
            if set(self.living()) <= self.waiters.keys():
                self.deadline = 0
            return
        for index, rank in enumerate(self.ranks):
            if idle and rank.watchdog and not self.remote and not _exists(rank.watchdog):
                with contextlib.suppress(OSError):
                    os.killpg(rank.watchdog, signal.SIGKILL)
                return self.fail(1, self.explain_launcher())
            if idle and (rank.finished or not rank.stage) and self.left_before_joining(rank):
                return self.fail(1, f"{self.who(index)} ended before joining the job.\n")
            if rank.ended and rank.stage and not rank.finished and now > rank.ended + 1:
                return self.fail(1, f"{self.who(index)} exited abruptly, with status 0.\n", index)
        if now > LAUNCH_SECONDS and not all(rank.watchdog for rank in self.ranks):
            self.fail(1, self.explain_launcher())
        elif late := self.late_to_join(now):
            problem = f"{name_ranks(late)} did not join the job within {self.join_seconds:g} s"
            self.fail(1, f"pxmap: {problem}. {SLOW_START}\n")
        elif idle:
            self.check_links(now)

    def check_stopping(self, now: float) -> None:
        """After a request to stop, ranks may save for any time, unless they wait for a dead one."""
        died = any(rank.ended and not rank.exiting for rank in self.ranks)
        busy = any(rank.is_working() for rank in self.ranks)
        if (died and not busy) or any(map(self.left_before_joining, self.ranks)):
            self.deadline = min(self.deadline, now + FAILURE_GRACE_SECONDS)
        if now > self.remind_at:
            self.remind_at = math.inf
            say(f"pxmap: still waiting for {name_ranks(self.living())}. Ctrl-C again kills.\n")

    def left_before_joining(self, rank: Rank) -> bool:
        """Whether it has left, and another rank that is joining will wait for it in vain."""
        needed = Stage.JOINING if rank.stage else Stage.LOADING_MPI
        if not rank.has_left() or rank.stage == Stage.JOINED:
            return False
        return any(other.stage >= needed and not other.has_left() for other in self.ranks)

    def late_to_join(self, now: float) -> list[int]:
        if Stage.JOINED in self.reached or not self.reached or self.debugged:
            return []
        if all(rank.stopped for rank in self.ranks):  # the whole job is suspended
            self.reached = dict.fromkeys(self.reached, now)
            for rank in self.ranks:
                rank.stopped = now
        last = min(rank.stage for rank in self.ranks)
        behind = [index for index, rank in enumerate(self.ranks) if rank.stage == last]
        stopped = {index: rank.stopped for index, rank in enumerate(self.ranks) if rank.stopped}
        waiting = self.reached.get(Stage.JOINING if last else Stage.LOADING_MPI, math.inf)
        if now < min([waiting, *stopped.values()]) + self.join_seconds:
            return []
        return list(stopped) or behind

    def explain_launcher(self) -> str:
        pairs = zip(self.job.hosts, self.ranks, strict=True)
        if hosts := sorted({host for host, rank in pairs if host and not rank.watchdog}):
            return (
                f"pxmap: no rank started on {', '.join(hosts)}. Each host must accept ssh with no "
                "password, and be able to connect back to this one, so check its firewall.\n"
            )
        return f"{self.job.log()}pxmap: the job was ended from outside, or by MPI's launcher.\n"

    def check_links(self, now: float) -> None:
        """A cut link may heal, so the job goes on until a rank's own deadline."""
        heard = {host: rank.heard for host, rank in zip(self.job.hosts, self.ranks, strict=True)}
        silent = {host for host, last in heard.items() if host and now > last + SILENCE_SECONDS}
        for host in sorted(silent - self.silent):
            say(f"pxmap: nothing heard from {host} for {SILENCE_SECONDS:g} s. Is its link cut?\n")
        for host in sorted(self.silent - silent):
            say(f"pxmap: {host} answers again.\n")
        self.silent = silent

    def fail(self, status: int, reason: str, culprit: int | None = None) -> None:
        if self.status:
            return
        self.status, self.reason, self.culprit = status, reason, culprit
        self.failed_at, self.waiters = min(self.failed_at, self.clock()), {}
        self.note_waiters()
        if self.stop_signal:  # other ranks may still be saving, and the scheduler may kill us first
            say(reason)
            self.reason = ""
        elif culprit is None and not any(rank.text for rank in self.ranks):
            self.deadline = 0  # no rank has anything to add
        else:
            self.deadline = self.failed_at + FAILURE_GRACE_SECONDS

    def note_waiters(self) -> None:
        for index, rank in enumerate(self.ranks):
            if self.culprit in rank.awaits[0]:
                self.waiters.setdefault(index, rank.awaits[1])
