"""Summing a gradient over ranks, bucket by bucket, while the backward pass goes on.

Overlapped buckets have a transport and a thread of their own, so the loss's collectives cannot
come between them. NCCL needs one order over all its transports instead: there, a loss that has
communicated holds the buckets back until its backward pass is over.
"""

import concurrent.futures
import functools
import itertools
import time
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

from pxmap.backends import Array, dtypes
from pxmap.collectives import buckets, compression
from pxmap.collectives.buckets import Bucket, Load
from pxmap.collectives.flat_tree import FlatTree, Signature, Spec
from pxmap.mesh import background
from pxmap.mesh.group import Group, activity
from pxmap.transport.base import Method, Transport, pace
from pxmap.transport.reduction import Reduction

_OPERATION = "gradient"
# The first bucket should leave early and the last be short, but each has a fixed cost.
_WANTED_BUCKETS, _SMALLEST_BYTES, _SMALLEST_ON_GPU = 16, 2**20, 2**22

# By ranks: the reducer that has the thread, from its start until it has finished.
_overlapping: dict[tuple[int, ...], "GradReducer"] = {}


def plan_of_sums(flat: FlatTree) -> Signature:
    """The plan of an `Accumulator`'s sums of these arrays, which are at least float32."""
    specs = flat.signature.specs
    if all(spec.dtype.itemsize >= 4 for spec in specs):
        return flat.signature
    pairs = zip(specs, flat.arrays, strict=True)
    zeros = [(s, s.backend.cast(s.backend.zeros((), x), dtypes.wide(s.dtype))) for s, x in pairs]
    return flat.replace([s.backend.broadcast_to(zero, s.shape) for s, zero in zeros]).signature


def _total_bytes(plan: Signature) -> int:
    return sum(spec.nbytes for spec in plan.specs)


def _limit(group: Group, plan: Signature, smallest: int) -> float:
    return min(group.bucket_bytes, max(smallest, plan.derived(_total_bytes) / _WANTED_BUCKETS))


def _overlap_pays(group: Group, plan: Signature) -> bool:
    if not group.config.overlap or plan.derived(_total_bytes) <= _limit(
        group, plan, _SMALLEST_BYTES
    ):
        return False
    # On a window the ranks' own cores do all of the work, so there is no wait to hide.
    idle = group.transport.name != "shm" or group.links.spare_core or group.links.devices
    return bool(idle) and background.available()


def _in_order(
    plan: Signature, order: tuple[int, ...], limit: float, in_place: float
) -> list[Bucket]:
    """Buckets in the order in which they fill. Arrays that `order` lacks come last."""
    specs = plan.specs
    order += tuple(sorted(set(range(len(specs))) - set(order), reverse=True))
    sizes = [specs[k].nbytes for k in order]
    kinds = [k if specs[k].nbytes >= limit else str(specs[k].dtype) for k in order]
    # Nothing hides the last buckets, so they are smaller, and each leaves sooner.
    left = list(itertools.accumulate(reversed(sizes)))[::-1]
    tail = sum(nbytes > 1.5 * limit for nbytes in left)
    groups = buckets.plan_buckets(sizes[:tail], kinds[:tail], limit)
    last = buckets.plan_buckets(sizes[tail:], kinds[tail:], limit / 2)
    groups = sorted(groups + [[tail + i for i in at] for at in last], key=max)
    return [buckets.bucket_of(specs, [order[i] for i in at], in_place) for at in groups]


def _method(strategy: str, codec: compression.Codec | None) -> Method:
    def method(link: Transport, source: Any, out: Any, reduction: Reduction) -> None:
        way: Any = codec or type(link)
        if strategy == "all_gather" or (codec and strategy != "reduce_scatter" and link.size == 2):
            way.in_one_round(link, source, out, reduction)
        elif codec or strategy == "reduce_scatter":
            way.in_two_rounds(link, source, out, reduction)
        else:
            link.in_any_order(source, out, reduction)

    return method


