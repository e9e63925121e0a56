"""Undoing one cut for many arrays at once, and its transpose."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from pxmap import backends
from pxmap.backends import Array, Backend
from pxmap.backends.types import Output
from pxmap.collectives import compression
from pxmap.collectives.buckets import blanks, home_of, memory, plan_buckets
from pxmap.collectives.flat_tree import Spec
from pxmap.mesh import background
from pxmap.mesh.group import Group
from pxmap.mesh.layout import Layout
from pxmap.transport.base import Buffer, Transport, empty
from pxmap.transport.reduction import Reduction
from pxmap.tree import show

_ALONE_BYTES = 128 * 1024  # from here on, one more call is cheaper than packing


def _runs(lengths: Sequence[int]) -> list[slice]:
    return [slice(a, b) for a, b in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


class _Bucket(NamedTuple):
    """Arrays that travel together: laid out rank by rank on the wire, and array by array here."""

    members: list[int]
    ranks: list[slice]  # each rank's run on the wire
    by_array: list[slice]  # runs of the wire that, joined, give the arrays end to end
    by_rank: list[slice]  # the reverse


def _bucket(members: list[int], sizes: Sequence[Sequence[int]]) -> _Bucket:
    count, ranks = len(members), len(sizes[0])
    wire = _runs([sizes[i][r] for r in range(ranks) for i in members])
    here = _runs([size for i in members for size in sizes[i]])
    return _Bucket(
        members,
        _runs([sum(sizes[i][r] for i in members) for r in range(ranks)]),
        [wire[r * count + i] for i in range(count) for r in range(ranks)],
        [here[i * ranks + r] for r in range(ranks) for i in range(count)],
    )


def _reordered(wire: Buffer, runs: list[slice]) -> Buffer:
    if not isinstance(wire, np.ndarray) or not wire.size:
        return backends.of(wire).concatenate(list(map(wire.__getitem__, runs)), 0)
    # For short runs, memoryviews take a third of the time of numpy's own.
    items = wire.view(f"V{wire.itemsize}").data
    return np.frombuffer(bytearray().join(map(items.__getitem__, runs)), wire.dtype)


class Transfer:
    """For arrays of one backend, device and dtype, whose last cuts are along the same axes."""

    def __init__(self, specs: Sequence[Spec], layouts: Sequence[Layout]) -> None:
        self.specs, self.layouts, self.backend = specs, layouts, specs[0].backend
        self.axes, self.home = layouts[0].splits[-1].axes, home_of(specs)
        self.on_gpu = (self.home or "").startswith("cuda")
        ranks = layouts[0].group(self.axes).size
        self.part_shapes = [
            [x.splits[-1].part_shape(x.parent_shape, r, ranks) for r in range(ranks)]
            for x in layouts
        ]
        self.sizes = [[math.prod(shape) for shape in shapes] for shapes in self.part_shapes]
        self.description = {
            show(spec.path, "tree"): f"{spec.dtype}{list(x.shape)}, split {x}"
            for spec, x in zip(specs, layouts, strict=True)
        }
        self.digest = xxhash.xxh3_64_intdigest(repr(self.description).encode())
        # A cache around a bound method would be a cycle, which only the collector frees.
        self._bucket_plans: dict[float, list[_Bucket]] = {}
        self._blank_arrays: dict[bool, list[Array]] = {}

    def _buckets(self, limit_bytes: float) -> list[_Bucket]:
        if limit_bytes not in self._bucket_plans:
            self._bucket_plans[limit_bytes] = self._plan_buckets(limit_bytes)
        return self._bucket_plans[limit_bytes]

    def _plan_buckets(self, limit_bytes: float) -> list[_Bucket]:
        nbytes = [sum(sizes) * self.specs[0].dtype.itemsize for sizes in self.sizes]
        kinds = [
            i if nbytes[i] >= _ALONE_BYTES or x.splits[-1].kind == "dim" else None
            for i, x in enumerate(self.layouts)
        ]
        return [
            _bucket(members, self.sizes) for members in plan_buckets(nbytes, kinds, limit_bytes)
        ]

    def _blanks(self, whole: bool) -> list[Array]:
        if whole not in self._blank_arrays:
            shapes = [x.parent_shape if whole else x.local_shape for x in self.layouts]
            self._blank_arrays[whole] = blanks([self.specs[0]._replace(shape=x) for x in shapes])
        return self._blank_arrays[whole]

    def _meet(self, group: Group, operation: str, home: str | None) -> Transport | None:
        """The transport, once the ranks have agreed; None for a rank alone."""
        homes = group.handshake(operation, self.digest, lambda: self.description, home)
        return group.ready(homes) if group.size > 1 else None

    def _memory(self, transport: Transport | None) -> Backend:
        return memory(self.backend, transport.on_device if transport else self.on_gpu)

    def _flat(self, memory: Backend, arrays: Sequence[Array], members: list[int]) -> Buffer:
        if len(members) == 1:
            return memory.host(arrays[members[0]]).reshape(-1)
        return memory.pack(list(map(arrays.__getitem__, members)))

    def gather(self, parts: Sequence[Array], ahead: bool = False) -> Callable[[], list[Array]]:
        """Gather, or with `ahead` only start to. Call the result to get the arrays."""
        group, (_, _, dtype, _, device) = self.layouts[0].group(self.axes), self.specs[0]
        self.backend.evaluate(parts)
        ahead = ahead and not self.on_gpu  # there, the host only queues the work
        transport = None if ahead else self._meet(group, "gather", self.home)
        memory, buckets = self._memory(transport), self._buckets(group.bucket_bytes)
        sends = [self._flat(memory, parts, bucket.members) for bucket in buckets]
        outputs = [
            memory.output(self.layouts[bucket.members[0]].parent_shape, dtype, device)
            if len(bucket.members) == 1
            else None
            for bucket in buckets
        ]
        wires = [
            output.host.reshape(-1) if output else empty(own, bucket.ranks[-1].stop)
            for bucket, own, output in zip(buckets, sends, outputs, strict=True)
        ]

        def communicate() -> None:
            link = self._meet(group, "gather", None) if ahead else transport
            for bucket, own, wire in zip(buckets, sends, wires, strict=True):
                if link is None:
                    wire[:] = own
                    continue
                call = functools.partial(link.all_gather, own, [wire[r] for r in bucket.ranks])
                group.run("gather", own.nbytes, call)

        future = background.submit(communicate) if ahead else None
        if not ahead:
            communicate()

        def finish() -> list[Array]:
            if future:
                future.result()
            wholes = list(parts)
            for bucket, output, wire in zip(buckets, outputs, wires, strict=True):
                if output:
                    wholes[bucket.members[0]] = self._assembled(bucket, output)
                    continue
                like = list(map(self._blanks(True).__getitem__, bucket.members))
                found = memory.unpack(_reordered(wire, bucket.by_array), like)
                for i, x in zip(bucket.members, found, strict=True):
                    wholes[i] = x
            return wholes

        return finish

    def _assembled(self, bucket: _Bucket, output: Output) -> Array:
        [i] = bucket.members
        split, wire = self.layouts[i].splits[-1], output.host.reshape(-1)
        if split.kind == "dim":  # the other kinds arrive in order
            pairs = zip(bucket.ranks, self.part_shapes[i], strict=True)
            output.host[...] = split.join([wire[r].reshape(s) for r, s in pairs], output.host.shape)
        return output.finish()

    def reduce_scatter(
        self, wholes: Sequence[Array], divisor: float = 1, owner: Hashable = None
    ) -> list[Array]:
        """This rank's part of the sum over ranks. The arrays may be wider than the parts were.

        `owner` names a gradient that comes once a step, and so can remember compression's error.
        """
        group, dtype = self.layouts[0].group(self.axes), self.backend.dtype(wholes[0])
        self.backend.evaluate(wholes)
        squeeze = group.config.compression
        squeeze = "bf16" if squeeze and owner is None else squeeze
        operation = f"a sharded gradient in {squeeze}" if squeeze else "a sharded gradient"
        transport = self._meet(group, operation, self.home)
        memory, reduction, parts = self._memory(transport), Reduction(divisor=divisor), list(wholes)
        key = self.digest, group.ranks, group.config, dtype, transport, owner
        codecs = compression.memory_of(key) if squeeze == "int8" else {}
        for n, bucket in enumerate(self._buckets(group.bucket_bytes)):
            first, wire = bucket.members[0], self._flat(memory, wholes, bucket.members)
            if len(bucket.members) > 1:
                wire, output = _reordered(wire, bucket.by_rank), None
                out = empty(wire, len(wire[bucket.ranks[group.index]]))
            else:
                output = memory.output(self.layouts[first].local_shape, dtype, self.specs[0].device)
                out = output.host.reshape(-1)
            sends = [wire[r] for r in bucket.ranks]
            if transport is None:
                reduction(out, sends)
            elif codec := squeeze and codecs.setdefault(n, compression.codec_for(squeeze, dtype)):
                call = functools.partial(codec.reduce_scatter, transport, sends, out, reduction)
                group.run("gradient", wire.nbytes, call)
                sent = sum(codec.wire_bytes(len(x)) for x in sends)
                group.counters["gradient"].saved += wire.nbytes - sent
            else:
                call = functools.partial(transport.reduce_scatter, sends, out, reduction)
                group.run("gradient", wire.nbytes, call)
            like = list(map(self._blanks(False).__getitem__, bucket.members))
            found = [output.finish()] if output else memory.unpack(out, like)
            for i, x in zip(bucket.members, found, strict=True):
                parts[i] = x
        return parts

    def cut(self, wholes: Sequence[Array]) -> list[Array]:
        """This rank's part of arrays that every rank holds alike."""
        pairs = zip(self.layouts, wholes, strict=True)
        return [self.backend.compact(layout.cut(x, len(layout.splits) - 1)) for layout, x in pairs]
