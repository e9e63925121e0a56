"""The ranks along an axis: their transports, their handshake, and what counts and watches calls."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import operator
import os
import pickle
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from pxmap.backends import devices
from pxmap.errors import MismatchError, RankError, UsageError
from pxmap.mesh import background, job
from pxmap.mesh.mesh import Mesh
from pxmap.mesh.options import Config
from pxmap.runtime import runtime
from pxmap.transport import custom, diagnostics
from pxmap.transport.base import ONE_ROUND_BYTES, Channel, Transport
from pxmap.transport.mlx_transport import MlxTransport, MlxWorld

T = TypeVar("T")
Describe: TypeAlias = Callable[[], dict[str, str]]
#: What `Config.transport` holds.
Kind: TypeAlias = str | custom.Transport

# The options that decide what a later call sends, which every handshake therefore compares.
_SETTINGS = ("bucket_mb", "compression", "strategy", "overlap")
# Along several axes at once, the first of these that any of them asks for, after a user's own.
_PRIORITY = ("mpi", "gloo", "nccl", "shm", "auto")
# Windows and process groups are never closed, since that would need all of their ranks at once.
_MOST_SUBGROUPS = 4


class _Opened:
    """What this process has opened. All meshes share it."""

    def __init__(self) -> None:
        self.channels: dict[tuple[tuple[int, ...], str], Channel] = {}
        self.links: dict[tuple[tuple[int, ...], Kind], Links] = {}
        #: By the rank and the device at each end.
        self.pairs: dict[tuple[tuple[int, str], ...], Transport] = {}
        #: How many of the links are those of a subgroup.
        self.subgroups = 0


def open_messages(ranks: Sequence[int], purpose: str, timeout: float) -> Any:
    """A lasting channel on the job's own connection. Opening it involves no other rank."""
    channels, ranks = runtime.state(_Opened).channels, tuple(ranks)
    if (ranks, purpose) not in channels:
        channels[ranks, purpose] = channel = job.world().channel(ranks, purpose)
        job.world().before_exit.append(channel.flush)
    channels[ranks, purpose].timeout = timeout
    return channels[ranks, purpose]


def pair_transport(homes: dict[int, str], timeout: float) -> Transport:
    """The transport between the accelerators of two ranks. Both, and no others, must call it."""
    pairs, ends = runtime.state(_Opened).pairs, tuple(sorted(homes.items()))
    if ends not in pairs:
        control = open_messages(sorted(homes), "pair", timeout)
        pairs[ends] = _tensor_transport(control, str(ends), homes[job.rank()], job.on_one_host())
    pairs[ends].timeout = timeout
    return pairs[ends]


def _tensor_transport(control: Channel, name: str, device: str, one_host: bool) -> Transport:
    from pxmap.transport.process_groups import TensorTransport

    if device != "cpu" and job.on_one_host():  # NCCL reads this once, for all of its groups
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return TensorTransport(job.world(), control, name, device, one_host)


