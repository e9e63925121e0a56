"""The messages between stages."""

import collections
import contextlib
import functools
import threading
import time
import traceback
from collections.abc import Hashable, Iterable, Sequence
from types import TracebackType
from typing import Any, NamedTuple, Self

from pxmap import backends
from pxmap.backends import Array, Backend, devices
from pxmap.collectives.api import Message, Messenger
from pxmap.collectives.flat_tree import PLAIN_VALUES, FlatTree, placed
from pxmap.errors import RankError, UsageError
from pxmap.mesh import background
from pxmap.mesh.group import Group
from pxmap.pipeline.layers import StageAssignment, pick
from pxmap.runtime import runtime
from pxmap.transport.base import Transport
from pxmap.tree import Tree

_END, _FAILED, _READY = "end", "failed", "ready"
_POLL_SECONDS = 0.0005
# A stage that has failed waits only briefly: the others may be held up by a third rank.
_FAREWELL_SECONDS = 5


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


def offered(home: Home) -> str | None:
    """What a stage tells the others for `find_link`."""
    return home.device if devices.is_async(home.device) else None


def find_link(group: Group, places: Sequence[str | None]) -> Transport | None:
    """What carries arrays between the stages' accelerators, if they all have one."""
    linked = group.size > 1 and all(places) and (transport := group.ready(places)).is_async
    return transport if linked else None


class _Calls(collections.Counter[tuple[int, ...]]):
    """How many calls each set of ranks has begun. Every message carries its call's number."""


class Mailbox:
    """A context for the stages' messages during one call. Each has a key.

    Each stage's last message, to every other, says that it has ended or why it failed. So all of
    them return or all of them raise, and the channel is left empty.

    Through the host, sending never waits. With a `link` between accelerators, only the shapes go
    that way. NCCL's send blocks until its receive is reached, and nothing may overtake it, so all
    stages must make their transfers in one order. A sender first waits for its receiver to say that
    it is ready, so that a stage that fails leaves no transfer without its other half.
    """

    def __init__(self, group: Group, home: Home, link: Transport | None = None) -> None:
        self.group, self.home, self.link = group, home, link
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
            if self.group.transport.name != "shm" and not self.link and background.available():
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
        device, direct = self.home.device, bool(self.link)
        arrays = zip(flat.signature.specs, flat.arrays, strict=True) if direct else ()
        staying = [spec.backend.on_device.host(x) for spec, x in arrays if spec.device == device]
        with self.sending:
            self.messenger.post(peer, flat, (self.call, key, extra), device, direct)
        if staying:
            self.get(peer, (_READY, key))
            self._transfer(peer, staying, sending=True)

    def accept(self, peer: int, key: Hashable) -> None:
        """Wait for what `peer` put under this key, and keep it for `get`."""
        while (peer, key) not in self.arrived:
            with self.receiving:
                if self.failure:
                    raise (UsageError if self.failure[0] else RankError)(self.failure[1])
                if (peer, key) not in self.arrived:
                    self._receive(peer)
        message, (backend, device) = self.arrived[peer, key], self.home
        if len(message.buffers) < len(message.slots):
            awaited = {
                x.position: backend.on_device.output(x.shape, x.dtype, device).host
                for x in message.slots
                if x.direct
            }
            message.buffers.update(awaited)
            self.put(peer, (_READY, key), FlatTree.of(None))
            self._transfer(peer, list(awaited.values()), sending=False)

    def get(self, peer: int, key: Hashable) -> tuple[FlatTree, Any]:
        """The tree and the value that `peer` put under this key."""
        self.accept(peer, key)
        message = self.arrived.pop((peer, key))
        return message.unpack(*self.home), message.extra[-1]

    def exchange(
        self, key: str, outgoing: dict[int, FlatTree], senders: Iterable[int], extra: Any = None
    ) -> dict[int, tuple[FlatTree, Any]]:
        """Put and get, by peer. Where sending waits, the stages send in turn."""
        for peer in senders if self.link else ():
            if peer < self.group.index:
                self.accept(peer, key)
        for peer, flat in outgoing.items():
            self.put(peer, key, flat, extra)
        if key == _END:
            self.ended.add(self.group.index)
        return {peer: self.get(peer, key) for peer in senders}

    def finish(self, value: Tree, extra: Any) -> tuple[list[Tree], list[Any]]:
        """Give every stage this one's last tree and value, and return those of all."""
        flat = FlatTree.of(value)
        found = self.exchange(_END, dict.fromkeys(self.peers, flat), self.peers, extra)
        ends = [found.get(stage, (flat, extra)) for stage in range(self.group.size)]
        return [x.treedef.unflatten(x.leaves) for x, _ in ends], [extra for _, extra in ends]

    def lend(self, assignment: StageAssignment, arrays: list[Array]) -> list[Array]:
        """The arrays, with those that this stage borrows filled in."""
        lent = {peer: FlatTree.of(pick(arrays, ks)) for peer, ks in assignment.lent.items()}
        for peer, (weights, _) in self.exchange("weights", lent, assignment.borrowed).items():
            arrays = placed(arrays, assignment.borrowed[peer], weights.leaves)
        return arrays

    def repay(self, assignment: StageAssignment, grads: dict[int, Array]) -> None:
        """Move the gradients of borrowed arrays to their owners."""
        borrowed = assignment.borrowed.items()
        owed = {peer: FlatTree.of({k: grads.pop(k, None) for k in ks}) for peer, ks in borrowed}
        for repaid, _ in self.exchange("gradients", owed, assignment.lent).values():
            for spec, x in zip(repaid.signature.specs, repaid.arrays, strict=True):
                [k] = spec.path
                grads[k] = x if grads.get(k) is None else grads[k] + x

    def _transfer(self, peer: int, arrays: list[Array], sending: bool) -> None:
        assert self.link
        call = functools.partial(self.link.transfer, peer, [x.view(-1) for x in arrays], sending)
        operation = self.messenger.sending if sending else self.messenger.receiving
        self.group.run(operation, sum(x.nbytes for x in arrays), call)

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
        if self.link or self.group.index not in self.ended:  # a sender may be waiting for it
            text = "".join(traceback.format_exception(error)).rstrip()
            own = isinstance(error, UsageError), f"stage {self.group.index} failed:\n{text}"
            for peer in self.peers:
                self.put(peer, _FAILED, FlatTree.of(None), self.failure or own)
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while not self.ended.issuperset(self.peers) and time.monotonic() < deadline:
            self._poll()
            time.sleep(_POLL_SECONDS)
