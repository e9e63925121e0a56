"""Undoing one cut for many arrays at once, and its transpose."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from pxmap.backends import Array
from pxmap.backends.protocol import Output, Shape
from pxmap.collectives.buckets import plan_buckets
from pxmap.collectives.plan import Spec
from pxmap.mesh import background
from pxmap.sharded.layout import Layout
from pxmap.transports.reduction import Reduction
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


class Transfer:
    """For arrays of one backend, device and dtype, whose last cuts are along the same axes."""

    def __init__(self, specs: Sequence[Spec], layouts: Sequence[Layout]) -> None:
        self.specs, self.layouts, self.backend = specs, layouts, specs[0].backend
        self.axes = layouts[0].splits[-1].axes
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
        self._buckets = functools.cache(self._plan_buckets)
        self._blanks = functools.cache(self._make_blanks)

    def _plan_buckets(self, limit_bytes: float) -> list[_Bucket]:
        nbytes = [sum(sizes) * self.specs[0].dtype.itemsize for sizes in self.sizes]
        kinds = [
            i if nbytes[i] >= _ALONE_BYTES or x.splits[-1].kind == "dim" else None
            for i, x in enumerate(self.layouts)
        ]
        return [
            _bucket(members, self.sizes) for members in plan_buckets(nbytes, kinds, limit_bytes)
        ]

    def _make_blanks(self, whole: bool) -> list[Array]:
        """Arrays of the right shapes that take no memory, to tell `unpack` what to make."""
        zero = self.backend.from_host(np.zeros((), self.specs[0].dtype), self.specs[0].device)
        shapes = [x.parent_shape if whole else x.local_shape for x in self.layouts]
        return [self.backend.broadcast_to(zero, shape) for shape in shapes]

    def _output(self, shape: Shape, dtype: np.dtype) -> Output:
        return self.backend.output(shape, dtype, self.specs[0].device)

    def _flat_host(self, arrays: Sequence[Array], members: list[int]) -> np.ndarray:
        if len(members) == 1:
            return self.backend.host(arrays[members[0]]).reshape(-1)
        return self.backend.pack([arrays[i] for i in members])

    def gather(self, parts: Sequence[Array], ahead: bool = False) -> Callable[[], list[Array]]:
        """Gather, or with `ahead` only start to. Call the result to get the arrays."""
        group, dtype = self.layouts[0].group(self.axes), self.specs[0].dtype
        self.backend.evaluate(parts)
        buckets = self._buckets(group.bucket_bytes)
        sends = [self._flat_host(parts, bucket.members) for bucket in buckets]
        outputs = [
            self._output(self.layouts[bucket.members[0]].parent_shape, dtype)
            if len(bucket.members) == 1
            else None
            for bucket in buckets
        ]
        wires = [
            output.host.reshape(-1) if output else np.empty(bucket.ranks[-1].stop, dtype)
            for bucket, output in zip(buckets, outputs, strict=True)
        ]

        def communicate() -> None:
            group.agree("gather", self.digest, lambda: self.description, None)
            for bucket, own, wire in zip(buckets, sends, wires, strict=True):
                if group.size == 1:
                    wire[:] = own
                    continue
                call = functools.partial(
                    group.ready().all_gather, own, [wire[r] for r in bucket.ranks]
                )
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
                flat, blanks = (
                    np.concatenate([wire[r] for r in bucket.by_array]),
                    self._blanks(True),
                )
                found = self.backend.unpack(flat, [blanks[i] for i in bucket.members])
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

    def reduce_scatter(self, wholes: Sequence[Array], divisor: float = 1) -> list[Array]:
        """This rank's part of the sum over ranks. The arrays may be wider than the parts were."""
        group, dtype = self.layouts[0].group(self.axes), self.backend.dtype(wholes[0])
        self.backend.evaluate(wholes)
        group.agree("a sharded gradient", self.digest, lambda: self.description, None)
        reduction, parts = Reduction("sum", None, divisor), list(wholes)
        for bucket in self._buckets(group.bucket_bytes):
            first, wire = bucket.members[0], self._flat_host(wholes, bucket.members)
            if len(bucket.members) > 1:
                wire, output = np.concatenate([wire[r] for r in bucket.by_rank]), None
                out = np.empty_like(wire[bucket.ranks[group.index]])
            else:
                output = self._output(self.layouts[first].local_shape, dtype)
                out = output.host.reshape(-1)
            if group.size == 1:
                reduction(out, [wire])
            else:
                sends = [wire[r] for r in bucket.ranks]
                call = functools.partial(group.ready().reduce_scatter, sends, out, reduction)
                group.run("gradient", wire.nbytes, call)
            like = [self._blanks(False)[i] for i in bucket.members]
            found = [output.finish()] if output else self.backend.unpack(out, like)
            for i, x in zip(bucket.members, found, strict=True):
                parts[i] = x
        return parts

    def cut(self, wholes: Sequence[Array]) -> list[Array]:
        """This rank's part of arrays that every rank holds alike."""
        pairs = zip(self.layouts, wholes, strict=True)
        return [self.backend.compact(layout.cut(x, len(layout.splits) - 1)) for layout, x in pairs]
