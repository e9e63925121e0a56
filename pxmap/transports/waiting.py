"""Waiting for other ranks, with a deadline."""

import os
import threading
import time
from collections.abc import Callable, Collection, Sequence

# A rank's last messages may arrive after the news that it has left.
_GRACE_SECONDS = 1.0
_LONGEST_SLEEP = 0.005


class Stalled(Exception):
    """The ranks in `late` did not come in time, or are `gone` and never will."""

    def __init__(self, late: Sequence[int], gone: bool) -> None:
        super().__init__(late, gone)
        self.late, self.gone = list(late), gone


def wait(
    late: Callable[[], Sequence[int]],
    timeout: float,
    departed: Callable[[], Collection[int]],
    spin_seconds: float,
) -> None:
    """Return once `late()`, the ranks still awaited, is empty."""
    start = time.monotonic()
    deadline, gone = start + timeout, False
    if threading.current_thread() is not threading.main_thread():
        spin_seconds = 0  # spinning would hold the GIL against the thread that computes
    while ranks := late():
        now = time.monotonic()
        if now - start < spin_seconds:
            os.sched_yield()
            continue
        lost = sorted(set(ranks).intersection(departed()))
        if lost and not gone:
            deadline, gone = now + _GRACE_SECONDS, True
        elif gone and not lost:
            deadline, gone = start + timeout, False
        if now > deadline:
            raise Stalled(lost or ranks, gone)
        # Sleeping for a small share of the time waited so far bounds the time that it wastes.
        time.sleep(min((now - start) / 50, _LONGEST_SLEEP))
