"""The memory through which arrays pass between the caller and the ranks."""

import collections
import contextlib
import mmap
import os
import sys
import tempfile
import threading
from collections.abc import Sequence

import numpy as np

_RECENT_MESSAGES = 16
_SMALLEST_BYTES = 2**20
_BYTES_PER_THREAD, _MOST_THREADS = 4 * 2**20, min(os.cpu_count() or 1, 4)


def nameless_file() -> int:
    """A file that only those who inherit it can open, and that goes when they do."""
    if sys.platform == "linux":
        fd = os.memfd_create("pxmap")  # unlike /dev/shm, it has no size limit in a container
        os.fchmod(fd, 0o600)
        return fd
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def copy_all(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
    """Fill each target from its source. The other processes are idle now, so use their cores."""
    threads = min(sum(target.nbytes for target, _ in pairs) // _BYTES_PER_THREAD, _MOST_THREADS)
    left = collections.deque(pairs)

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                np.copyto(*left.popleft())

    helpers = [threading.Thread(target=work) for _ in range(threads - 1)]
    for helper in helpers:
        helper.start()
    try:
        work()
    finally:
        for helper in helpers:
            helper.join()


class Mailbox:
    """A shared file that one process writes and others read. It holds one message at a time."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = nameless_file() if fd is None else fd
        self._mapped = np.empty(0, np.uint8)
        self._recent: collections.deque[int] = collections.deque(maxlen=_RECENT_MESSAGES)

    def reserve(self, size: int) -> np.ndarray:
        """Room for the next message. Pages are kept, since new ones cost more than the copy."""
        self._recent.append(size)
        held, needed = os.fstat(self.fd).st_size, max(*self._recent, _SMALLEST_BYTES)
        if not needed <= held <= 4 * needed:
            os.ftruncate(self.fd, needed + needed // 4)
        return self.view(size)

    def view(self, size: int) -> np.ndarray:
        if size > self._mapped.size:
            self._mapped = np.frombuffer(mmap.mmap(self.fd, 0), np.uint8)
        return self._mapped[:size]

    def empty(self) -> None:
        """Give the pages back. No message may be on its way."""
        os.ftruncate(self.fd, 0)

    def close(self) -> None:
        self._mapped = np.empty(0, np.uint8)
        os.close(self.fd)
