"""Grouping arrays so that many of them cost one collective."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from pxmap import backends
from pxmap.backends import Array, Backend
from pxmap.backends import numpy as numpy_backend
from pxmap.collectives.plan import Plan
from pxmap.mesh.group import Group
from pxmap.transports.base import Buffers
from pxmap.transports.reduction import Reduction

Parts: TypeAlias = Sequence[Sequence[np.ndarray]]  # by array, then by rank; of any strides

# An array this large is moved on its own: one more call is cheaper than packing it.
_ALONE_BYTES = 2**20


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


class _Bucket(NamedTuple):
    packed: list[int]
    apart: list[int]
    nbytes: int
    #: The backend of the packed arrays, if they share one and a device.
    backend: Backend | None


def _reduction_buckets(plan: Plan, limit_bytes: float, in_place_bytes: float) -> list[_Bucket]:
    specs, buckets = plan.specs, []
    sizes = [spec.nbytes for spec in specs]
    for members in plan_buckets(sizes, [spec.dtype for spec in specs], limit_bytes):
        apart = [i for i in members if sizes[i] >= in_place_bytes or len(members) == 1]
        packed = sorted(set(members) - set(apart))
        # Where an array lies is each rank's own affair, so it cannot decide the bucket.
        homes = {(specs[i].backend, specs[i].device) for i in packed}
        backend = specs[packed[0]].backend if len(homes) == 1 else None
        buckets.append(_Bucket(packed, apart, sum(sizes[i] for i in members), backend))
    return buckets


def all_reduce(
    group: Group,
    operation: str,
    plan: Plan,
    arrays: Sequence[Array],
    reduction: Reduction,
    writable: Callable[[Sequence[Array]], Sequence[bool]] | None = None,
) -> list[Array]:
    """Reduce each array over the group, in place where `writable` allows it."""
    transport, specs = group.ready(), plan.specs
    buckets = plan.memo(_reduction_buckets, group.bucket_bytes, transport.in_place_bytes)
    apart = [i for bucket in buckets for i in bucket.apart]
    allowed = writable([arrays[i] for i in apart]) if writable else [False] * len(apart)
    in_place = dict(zip(apart, allowed, strict=True))
    results = list(arrays)

    def reduce(bucket: _Bucket) -> None:
        sources, outs, outputs = [], [], {}
        for i in bucket.apart:
            _, shape, dtype, backend, device = specs[i]
            sources.append(backend.host(arrays[i]).reshape(-1))
            if not in_place[i]:
                outputs[i] = backend.output(shape, dtype, device)
            outs.append(sources[-1] if in_place[i] else outputs[i].host.reshape(-1))
        if bucket.packed:
            members = [arrays[i] for i in bucket.packed]
            sources.append(_pack(bucket.backend, members))
            outs.append(sources[-1])
        group.run(operation, bucket.nbytes, lambda: transport.all_reduce(sources, outs, reduction))
        for i, output in outputs.items():
            results[i] = output.finish()
        if bucket.packed:
            for i, x in zip(bucket.packed, _unpack(bucket.backend, outs[-1], members), strict=True):
                results[i] = x

    for bucket in buckets:
        reduce(bucket)
    return results


def _pack(backend: Backend | None, arrays: list[Array]) -> np.ndarray:
    if backend:
        return backend.pack(arrays)
    return numpy_backend.pack([backends.of(x).host(x) for x in arrays])


def _unpack(backend: Backend | None, flat: np.ndarray, like: list[Array]) -> list[Array]:
    if backend:
        return backend.unpack(flat, like)
    parts = numpy_backend.unpack(flat, [backends.of(x).host(x) for x in like])
    return [backends.like(x, part) for x, part in zip(like, parts, strict=True)]


def move(
    group: Group,
    operation: str,
    call: Callable[[Buffers, Buffers], None],
    sends: Parts,
    recvs: Parts,
    nbytes: Sequence[int],
) -> None:
    """Run `call(outgoing, incoming)` per bucket. All ranks must give the same `nbytes`."""
    kinds = [i if nbytes[i] >= _ALONE_BYTES else parts[0].dtype for i, parts in enumerate(sends)]

    def move_bucket(bucket: list[int]) -> None:
        outgoing = [_joined(parts) for parts in zip(*(sends[i] for i in bucket), strict=True)]
        targets = list(zip(*(recvs[i] for i in bucket), strict=True))
        incoming = [
            parts[0].reshape(-1)
            if _direct(parts)
            else np.empty(sum(part.size for part in parts), parts[0].dtype)
            for parts in targets
        ]
        group.run(operation, sum(x.nbytes for x in outgoing), lambda: call(outgoing, incoming))
        for flat, parts in zip(incoming, targets, strict=True):
            if not _direct(parts):
                for part, values in zip(parts, numpy_backend.unpack(flat, parts), strict=True):
                    part[...] = values

    for bucket in plan_buckets(nbytes, kinds, group.bucket_bytes):
        move_bucket(bucket)


def _direct(parts: Sequence[np.ndarray]) -> bool:
    return len(parts) == 1 and parts[0].flags.c_contiguous


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return parts[0].reshape(-1) if _direct(parts) else numpy_backend.pack(parts)
