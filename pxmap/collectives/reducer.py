"""`GradReducer`: the sum of a gradient over ranks, as an all-reduce or as a reduce-scatter.

Buckets that overlap the backward pass have a transport and a thread of their own, so the loss's
collectives cannot come between them. NCCL needs one order over all its communicators instead.
There, a loss that has communicated holds the buckets back. They leave only where all ranks are
known to be, before the backward of each of its collectives, and `flush` starts the rest.
"""

import abc
import contextlib
import dataclasses
import functools
import itertools
import operator
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import ModuleType

import numpy as np

from pxmap.backends import Array, devices, dtypes
from pxmap.collectives.buckets import Bucket, BucketPlan, Load, Pools, SplitBucket
from pxmap.collectives.flat_tree import Signature
from pxmap.mesh import background
from pxmap.mesh.group import Group
from pxmap.mesh.scope import Context
from pxmap.runtime import runtime
from pxmap.transport.base import Buffer, Buffers, Transport, empty
from pxmap.transport.reduction import Reduction

_OPERATION = "gradient"
# The first bucket should leave early and the last be short, but each has a fixed cost.
_WANTED_BUCKETS, _SMALLEST_BYTES, _SMALLEST_ON_GPU = 16, 2**20, 2**22
# The error that compression feeds back is as large as the gradient, so only a few are kept.
_MOST_HISTORIES = 8
_BLOCK = 128  # values that share a scale
_SMALLEST_SCALE = 1e-37


class Codec(abc.ABC):
    """Compresses one buffer's sums, step after step. All ranks decode the same bytes, so agree."""

    @abc.abstractmethod
    def wire_bytes(self, count: int) -> int: ...

    @abc.abstractmethod
    def encode(self, xp: ModuleType, values: Buffer, place: int) -> Buffer:
        """Bytes. `place` names these values from one step to the next."""

    @abc.abstractmethod
    def decode(self, xp: ModuleType, wire: Buffer, count: int) -> Buffer: ...


class Compressed(Transport):
    """`link`, with all that it moves encoded. It serves one sum, of the codec's own buffer."""

    def __init__(self, link: Transport, codec: Codec) -> None:
        self.link, self.codec, self._places = link, codec, itertools.count()
        self.index, self.size, self.xp = link.index, link.size, link.xp
        self.piece_bytes = link.piece_bytes

    def _encode(self, values: Buffer) -> Buffer:
        # Every step makes the same calls, so their order names the values.
        return self.codec.encode(self.xp, values, next(self._places))

    def swap(self, sends: Buffers) -> list[Buffer]:
        own = sends[self.index]
        same = all(x is own for x in sends)
        wires = [self._encode(own)] * self.size if same else list(map(self._encode, sends))
        return [self.codec.decode(self.xp, wire, len(own)) for wire in self.link.swap(wires)]

    def all_gather(self, own: Buffer, recvs: Buffers) -> None:
        wire = self._encode(own)
        wires = [empty(wire, self.codec.wire_bytes(len(x))) for x in recvs]
        self.link.all_gather(wire, wires)
        for target, wire in zip(recvs, wires, strict=True):
            target[...] = self.codec.decode(self.xp, wire, len(target))


class Bfloat16(Codec):
    def wire_bytes(self, count: int) -> int:
        return 2 * count

    def _dtype(self, xp: ModuleType) -> object:
        return dtypes.by_name("bfloat16") if xp is np else xp.bfloat16

    def encode(self, xp: ModuleType, values: Buffer, place: int) -> Buffer:
        narrow = xp.empty(len(values), dtype=self._dtype(xp), device=values.device)
        Reduction()(narrow, [values])
        return narrow.view(xp.uint8)

    def decode(self, xp: ModuleType, wire: Buffer, count: int) -> Buffer:
        return xp.asarray(wire.view(self._dtype(xp)), dtype=xp.float32)


