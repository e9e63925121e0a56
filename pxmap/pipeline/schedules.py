"""Schedules as data: what each stage does, in order. Nothing here needs a process.

The layers are cut into runs, which are dealt to the stages in turn: run `r` is on stage
`r % stages`. Only "interleaved" gives a stage more than one.
"""

import collections
import functools
import itertools
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from pxmap.errors import UsageError
from pxmap.transport.base import even_bounds

NAMES = ("gpipe", "1f1b", "interleaved")
_TICKS = {"F": 1, "B": 2}  # a backward pass does about twice the arithmetic


class Action(NamedTuple):
    """The forward or the backward pass of one run of layers, for one microbatch."""

    kind: Literal["F", "B"]
    run: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind}{self.microbatch} of run {self.run}"


Schedule: TypeAlias = tuple[tuple[Action, ...], ...]  # one row for each stage


def ranges(bounds: Iterable[int]) -> list[range]:
    """From each bound to the next."""
    return list(itertools.starmap(range, itertools.pairwise(bounds)))


@functools.lru_cache(maxsize=64)
def build(name: str, stages: int, runs: int, microbatches: int, training: bool = True) -> Schedule:
    """The three schedules differ in how far forward passes get ahead of backward ones.

    >>> " ".join(f"{a.kind}{a.microbatch}" for a in build("1f1b", 2, 2, 3)[0])
    'F0 F1 B0 F2 B1 B2'
    """
    # A round goes through a stage's runs in turn. With fewer microbatches than stages in it,
    # a stage would wait for its own output to come around.
    rounds = ranges(even_bounds(microbatches, max(1, microbatches // stages)))
    rows = []
    for stage in range(stages):
        own, later = range(stage, runs, stages), stages - 1 - stage
        forwards = [Action("F", r, m) for each in rounds for r in own for m in each]
        backwards = [Action("B", r, m) for each in rounds for r in own[::-1] for m in each]
        if name == "gpipe":
            ahead = len(forwards)
        else:
            ahead = later if len(own) == 1 else 2 * later + (len(own) - 1) * len(rounds[0])
        pairs = itertools.zip_longest(forwards[ahead:], backwards)
        row = forwards[:ahead] + [action for pair in pairs for action in pair if action]
        rows.append(tuple(row if training else forwards))
    return tuple(rows)


def start_times(schedule: Schedule) -> dict[Action, int]:
    """When each action starts, if sends never wait and transfers take no time."""
    last_run = max(action.run for row in schedule for action in row)
    starts: dict[Action, int] = {}
    queues, free = [collections.deque(row) for row in schedule], [0] * len(schedule)
    while any(queues):
        before = len(starts)
        for stage, queue in enumerate(queues):
            while queue and all(a in starts for a in _inputs(queue[0], last_run)):
                action = queue.popleft()
                ends = [starts[a] + _TICKS[a.kind] for a in _inputs(action, last_run)]
                starts[action] = max([free[stage], *ends])
                free[stage] = starts[action] + _TICKS[action.kind]
        if len(starts) == before:
            stuck = [f"stage {stage} at {queue[0]}" for stage, queue in enumerate(queues) if queue]
            raise UsageError(f"the schedule would wait for ever: {', '.join(stuck)}")
    return starts


def _inputs(action: Action, last_run: int) -> list[Action]:
    kind, run, microbatch = action
    if kind == "F":
        return [Action("F", run - 1, microbatch)] if run else []
    later = [Action("B", run + 1, microbatch)] if run < last_run else []
    return [Action("F", run, microbatch), *later]


@functools.lru_cache(maxsize=64)
def arrivals(schedule: Schedule, stage: int) -> dict[tuple[Action, bool], list[Action]]:
    """Whose inputs a stage must receive before each action starts (False) and sends (True).

    A transfer is due when the pass that makes it ends, and ties go by the sender. That is one order
    for all stages in which no transfer precedes its causes, so sends may block without a deadlock.
    """
    starts, stages = start_times(schedule), len(schedule)
    last_run = max(action.run for action in starts)
    due = sorted(
        ((starts[source] + _TICKS[source.kind], source.run % stages), action)
        for action in schedule[stage]
        for source in _inputs(action, last_run)
        if source.run != action.run
    )
    queue, found = collections.deque(due), collections.defaultdict(list)
    for action in schedule[stage]:
        start, end = (starts[action], stages), (starts[action] + _TICKS[action.kind], stage)
        while queue and queue[0][0] < end:
            time, receiver = queue.popleft()
            found[action, time > start].append(receiver)
    return dict(found)


def idle_share(schedule: Schedule) -> float:
    """The part of the stages' time that they spend waiting, if all runs cost the same."""
    starts = start_times(schedule)
    return 1 - sum(_TICKS[action.kind] for action in starts) / (_length(starts) * len(schedule))


def _length(starts: dict[Action, int]) -> int:
    return max(start + _TICKS[action.kind] for action, start in starts.items())


def picture(schedule: Schedule) -> str:
    """One line for each stage, with time running to the right.

    >>> print(picture(build("1f1b", 2, 2, 3)))
    stage 0  F0 F1 .  .  B0--- F2 B1--- .  B2---
    stage 1  .  F0 B0--- F1 B1--- F2 B2--- .  .
    idle 25%, if a backward pass takes twice as long as a forward pass
    """
    starts, stages = start_times(schedule), len(schedule)
    several = any(action.run >= stages for action in starts)
    labels = {
        a: f"{a.kind}{a.microbatch}" + (chr(ord("a") + a.run // stages) if several else "")
        for a in starts
    }
    width, length = max(map(len, labels.values())) + 1, _length(starts)
    lines = []
    for stage, row in enumerate(schedule):
        cells = [".".ljust(width)] * length
        for action in row:
            start, ticks = starts[action], _TICKS[action.kind]
            text = labels[action].ljust(width * ticks - 1, "-" if ticks > 1 else " ") + " "
            cells[start : start + ticks] = [text] + [""] * (ticks - 1)
        lines.append(f"stage {stage:<{len(str(stages - 1))}}  {''.join(cells)}".rstrip())
    note = "if a backward pass takes twice as long as a forward pass"
    return "\n".join([*lines, f"idle {idle_share(schedule):.0%}, {note}"])
