"""The arrays of a `send` on an accelerator, which stay there until their receiver asks for them.

NCCL's send holds up its stream until the receive, and its first one holds the host too. Another
thread cannot make it either: calls that run side by side may deadlock, even on two communicators.
So the sender keeps a copy, and the thread that computes sends it when it next waits for any rank.
The receiver is then known to be waiting, so the transfer has one place in the order of both.

A sender that does not come to such a wait may depend on its receiver in ways that pxmap cannot
see. A courier thread therefore sends through host memory what has been asked for in vain.
"""

import collections
import functools
import pickle
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from pxmap import backends
from pxmap.backends import Array, devices
from pxmap.collectives import reducer
from pxmap.collectives.flat_tree import Spec
from pxmap.mesh import background, job
from pxmap.mesh.group import Group, pair_transport
from pxmap.runtime import runtime
from pxmap.transport.base import Channel

# Under the time that a rank is given to deliver once it has left a call of the pool.
PATIENCE_SECONDS = 0.25
_POLL_SECONDS = 0.02


class Place(NamedTuple):
    """A rank's accelerator: its name there, and what tells it from the other ranks'."""

    device: str
    card: bytes


def place_of(group: Group, specs: Sequence[Spec]) -> Place | None:
    """The first accelerator that holds any of these arrays, if NCCL may carry them from there."""
    device = next((x.device for x in specs if devices.is_async(x.device)), None)
    if device is None or group.kind not in ("auto", "nccl") or not background.available():
        return None
    from pxmap.transport.process_groups import identity

    return Place(device, identity(device)) if devices.kind(device) == job.gpu_type() else None


def _in_order() -> bool:
    """Whether this rank has no call to NCCL, made or coming, whose place others do not know."""
    latest = runtime.background
    return not reducer.any_under_way() and (not latest or latest.done())


def _channel(group: Group, sender: int) -> Channel:
    return group.messages(f"parcels from {sender}")


def _transfer(group: Group, peer: int, places: list[Place], xs: list[Array], sending: bool) -> None:
    """`places` has the sender's, then the receiver's."""
    own, other = group.ranks[group.index], group.ranks[peer]
    ranks = (own, other) if sending else (other, own)
    homes = {rank: place.device for rank, place in zip(ranks, places, strict=True)}
    link = pair_transport(homes, group.config.timeout)
    link.transfer(1 - link.index, [x.view(-1) for x in xs], sending)


class _Parcel:
    def __init__(self, group: Group, peer: int, place: Place, arrays: list[Array]) -> None:
        self.group, self.peer, self.place = group, peer, place
        self.backend = backends.of(arrays[0])
        self.arrays = [self.backend.on_device.pack([x]) for x in arrays]
        # The current stream may soon be waiting for the receiver.
        self.queue = self.backend.on_device.fork(place.device)

    def send_directly(self, channel: Channel, there: Place) -> None:
        self.queue(list)()  # the current stream need not be the one that made the copies
        channel.post(self.peer, b"direct")
        call = functools.partial(
            _transfer, self.group, self.peer, [self.place, there], self.arrays, True
        )
        self.group.run("send", sum(x.nbytes for x in self.arrays), call)

    def send_through_host(self, channel: Channel) -> None:
        buffers = self.queue(lambda: list(map(self.backend.host, self.arrays)))()
        channel.post(self.peer, b"host", buffers)
        self.group.counters["send"].bytes += sum(x.nbytes for x in buffers)


class _Route:
    """The parcels for one receiver, which asks for them in order."""

    def __init__(self, channel: Channel, peer: int) -> None:
        self.channel, self.peer = channel, peer
        self.parcels = collections.deque[_Parcel]()
        #: The request for the first parcel: since when, and to which accelerator, if any.
        self.request: tuple[float, Place | None] | None = None
        #: Whether the parcels have left unasked.
        self.emptied = False

    def look(self) -> None:
        self.channel.unfinished()  # MPI moves data only while it is being called
        if (self.emptied or (self.parcels and not self.request)) and self.channel.has_note(
            self.peer
        ):
            there = pickle.loads(self.channel.take_note(self.peer))
            self.request = None if self.emptied else (time.monotonic(), there)

    def answer(self, there: Place | None) -> None:
        parcel, self.request = self.parcels.popleft(), None
        if there:
            parcel.send_directly(self.channel, there)
        else:
            parcel.send_through_host(self.channel)


