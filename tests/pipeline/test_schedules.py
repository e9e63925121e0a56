"""Schedules are data, so these tests need no process."""

import collections
import itertools
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pxmap as px
from pxmap.errors import UsageError
from pxmap.pipeline import schedules
from pxmap.pipeline.schedules import Action


def check(schedule, runs, microbatches, training=True):
    """Raise unless every pass runs once, on its run's stage, and no stage waits for ever."""
    kinds = "FB" if training else "F"
    for stage, row in enumerate(schedule):
        own = itertools.product(kinds, range(stage, runs, len(schedule)), range(microbatches))
        expected, found = collections.Counter(map(Action._make, own)), collections.Counter(row)
        for action in (expected - found) + (found - expected):
            raise UsageError(
                f"stage {stage} has {action} {found[action]} time(s), not {expected[action]}"
            )
    schedules.start_times(schedule)


def replay(schedule, runs):
    """Step the stages in turn, passing tokens. Returns the microbatches that made it around."""
    rows, sent, finished = [list(row) for row in schedule], set(), []
    while any(rows):
        waiting = sum(map(len, rows))
        for row in filter(None, rows):
            kind, run, m = row[0]
            if (kind, run) == ("F", 0) or (kind, run, m) in sent:
                row.pop(0)
                if kind == "F":
                    sent.add(("F", run + 1, m) if run + 1 < runs else ("B", run, m))
                elif run:
                    sent.add(("B", run - 1, m))
                else:
                    finished.append(m)
        assert sum(map(len, rows)) < waiting, "deadlock"
    return finished


def replay_transfers(schedule, runs):
    """Step the stages' transfers, each of which ends only while both of its stages are in it."""
    queues = []
    for stage, row in enumerate(schedule):
        arrivals, queue = schedules.arrivals(schedule, stage), []
        for action in row:
            kind, run, m = action
            queue += arrivals.get((action, False), [])
            assert action in queue or (kind, run) in {("F", 0), ("B", runs - 1)}
            queue += arrivals.get((action, True), [])
            if 0 <= (to := run + 1 if kind == "F" else run - 1) < runs:
                queue.append((kind, to, m))
        queues.append(queue)
    while any(queues):
        heads = [queue[0] for queue in queues if queue]
        assert len(set(heads)) < len(heads), "deadlock"
        queues = [queue[heads.count(queue[0]) - 1 :] for queue in queues if queue]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(schedules.NAMES), st.integers(1, 9), st.integers(1, 4), st.integers(1, 40))
def test_schedules_are_complete_and_never_deadlock(name, stages, each, microbatches):
    each = each if name == "interleaved" else 1
    schedule = schedules.build(name, stages, stages * each, microbatches)
    assert replay(schedule, stages * each) == list(range(microbatches))
    assert {len(row) for row in schedule} == {2 * each * microbatches}
    held = [max(accumulate(1 if a.kind == "F" else -1 for a in row)) for row in schedule]
    if name == "gpipe":
        assert held == [microbatches] * stages
    elif each == 1:
        assert held == [min(microbatches, stages - stage) for stage in range(stages)]
    else:
        assert max(held) <= 2 * stages * each  # whatever the number of microbatches
    if each == 1 or microbatches % stages == 0:
        bubble = (stages - 1) / (each * microbatches + stages - 1)
        assert schedules.idle_share(schedule) == pytest.approx(bubble)
    forwards = schedules.build(name, stages, stages * each, microbatches, training=False)
    assert forwards == tuple(tuple(a for a in row if a.kind == "F") for row in schedule)
    check(schedule, stages * each, microbatches)
    check(forwards, stages * each, microbatches, training=False)
    if stages > 1:
        replay_transfers(schedule, stages * each)
        replay_transfers(forwards, stages * each)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("F0 F1 B0", "F0 B0 F1 B1", "stage 0 has B1 of run 0 0 time"),
        ("F0 F1 B0 B1", "F0 F0 B0 F1 B1", "stage 1 has F0 of run 1 2 time"),
        ("F0 B0 F1 B1", "F0 F1 B0 B1", "for ever: stage 0 at B0 of run 0, stage 1 at F1 of run 1"),
        ("F0 F1 B0 B1", "B0 F0 F1 B1", "for ever"),
    ],
)
def test_the_checker_finds_faults(first, second, message):
    schedule = tuple(
        tuple(Action(word[0], run, int(word[1])) for word in row.split())
        for run, row in enumerate((first, second))
    )
    with pytest.raises(UsageError, match=message):
        check(schedule, runs=2, microbatches=2)


def test_pictures():
    def picture(schedule, **options):
        f = px.pipeline([max] * 4, microbatches=2, schedule=schedule, mesh=px.Mesh(pp=2))
        return f.picture(**options).splitlines()

    assert picture("gpipe") == [
        "stage 0  F0 F1 .  .  .  B0--- B1---",
        "stage 1  .  F0 F1 B0--- B1--- .  .",
        "idle 33%, if a backward pass takes twice as long as a forward pass",
    ]
    assert picture("interleaved")[0].startswith("stage 0  F0a F1a F0b F1b .")
    assert picture("interleaved")[-1].startswith("idle 20%")
    assert picture("1f1b", stages=4)[-1].startswith("idle 60%")
