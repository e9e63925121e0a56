"""The pool's processes, as the caller sees them: starting, talking to, watching and ending them.

Everything between them is an inherited descriptor with no name: a socket for each rank, files
for arrays, and a lifeline, whose closing tells the keepers to kill the ranks.
"""

import codecs
import collections
import contextlib
import json
import math
import os
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pxmap.errors import RankError
from pxmap.launch.environment import rank_environment
from pxmap.launch.mpiexec import find_mpiexec, local_command
from pxmap.launch.pool.memory import Mailbox, Recycler, nameless_file
from pxmap.launch.pool.messages import Rejoin, Reply, Request

_START_SECONDS = 300
# After one rank has failed, how long the others get to end the call before they are killed.
_GRACE_SECONDS = 3.5


class Pool:
    def __init__(self, size: int) -> None:
        self.size, self.calls = size, 0
        #: Why the ranks are gone, once they are.
        self.ended: str | None = None
        #: Keys of values that the ranks hold and the caller no longer does.
        self.dropped: collections.deque[Any] = collections.deque()
        self.caches: set[int] = set()
        self.surroundings: Any = None
        self.recycler = Recycler(messages=2)  # one call's results are the next one's arguments
        self._process: subprocess.Popen[bytes] | None = None
        self._files = contextlib.ExitStack()
        try:
            self._start()
            waiting, deadline = set(range(size)), time.monotonic() + _START_SECONDS
            while waiting:
                if time.monotonic() > deadline:
                    raise RankError(f"rank {min(waiting)} did not start in {_START_SECONDS} s")
                waiting -= {rank for rank, _ in self._receive(deadline)}
        except BaseException:
            self.close("they did not start")
            raise

    def _start(self) -> None:
        keep = self._files.enter_context
        with contextlib.ExitStack() as theirs:

            def pair() -> tuple[int, int]:
                ours, other = socket.socketpair()
                return ours.detach(), theirs.enter_context(other).fileno()

            lines = [pair() for _ in range(self.size)]
            self.channels = [keep(Connection(ours)) for ours, _ in lines]
            ours, lifeline = pair()
            self._lifeline = keep(socket.socket(fileno=ours))
            pipes = {name: os.pipe() for name in ("stdout", "stderr")}
            for reader, writer in pipes.values():
                self._files.callback(os.close, reader)
                theirs.callback(os.close, writer)
            boxes = [
                keep(contextlib.closing(Mailbox(nameless_file()))) for _ in range(self.size + 1)
            ]
            self.inbox, *self.outboxes = boxes
            theirs.callback(os.close, board := nameless_file())
            os.ftruncate(board, 8 * self.size)
            self._log = keep(open(nameless_file(), "a+", errors="replace"))  # noqa: SIM115

            channels, streams = [fd for _, fd in lines], [fd for _, fd in pipes.values()]
            inherited = [lifeline, board, *channels, *streams, *(box.fd for box in boxes)]
            files = {
                "lifeline": lifeline,
                "board": board,
                "channels": channels,
                "streams": streams,
                "inbox": self.inbox.fd,
                "outboxes": [box.fd for box in self.outboxes],
                "all": inherited,
                "path": [str(entry) for entry in sys.path],
            }
            keeper = Path(__file__).with_name("keeper.py")
            program = [sys.executable, "-I", "-S", str(keeper), json.dumps(files)]
            self._process = subprocess.Popen(
                local_command(find_mpiexec(), self.size, program),
                env=rank_environment(self.size, os.environ),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=inherited,
                start_new_session=True,  # Ctrl-C at the prompt is not for the ranks
            )
        self._selector = keep(selectors.DefaultSelector())
        for rank, channel in enumerate(self.channels):
            self._selector.register(channel, selectors.EVENT_READ, rank)
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in pipes}
        for name, (reader, _) in pipes.items():
            self._selector.register(reader, selectors.EVENT_READ, name)

    def alive(self) -> bool:
        """Whether every rank is still there. Only between calls."""
        if self.ended is None:
            try:
                list(self._receive(0))
            except RankError as error:
                self.close(str(error))
        return self.ended is None

    def take_dropped(self) -> list[Any]:
        return [self.dropped.popleft() for _ in range(len(self.dropped))]

    def tell(self, message: Any, ranks: Any = None) -> None:
        data = pickle.dumps(message, 5)
        for rank in range(self.size) if ranks is None else ranks:
            with contextlib.suppress(ConnectionError):  # reading will tell why
                self.channels[rank].send_bytes(data)

    def ask(self, request: Request) -> tuple[dict[int, Reply], bool]:
        """The replies in the order of their arrival, and whether the ranks are still in step."""
        self.tell(request)
        replies: dict[int, Reply] = {}
        asked: set[int] = set()
        rejoined, deadline = 0, math.inf
        while len(replies) < self.size or (asked and rejoined < self.size):
            if time.monotonic() > deadline:
                return replies, False
            for rank, message in self._receive(deadline):
                if isinstance(message, Reply):
                    replies[rank] = message
                elif message:
                    rejoined += 1
                else:
                    deadline = 0
            if failures := [reply.failure for reply in replies.values() if reply.failure]:
                if any(failure.is_rank_error for failure in failures):
                    return replies, False
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
                self.tell(Rejoin(), replies.keys() - asked)
                asked = set(replies)
        return replies, True

    def _receive(self, deadline: float) -> Iterator[tuple[int, Any]]:
        """Wait for messages, and meanwhile pass on what the ranks print."""
        seconds = None if deadline == math.inf else max(0, deadline - time.monotonic())
        ready = [key for key, _ in self._selector.select(seconds)]
        for key in sorted(ready, key=lambda key: isinstance(key.data, int)):
            if isinstance(key.data, str):
                self._forward(key)
                continue
            try:
                yield key.data, self.channels[key.data].recv()
            except (EOFError, OSError):
                self.forward_output()
                raise RankError(self._cause_of_death()) from None

    def forward_output(self) -> None:
        for key, _ in self._selector.select(0):
            if isinstance(key.data, str):
                self._forward(key)

    def _forward(self, key: selectors.SelectorKey) -> None:
        # Through sys.stdout and in the calling thread, which is how a notebook knows the cell.
        text = self._decoders[key.data].decode(os.read(key.fd, 2**20))
        if text and (stream := getattr(sys, key.data)):
            with contextlib.suppress(OSError, ValueError):
                stream.write(text)
                stream.flush()

    def _cause_of_death(self) -> str:
        with contextlib.suppress(OSError, ValueError):
            rank, status = map(int, self._lifeline.recv(4096, socket.MSG_DONTWAIT).split()[:2])
            if status >= 0:
                return f"rank {rank} exited with status {status}"
            hint = ", which is also how a lack of memory ends" if status == -signal.SIGKILL else ""
            return f"rank {rank} was killed by {signal.Signals(-status).name}{hint}"
        self._log.seek(0)
        return f"the ranks' launcher ended. {self._log.read().strip()}".strip()

    def close(self, reason: str) -> None:
        """Kill the ranks, and wait until they are gone."""
        self.ended = self.ended or reason
        self._files.close()
        self.recycler.clear()
        if self._process:
            try:
                self._process.wait(timeout=2)
            except subprocess.TimeoutExpired:
                self._process.kill()  # its proxy then kills any rank that is left
                self._process.wait()

    def disown(self) -> None:
        """In a forked child, whose copy of the lifeline would keep the ranks alive."""
        self.ended = self.ended or "they belong to the process that this one was forked from"
        self._process = None
        self._files.close()
