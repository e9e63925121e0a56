"""Threads that run collectives in the order in which they were started."""

import concurrent.futures
import functools
import threading
from collections.abc import Callable, Hashable
from typing import TypeVar

from pxmap.mesh import job
from pxmap.runtime import runtime

T = TypeVar("T")

_THREAD_NAME = "pxmap-communication"


@functools.cache
def lane(key: Hashable) -> concurrent.futures.Executor:
    """A thread of its own, for a transport of its own. `drain` does not wait for it."""
    return concurrent.futures.ThreadPoolExecutor(1, _THREAD_NAME)


def available() -> bool:
    return job.size() > 1 and not job.is_worker() and job.world().threaded


def submit(work: Callable[[], T]) -> "concurrent.futures.Future[T]":
    runtime.background = future = lane(None).submit(work)
    return future


def drain() -> None:
    """Wait for all submitted work, so that what follows comes after it on every rank."""
    latest = runtime.background
    if latest and not threading.current_thread().name.startswith(_THREAD_NAME):
        runtime.background = None
        concurrent.futures.wait([latest])