class _Office:
    """This process's parcels."""

    def __init__(self) -> None:
        self.routes: dict[tuple[Channel, int], _Route] = {}
        self.lock, self.closing = threading.Lock(), threading.Event()
        #: Whether the thread that computes awaits an answer, and whether it is in a transfer.
        self.asking = self.busy = False

    def keep(self, parcel: _Parcel) -> None:
        channel, first = _channel(parcel.group, parcel.group.index), not self.routes
        with self.lock:
            route = self.routes.setdefault((channel, parcel.peer), _Route(channel, parcel.peer))
            route.parcels.append(parcel)
        if first:
            runtime.meanwhile, world = self.serve, job.world()
            courier = threading.Thread(target=self._deliver, name="pxmap-courier", daemon=True)
            courier.start()
            world.before_exit.insert(0, self._empty)
            world.after_exit += [self.closing.set, courier.join]
        self.serve()

    def serve(self) -> None:
        """Answer the requests that have come. Only for the thread that computes."""
        if self.busy:
            return
        self.busy, call = True, runtime.thread.call
        try:
            with self.lock:
                for route in self.routes.values():
                    route.look()
                    # In a circle of ranks that ask each other, one must receive before it sends.
                    later = self.asking and route.channel.ranks[route.peer] < job.rank()
                    if route.request and not later:
                        route.answer(route.request[1] if _in_order() else None)
        finally:
            self.busy, runtime.thread.call = False, call

    def _deliver(self) -> None:
        while not self.closing.wait(_POLL_SECONDS) and not runtime.stall:
            with self.lock:
                for route in self.routes.values():
                    route.look()
                    since, there = route.request or (0, None)
                    hope = there and _in_order() and time.monotonic() < since + PATIENCE_SECONDS
                    if route.request and not hope:
                        route.answer(None)

    def _empty(self) -> None:
        """At exit. The courier goes on taking requests, since Gloo's send waits for that."""
        with self.lock:
            for route in () if runtime.stall else self.routes.values():
                while route.parcels:
                    route.answer(None)
                    route.emptied = True
                route.channel.flush()


def keep(group: Group, peer: int, place: Place, arrays: list[Array]) -> None:
    """Hold a copy of the arrays, which lie at `place`, until `peer` calls `fetch`."""
    runtime.state(_Office).keep(_Parcel(group, peer, place, arrays))


def fetch(group: Group, peer: int, there: Place, specs: Sequence[Spec]) -> list[Array]:
    """The next arrays that `peer` has kept for this rank, as `specs` describes them."""
    office, channel = runtime.state(_Office), _channel(group, peer)
    here = place_of(group, specs) if len({x.device for x in specs}) == 1 and _in_order() else None
    if here and (
        here.card == there.card or devices.kind(here.device) != devices.kind(there.device)
    ):
        here = None

    def receive() -> list[Array]:
        office.asking = True
        channel.post(peer, pickle.dumps(here))
        answer, office.busy = channel.take_note(peer), True
        channel.unfinished()
        if here and answer == b"direct":
            xs = [x.backend.on_device.output(x.shape, x.dtype, x.device).host for x in specs]
            _transfer(group, peer, [there, here], xs, sending=False)
            return xs
        outputs = [x.backend.output(x.shape, x.dtype, x.device) for x in specs]
        channel.take(peer, [output.host.ravel() for output in outputs])
        return [output.finish() for output in outputs]

    try:
        return group.run("recv", sum(x.nbytes for x in specs), receive)
    finally:
        office.asking = office.busy = False
