"""The notes of a handshake, among more ranks than a test can start: threads stand in for them."""

import collections
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import pxmap as px
from pxmap.transport.base import Channel
from pxmap.transport.diagnostics import Answer, Wait, explain_stall


class Queues(Channel):
    """Records the length of each message, and for whom it waited in vain."""

    def __init__(self, queues, size, rank, timeout):
        super().__init__(range(size), rank)
        self.queues, self.timeout = queues, timeout
        self.sent, self.taken, self.late = [], 0, None

    def post(self, peer, note, buffers=()):
        self.sent.append(len(note))
        self.queues[self.index, peer].put(note)

    def take_note(self, peer):
        self.taken, self.late = self.taken + 1, peer
        note, self.late = self.queues[peer, self.index].get(timeout=self.timeout), None
        return note

    def flush(self):
        pass

    has_note = take = unfinished = None


def share(notes, timeout=20):
    """Each rank's channel and the future of its result. A rank whose note is None never comes."""
    size = len(notes)
    queues = {(a, b): queue.SimpleQueue() for a in range(size) for b in range(size)}
    channels = [Queues(queues, size, rank, timeout) for rank in range(size)]
    with ThreadPoolExecutor(size) as threads:
        present = [c for c in channels if notes[c.index] is not None]
        return {c: threads.submit(c.share, notes[c.index]) for c in present}


@pytest.mark.parametrize(
    ("size", "messages"), [(1, 0), (2, 1), (4, 3), (5, 4), (16, 6), (37, 8), (64, 9)]
)
def test_every_rank_gets_every_note_with_three_messages_for_each_factor_of_four(size, messages):
    notes = [bytes([rank]) * rank for rank in range(size)]
    for channel, result in share(notes).items():
        assert result.result() == notes
        assert (len(channel.sent), channel.taken) == (messages, messages)


def test_equal_notes_travel_once_and_one_that_differs_reaches_all():
    notes = [bytes(1000) for _ in range(64)]
    notes[41] = b"another call"
    for channel, result in share(notes).items():
        assert result.result() == notes
        assert max(channel.sent) < 1100


def test_a_missing_rank_holds_up_all_and_each_blames_it():
    results = share([None if rank == 23 else b"" for rank in range(37)], timeout=1)
    assert collections.Counter(type(x.exception()) for x in results.values()) == {queue.Empty: 36}
    answers = {c.index: Answer("a.py:1", "", "psum", [c.late]) for c in results}
    answers[23] = Answer("a.py:2", "")
    for channel in results:
        text = explain_stall(channel.index, Wait(0, [channel.late], True), answers, 1)
        assert text.startswith("rank 23 did not reach")


@pytest.mark.ranks(3)
def test_ranks_that_wait_together_for_a_slow_one_are_not_deadlocked():
    with px.Mesh(dp=3, config=px.Config(transport="gloo")) as mesh:
        px.barrier()
        time.sleep(2.5 if mesh.rank == 2 else 0)
        assert px.psum(1, "dp") == 3
