"""A process's place in a job, whatever connects it: how it waits, and how the job ends.

Ranks send each other small notices beside the data: that one has left or failed, and questions
and answers about where a rank is. A watcher thread handles them, so a busy rank still answers.
"""

import abc
import atexit
import collections
import contextlib
import functools
import itertools
import json
import os
import queue
import select
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from types import TracebackType
from typing import Any, NoReturn, TypeVar

from pxmap.runtime import runtime
from pxmap.transport import diagnostics
from pxmap.transport.base import Channel
from pxmap.transport.diagnostics import Answer, Wait, stalled

T = TypeVar("T")

_WATCH_SECONDS, _LOOK_SECONDS = 0.2, 0.05
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.00015, 0.005
_LONG_WAIT_SECONDS = 0.3
_ANSWER_SECONDS = 1.5
# A rank's last messages may arrive after the news that it has left.
_GRACE_SECONDS = 1.0
#: The name of a thread that waits in a GPU's stead, for the collectives that are queued on it.
DEVICE_THREAD = "pxmap-device"
# "Dummy-" starts Python's name for a native thread, such as the one of a GPU's backward pass.
_COMPUTING = ("Dummy-", DEVICE_THREAD)


class Worker:
    """A daemon thread for calls that can neither be polled nor interrupted. They run in order."""

    def __init__(self) -> None:
        self._jobs = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        threading.Thread(target=_serve, args=[self._jobs], name="pxmap-worker", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, call: Callable[[], T]) -> Future[T]:
        self._jobs.put((call, future := Future[T]()))
        return future


def _serve(jobs: queue.SimpleQueue[Any]) -> None:
    for call, future in iter(jobs.get, None):
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
        del call, future  # they hold buffers


def _after(first: Callable[[], None], then: Callable[[], T]) -> T:
    first()
    return then()


