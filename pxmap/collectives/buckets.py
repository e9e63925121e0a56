"""Grouping arrays into buckets, so that many of them cost one call of a transport."""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Self, TypeAlias, TypeVar

import numpy as np
import xxhash

from pxmap import backends
from pxmap.backends import Array, devices, dtypes
from pxmap.backends.flat_layout import BufferPool, FlatLayout
from pxmap.backends.optimizers import FUSED_BELOW_BYTES
from pxmap.backends.types import Shape
from pxmap.collectives.flat_tree import Signature, Spec, picker
from pxmap.mesh.group import Group
from pxmap.mesh.layout import Layout
from pxmap.runtime import runtime
from pxmap.transport.base import Buffer, Transport, empty
from pxmap.transport.reduction import Reduction
from pxmap.tree import show

T = TypeVar("T")
#: One flat buffer: what this rank gives, where the result goes, and what then gives its arrays.
Load: TypeAlias = tuple[Buffer, Buffer, Callable[[], list[Array]]]

_finish_of = operator.itemgetter(2)


class Pools:
    """The process's recycled memory. Each kind of work has a pool, as their sizes differ."""

    def __init__(self) -> None:
        self.weights, self.gradients = BufferPool(), BufferPool()
        # For one result after another, malloc does this itself below 32 MiB.
        self.results = BufferPool(smallest=2**25)


def plan_buckets(
    nbytes: Sequence[int], kinds: Sequence[Hashable], limit_bytes: float
) -> list[list[int]]:
    """Group consecutive arrays of each kind. An oversized array travels alone.

    Every rank must pass identical arguments.

    >>> plan_buckets([4, 4, 4, 16], "abaa", limit_bytes=8)
    [[0, 2], [1], [3]]
    """
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for i, (size, kind) in enumerate(zip(nbytes, kinds, strict=True)):
        bucket, held = filling.get(kind, ([], 0))
        if not bucket or held + size > limit_bytes:
            bucket, held = [], 0
            buckets.append(bucket)
        bucket.append(i)
        filling[kind] = bucket, held + size
    return buckets


