"""The messages between the stages during one call. Sending never waits.

Each stage's last message, to every other, says that it has ended or why it failed. So all of
them return or all of them raise, and the channel is left empty.
"""

import collections
import contextlib
import threading
import time
import traceback
from collections.abc import Hashable, Sequence
from types import TracebackType
from typing import Any, NamedTuple, Self

from pxmap import backends
from pxmap.backends import Backend
from pxmap.collectives.flat_tree import PLAIN_VALUES, FlatTree
from pxmap.collectives.messages import Message, Messenger
from pxmap.errors import RankError, UsageError
from pxmap.mesh import background
from pxmap.mesh.group import Group
from pxmap.runtime import runtime
from pxmap.tree import Tree

_END, _FAILED = "end", "failed"
_POLL_SECONDS = 0.0005
# A stage that has failed waits only briefly: the others may be held up by a third rank.
_FAREWELL_SECONDS = 5


class _Calls(collections.Counter[tuple[int, ...]]):
    """How many calls each set of ranks has begun. Every message carries its call's number."""


class Home(NamedTuple):
    """Where a stage computes."""

    backend: Backend
    device: str


def find_home(flats: Sequence[FlatTree]) -> Home:
    """Where the first array of a framework is, or else the host."""
    for flat in flats:
        for backend, (first, *_) in flat.signature.by_backend.items():
            if backend.has_autodiff:
                return Home(backend, flat.signature.specs[first].device)
    return Home(backends.named("numpy"), "numpy")


class Mailbox:
    """A context for one call. Messages have keys, and may be collected in any order."""

    def __init__(self, group: Group, home: Home) -> None:
        self.group, self.home = group, home
        self.peers = [peer for peer in range(group.size) if peer != group.index]
        self.arrived: dict[tuple[int, Hashable], Message] = {}
        #: The stages, this one among them, that have sent their last message.
        self.ended: set[int] = set()
        #: The first failure that this stage heard of: whether it was the user's, and its text.
        self.failure: tuple[bool, str] | None = None
        self.sending, self.receiving = threading.Lock(), threading.Lock()
        self.courier: threading.Thread | None = None

    def __enter__(self) -> Self:
        if self.peers:
            self.messenger = Messenger(self.group, "pipeline", "pipeline ", "pipeline wait")
            calls = runtime.state(_Calls)
            self.call = calls[self.group.ranks] = calls[self.group.ranks] + 1
            # Within a host a transfer is one copy by the receiver, so a thread would gain nothing.
            if self.group.transport.name != "shm" and background.available():
                self.closing = threading.Event()
                self.courier = threading.Thread(target=self._deliver, daemon=True)
                self.courier.start()
        return self

    def put(self, peer: int, key: Hashable, flat: FlatTree, extra: Any = None) -> None:
        """Start sending a tree, whose arrays must not change, and a small Python value."""
        for i in flat.signature.others + flat.signature.sharded:
            if not isinstance(flat.leaves[i], PLAIN_VALUES):
                raise UsageError(
                    f"pipeline: output{flat.signature.names[i]} is a "
                    f"{type(flat.leaves[i]).__name__}, which cannot pass to another stage. Use "
                    "arrays, numbers, strings and None, in dicts, lists, tuples and dataclasses."
                )
        flat.evaluate()  # outside the lock, so that the courier goes on while MLX computes
        with self.sending:
            self.messenger.post(peer, flat, (self.call, key, extra), self.home.device)

    def get(self, peer: int, key: Hashable) -> tuple[FlatTree, Any]:
        """Wait for what `peer` put under this key."""
        while (peer, key) not in self.arrived:
            with self.receiving:
                if self.failure:
                    raise (UsageError if self.failure[0] else RankError)(self.failure[1])
                if (peer, key) not in self.arrived:
                    self._receive(peer)
        message = self.arrived.pop((peer, key))
        return message.unpack(*self.home), message.extra[-1]

    def finish(self, value: Tree, extra: Any) -> tuple[list[Tree], list[Any]]:
        """Give every stage this one's last tree and value, and return those of all."""
        flat = FlatTree.of(value)
        for peer in self.peers:
            self.put(peer, _END, flat, extra)
        self.ended.add(self.group.index)
        stages = range(self.group.size)
        ends = [self.get(peer, _END) if peer in self.peers else (flat, extra) for peer in stages]
        return [x.treedef.unflatten(x.leaves) for x, _ in ends], [extra for _, extra in ends]

    def _receive(self, peer: int) -> None:
        message = self.messenger.next(peer)
        self.messenger.fill(peer, message)
        call, key, extra = message.extra
        if call != self.call:
            return  # left over from a call that failed
        if key in (_END, _FAILED):
            self.ended.add(peer)
        if key == _FAILED:
            self.failure = self.failure or extra
        self.arrived[peer, key] = message

    def _poll(self) -> None:
        """Move the sends along, and receive what is ready."""
        channel = self.messenger.channel
        for peer in self.peers:
            with self.receiving:
                with self.sending:
                    channel.unfinished()
                    ready = peer not in self.ended and channel.has_note(peer)
                if ready:
                    self._receive(peer)

    def _deliver(self) -> None:
        """Between hosts, MPI moves data only while it is being called, at both ends."""
        try:
            while not self.closing.wait(_POLL_SECONDS):
                self._poll()
        except Exception as error:
            self.failure = self.failure or (False, f"a pipeline transfer failed: {error}")

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self.courier:
            self.closing.set()
            if error is None:
                self.courier.join()
        if self.peers and error is None:
            self.messenger.flush()
        elif self.peers and isinstance(error, Exception):
            with contextlib.suppress(RankError):  # the first error says more
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        if self.group.index not in self.ended:
            text = "".join(traceback.format_exception(error)).rstrip()
            own = isinstance(error, UsageError), f"stage {self.group.index} failed:\n{text}"
            for peer in self.peers:
                self.put(peer, _FAILED, FlatTree.of(None), self.failure or own)
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while not self.ended.issuperset(self.peers) and time.monotonic() < deadline:
            self._poll()
            time.sleep(_POLL_SECONDS)
