"""`trace`: one timeline of what every rank did."""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pxmap.errors import UsageError
from pxmap.mesh import job
from pxmap.mesh.group import Group, group_of, watched
from pxmap.mesh.mesh import Mesh
from pxmap.pool.messages import RankWatcher
from pxmap.pool.parallel_map import DEALER_THREAD

T = TypeVar("T")

_CALLER = -1  # the process that sends calls to the pool


class Event(NamedTuple):
    """`kind` is "traced" for the whole of a rank's part, "compute" or "communicate"."""

    kind: str
    name: str
    start: float
    stop: float
    thread: str
    details: dict[str, Any]


class Recorder(RankWatcher):
    def __init__(self) -> None:
        self.events: list[Event] = []
        #: This process is rank 0, unless it turns out to send its calls to the pool.
        self.by_rank = {0: self.events}

    def add_rank(self, rank: int, recorder: "Recorder") -> None:
        """A rank of the pool shares this process's clock."""
        if _CALLER not in self.by_rank:
            self.by_rank[_CALLER] = self.by_rank.pop(0)
        self.by_rank.setdefault(rank, []).extend(recorder.events)

    @contextlib.contextmanager
    def timed(self, kind: str, name: str, **details: Any) -> Iterator[None]:
        start, thread = time.perf_counter(), threading.current_thread().name
        try:
            yield
        finally:
            self.events.append(Event(kind, name, start, time.perf_counter(), thread, details))

    def communicate(
        self, group: Group, operation: str, counter: str, nbytes: int, call: Callable[[], T]
    ) -> T:
        if threading.current_thread().name == DEALER_THREAD:
            return call()
        name = operation if counter == operation else f"{counter}: {operation}"
        with self.timed("communicate", name, axis=group.name, bytes=nbytes):
            return call()

    def compute(self, name: str, call: Callable[[], T]) -> T:
        with self.timed("compute", name):
            return call()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self.timed("traced", "traced"), watched(self):
            yield


class Trace:
    """What `with px.trace(path)` gives. It is filled in when the block ends."""

    def __init__(self, path: Path, events: dict[int, list[Event]]) -> None:
        self.path, self._events = path, events

    @property
    def seconds(self) -> dict[int, dict[str, float]]:
        """For each rank, the time spent on "communication", which includes waiting, and "work"."""
        result = {}
        for rank, events in sorted(self._events.items()):
            talking = _covered(e for e in events if e.kind == "communicate")
            total = _covered(e for e in events if e.kind == "traced")
            result[rank] = {"work": total - talking, "communication": talking}
        result.pop(_CALLER, None)
        return result

    @property
    def slowest(self) -> int:
        """The rank that worked longest, and so the one that the others waited for."""
        seconds = self.seconds
        return max(seconds, key=lambda rank: seconds[rank]["work"], default=0)

    def __repr__(self) -> str:
        seconds = self.seconds
        lines = [f"pxmap: the timeline is in {self.path}. Open it in Perfetto."]
        for rank, each in seconds.items():
            lines.append(
                f"  rank {rank}: {each['work'] * 1e3:,.1f} ms working, "
                f"{each['communication'] * 1e3:,.1f} ms communicating or waiting"
            )
        if len(seconds) > 1:
            work = [each["work"] for each in seconds.values()]
            lines.append(
                f"  The slowest is rank {self.slowest}: it worked "
                f"{(max(work) - min(work)) * 1e3:,.1f} ms longer than the fastest."
            )
        return "\n".join(lines)

    def _write(self) -> None:
        """In the Trace Event format, with a process for each rank."""
        zero = min(event.start for events in self._events.values() for event in events)
        rows: list[dict[str, Any]] = []
        for rank, events in sorted(self._events.items()):
            pid, threads = rank + 2, dict.fromkeys(event.thread for event in events)
            label = "caller" if rank == _CALLER else f"rank {rank}"
            rows.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": label}})
            places = {name: {"pid": pid, "tid": pid * 1000 + n} for n, name in enumerate(threads)}
            for name, place in places.items():
                rows.append({"ph": "M", "name": "thread_name", **place, "args": {"name": name}})
            for event in sorted(events, key=lambda event: (event.start, -event.stop)):
                start, stop = (round((t - zero) * 1e6, 3) for t in (event.start, event.stop))
                what = {"ph": "X", "name": event.name, "cat": event.kind, "args": event.details}
                rows.append(
                    what | places[event.thread] | {"ts": start, "dur": round(stop - start, 3)}
                )
        self.path.write_text(json.dumps({"traceEvents": rows, "displayTimeUnit": "ms"}))


@contextlib.contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[Trace]:
    """Record the block on all ranks, write one timeline for Perfetto, and print a summary.

    Under a launcher every rank enters the block, and rank 0 writes the file. With no launcher,
    the block's calls are recorded on the pool's ranks.

    - Computation that overlaps communication counts as communication.
    - Times are the host's. A GPU's kernels and MLX's lazy operations show where something waits.
    - Between hosts, clocks can be off by about one collective's latency.
    - If the block raises under a launcher, no timeline is written.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(
            f'trace takes the path of a file to write, as in "trace.json", not {path!r}'
        )
    recorder = Recorder()
    result, first = Trace(Path(path).absolute(), recorder.by_rank), job.rank() == 0
    group = group_of(Mesh(all=job.size()), ("all",))
    # Found out now, so that a long run is not recorded for nothing.
    problem = _unwritable(result.path) if first else None
    if problem := group.handshake("px.trace", None, dict, problem)[0]:
        raise UsageError(f"trace cannot write {result.path}: {problem}")
    # Ranks leave this together, so each one's `zero` is the same moment.
    group.all_gather_object("px.trace", None)
    zero = time.perf_counter()
    try:
        with recorder.recording():
            yield result
    except BaseException:
        if job.size() == 1:  # other ranks may never come to share theirs
            result._write()
        raise
    if job.size() > 1:
        own = [e._replace(start=e.start - zero, stop=e.stop - zero) for e in recorder.events]
        group.handshake("the end of px.trace", None, dict, None)
        result._events = dict(enumerate(group.all_gather_object("the end of px.trace", own)))
    if first:
        result._write()
        print(result, file=sys.stderr)


def _unwritable(path: Path) -> str | None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
    except OSError as error:
        return error.strerror
    return None


def _covered(events: Iterable[Event]) -> float:
    """The time during which at least one of the events was going on."""
    total, reached = 0.0, float("-inf")
    for event in sorted(events, key=lambda event: event.start):
        total += max(0, event.stop - max(event.start, reached))
        reached = max(reached, event.stop)
    return total