class BaseWorld(abc.ABC):
    """A subclass connects the ranks, and then calls this constructor."""

    def __init__(self, rank: int, size: int, *, threaded: bool) -> None:
        self.rank, self.size, self.threaded = rank, size, threaded
        #: How long a wait polls before it sleeps. A rank with a core of its own raises it.
        self.spin_seconds = 0.0005
        #: What runs before this rank says that it has left, and once all ranks have left.
        self.before_exit: list[Callable[[], None]] = []
        self.after_exit: list[Callable[[], None]] = []
        self._left: dict[int, str] = {}  # "exited" or "failed"
        self._answers: dict[int, tuple[int, Answer]] = {}  # with the question's serial
        self._waits: dict[int, Wait] = {}  # by thread
        self._outbox: collections.deque[tuple[int, bytes]] = collections.deque()
        #: On rank 0, the ranks that want a line of input, with their prompts. Then, this rank's.
        self._prompts: collections.deque[tuple[int, str]] = collections.deque()
        self._typed = queue.SimpleQueue[str]()
        self._serials = itertools.count()
        self._wake, self._closed = threading.Event(), False
        self._pid, self._ending = os.getpid(), threading.Lock()
        self._watcher = threading.Thread(target=self._watch, name="pxmap-watcher", daemon=True)
        if threaded:
            self._watcher.start()
        self._earlier_hook = sys.excepthook
        if runtime.supervisor is None:
            sys.excepthook = self.fail
        atexit.register(self._exit)

    @staticmethod
    def tell(event: str, *details: object) -> None:
        """Report to `pxmap run`, if that started this rank."""
        if runtime.supervisor:
            runtime.supervisor(event, *details)

    @abc.abstractmethod
    def post(self, rank: int, notice: bytes) -> None:
        """Send a notice. With `threaded`, only the watcher calls this, so it may block."""

    @abc.abstractmethod
    def collect(self) -> list[bytes]:
        """The notices that have arrived. Raising means that no more ever will."""

    @abc.abstractmethod
    def channel(self, ranks: Sequence[int], purpose: str) -> Channel:
        """A new channel among `ranks` on the job's own connection. It involves no other rank."""

    def abort(self, status: int) -> None:
        """End this rank at once, in a way that makes the launcher end the others."""
        os._exit(status)

    def close(self) -> None:
        """Stop the watcher."""
        self._closed = True
        self._wake.set()
        if self._watcher.is_alive():
            self._watcher.join(_GRACE_SECONDS)

    def wait(
        self, late: Callable[[], Sequence[int]], timeout: float, arrival: bool = False
    ) -> None:
        """Return once `late()`, the ranks still awaited, is empty; or raise `RankError`.

        `arrival` says that only a small note is awaited. Ranks that wait for each other's notes
        are deadlocked, whereas ranks that wait for each other's data may just have a slow link.
        """
        if not (ranks := late()):
            return
        start = time.monotonic()
        # On another thread, spinning would hold the GIL against the thread that computes.
        thread = threading.current_thread()
        computes = thread is threading.main_thread() or thread.name.startswith(_COMPUTING)
        shortest = 0 if computes else _SHORTEST_SLEEP
        if computes and arrival and runtime.meanwhile:
            late = functools.partial(_after, runtime.meanwhile, late)
        while computes and time.monotonic() - start < self.spin_seconds:
            os.sched_yield()
            if not (ranks := late()):
                return
        outer = self._waits.get(threading.get_ident())  # `meanwhile` may wait too
        wait = self._waits[threading.get_ident()] = Wait(
            next(self._serials), ranks, arrival, computes=computes
        )
        checks = self._supervise(wait, timeout)
        try:
            for _ in checks:
                # Sleeping for a small share of the time waited so far bounds the time wasted.
                time.sleep(min(max((time.monotonic() - start) / 50, shortest), _LONGEST_SLEEP))
                if not (ranks := late()):
                    return
                wait.late, wait.looks = ranks, wait.looks + 1
        finally:
            del self._waits[threading.get_ident()]
            if outer:
                self._waits[threading.get_ident()] = outer
            checks.close()

    def wait_for(
        self, future: Future[T], ranks: Sequence[int], timeout: float, arrival: bool = False
    ) -> None:
        """Wait until a `Worker`'s call, which needs these ranks, has returned or raised."""

        def late() -> Sequence[int]:
            with contextlib.suppress(TimeoutError):
                future.exception(_SHORTEST_SLEEP if runtime.meanwhile else _LOOK_SECONDS)
            return () if future.done() else ranks

        self.wait(late, timeout, arrival)

    def with_deadline(self, call: Callable[[], T], ranks: Sequence[int], timeout: float) -> T:
        """`call()`, which blocks until all of `ranks` make it, and has no deadline of its own."""
        if not self.threaded:
            return call()
        future = Worker().submit(call)
        self.wait_for(future, [rank for rank in ranks if rank != self.rank], timeout)
        return future.result()

    def lost(self, ranks: Sequence[int]) -> NoReturn:
        """Raise `RankError`, because the connection to one of `ranks` broke."""
        wait, answers = Wait(next(self._serials), ranks, False), dict[int, Answer]()
        # Ask them all: one that answers is alive, and one that failed may still report that.
        for _ in self._survey(wait, answers):
            time.sleep(_LONGEST_SLEEP)
        silent = [rank for rank in ranks if rank not in answers] or ranks
        raise diagnostics.departure(self.rank, wait, silent, "died or lost its link")

    def _supervise(self, wait: Wait, timeout: float) -> Generator[None, None, None]:
        """Yield between looks for as long as the wait should go on, and then raise."""
        yield from self._until(wait, min(timeout, _LONG_WAIT_SECONDS))
        self.tell("waiting", list(wait.late), f"in {wait.call}, at {diagnostics.user_line()}")
        try:
            # The last rank to enter a deadlock finds it at the first check. The later checks are
            # for a rank whose answer came too late for that one.
            check = 0.5
            while wait.arrival and check < timeout:
                yield from self._until(wait, check)
                yield from self._check_deadlock(wait)
                check *= 3
            yield from self._until(wait, timeout)
            while True:  # a rank that has been in a debugger has the whole timeout from then
                yield from self._survey(wait, answers := dict[int, Answer]())
                if (left := timeout - min(x.undisturbed for x in answers.values())) <= 0:
                    break
                yield from self._until(wait, wait.seconds() + left)
            raise stalled(diagnostics.explain_stall(self.rank, wait, answers, timeout))
        finally:
            self.tell("waiting", [], "")

    def _until(self, wait: Wait, deadline: float) -> Iterator[None]:
        while wait.seconds() < deadline:
            yield from self._look(wait)

    def _look(self, wait: Wait) -> Iterator[None]:
        yield
        self._pause(0)
        give_up = wait.seconds() + _GRACE_SECONDS
        # A rank of the pool may leave a call while its GPU still has to do its part.
        absent = () if threading.current_thread().name == DEVICE_THREAD else runtime.absent_ranks()
        while gone := [r for r in wait.late if r in self._left or r in absent]:
            if wait.seconds() > give_up:
                fate = self._left.get(gone[0], "left the call")
                raise diagnostics.departure(self.rank, wait, gone, fate)
            yield

    def _survey(self, wait: Wait, answers: dict[int, Answer]) -> Iterator[None]:
        """Ask the late ranks where they are, then the ranks that those wait for, and so on."""
        serial, asked = next(self._serials), {self.rank}
        while ranks := {*wait.late, *(r for a in answers.values() for r in a.late)} - asked:
            asked |= ranks
            for rank in ranks:
                self._send(rank, "where", serial)
            deadline = wait.seconds() + _ANSWER_SECONDS
            while not ranks <= answers.keys() and wait.seconds() < deadline:
                yield from self._look(wait)
                answers |= {r: a for r, (n, a) in self._answers.copy().items() if n >= serial}
        answers[self.rank] = self._answer()

    def _check_deadlock(self, wait: Wait) -> Iterator[None]:
        yield from self._survey(wait, first := dict[int, Answer]())
        if not (cycle := diagnostics.find_cycle(first, self.rank)):
            return
        # Answers are from different moments, and notes take time. In a deadlock, every rank is
        # still in the same wait later on, although it has looked again.
        yield from self._until(wait, wait.seconds() + 0.5)
        yield from self._survey(wait, second := dict[int, Answer]())
        if diagnostics.find_cycle(second, self.rank) == cycle and all(
            second[r].stuck_in == first[r].stuck_in and second[r].looks > first[r].looks + 3
            for r in cycle
        ):
            raise stalled(diagnostics.explain_cycle(second, cycle))

    def _answer(self) -> Answer:
        waits = self._waits.copy()
        undisturbed = max(0, time.monotonic() - runtime.debugged_at)
        answer = Answer(diagnostics.user_line(), diagnostics.stack_text(), undisturbed=undisturbed)
        wait = next((wait for wait in waits.values() if wait.computes), None)
        if wait is None and waits and _awaits_a_thread():
            wait = next(iter(waits.values()))
        if wait is None:
            return answer
        stuck = wait.arrival and len(waits) == 1 and _communicating_threads() <= waits.keys()
        return answer._replace(
            call=wait.call,
            late=list(wait.late),
            stuck_in=wait.serial if stuck else None,
            looks=wait.looks,
        )

    def _send(self, rank: int, kind: str, *details: object) -> None:
        self._outbox.append((rank, json.dumps([kind, self.rank, *details]).encode()))
        self._wake.set()

    def _watch(self) -> None:
        with contextlib.suppress(Exception):  # waits still have their deadlines
            while not self._closed:
                self._wake.wait(_WATCH_SECONDS if not self._left else _WATCH_SECONDS / 10)
                self._wake.clear()
                self._handle_notices()
        self._closed = True

    def _handle_notices(self) -> None:
        for notice in self.collect():
            match json.loads(notice):
                case ["left", rank, fate]:
                    if fate == "failed" and fate not in self._left.values():
                        threading.Thread(target=self._follow, args=[rank], daemon=True).start()
                    self._left[rank] = fate
                case ["where", rank, serial] if self.rank not in self._left:
                    self._send(rank, "here", serial, self._answer())
                case ["here", rank, serial, answer]:
                    self._answers[rank] = serial, Answer(*answer)
                case ["prompt", rank, text]:
                    self._prompts.append((rank, text))
                case ["typed", _, line]:
                    self._typed.put(line)
        if self._prompts:
            self._pass_a_line()
        while self._outbox:
            self.post(*self._outbox[0])
            self._outbox.popleft()

    def read_line(self, prompt: str) -> str:
        """A line of rank 0's standard input, for a debugger."""
        self._send(0, "prompt", prompt) if self.rank else self._prompts.append((0, prompt))
        return self._typed.get()

    def _pass_a_line(self) -> None:
        (rank, prompt), self._prompts[0] = self._prompts[0], (self._prompts[0][0], "")
        diagnostics.say(prompt)
        if select.select([0], [], [], 0)[0]:
            with open(0, "rb", buffering=0, closefd=False) as typed:
                line = typed.readline().decode(errors="replace")
            self._prompts.popleft()
            self._send(rank, "typed", line) if rank else self._typed.put(line)

    def _leave(self, fate: str) -> None:
        self._left[self.rank] = fate
        for rank in range(self.size):
            if rank != self.rank:
                self._send(rank, "left", fate)

    def _pause(self, seconds: float) -> None:
        if not self.threaded and threading.current_thread() is threading.main_thread():
            self._handle_notices()
        time.sleep(seconds)

    def _exit(self) -> None:
        """Tell the others, so that one who waits for this rank fails instead of hanging."""
        if os.getpid() != self._pid or self._closed:
            return
        runtime.thread.call = ("", "", None)
        try:
            for finish in self.before_exit:
                finish()
        except Exception as error:
            self.fail(type(error), error, None)
        self._leave("exited")
        # MPI_Finalize would wait for the others too, but spinning.
        while (len(self._left) < self.size or self._outbox or self._waits) and not self._closed:
            self._pause(0.01)
        for finish in self.after_exit:
            finish()
        self.close()

    def fail(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        """End the whole job, with one report even when several ranks raise together."""
        if os.getpid() != self._pid:
            return self._earlier_hook(kind, error, trace)
        try:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            if (reporter := self._choose_reporter()) != self.rank:
                self._follow(reporter)
            elif self._earlier_hook is sys.__excepthook__:
                headline = diagnostics.headline(self.rank, self.size, error)
                sys.stderr.write(headline + diagnostics.traceback_text(error))
            else:
                sys.stderr.write(diagnostics.headline(self.rank, self.size, error))
                self._earlier_hook(kind, error, trace)
            sys.stderr.flush()
            time.sleep(0.1)  # the launcher drops output that it has not yet read
        finally:
            self.abort(130 if issubclass(kind, KeyboardInterrupt) else 1)

    def _follow(self, reporter: int) -> None:
        """End this rank after another's failure, in case the launcher does not."""
        time.sleep(2.5)
        with self._ending:
            diagnostics.say(f"pxmap: rank {self.rank} ends too; see rank {reporter}'s log.\n")
            self.abort(1)

    def _choose_reporter(self) -> int:
        """A rank known to have failed already, or else the lowest of those that fail together."""

        def failed() -> list[int]:
            return [rank for rank, fate in self._left.copy().items() if fate == "failed"]

        # A rank that leaves the report to another does not announce its own failure. Otherwise two
        # ranks that fail together could each leave the report to the other.
        if earlier := failed():
            return earlier[0]
        self._leave("failed")
        for _ in range(10):
            self._pause(_WATCH_SECONDS / 4)
        return min(failed())


def _awaits_a_thread() -> bool:
    """Whether the main thread is blocked inside pxmap until another thread finishes."""
    frame = diagnostics.main_frame()
    files = [f.f_code.co_filename for f, _ in traceback.walk_stack(frame)] if frame else [""]
    caller = next((file for file in files if not diagnostics.is_standard(file)), "")
    return files[0] == threading.__file__ and diagnostics.is_ours(caller)


def _communicating_threads() -> set[int]:
    """The background threads that have work, with which they might yet release another rank."""
    frames = sys._current_frames()
    return {
        thread.ident
        for thread in threading.enumerate()
        if thread.name.startswith("pxmap-communication") and thread.ident in frames
        for frame, _ in traceback.walk_stack(frames[thread.ident])
        if diagnostics.is_ours(frame.f_code.co_filename)
    }