class Int8(Codec):
    """Each block is rounded to 255 levels. What the rounding loses is added to the next step's."""

    def __init__(self) -> None:
        self._residuals: dict[int, Buffer] = {}

    def wire_bytes(self, count: int) -> int:
        return -(-count // _BLOCK) * (_BLOCK + 4)

    def _views(self, xp: ModuleType, wire: Buffer) -> tuple[Buffer, Buffer]:
        blocks = len(wire) // (_BLOCK + 4)
        scales, levels = wire[: 4 * blocks].view(xp.float32), wire[4 * blocks :].view(xp.int8)
        return scales.reshape(blocks, 1), levels.reshape(blocks, _BLOCK)

    @np.errstate(all="ignore")
    def encode(self, xp: ModuleType, values: Buffer, place: int) -> Buffer:
        wire = xp.empty(self.wire_bytes(len(values)), dtype=xp.uint8, device=values.device)
        if not len(values):
            return wire
        scales, levels = self._views(xp, wire)
        if place not in self._residuals:
            self._residuals[place] = xp.zeros(levels.shape, dtype=xp.float32, device=wire.device)
        x = self._residuals[place]
        head = x.reshape(-1)[: len(values)]
        head += values
        work = xp.abs(x)
        # Sizes are ordered as their bits are, with NaN last, and integers compare faster.
        largest = xp.amax(work.view(xp.int32), 1).view(xp.float32)
        scales[:, 0] = xp.clip(largest / 127, _SMALLEST_SCALE, None)
        xp.divide(x, scales, out=work)
        levels[...] = xp.round(work, out=work)
        work *= scales
        x -= work
        # The scale of a block with inf or NaN tells every rank. Later steps must not inherit it.
        x[~xp.isfinite(largest)] = 0
        return wire

    @np.errstate(all="ignore")
    def decode(self, xp: ModuleType, wire: Buffer, count: int) -> Buffer:
        if not count:
            return xp.empty(0, dtype=xp.float32, device=wire.device)
        scales, levels = self._views(xp, wire)
        return (levels * scales).reshape(-1)[:count]


def codec_for(compression: str | None, dtype: np.dtype) -> Codec | None:
    """A new codec, unless it would save nothing. Complex numbers travel as they are."""
    if dtype.kind == "c" or not compression:
        return None
    codec = Int8() if compression == "int8" else Bfloat16()
    return codec if codec.wire_bytes(_BLOCK) < _BLOCK * dtype.itemsize else None


def has_none(grads: Sequence[Array | None]) -> bool:
    return any(map(operator.is_, grads, itertools.repeat(None)))  # `in` would compare the values


@dataclasses.dataclass
class _History:
    """What a gradient keeps from one step to the next."""

    #: The order in which this rank's last backward pass gave the arrays.
    seen: tuple[int, ...] = ()
    #: The order that the ranks have settled on. It is empty until one of them has seen any.
    order: tuple[int, ...] = ()
    #: Whether this rank's last loss had collectives with a backward.
    coupled: bool = False
    #: A codec for each flat buffer, with the error that it has still to send.
    codecs: dict[Bucket, list[Codec | None]] = dataclasses.field(default_factory=dict)


class _Reducers:
    """The process's state of its gradients."""

    def __init__(self) -> None:
        self.history = functools.lru_cache(_MOST_HISTORIES)(lambda key: _History())
        #: By ranks: the reducer that has their thread, from its start until it has finished.
        self.overlapping: dict[tuple[int, ...], GradReducer] = {}


def any_under_way() -> bool:
    """Whether this rank has queued buckets on its accelerator that others may not have yet."""
    running = runtime.state(_Reducers).overlapping.copy().values()
    return any(x._started and x.on_accelerator for x in running)


class GradReducer:
    """One gradient's sum over a group of several ranks, all of which make one at the same point.

    The gradient has float arrays of one framework. If its plan has layouts, each rank gets its own
    parts of the sums; otherwise every rank gets them whole. If `overlapping`, give it arrays with
    `add` or `watch` as they come, and `flush` the rest. Then call `finish`, or after a failure
    `abandon`.

    Args:
        owner: names a gradient that comes once a step. None keeps nothing for a later one.
        overlap: whether buckets may leave during the backward pass.
        wide: the gradients of half types come as float32.
        exact: leave the gradient uncompressed, whatever the mesh's `Config` says.
        in_step: the caller has the ranks compare their trees just before `finish`.
    """

    #: May be replaced until the first array is given.
    reduction = Reduction()
    overlapping = _abandoned = False
    #: How many buckets have left during the backward pass.
    _started = 0

    def __init__(
        self,
        group: Group,
        plan: BucketPlan | Signature,
        owner: Hashable,
        overlap: bool = True,
        *,
        wide: bool = False,
        exact: bool = False,
        in_step: bool = True,
    ) -> None:
        plan = plan if isinstance(plan, BucketPlan) else plan.derived(BucketPlan.of)
        self.plan = plan = plan.wide if wide else plan
        self.group, self._framework, config = group, plan.specs[0].backend, group.config
        self._pool = None if owner is None else runtime.state(Pools).gradients
        self._compression = None if exact else config.compression
        overlap = overlap and self._overlap_pays()
        if owner is None:
            # With no later step to take int8's error, bfloat16 is the safe choice.
            self._compression, self._history = self._compression and "bf16", _History()
        elif overlap or self._compression:
            key = group.links, config, plan.digest, owner
            self._history = runtime.state(_Reducers).history(key)
        if overlap:
            self._negotiate()
        elif not in_step or group.links.device_types:
            operation = "a sharded gradient" if plan.layouts else _OPERATION
            places = group.handshake(operation, plan.digest, plan.describe, plan.device)
            self._transport = group.ready(places)
        else:
            self._transport = group.ready()
        if not self.overlapping:
            self._buckets = plan.buckets(group.bucket_bytes, self._transport)

    def _limit(self, smallest: int) -> float:
        return min(self.group.bucket_bytes, max(smallest, self.plan.nbytes / _WANTED_BUCKETS))

    def _overlap_pays(self) -> bool:
        group = self.group
        if not group.config.overlap or self.plan.nbytes <= self._limit(_SMALLEST_BYTES):
            return False
        # On a window the ranks' own cores do all of the work, so there is no wait to hide.
        idle = group.transport.name != "shm" or group.links.spare_core or group.links.device_types
        return bool(idle) and group.transport.can_overlap and background.available()

    def _negotiate(self) -> None:
        """Settle with the other ranks whether the buckets overlap, and in which order."""
        group, plan, history = self.group, self.plan, self._history
        running = runtime.state(_Reducers).overlapping
        earlier = running.get(group.ranks)
        # An earlier reducer of the same gradient that never finished has failed too.
        has_failed = earlier and (earlier._abandoned or earlier._history is history)
        failed, order = earlier if has_failed else None, history.order and hash(history.order)
        own = plan.device, earlier is failed, failed._started if failed else 0, order
        shared = group.handshake(_OPERATION, plan.digest, plan.describe, (*own, history.coupled))
        places, willing, started, orders, coupled = zip(*shared, strict=True)
        if failed:  # the ranks may have started different numbers of its buckets
            failed._start_until(max(started))
            failed._wait()
        self.overlapping = all(willing)
        self._transport = group.ready(places, _OPERATION if self.overlapping else "collectives")
        if not self.overlapping:
            return
        if () in orders or len(set(orders)) > 1:
            # A rank that had no rows, or took another branch, has seen less of the order.
            history.order = max(group.all_gather_object(_OPERATION, history.seen), key=len)
        self.on_accelerator = self._transport.is_async
        limit = self._limit(_SMALLEST_ON_GPU if self.on_accelerator else _SMALLEST_BYTES)
        self._buckets = plan.buckets(limit, self._transport, history.order)
        self._arrays: list[Array | None] = [None] * len(plan.specs)
        #: The positions of the arrays that the backward pass has given so far.
        self.given: list[int] = []
        self._missing = [set(bucket.members) for bucket in self._buckets]
        self._missing_with = {k: missing for missing in self._missing for k in missing}
        #: For the buckets that have left: their buffers, and a function that waits for each.
        self._loads: list[list[Load]] = []
        self._waits: list[Callable[[], float]] = []
        self._activity, self._held = runtime.activity, False
        #: The loss's collectives; whether any rank expects some, and whether all have the same.
        self._collectives: list[tuple[str, str]] = []
        self._coupled, self._in_step = any(coupled), False
        running[group.ranks] = self

    @property
    def only_copies(self) -> bool:
        """Whether `finish` would copy every array, and overwrite none."""
        return not self.overlapping and self._buckets[-1].packed

    def finish(self, grads: Sequence[Array | None], divisor: float = 1) -> list[Array]:
        """The sums, over `divisor` as well, in private memory.

        `grads` has the arrays that were not added, which may be overwritten. None means zeros.
        """
        if self.overlapping:
            return self._finish_overlapped(grads, divisor)
        results = list(grads)
        if has_none(results):
            self._fill_with_zeros(results, range(len(results)))
        self._framework.evaluate(results)
        in_place = () if self._buckets[-1].packed else self._writable(results)
        if runtime.background:
            background.drain()
        op, weights, own_divisor, _ = self.reduction
        reduction = Reduction(op, weights, own_divisor * divisor, any_order=True)
        for bucket in self._buckets:
            loads = bucket.load(results, self._pool, in_place)
            reduce = functools.partial(self._reduce, bucket, loads, reduction)
            self.group.run(_OPERATION, bucket.nbytes, reduce)
            bucket.unload(loads, results)
        return results

    def _fill_with_zeros(self, arrays: list[Array | None], positions: Sequence[int]) -> None:
        for k in positions:
            if arrays[k] is None:
                arrays[k] = self.plan.specs[k].zeros(self._transport.on_device)

    def _writable(self, arrays: list[Array]) -> set[int]:
        """The positions of the arrays that can be summed where they lie."""
        device = self.plan.specs[0].device
        if self.plan.layouts or not (self._transport.on_device or devices.in_host_memory(device)):
            return set()
        apart = [k for bucket in self._buckets if not bucket.packed for k in bucket.members]
        return set(itertools.compress(apart, self._framework.writable([arrays[k] for k in apart])))

    def _reduce(self, bucket: Bucket, loads: list[Load], reduction: Reduction) -> None:
        transport, strategy = self._transport, self.group.config.strategy
        codecs = self._codecs(bucket) if self._compression else itertools.repeat(None)
        for (source, out, _), codec in zip(loads, codecs, strict=False):
            if isinstance(bucket, SplitBucket):
                link = Compressed(transport, codec) if codec else transport
                link.reduce_scatter(bucket.split(source), out, reduction)
            elif codec or strategy in ("all_gather", "reduce_scatter"):
                method = functools.partial(_all_reduce_by, strategy, codec)
                transport.reduce_by(method, source, out, reduction)
            else:
                transport.all_reduce(source, out, reduction)
            if codec:
                saved = source.nbytes - codec.wire_bytes(len(source))
                self.group.counters[_OPERATION].saved += saved

    def _codecs(self, bucket: Bucket) -> list[Codec | None]:
        history, make = self._history, functools.partial(codec_for, self._compression)
        if bucket not in history.codecs:  # the buckets are new, so the old errors fit nothing
            history.codecs = {x: [make(each.dtype) for each in x.layouts] for x in self._buckets}
        return history.codecs[bucket]

    # The rest is for a reducer that is `overlapping`.

    def release(self) -> None:
        """Say that the backward pass will not communicate, although the forward pass has."""
        self._activity, self._held = runtime.activity, False

    def watch(
        self, leaves: list[Array], change: Callable[[int, Array], Array] | None = None
    ) -> list[Array]:
        """The leaves to differentiate, from which the backward pass will `add` what it can.

        `change(k, gradient)` gives what is added instead, or None.
        """

        def arrived(k: int, gradient: Array | None) -> None:
            if gradient is None:  # it is lazy, and only its turn is known
                self.given.append(k)
            elif (x := change(k, gradient) if change else gradient) is not None:
                self.add(k, x)

        return self._framework.watch(leaves, arrived, not self._history.order)

    def add(self, k: int, gradient: Array) -> None:
        """Give array `k` of the plan, once. It is only read, and must not change until `finish`."""
        if not self.given:
            self._held = self._transport.on_device and runtime.activity != self._activity
        self.given.append(k)
        self._arrays[k] = gradient
        self._missing_with[k].remove(k)
        while not self._held and self._started < len(self._buckets):
            if self._missing[self._started]:
                break
            self._start_until(self._started + 1)

    def pace(self, collective: tuple[str, str], activity: int) -> Callable[[], Context]:
        """Note an operation of the loss and its axis, and give the context for its backward.

        `activity` is that of the rank before the operation began.
        """
        is_last = not self._collectives and activity == self._activity
        self._collectives.append(collective)
        return functools.partial(self._around_backward, is_last)

    def compare_losses(self) -> None:
        """Between the passes: find out if all ranks will come to the same collectives.

        It costs a handshake, so it is left out unless the step before had some.
        """
        own, self._history.coupled = self._collectives, bool(self._collectives)
        if self._coupled:
            shared = self.group.handshake("a gradient's buckets", None, dict, own)
            # A rank that waits for a message may be ahead of its sender.
            alone = any(operation in ("send", "recv") for operation, _ in own)
            self._in_step = shared.count(own) == len(shared) and not alone

    @contextlib.contextmanager
    def _around_backward(self, is_last: bool) -> Iterator[None]:
        """Start the buckets that are full on every rank. After the last collective, hold none."""
        if self._in_step:
            full = next((n for n, x in enumerate(self._missing) if x), len(self._buckets))
            self._start_until(min(self.group.handshake("a gradient's buckets", None, dict, full)))
        yield
        if self._in_step and is_last:
            self.release()

    def flush(self, grads: Sequence[Array | None]) -> None:
        """Start every bucket that has not left, with `grads` as for `finish`.

        Call it before waiting for another rank: that rank may be inside NCCL, which can hold its
        host until this rank has started the same bucket.
        """
        for missing in self._missing[self._started :]:
            for k in missing:
                self._arrays[k] = grads[k]
        self._start_until(len(self._buckets))

    def _start_until(self, count: int) -> None:
        for bucket in self._buckets[self._started : count]:
            self._fill_with_zeros(self._arrays, bucket.members)
            # MLX computes a bucket here, while the one before it travels.
            self._framework.evaluate(bucket.pick(self._arrays))
            # Never in place: a gradient may share memory with one that the backward pass needs.
            self._loads.append(loads := bucket.load(self._arrays, self._pool))
            for k in bucket.members:
                self._arrays[k] = None
            self._started += 1
            work = functools.partial(self._reduce_beside, bucket, loads)
            if self.on_accelerator:
                self._waits.append(self.plan.beside(work))
            else:
                self._waits.append(background.lane(self.group.ranks).submit(work).result)

    def _reduce_beside(self, bucket: Bucket, loads: list[Load]) -> float:
        """Reduce a bucket beside the computation, and return the seconds that a thread spent."""
        start, reduction = time.perf_counter(), self.reduction._replace(any_order=True)
        runtime.thread.relaxed = lambda: self._started < len(self._buckets)
        try:
            reduce = functools.partial(self._reduce, bucket, loads, reduction)
            self.group.run(_OPERATION, bucket.nbytes, reduce)
        finally:
            del runtime.thread.relaxed
        if self.on_accelerator:  # the device may not have read the sources yet
            return 0
        loads[:] = [(out, out, finish) for _, out, finish in loads]
        return time.perf_counter() - start

    def _wait(self) -> None:
        """Wait for the buckets that have been started, and give the thread back."""
        start, self._started = time.perf_counter(), len(self._buckets)  # no more will start
        seconds = sum(map(operator.call, self._waits))
        self.group.counters[_OPERATION].hidden += max(seconds - (time.perf_counter() - start), 0)
        del runtime.state(_Reducers).overlapping[self.group.ranks]

    def _finish_overlapped(self, grads: Sequence[Array | None], divisor: float) -> list[Array]:
        self._history.seen = tuple(dict.fromkeys(self.given))
        self.flush(grads)
        self._wait()
        results: list[Array] = [None] * len(grads)
        for bucket, loads in zip(self._buckets, self._loads, strict=True):
            for _, out, _ in loads if divisor != 1 else ():
                Reduction(divisor=divisor)(out, [out])
            bucket.unload(loads, results)
        self._loads, self._waits = [], []
        return results

    def abandon(self) -> None:
        """Give up. Ranks may have started different buckets; the next reducer evens that out."""
        self._abandoned, self._arrays = True, [None] * len(self.plan.specs)


def _all_reduce_by(
    strategy: str, codec: Codec | None, link: Transport, source: Buffer, out: Buffer, how: Reduction
) -> None:
    link = Compressed(link, codec) if codec else link
    if strategy == "all_gather" or (strategy != "reduce_scatter" and link.size == 2):
        link.in_one_round(source, out, how)
    else:
        link.in_two_rounds(source, out, how)
