"""Which pools are kept, and looking after them between calls."""

import atexit
import contextlib
import functools
import os
import threading
import time
from collections.abc import Iterator

from pxmap.pool.messages import Tidy
from pxmap.pool.processes import Pool
from pxmap.pool.remote import RemoteSharded

# A pool has one size. Work that moves between two sizes should not start ranks at every turn.
_SIZES_KEPT = 2
_TIDY_SECONDS = 0.5
_IDLE_SECONDS = 5

_pools: dict[int, Pool] = {}  # by size, the most recently used last
_last_used: dict[int, float] = {}
_lock = threading.RLock()


@contextlib.contextmanager
def borrowed(size: int) -> Iterator[Pool]:
    """A live pool of this size, which no other thread uses meanwhile."""
    with _lock:
        if size in _pools and not _pools[size].alive():
            del _pools[size]
        if size not in _pools:
            holding = set(RemoteSharded.living.copy().values())
            spare = [n for n, pool in _pools.items() if pool not in holding]
            for n in spare[: max(0, len(_pools) + 1 - _SIZES_KEPT)]:
                _pools.pop(n).close("a pool of another size replaced them")
            _start_tidying()
        _pools[size] = pool = _pools.pop(size, None) or Pool(size)
        try:
            yield pool
        finally:
            _last_used[size] = time.monotonic()


@functools.cache
def _start_tidying() -> None:
    threading.Thread(target=_keep_tidy, name="pxmap-pool", daemon=True).start()


def _keep_tidy() -> None:
    """Free memory that no later call may come to free."""
    while True:
        time.sleep(_TIDY_SECONDS)
        with _lock:
            for size, pool in _pools.items():
                idle = time.monotonic() - _last_used.get(size, float("inf")) > _IDLE_SECONDS
                if pool.ended or not (idle or pool.dropped):
                    continue
                pool.tell(Tidy(pool.take_dropped(), idle))
                if idle:
                    del _last_used[size]
                    pool.recycler.clear()
                    for box in pool.inbox, *pool.outboxes:
                        box.empty()


@atexit.register
def close_all() -> None:
    if _lock.acquire(timeout=1):  # otherwise the end of this process ends the ranks
        try:
            while _pools:
                _pools.popitem()[1].close("the pool was closed")
        finally:
            _lock.release()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _start_tidying.cache_clear()
    while _pools:
        _pools.popitem()[1].close("they belong to the process that this one was forked from")


os.register_at_fork(after_in_child=_after_fork)
