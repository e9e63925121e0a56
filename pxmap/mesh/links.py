"""Choosing and opening the transports between a set of ranks. Most are opened once and kept."""

import functools
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from pxmap.backends import devices
from pxmap.errors import UsageError
from pxmap.mesh import job
from pxmap.runtime import runtime
from pxmap.transport import custom
from pxmap.transport.base import Channel, Transport

if TYPE_CHECKING:
    from pxmap.transport.mpi import MpiTransport

#: What `Config.transport` holds.
Kind: TypeAlias = str | custom.Transport

# Along several axes at once, the first of these that any of them asks for.
_PRIORITY = ("mpi", "gloo", "nccl", "shm", "auto")
# Windows and process groups are never closed, since that would need all of their ranks at once.
_MOST_SUBGROUPS = 4


def preferred(kinds: Sequence[Kind]) -> Kind:
    """The one transport for axes that ask for these. A user's own comes first."""
    return min(kinds, key=lambda kind: _PRIORITY.index(kind) if isinstance(kind, str) else -1)


class _Opened:
    """What this process has opened. All meshes share it."""

    def __init__(self) -> None:
        self.channels: dict[tuple[tuple[int, ...], str], Channel] = {}
        self.links: dict[tuple[tuple[int, ...], Kind], Links] = {}
        #: How many of the links are those of a subgroup.
        self.subgroups = 0


def open_messages(ranks: tuple[int, ...], purpose: str) -> Channel:
    """A lasting channel on the job's own connection. Opening it involves no other rank."""
    channels = runtime.state(_Opened).channels
    if (ranks, purpose) not in channels:
        channels[ranks, purpose] = channel = job.world().channel(ranks, purpose)
        job.world().before_exit.append(channel.flush)
    return channels[ranks, purpose]