class Links:
    """The transports of one `kind` among `ranks`. All of the ranks must open them together.

    Each `lane` is apart from the others, so that threads on different lanes need no common order.
    """

    def __init__(self, ranks: tuple[int, ...], kind: Kind, axis: str, timeout: float) -> None:
        self.ranks, self.kind, self.axis = ranks, kind, axis
        self.control: Channel = open_messages(ranks, "collectives", timeout)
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
        if isinstance(kind, str) and (kind == "gloo" or job.launch().name == "torchrun"):
            self.device_types.add("cpu")
        if kind in ("auto", "nccl") and gpus[0] and len(set(gpus)) == 1:
            self.device_types.add(gpus[0])
        if job.has_mpi():
            from pxmap.transport.mpi import find_hosts

            self.hosts = find_hosts(open_messages(ranks, "collectives", timeout))
            self.one_host = len(self.hosts) == 1
        else:
            self.one_host = job.on_one_host()

    def _warn(self, choice: str, reason: str) -> None:
        if self.control.index == 0 and reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f'pxmap uses {choice} along "{self.axis}": {reason}', stacklevel=2)

    def host(self, lane: str) -> Transport:
        """The transport for host memory."""
        if lane not in self._on_host:
            self._on_host[lane] = self._open(lane)
        return self._on_host[lane]

    def _open(self, lane: str) -> Transport:
        ranks, timeout = self.ranks, self.control.timeout
        if not isinstance(self.kind, str):
            return custom.CustomTransport(self.kind, self.control)
        if isinstance(world := job.world(), MlxWorld) and self.kind != "gloo":
            if self.kind in ("shm", "mpi"):
                self._warn("MLX's links", f'"{self.kind}" needs MPI, which this job does not start')
            messages = open_messages(ranks, lane, timeout)
            return MlxTransport(world, messages) if world.group else messages
        if job.launch().name == "torchrun":
            if self.kind in ("shm", "mpi"):
                self._warn("Gloo", f'"{self.kind}" needs MPI, which torchrun does not start')
            return open_messages(ranks, lane, timeout)
        if self.kind == "gloo":
            from pxmap.transport.process_groups import Connection, GlooChannel, open_store

            where = open_store(world, self.control, lane, self.one_host)
            connect = functools.partial(Connection, *where, ranks, world.rank)
            channel = GlooChannel(world, world.with_deadline(connect, ranks, timeout), ranks, lane)
            world.before_exit.append(channel.flush)
            return channel
        if self.kind == "shm" and not self.one_host:
            self._warn("MPI between hosts", "the ranks are on several hosts")
        everyone = open_messages(ranks, lane, timeout)
        if self.kind == "mpi" or len(self.hosts) == len(ranks):
            return everyone
        return self._with_windows(everyone, f"{lane} in {ranks}")

    def _with_windows(self, everyone: Channel, purpose: str) -> Transport:
        from pxmap.transport.mpi import HostsTransport, open_window

        host = next(host for host in self.hosts if everyone.index in host)
        near: Transport | None = None
        if len(host) > 1:
            neighbours = open_messages([self.ranks[r] for r in host], purpose, everyone.timeout)
            if not (near := open_window(neighbours)):
                self._warn("plain MPI", "shared memory has no room for a window")
                near = neighbours
        if near and self.one_host:
            return near
        row = host.index(everyone.index)
        across = [self.ranks[host[row]] for host in self.hosts if row < len(host)]
        whole_row = len(across) == len(self.hosts)
        far = open_messages(across, purpose, everyone.timeout) if whole_row else None
        return HostsTransport(everyone, self.hosts, near, far)

    def on_device(self, lane: str, places: tuple[str, ...]) -> Transport | None:
        """The transport for tensors that lie on the device `places[r]` of each rank, if any."""
        usable = self.device_types.issuperset(map(devices.kind, places))
        if usable and (lane, places) not in self.on_devices:
            from pxmap.transport.process_groups import identity

            own, name, opened = places[self.control.index], f"{self.kind}/{lane}/{places}", None
            gpus = [gpu for gpu in self.control.share(identity(own)) if gpu]
            if len(set(gpus)) < len(gpus):
                self._warn("host memory", "ranks share a GPU, which NCCL does not allow")
            elif len(gpus) in (0, len(places)):
                opened = _tensor_transport(self.control, name, own, self.one_host)
            self.on_devices[lane, places] = opened
        return self.on_devices.get((lane, places))


class MessagesOnly(Links):
    """Links that leave nothing behind: all data goes through one channel of the job's own."""

    def __init__(self, control: Channel) -> None:
        self.control, self.device_types, self.on_devices = control, set(), {}

    def host(self, lane: str) -> Transport:
        return self.control


@dataclasses.dataclass(slots=True)
class Counter:
    """What `Mesh.stats` reports of one operation of one group."""

    calls: int = 0
    bytes: int = 0
    seconds: float = 0.0
    #: The part of `seconds` during which this rank went on with other work.
    hidden: float = 0.0
    #: The part of `bytes` that compression took away.
    saved: float = 0

    def report(self) -> dict[str, float]:
        return {
            "calls": self.calls,
            "bytes": self.bytes,
            "seconds": self.seconds,
            "waiting": max(self.seconds - self.hidden, 0.0),
            "compression": self.bytes / (self.bytes - self.saved) if self.saved else 1.0,
        }


