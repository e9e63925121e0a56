"""Grouping arrays so that many of them cost one collective."""

import functools
import math
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from pxmap import backends
from pxmap.backends import Array, Backend
from pxmap.backends.numpy import backend as numpy_backend
from pxmap.backends.types import Output
from pxmap.collectives import buffer_pool
from pxmap.collectives.flat_tree import Signature, Spec
from pxmap.mesh.group import Group
from pxmap.transport.base import Buffer, Buffers, Transport, empty
from pxmap.transport.reduction import Reduction

Parts: TypeAlias = Sequence[Sequence[Buffer]]  # by array, then by rank; of any strides

# An array this large is moved on its own: one more call is cheaper than packing it.
_ALONE_BYTES = 2**20
_TORCH_DTYPES = ("uint8", "bfloat16", "complex64", "complex128")  # beside bool, ints and floats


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


def home_of(specs: Sequence[Spec]) -> str | None:
    """The device of these arrays, if all are tensors there, of dtypes that torch computes with."""
    if (
        len({(spec.backend, spec.device) for spec in specs}) != 1
        or specs[0].backend.name != "torch"
    ):
        return None
    usual = all(
        s.dtype.name in _TORCH_DTYPES or (s.dtype.kind in "bif" and s.dtype.isbuiltin == 1)
        for s in specs
    )
    return specs[0].device if usual else None


def home(plan: Signature) -> str | None:
    return home_of(plan.specs)


def memory(backend: Backend, on_device: bool) -> Backend:
    """What turns this backend's arrays into a transport's buffers, and back."""
    return backends.named("torch").on_device if on_device else backend


class Bucket(NamedTuple):
    packed: list[int]
    apart: list[int]
    nbytes: int
    #: The backend of the packed arrays, if they share one and a device.
    backend: Backend | None


def bucket_of(specs: Sequence[Spec], members: list[int], in_place_bytes: float) -> Bucket:
    apart = [i for i in members if specs[i].nbytes >= in_place_bytes or len(members) == 1]
    packed = sorted(set(members) - set(apart))
    # Where an array lies is each rank's own affair, so it cannot decide the bucket.
    homes = {(specs[i].backend, specs[i].device) for i in packed}
    backend = specs[packed[0]].backend if len(homes) == 1 else None
    return Bucket(packed, apart, sum(specs[i].nbytes for i in members), backend)


def reduction_buckets(plan: Signature, limit_bytes: float, in_place_bytes: float) -> list[Bucket]:
    specs = plan.specs
    groups = plan_buckets([s.nbytes for s in specs], [s.dtype for s in specs], limit_bytes)
    return [bucket_of(specs, members, in_place_bytes) for members in groups]


def blanks(specs: Sequence[Spec]) -> list[Array]:
    """Arrays of these shapes that take no memory, to tell `unpack` what to make."""
    homes = {(spec.backend, spec.device) for spec in specs}
    zeros = {(b, device): b.from_host(np.zeros((), "f4"), device) for b, device in homes}
    return [s.backend.broadcast_to(zeros[s.backend, s.device], s.shape) for s in specs]


def _blanks_of(plan: Signature) -> list[Array]:
    return blanks(plan.specs)


def _output(spec: Spec, nbytes: int, on_device: bool) -> Output:
    _, shape, dtype, backend, device = spec
    if nbytes not in buffer_pool.SIZES or on_device or backend.name == "mlx":  # which keeps its own
        return memory(backend, on_device).output(shape, dtype, device)
    values = buffer_pool.empty(shape, dtype)
    return Output(values, lambda: backend.from_host(values, device))


class Load:
    """One bucket's `pairs` of buffers: what this rank gives, and where the result goes."""

    def __init__(
        self,
        bucket: Bucket,
        specs: Sequence[Spec],
        arrays: Sequence[Array] | Mapping[int, Array],
        on_device: bool,
        in_place: Container[int] = (),
    ) -> None:
        self.bucket = bucket
        self.pairs: list[tuple[Buffer, Buffer]] = []
        self._outputs: dict[int, Output] = {}
        for i in bucket.apart:
            source = out = memory(specs[i].backend, on_device).host(arrays[i]).reshape(-1)
            if i not in in_place:
                self._outputs[i] = _output(specs[i], source.nbytes, on_device)
                out = self._outputs[i].host.reshape(-1)
            self.pairs.append((source, out))
        if bucket.packed:
            self._backend = bucket.backend and memory(bucket.backend, on_device)
            self._like = list(map(arrays.__getitem__, bucket.packed))
            self.pairs.append((flat := _pack(self._backend, self._like), flat))

    def reduce(self, transport: Transport, reduction: Reduction) -> None:
        for source, out in self.pairs:
            transport.all_reduce(source, out, reduction)

    def drop_packed(self, plan: Signature) -> None:
        """Let go of the arrays that have been copied."""
        self._like = list(map(plan.derived(_blanks_of).__getitem__, self.bucket.packed))

    def drop_sources(self) -> None:
        self.pairs = [(out, out) for _, out in self.pairs]

    def unload(self, results: list[Array]) -> None:
        """Put the results in their places. Arrays that were reduced in place are left there."""
        for i, output in self._outputs.items():
            results[i] = output.finish()
        if self.bucket.packed:
            found = _unpack(self._backend, self.pairs[-1][1], self._like)
            for i, x in zip(self.bucket.packed, found, strict=True):
                results[i] = x


def all_reduce(
    group: Group,
    transport: Transport,
    operation: str,
    plan: Signature,
    arrays: Sequence[Array],
    reduction: Reduction,
) -> list[Array]:
    """Each array reduced over the group, in new memory."""
    results = list(arrays)
    for bucket in plan.derived(reduction_buckets, group.bucket_bytes, transport.in_place_bytes):
        load = Load(bucket, plan.specs, arrays, transport.on_device)
        group.run(operation, bucket.nbytes, functools.partial(load.reduce, transport, reduction))
        load.unload(results)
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
            else empty(parts[0], sum(math.prod(part.shape) for part in parts))
            for parts in targets
        ]
        group.run(operation, sum(x.nbytes for x in outgoing), lambda: call(outgoing, incoming))
        for flat, parts in zip(incoming, targets, strict=True):
            if not _direct(parts):
                for part, values in zip(parts, _memory_of(flat).unpack(flat, parts), strict=True):
                    part[...] = values

    for bucket in plan_buckets(nbytes, kinds, group.bucket_bytes):
        move_bucket(bucket)


def _memory_of(buffer: Buffer) -> Backend:
    return memory(backends.named("numpy"), not isinstance(buffer, np.ndarray))


def _direct(parts: Sequence[Buffer]) -> bool:
    x = parts[0]
    return len(parts) == 1 and (
        x.flags.c_contiguous if isinstance(x, np.ndarray) else x.is_contiguous()
    )


def _joined(parts: Sequence[Buffer]) -> Buffer:
    return parts[0].reshape(-1) if _direct(parts) else _memory_of(parts[0]).pack(parts)