class Links:
    """The transports of one `kind` among `ranks`. All of the ranks must open them together.

    Each `lane` is apart from the others, so that threads on different lanes need no common order.
    """

    def __init__(self, ranks: tuple[int, ...], kind: Kind, axis: str, timeout: float) -> None:
        self.ranks, self.kind, self.axis = ranks, kind, axis
        self.control = open_messages(ranks, "collectives")
        self.control.timeout = timeout
        self._on_host: dict[str, Transport] = {}
        #: By lane, and by the device of each rank.
        self.on_devices: dict[tuple[str, tuple[str, ...]], Transport | None] = {}
        self._warned: set[str] = set()
        notes = self.control.share(bytes([job.has_spare_core()]) + (job.gpu_type() or "").encode())
        self.spare_core, gpus = all(x[0] for x in notes), [x[1:].decode() for x in notes]
        if kind == "nccl" and "" in gpus:
            lacking = ranks[gpus.index("")]
            raise UsageError(
                f'transport="nccl" along "{axis}" needs a CUDA GPU on every rank, and a torch that '
                f'has NCCL and is imported, but rank {lacking} lacks them. Use "auto".'
            )
        #: The types of device whose tensors can travel where they lie.
        self.device_types: set[str] = set()
        if isinstance(kind, str) and (kind == "gloo" or not job.has_mpi()):
            self.device_types.add("cpu")
        if kind in ("auto", "nccl") and gpus[0] and len(set(gpus)) == 1:
            self.device_types.add(gpus[0])
        if job.has_mpi():
            from pxmap.transport.window import find_hosts

            self.hosts = find_hosts(self._mpi(ranks, "collectives"))
            self.one_host = len(self.hosts) == 1
        else:
            self.one_host = job.on_one_host()

    def _warn(self, choice: str, reason: str) -> None:
        if self.control.index == 0 and reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f'pxmap uses {choice} along "{self.axis}": {reason}', stacklevel=2)

    def _mpi(self, ranks: Sequence[int], lane: str) -> "MpiTransport":
        channel: Any = open_messages(tuple(ranks), lane)
        channel.timeout = self.control.timeout
        return channel

    def host(self, lane: str) -> Transport:
        """The transport for host memory."""
        if lane not in self._on_host:
            self._on_host[lane] = self._open(lane)
        return self._on_host[lane]

    def _open(self, lane: str) -> Transport:
        if not isinstance(self.kind, str):
            return custom.CustomTransport(self.kind, self.control)
        if not job.has_mpi():
            if self.kind in ("shm", "mpi"):
                self._warn("Gloo", f'"{self.kind}" needs MPI, which torchrun does not start')
            return open_messages(self.ranks, lane)
        if self.kind == "gloo":
            from pxmap.transport import gloo

            world, ranks = job.world(), self.ranks
            where = gloo.open_store(world, self.control, lane, self.one_host)
            connect = functools.partial(gloo.Connection, *where, ranks, world.rank)
            connection = world.with_deadline(connect, ranks, self.control.timeout)
            channel = gloo.GlooChannel(world, connection, ranks, lane)
            world.before_exit.append(channel.flush)
            return channel
        if self.kind == "shm" and not self.one_host:
            self._warn("MPI between hosts", "the ranks are on several hosts")
        if self.kind == "mpi" or len(self.hosts) == len(self.ranks):
            return self._mpi(self.ranks, lane)
        return self._with_windows(lane)

    def _with_windows(self, lane: str) -> Transport:
        from pxmap.transport.window import HostsTransport, open_window

        everyone = self._mpi(self.ranks, lane)
        host = next(host for host in self.hosts if everyone.index in host)
        near: Transport | None = None
        if len(host) > 1:
            neighbours = self._mpi([self.ranks[r] for r in host], f"{lane} in {self.ranks}")
            if not (near := open_window(neighbours)):
                self._warn("plain MPI", "shared memory has no room for a window")
                near = neighbours
        if near and self.one_host:
            return near
        row = host.index(everyone.index)
        across = [self.ranks[host[row]] for host in self.hosts if row < len(host)]
        far = self._mpi(across, f"{lane} in {self.ranks}")
        return HostsTransport(
            everyone, self.hosts, near, far if far.size == len(self.hosts) else None
        )

    def on_device(self, lane: str, places: tuple[str, ...]) -> Transport | None:
        """The transport for tensors that lie on the device `places[r]` of each rank, if any."""
        usable = self.device_types.issuperset(map(devices.kind, places))
        if usable and (lane, places) not in self.on_devices:
            from pxmap.transport.tensors import TensorTransport, identity

            own, name, opened = places[self.control.index], f"{self.kind}/{lane}/{places}", None
            gpus = [gpu for gpu in self.control.share(identity(own)) if gpu]
            if len(set(gpus)) < len(gpus):
                self._warn("host memory", "ranks share a GPU, which NCCL does not allow")
            elif len(gpus) in (0, len(places)):
                if gpus and job.on_one_host():  # NCCL reads this once, for all of its groups
                    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
                opened = TensorTransport(job.world(), self.control, name, own, self.one_host)
            self.on_devices[lane, places] = opened
        return self.on_devices.get((lane, places))


class MessagesOnly(Links):
    """Links that leave nothing behind: all data goes through one channel of the job's own."""

    def __init__(self, control: Channel) -> None:
        self.control, self.device_types, self.on_devices = control, set(), {}

    def host(self, lane: str) -> Transport:
        return self.control


def open_links(
    ranks: tuple[int, ...], kind: Kind, axis: str, timeout: float, is_subgroup: bool
) -> Links:
    opened = runtime.state(_Opened)
    if (ranks, kind) not in opened.links:
        if is_subgroup:
            control = job.world().channel(ranks, "collectives")
            control.timeout = timeout
            # Each rank has been in other subgroups, so they must agree whether this one is kept.
            if not all(control.share(b"room" if opened.subgroups < _MOST_SUBGROUPS else b"")):
                return MessagesOnly(control)
            opened.subgroups += 1
        opened.links[ranks, kind] = Links(ranks, kind, axis, timeout)
    return opened.links[ranks, kind]
