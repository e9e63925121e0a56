"""Memory that the ranks of one Linux host all map: each writes its own runs, and reads all."""

import contextlib
import ctypes
import mmap
import os
import secrets
import weakref
from typing import Self

import numpy as np

from pxmap.transport.base import Transport

_PAGE_TABLE = "/proc/self/pagemap"
_PRESENT_OR_SWAPPED, _FROM_A_FILE = np.uint64(3 << 62), np.uint64(1 << 61)


class Common(mmap.mmap):
    """The mapping to write to. It lives for as long as an array is made of it.

    Readers get a second mapping, which is copy-on-write, so that nothing that they do can reach
    another rank.
    """

    name: bytes
    _for_reading: mmap.mmap | None
    _loan: "weakref.ref[np.ndarray] | None" = None

    @classmethod
    def open(cls, transport: Transport, nbytes: int) -> Self | None:
        """New memory, or None on all ranks if one cannot map it. All of them call it."""
        name, fd, opened = f"pxmap-{secrets.token_hex(8)}", None, None
        with contextlib.ExitStack() as cleanup:
            with contextlib.suppress(OSError, AttributeError):
                if transport.index == 0:  # unlike /dev/shm, it has no size limit in a container
                    cleanup.callback(os.close, fd := os.memfd_create(name))
                    os.fchmod(fd, 0o600)
                    os.ftruncate(fd, nbytes)
            note = transport.share(f"{name} /proc/{os.getpid()}/fd/{fd}".encode())[0]
            name, path = note.decode().split()
            with contextlib.suppress(OSError, ValueError):
                # In another container that number is another process.
                if name in os.readlink(path) and _writes_show():
                    cleanup.callback(os.close, fd := os.open(path, os.O_RDWR))
                    made = cls(fd, nbytes)
                    made.name, made._for_reading = note, mmap.mmap(fd, nbytes, mmap.MAP_PRIVATE)
                    opened = made
            return opened if all(transport.share(b"y" if opened else b"")) else None

    def lend(self) -> np.ndarray:
        """The bytes, to use at will. No rank may write to its runs until `recall`."""
        self.recall()
        if self._for_reading and _was_written(self._for_reading):
            self._for_reading = None
        if self._for_reading is None:  # this reader keeps or changes what it gets
            return np.frombuffer(self, np.uint8).copy()
        # Through a memoryview, so that every later view keeps `lent` alive.
        lent = np.frombuffer(memoryview(self._for_reading), np.uint8)
        self._loan = weakref.ref(lent)
        return lent

    def recall(self) -> None:
        """End the loan. If the reader still holds any of it, that becomes its own copy."""
        kept, self._loan = self._loan() if self._loan else None, None
        if kept is not None:
            kept[:: mmap.PAGESIZE] |= 0  # a write copies the page
            self._for_reading = None


def _writes_show() -> bool:
    """Whether the page table is readable and true: under an emulator it may be neither."""
    with mmap.mmap(-1, 1, mmap.MAP_PRIVATE) as page:
        before = _was_written(page)
        page[0] = 1
        return not before and _was_written(page)


def trim_heap() -> None:
    """Give the system the free memory in the middle of glibc's heap."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def _was_written(mapping: mmap.mmap) -> bool:
    """Whether some page may have become a copy. Only the kernel sees every kind of write."""
    first = np.frombuffer(mapping, np.uint8).ctypes.data // mmap.PAGESIZE
    count = -(-len(mapping) // mmap.PAGESIZE)
    try:
        with open(_PAGE_TABLE, "rb", buffering=0) as table:
            pages = np.frombuffer(os.pread(table.fileno(), 8 * count, 8 * first), np.uint64)
    except OSError:
        return True
    copied = (pages & _PRESENT_OR_SWAPPED != 0) & (pages & _FROM_A_FILE == 0)
    return len(pages) < count or bool(copied.any())