class Group:
    """This rank and its peers along some axes. `index` is its position among `ranks`."""

    #: Whether `axis_index_groups` chose these ranks, as it may do anew for every call.
    is_subgroup = False

    def __init__(self, mesh: Mesh | None, axes: tuple[str, ...], ranks: tuple[int, ...]) -> None:
        self.mesh, self.axes, self.ranks = mesh, axes, ranks
        self.name = ",".join(axes)
        self.size = len(ranks)
        self.index = ranks.index(job.rank()) if self.size > 1 else 0
        self.config = mesh.config if mesh else Config()
        self.bucket_bytes = self.config.bucket_mb * 2**20
        self.counters: dict[str, Counter] = collections.defaultdict(Counter)
        self._settings = operator.attrgetter(*_SETTINGS)(self.config)
        #: How many bytes of data a handshake may carry: none until the transport is open.
        self.note_bytes: float = 0

    @functools.cached_property
    def shares(self) -> tuple[float, ...] | None:
        """The proportions in which the ranks take rows, unless they are equal."""
        axes = dict(self.mesh.axes) if self.mesh else {}
        if self.mesh is None or not any(axes[name].shares for name in self.axes):
            return None
        each = [axes[name].shares or (1,) * self.mesh.shape[name] for name in self.axes]
        return tuple(math.prod(shares) for shares in itertools.product(*each))

    @functools.cached_property
    def kind(self) -> Kind:
        """The transport that the axes ask for."""
        axes = dict(self.mesh.axes) if self.mesh else {}
        kinds = [axes[name].transport or self.config.transport for name in self.axes]
        return min(kinds, key=lambda kind: _PRIORITY.index(kind) if isinstance(kind, str) else -1)

    @functools.cached_property
    def links(self) -> Links:
        """The transports between these ranks. The first use waits for all of them."""
        background.drain()
        opened, kind = runtime.state(_Opened), self.kind
        if (self.ranks, kind) not in opened.links:
            if self.is_subgroup:
                control = job.world().channel(self.ranks, "collectives")
                control.timeout = self.config.timeout
                # Each rank has been in other subgroups, so they must agree whether this is kept.
                if not all(control.share(b"room" if opened.subgroups < _MOST_SUBGROUPS else b"")):
                    return MessagesOnly(control)
                opened.subgroups += 1
            opened.links[self.ranks, kind] = Links(self.ranks, kind, self.name, self.config.timeout)
        return opened.links[self.ranks, kind]

    @functools.cached_property
    def transport(self) -> Transport:
        """The transport of collectives on host memory."""
        transport = self.links.host("collectives")
        self.note_bytes = min(transport.note_bytes, ONE_ROUND_BYTES / self.size, self.bucket_bytes)
        return transport

    def messages(self, purpose: str) -> Channel:
        """A channel for messages between these ranks, apart from all others."""
        return open_messages(self.ranks, purpose, self.config.timeout)

    def run(
        self,
        operation: str,
        nbytes: int,
        call: Callable[[], T],
        counter: str = "",
        describe: Describe | None = None,
    ) -> T:
        """Count a call of a transport, and explain it if it stalls."""
        if runtime.forked and self.size > 1:
            job.refuse_worker(operation)
        if runtime.stall:  # the ranks are out of step, so this call could meet the wrong one
            raise RankError(f"{operation} cannot run after an earlier failure: {runtime.stall}")
        thread, counter = runtime.thread, counter or operation
        thread.call = operation, self.name, describe
        start = time.perf_counter()
        try:
            for watcher in runtime.watchers:
                call = functools.partial(
                    watcher.communicate, self, operation, counter, nbytes, call
                )
            return call()
        finally:
            if describe:  # it keeps arrays alive
                thread.call = operation, self.name, None
            runtime.activity += 1
            counted = self.counters[counter]
            counted.calls += 1
            counted.bytes += nbytes
            counted.seconds += time.perf_counter() - start

    def ready(self, places: Sequence[str | None] = (), lane: str = "collectives") -> Transport:
        """The transport, once earlier collectives have finished with it.

        It takes tensors if it can. `places` has the device of each rank's, or None for a rank
        whose arrays are not all tensors on one device.
        """
        if runtime.background:
            background.drain()
        transport = self.transport if lane == "collectives" else None
        if places and self.links.device_types and all(places):
            transport = self.links.on_device(lane, tuple(map(str, places))) or transport
        transport = transport or self.links.host(lane)
        transport.timeout = self.config.timeout  # other meshes use it too
        return transport

    def _share(self, note: bytes) -> list[bytes]:
        if runtime.background:
            background.drain()
        transport = self.transport
        transport.timeout = self.config.timeout
        return transport.share(note)

    def all_gather_object(self, operation: str, value: T) -> list[T]:
        """Every rank's small Python value. Only for ranks that are known to be in step."""
        if self.size == 1:
            return [value]
        note = pickle.dumps(value)
        notes = self.run(operation, len(note), functools.partial(self._share, note), "agree")
        return [value if other == note else pickle.loads(other) for other in notes]

    def handshake(self, operation: str, digest: object, describe: Describe, value: T) -> list[T]:
        """Check that all ranks are in this operation with this digest, and share `value`.

        `describe` gives what the digest stands for, by leaf; it runs only to explain an error.
        """
        if self.size == 1:
            return [value]
        key = operation, digest, self._settings
        note = pickle.dumps((key, value))
        share = functools.partial(self._share, note)
        values = []
        for other in self.run(operation, len(note), share, "agree", describe):
            other_key, other_value = (key, value) if other == note else pickle.loads(other)
            if other_key != key:
                raise self._mismatch(operation, describe)
            values.append(other_value)
        return values

    def _mismatch(self, operation: str, describe: Describe) -> MismatchError:
        settings = {f"Config.{name}": repr(getattr(self.config, name)) for name in _SETTINGS}
        settings["Config.bucket_mb"] = f"{self.config.bucket_mb:g}"
        own = operation, describe() | settings, diagnostics.user_line()
        return MismatchError(self._difference(self.all_gather_object(operation, own)))

    def _difference(self, views: Sequence[tuple[str, dict[str, str], str]]) -> str:
        (operation, first, line), rank = views[0], self.ranks[0]
        for other_rank, (other_operation, other, other_line) in zip(self.ranks, views, strict=True):
            where = f"Rank {rank} is at {line}, and rank {other_rank} at {other_line}."
            if other_operation != operation:
                return (
                    f'along "{self.name}", rank {rank} is in {operation} but rank {other_rank} is '
                    f"in {other_operation}. Every rank must make the same calls in the same order. "
                    f"{where}"
                )
            for leaf in first | other:
                if first.get(leaf) != other.get(leaf):
                    return (
                        f'{operation} along "{self.name}": {leaf} is {first.get(leaf, "missing")} '
                        f"on rank {rank} but {other.get(leaf, 'missing')} on rank {other_rank}. "
                        f"Every rank must pass the same keys, shapes, dtypes and options. {where}"
                    )
        return f'{operation} along "{self.name}": the ranks passed different trees'