class GradReducer:
    """One gradient's sum over a group of several ranks, all of which make one at the same point.

    `plan` describes the gradient's arrays, which are float arrays of one framework. `owner` names
    it from step to step, for its order and its compression error. If `overlapping`, give it arrays
    with `add` or `watch` as they come. Then call `finish`, or after a failure `abandon`.
    """

    #: May be replaced until the first array is given.
    reduction = Reduction()
    overlapping = False

    def __init__(
        self, group: Group, plan: Signature, owner: Hashable, overlap: bool = True
    ) -> None:
        self.group, self.plan, config = group, plan, group.config
        self._framework: Any = plan.specs[0].backend
        self._arrays: dict[int, Array] = {}
        self._started: list[tuple[Load, concurrent.futures.Future[float] | None]] = []
        self._memory: dict[Hashable, Any] = {}
        self._abandoned = False
        overlap = overlap and _overlap_pays(group, plan)
        if overlap or config.compression or config.strategy != "auto" or group.links.devices:
            if overlap or config.compression:
                self._memory = compression.memory_of((group.ranks, config, plan.digest, owner))
            self._agree(overlap)
        else:
            self._transport = group.ready()
        if not self.overlapping:
            limits = group.bucket_bytes, self._transport.in_place_bytes
            self._buckets = plan.derived(buckets.reduction_buckets, *limits)

    def _agree(self, overlap: bool) -> None:
        group, plan, config, memory = self.group, self.plan, self.group.config, self._memory
        earlier = _overlapping.get(group.ranks)
        failed = earlier if earlier and (earlier._abandoned or earlier._memory is memory) else None
        options = {f"Config.{n}": repr(getattr(config, n)) for n in ("compression", "strategy")}
        own = (
            plan.derived(buckets.home),
            overlap and earlier is failed,
            len(failed._started) if failed else 0,
            memory.get("order hash"),
        )
        digest = plan.digest, *options.values()
        shared = group.handshake(_OPERATION, digest, lambda: plan.describe("params") | options, own)
        homes, willing, started, hashes = zip(*shared, strict=True)
        if failed:
            failed._catch_up(max(started))
        self.overlapping = all(willing)
        self._transport = group.ready(homes, _OPERATION if self.overlapping else "collectives")
        if not self.overlapping:
            return
        if None in hashes or len(set(hashes)) > 1:
            # A rank that had no rows, or took another branch, has seen less of the order.
            memory["order"] = order = max(
                group.all_gather_object(_OPERATION, memory.get("seen", ())), key=len
            )
            memory["order hash"] = hash(order) if order else None
        smallest = _SMALLEST_ON_GPU if self._transport.is_async else _SMALLEST_BYTES
        limits = _limit(group, plan, smallest), self._transport.in_place_bytes
        self._buckets = plan.derived(_in_order, memory["order"], *limits)
        self._seen: list[int] = []
        self._missing = [set(bucket.packed + bucket.apart) for bucket in self._buckets]
        self._bucket_of = {k: missing for missing in self._missing for k in missing}
        self._activity, self._held = activity[0], False
        _overlapping[group.ranks] = self

    @property
    def only_copies(self) -> bool:
        """Whether `finish` would copy every array, and overwrite none."""
        return not self.overlapping and not any(bucket.apart for bucket in self._buckets)

    @property
    def given(self) -> set[int]:
        """The arrays that the backward pass has added so far, if `overlapping`."""
        return set(self._seen)

    def release(self) -> None:
        """What has been communicated so far came in one order on all ranks, so it holds nothing."""
        self._activity = activity[0]

    def watch(
        self, leaves: list[Array], change: Callable[[int, Array], Array] | None = None
    ) -> list[Array]:
        """The leaves to differentiate, from which the backward pass will `add` what it can.

        `change(k, gradient)` gives what is added instead, or None.
        """

        def arrived(k: int, gradient: Array | None) -> None:
            if gradient is None:  # it is lazy, and only its turn is known
                self._seen.append(k)
            elif (x := change(k, gradient) if change else gradient) is not None:
                self.add(k, x)

        return self._framework.watch(leaves, arrived, self._memory["order hash"] is None)

    def add(self, k: int, gradient: Array) -> None:
        """Give array `k` of the plan, once. It is only read, and must not change until `finish`."""
        if not self.overlapping:
            self._arrays[k] = gradient
            return
        if not self._seen:
            self._held = self._transport.on_device and activity[0] != self._activity
        self._seen.append(k)
        self._arrays[k] = gradient
        self._bucket_of[k].remove(k)
        while not self._held and (n := len(self._started)) < len(self._buckets):
            if self._missing[n]:
                break
            self._start(n)

    def _load(self, n: int, in_place: Container[int] = ()) -> Load:
        bucket, specs, arrays = self._buckets[n], self.plan.specs, self._arrays
        members = bucket.packed + bucket.apart
        for k in itertools.filterfalse(arrays.__contains__, members):
            arrays[k] = self._zeros(specs[k])
        self._framework.evaluate(list(map(arrays.__getitem__, members)))
        return Load(bucket, specs, arrays, self._transport.on_device, in_place)

    def _zeros(self, spec: Spec) -> Array:
        memory = buckets.memory(spec.backend, self._transport.on_device)
        output = memory.output(spec.shape, spec.dtype, spec.device)
        output.host[...] = 0
        return output.finish()

    def _start(self, n: int) -> None:
        # Never in place: a gradient may share memory with one that the backward pass still needs.
        load = self._load(n)
        for k in load.bucket.packed + load.bucket.apart:
            del self._arrays[k]
        if load.bucket.packed:
            load.drop_packed(self.plan)
        if self._transport.is_async:
            self._reduce_aside(n, load)
            self._started.append((load, None))
        else:
            lane = background.lane(self.group.ranks)
            self._started.append((load, lane.submit(self._reduce_aside, n, load)))

    def _reduce_aside(self, n: int, load: Load) -> float:
        start = time.perf_counter()
        pace.relaxed = lambda: 0 < len(self._started) < len(self._buckets)
        try:
            with self._transport.side_stream():
                self._reduce(n, load, self.reduction)
        finally:
            del pace.relaxed
        if not self._transport.is_async:  # or the device may not have read them yet
            load.drop_sources()
        return time.perf_counter() - start

    def _reduce(self, n: int, load: Load, reduction: Reduction) -> None:
        group, bucket, transport = self.group, load.bucket, self._transport
        codecs = self._codecs(n) if group.config.compression else [None] * len(load.pairs)

        def reduce() -> None:
            for (source, out), codec in zip(load.pairs, codecs, strict=True):
                transport.reduce_by(_method(group.config.strategy, codec), source, out, reduction)
                if codec:
                    group.counters[_OPERATION].saved += out.nbytes - codec.wire_bytes(len(out))

        group.run(_OPERATION, bucket.nbytes, reduce)

    def _codecs(self, n: int) -> Sequence[compression.Codec | None]:
        """One for each of the bucket's buffers. What they remember fits only the same buckets."""
        memory, layout = self._memory, (self._buckets, self._transport)
        if n == 0 and memory.get("layout") != layout:
            make = functools.partial(compression.codec_for, self.group.config.compression)
            firsts = [bucket.apart + bucket.packed[:1] for bucket in self._buckets]
            memory["codecs"] = [[make(self.plan.specs[k].dtype) for k in at] for at in firsts]
            memory["layout"] = layout
        return memory["codecs"][n]

    def finish(self, grads: Sequence[Array | None], divisor: float = 1) -> list[Array]:
        """The sums, over `divisor` as well, in private memory.

        `grads` has the arrays that were not added, which may be overwritten. None means zeros.
        """
        if not self.overlapping:
            return self._finish_here(grads, divisor)
        for k, x in enumerate(grads):
            if x is not None and k in self._bucket_of[k]:
                self._arrays[k] = x
        self._memory["seen"] = tuple(dict.fromkeys(self._seen))
        self._catch_up(len(self._buckets))
        results: list[Array] = [None] * len(grads)
        for load, _ in self._started:
            if divisor != 1:
                for _, out in load.pairs:
                    Reduction(divisor=divisor)(out, [out])
            load.unload(results)
        self._started.clear()
        return results

    def _catch_up(self, count: int) -> None:
        """Start the first `count` buckets, wait for them, and give the thread back."""
        for n in range(len(self._started), count):
            self._start(n)  # MLX computes a bucket here, while the one before it travels
        start = time.perf_counter()
        seconds = sum(future.result() for _, future in self._started if future)
        self._transport.wait_stream()
        self.group.counters[_OPERATION].hidden += max(seconds - (time.perf_counter() - start), 0)
        del _overlapping[self.group.ranks]

    def _finish_here(self, grads: Sequence[Array | None], divisor: float) -> list[Array]:
        results, lent = list(grads), self._arrays
        self._arrays = {k: x for k, x in enumerate(grads) if x is not None} | lent
        self._framework.evaluate(list(self._arrays.values()))
        in_place = {k for bucket in self._buckets for k in bucket.apart if k not in lent}
        if in_place:  # all arrays are asked, as a packed one may share memory with one of these
            writable = self._framework.writable(list(self._arrays.values()))
            in_place &= set(itertools.compress(self._arrays, writable))
        if (
            not self._transport.on_device
        ):  # a buffer is then a copy, unless the array is on the host
            in_place = {k for k in in_place if self.plan.specs[k].device in ("cpu", "mlx")}
        background.drain()
        reduction = self.reduction._replace(divisor=self.reduction.divisor * divisor)
        for n in range(len(self._buckets)):
            load = self._load(n, in_place)
            self._reduce(n, load, reduction)
            load.unload(results)
        self._arrays = {}
        return results

    def abandon(self) -> None:
        """Give up. Ranks may have started different buckets; the next reducer evens that out."""
        self._abandoned = True
        self._arrays.clear()
