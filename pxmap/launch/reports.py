"""How ranks and their watchdogs report to `pxmap run`.

On its own host they have a socket. From other hosts the reports travel in standard error, between
the script's own text, so each is marked, and short enough to be written in one piece.
"""

import json
import os
import re
import select
import signal
from typing import Any

_MARK = b"\0pxmap:"
_REPORT = re.compile(re.escape(_MARK) + rb"([^\0\n]*)\n")
_PIECE = 300  # characters; JSON may need 12 bytes for one, and a pipe takes 4,096 at once
_USUAL_CAUSES: dict[int, str] = {
    signal.SIGKILL: ", as happens when memory runs out",
    signal.SIGBUS: ", as happens when /dev/shm is full",
}


def readable(*fds: int, seconds: float) -> bool:
    """Wait until one has data or is closed. `select` would refuse descriptors from 1,024 up."""
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return bool(poll.poll(max(0, seconds) * 1000))


def ending(status: int) -> str:
    """How a process ended, from the status in its watchdog's report.

    >>> ending(3), ending(-11)
    ('exited with status 3', 'was killed by SIGSEGV')
    """
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    hint = _USUAL_CAUSES.get(-status, "")
    return f"was killed by {names.get(-status, f'signal {-status}')}{hint}"


class Reporter:
    def __init__(self, fd: int, rank: int) -> None:
        self.fd, self.rank, self.pid = fd, rank, os.getpid()

    def __call__(self, event: str, *details: object) -> bool:
        """Send a report, and return whether anyone is still listening."""
        if os.getpid() != self.pid:  # a forked child's fate is not the rank's
            return False
        try:
            os.write(self.fd, _MARK + json.dumps([self.rank, event, *details]).encode() + b"\n")
        except OSError:
            return False
        return True

    def text(self, text: str) -> None:
        for start in range(0, len(text), _PIECE):
            self("text", text[start : start + _PIECE])


class Reader:
    r"""Separates reports from the text around them.

    >>> reader = Reader()
    >>> reader.feed(b'50%\r\0pxmap:[1, "al'), reader.feed(b'ive"]\n51%')
    (([], b'50%\r'), ([[1, 'alive']], b'51%'))
    """

    def __init__(self) -> None:
        self.unread = b""

    def feed(self, data: bytes) -> tuple[list[list[Any]], bytes]:
        parts = _REPORT.split(self.unread + data)
        before, zero, after = parts[-1].rpartition(b"\0")
        self.unread = b""
        if zero and b"\n" not in after and _MARK.startswith((zero + after)[: len(_MARK)]):
            parts[-1], self.unread = before, zero + after
        reports = []
        for part in parts[1::2]:
            try:
                reports.append(json.loads(part))
            except ValueError:  # cut in two by another rank's output; what matters is repeated
                continue
        return reports, b"".join(parts[::2])