def group_of(
    mesh: Mesh | None, axes: tuple[str, ...], index_groups: Sequence[Sequence[int]] | None = None
) -> Group:
    """The group along `axes`, or its part in `index_groups`. With no mesh it is this rank alone."""
    if mesh is None or not axes:
        return _alone(axes)
    if axes not in mesh._groups:
        mesh._check_job()
        mesh._groups[axes] = Group(mesh, axes, mesh._ranks_along(axes))
    whole = mesh._groups[axes]
    return whole if index_groups is None else _subgroup(whole, index_groups)


def _subgroup(whole: Group, index_groups: Sequence[Sequence[int]]) -> Group:
    """A group for one call. It is not kept, since every call may divide the axis anew."""
    if sorted(i for part in index_groups for i in part) != list(range(whole.size)):
        raise UsageError(
            f"axis_index_groups must hold each of the positions 0 to {whole.size - 1} "
            f"once, but is {index_groups}"
        )
    own = next(part for part in index_groups if whole.index in part)
    group = Group(whole.mesh, whole.axes, tuple(whole.ranks[i] for i in own))
    group.is_subgroup, group.counters = True, whole.counters
    return group


@functools.cache
def _alone(axes: tuple[str, ...]) -> Group:
    return Group(None, axes, (0,))


class Watcher:
    """Looks on while a rank works, as `px.trace` does. It must do the work by calling `call`."""

    def communicate(
        self, group: Group, operation: str, counter: str, nbytes: int, call: Callable[[], T]
    ) -> T:
        """One call of a transport. `counter` is its name in `mesh.stats()`."""
        return call()

    def compute(self, name: str, call: Callable[[], T]) -> T:
        """One call of a transform, or of another of pxmap's functions."""
        return call()


@contextlib.contextmanager
def watched(watcher: Watcher) -> Iterator[None]:
    runtime.watchers.append(watcher)
    try:
        yield
    finally:
        runtime.watchers.remove(watcher)


def watched_call(name: str, call: Callable[[], T]) -> T:
    for watcher in runtime.watchers:
        call = functools.partial(watcher.compute, name, call)
    return call()