def _runs(lengths: Sequence[int]) -> list[slice]:
    return [slice(a, b) for a, b in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


def _torch_computes_with(dtype: np.dtype) -> bool:
    return dtype.name in ("uint8", "bfloat16") or (dtype.kind in "bifc" and dtype.isbuiltin == 1)


def _flat_layout(specs: Sequence[Spec], on_device: bool) -> FlatLayout:
    places = [(spec.backend, spec.device) for spec in specs]
    return FlatLayout([spec.shape for spec in specs], specs[0].dtype, places, on_device)


class Bucket:
    """The arrays at some positions, which count as one call of a transport.

    If they are `packed`, they travel as one flat buffer. If not, each is a buffer of its own.
    """

    def __init__(self, plan: "BucketPlan", members: list[int], packed: bool, on_device: bool):
        self.members, self.pick, self.packed = members, picker(members), packed
        specs = self.pick(plan.specs)
        self.nbytes = sum(spec.nbytes for spec in specs)
        buffers = [specs] if packed else [[spec] for spec in specs]
        self.layouts = [_flat_layout(each, on_device) for each in buffers]

    def load(
        self, arrays: list[Array], pool: BufferPool | None, in_place: Container[int] = ()
    ) -> list[Load]:
        """The buffers of an all-reduce, which may overwrite the arrays at `in_place`."""
        if self.packed:
            buffer = self.layouts[0].pack(self.pick(arrays))
            return [(buffer, buffer, functools.partial(self.layouts[0].unpack, buffer))]
        loads = []
        for k, layout in zip(self.members, self.layouts, strict=True):
            source = layout.read(own := [arrays[k]])
            loads.append((source, *((source, own.copy) if k in in_place else layout.empty(pool))))
        return loads

    def unload(self, loads: list[Load], results: list[Array]) -> None:
        """Put the arrays that have arrived at their positions in `results`."""
        found = itertools.chain.from_iterable(map(operator.call, map(_finish_of, loads)))
        collections.deque(map(results.__setitem__, self.members, found), 0)  # no Python loop


class SplitBucket(Bucket):
    """Arrays of which each rank has a part: one, or several that are `packed`.

    A transport needs each rank's parts in one run, whereas a whole array needs its own parts in
    one run. So several arrays are reordered on the way.
    """

    def __init__(self, plan: "BucketPlan", members: list[int], packed: bool, on_device: bool):
        super().__init__(plan, members, packed, on_device)
        layouts, self._part_shapes = self.pick(plan.layouts), self.pick(plan.part_shapes)
        self._cut, [self._wholes] = layouts[0].splits[-1], self.layouts
        shapes, wholes = [layout.local_shape for layout in layouts], self._wholes
        self._parts = self._sums = FlatLayout(shapes, wholes.dtype, wholes.places, on_device)
        if plan.wide_sums:
            self._sums = FlatLayout(shapes, dtypes.FLOAT32, wholes.places, on_device)
        sizes = [list(map(math.prod, shapes)) for shapes in self._part_shapes]
        count, ranks = len(sizes), range(len(sizes[0]))
        #: Cuts a buffer in the transport's order into the run of each rank.
        self.split = _slicer(_runs([sum(each[r] for each in sizes) for r in ranks]))
        by_rank = _runs([each[r] for r in ranks for each in sizes])
        by_array = _runs([size for each in sizes for size in each])
        self._to_arrays = _slicer([run for i in range(count) for run in by_rank[i::count]])
        self._to_ranks = _slicer([run for r in ranks for run in by_array[r :: len(ranks)]])

    def load(
        self, arrays: list[Array], pool: BufferPool | None, in_place: Container[int] = ()
    ) -> list[Load]:
        """The buffers of a reduce-scatter."""
        own, wholes = self.pick(arrays), self._wholes
        source = _reordered(wholes.pack(own), self._to_ranks) if self.packed else wholes.read(own)
        return [(source, *self._sums.empty(pool))]

    def load_parts(self, parts: list[Array], pool: BufferPool | None) -> Load:
        """The buffers of an all-gather."""
        own, wholes = self._parts.read(self.pick(parts)), self._wholes
        if self.packed:
            gathered = empty(own, wholes.size)
            return own, gathered, lambda: wholes.unpack(_reordered(gathered, self._to_arrays))
        gathered, finish = wholes.empty(pool)
        if self._cut.kind != "dim":  # the other kinds arrive in order
            return own, gathered, finish

        def interleave() -> list[Array]:
            runs = zip(self.split(gathered), self._part_shapes[0], strict=True)
            whole = self._cut.join([run.reshape(shape) for run, shape in runs], wholes.shapes[0])
            gathered[:] = whole.reshape(-1)
            return finish()

        return own, gathered, interleave


def _slicer(runs: list[slice]) -> Callable[[Buffer], Sequence[Buffer]]:
    return operator.itemgetter(*runs) if len(runs) > 1 else lambda buffer: [buffer[runs[0]]]


def _reordered(buffer: Buffer, runs: Callable[[Buffer], Sequence[Buffer]]) -> Buffer:
    if not isinstance(buffer, np.ndarray) or not buffer.size:
        return backends.of(buffer).concatenate(runs(buffer), 0)
    # For short runs, memoryviews take a third of the time of numpy's own.
    items = buffer.view(f"V{buffer.itemsize}").data
    return np.frombuffer(bytearray().join(runs(items)), buffer.dtype)


class BucketPlan:
    """How some arrays travel. It is made once for a signature, and replayed by every call.

    With `layouts`, each rank has the part that the last cut of an array's layout gives it, and
    `specs` describes the arrays before that cut. With `wide_sums`, a reduce-scatter of half types
    gives float32.
    """

    def __init__(
        self, specs: list[Spec], layouts: Sequence[Layout] = (), wide_sums: bool = False
    ) -> None:
        self.specs, self.layouts, self.wide_sums = specs, list(layouts), wide_sums
        self.nbytes = sum(spec.nbytes for spec in specs)
        #: Where the arrays lie, if a process group could carry all of them from there.
        self.device: str | None = None
        if len({(s.backend, s.device) for s in specs}) == 1 and specs[0].backend.has_device_buffers:
            usual = all(map(_torch_computes_with, {spec.dtype for spec in specs}))
            self.device = specs[0].device if usual else None
        self.is_async = self.device is not None and devices.is_async(self.device)
        self._buckets: dict[Hashable, list[Bucket]] = {}

    @classmethod
    def of(cls, signature: Signature) -> Self:
        """Use it as `signature.derived(BucketPlan.of)`."""
        return cls(signature.specs)

    def beside(self, work: Callable[[], T]) -> Callable[[], T]:
        """If `is_async`: queue `work` beside the computation. Call the result before its use."""
        return self.specs[0].backend.on_device.beside(self.device, work)

    @functools.cached_property
    def wide(self) -> "BucketPlan":
        """The plan for sums of these arrays, in which half types have become float32."""
        specs = [spec._replace(dtype=dtypes.wide(spec.dtype)) for spec in self.specs]
        return BucketPlan(specs, self.layouts)

    @functools.cached_property
    def on_host(self) -> FlatLayout | None:
        """One layout for all of the arrays, if they have one dtype and lie in host memory."""
        here = all(devices.in_host_memory(spec.device) for spec in self.specs)
        alike = len({spec.dtype for spec in self.specs}) == 1
        return _flat_layout(self.specs, on_device=False) if here and alike else None

    @functools.cached_property
    def part_shapes(self) -> list[list[Shape]]:
        """For each array, the shape of each rank's part."""
        ranks = self.layouts[0].group(self.layouts[0].splits[-1].axes).size
        shapes = {
            x: [x.splits[-1].part_shape(x.parent_shape, r, ranks) for r in range(ranks)]
            for x in set(self.layouts)
        }
        return [shapes[x] for x in self.layouts]

    def describe(self) -> dict[str, str]:
        """What each array is, by name. It is the same on all ranks."""
        if not self.layouts:
            return {show(spec.path, "params"): str(spec) for spec in self.specs}
        pairs = zip(self.specs, self.layouts, strict=True)
        return {show(s.path, "tree"): f"{s.dtype}{list(x.shape)}, split {x}" for s, x in pairs}

    @functools.cached_property
    def digest(self) -> int:
        return xxhash.xxh3_64_intdigest(repr(self.describe()).encode())

    def buckets(
        self, limit_bytes: float, transport: Transport | None, order: tuple[int, ...] | None = None
    ) -> list[Bucket]:
        """The buckets, in the order in which they travel.

        With no `transport`, their buffers lie where the arrays do. `order` is that in which the
        arrays become ready, if each bucket is to leave as soon as it is full.
        """
        on_device = transport.on_device if transport else self.is_async
        key = limit_bytes, on_device, transport.in_place_bytes if transport else math.inf, order
        if (found := self._buckets.get(key)) is None:
            sizes, apart = [spec.nbytes for spec in self.specs], self._apart(key[2])
            # Where an array lies is each rank's own affair, so it cannot decide the bucket.
            kinds = list(zip([spec.dtype for spec in self.specs], apart, strict=True))
            if order is None:
                groups = plan_buckets(sizes, kinds, limit_bytes)
            else:
                groups = _as_they_fill(sizes, kinds, limit_bytes, order)
            make = SplitBucket if self.layouts else Bucket
            found = [make(self, at, len(at) > 1 and not apart[at[0]], on_device) for at in groups]
            if order is None:  # an array that is overwritten may share memory with a packed one
                found.sort(key=lambda bucket: not bucket.packed)
            self._buckets[key] = found
        return found

    def _apart(self, in_place_bytes: float) -> list[int]:
        """For each array: 0 if it may be packed, or else a number that its whole bucket has."""
        if not self.layouts:
            return [spec.nbytes >= in_place_bytes for spec in self.specs]
        # Small parts come back end to end, which is how the optimizer wants them.
        most = FUSED_BELOW_BYTES / self.specs[0].dtype.itemsize
        return [
            1 + k if layout.splits[-1].kind == "dim" or max(map(math.prod, shapes)) >= most else 0
            for k, (layout, shapes) in enumerate(zip(self.layouts, self.part_shapes, strict=True))
        ]


def _as_they_fill(
    sizes: list[int], kinds: Sequence[Hashable], limit: float, order: tuple[int, ...]
) -> list[list[int]]:
    """Buckets in the order in which they become full. Arrays that `order` lacks come last."""
    order += tuple(sorted(set(range(len(sizes))) - set(order), reverse=True))
    kinds = [k if sizes[k] >= limit else kinds[k] for k in order]
    sizes = [sizes[k] for k in order]
    # Nothing hides the last buckets, so they are smaller, and each leaves sooner.
    tail = sum(nbytes > 1.5 * limit for nbytes in itertools.accumulate(reversed(sizes)))
    groups = plan_buckets(sizes[:tail], kinds[:tail], limit)
    last = plan_buckets(sizes[tail:], kinds[tail:], limit / 2)
    groups = sorted(groups + [[tail + i for i in at] for at in last], key=max)
    return [sorted(order[i] for i in at) for at in groups]


def device_of(signature: Signature) -> str | None:
    """The device from which a process group could carry all of a tree's arrays."""
    return signature.derived(BucketPlan.of).device


def all_reduce(
    group: Group,
    transport: Transport,
    operation: str,
    signature: Signature,
    arrays: Sequence[Array],
    reduction: Reduction,
) -> list[Array]:
    """Each array reduced over the group, in new memory. The ranks must have compared the trees."""

    def reduce(loads: list[Load]) -> None:
        for source, out, _ in loads:
            transport.all_reduce(source, out, reduction)

    results, pool = list(arrays), runtime.state(Pools)
    for bucket in signature.derived(BucketPlan.of).buckets(group.bucket_bytes, transport):
        loads = bucket.load(results, pool.results)
        group.run(operation, bucket.nbytes, functools.partial(reduce, loads))
        bucket.unload(loads, results)
    return results
