"""The collectives on a flattened tree, without gradients.

Each starts with a handshake, and returns new arrays in the order of
`flat.arrays`. Options that differ by leaf are keyed by path, so they hold for part of a tree too.
"""

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, devices
from pxmap.backends.flat_layout import FlatLayout, memory
from pxmap.backends.types import Shape
from pxmap.collectives import buckets
from pxmap.collectives.buckets import BucketPlan
from pxmap.collectives.flat_tree import FlatTree, Signature
from pxmap.errors import UsageError
from pxmap.mesh.group import Group
from pxmap.mesh.layout import resized, take
from pxmap.runtime import runtime
from pxmap.transport.base import Buffer, Buffers, Transport, empty
from pxmap.transport.reduction import Reduction
from pxmap.tree import Path

T = TypeVar("T")
Dims: TypeAlias = Mapping[Path, int]
Lengths: TypeAlias = dict[Path, Sequence[int]]  # each rank's length along an array's dimension
#: Gives the runs of array number `k`, whose values are given, that go to or come from each rank.
Cut: TypeAlias = Callable[[int, Buffer], Buffers]

# An array this large is moved on its own: one more call is cheaper than packing it.
_ALONE_BYTES = 2**20
#: What a handshake carries in place of a weight that the host would have to wait for.
UNREAD = -1.0


def _handshake(
    group: Group, operation: str, flat: FlatTree, options: object, weight: float = 1
) -> tuple[Transport, tuple[float, ...]]:
    """Compare the ranks' trees and options. Return the transport, and every rank's weight."""
    signature = flat.signature

    def describe() -> dict[str, str]:
        return signature.describe() | {"the options": repr(options)}

    flat.evaluate()
    own = buckets.device_of(signature), weight
    shared = group.handshake(operation, (signature.digest, options), describe, own)
    places, weights = zip(*shared, strict=True)
    return group.ready(places), weights


def as_weight(weight: Any, what: str, device: str | None = None) -> Any:
    """A weight as a Python number, checked. A scalar on the accelerator `device` stays there."""
    value, backend = weight, backends.of_type(type(weight))
    if getattr(weight, "shape", ()) == ():
        if backend and device and backend.device(weight) == device and devices.is_async(device):
            return weight.detach().float().clone()
        value = backends.number(weight)
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise UsageError(f"{what} must be one finite number, 0 or more, but is {weight!r}")
    return float(value)


def told(weight: Any) -> float | None:
    return UNREAD if backends.is_array(weight) else weight


def all_weights(
    group: Group, operation: str, own: Any, shared: Sequence[Any], places: Sequence[str | None]
) -> Any:
    """Every rank's weight, after a handshake has `shared` what each `told`, and their devices.

    If any was `UNREAD`, they are a tensor where NCCL connects the ranks, with NaN for a bad one.
    """
    if UNREAD not in shared:
        return shared
    if group.size == 1 and places[0]:
        weights = own.reshape(1)
    elif all(places) and (transport := group.ready(places)).is_async:
        weights = transport.xp.zeros(group.size, device=places[group.index]).float()
        parts = weights.split(1)
        parts[group.index].add_(0 if own is None else own)
        group.run(operation, 4, functools.partial(transport.all_gather, parts[group.index], parts))
    else:
        found = group.all_gather_object(operation, None if own is None else backends.number(own))
        return tuple(x and as_weight(x, f"a weight in {operation}") for x in found)
    return weights.masked_fill(weights < 0, math.nan)


@functools.lru_cache(maxsize=64)
def weighted(op: str, weights: tuple[float | None, ...]) -> Reduction:
    """The "sum", "mean", "max" or "min" over the ranks whose weight is above 0.

    A placeholder's weight is None. A whole group of them is no error: nobody uses its result.
    """
    known = [1.0] * len(weights) if set(weights) == {None} else [x or 0.0 for x in weights]
    if not any(known):
        if op == "mean":
            raise UsageError("pmean: every rank has weight 0, so there is no mean")
        known = [1.0] * len(known)
    # Relative to the largest, so that half precision neither overflows nor underflows.
    most = max(known)
    relative = None if min(known) == most else [weight / most for weight in known]
    return (
        Reduction("sum", relative, sum(known) / most) if op == "mean" else Reduction(op, relative)
    )


def all_reduce(
    group: Group, operation: str, flat: FlatTree, op: str = "sum", weight: Any = 1
) -> tuple[list[Array], Any]:
    """The reduction that `weighted` describes, and the weights of all ranks, as `all_weights`.

    A small tree travels inside the handshake, and so costs one round instead of two.
    """
    signature, arrays = flat.signature, flat.arrays
    if signature.lazy:
        flat.evaluate()  # under mx.compile it raises, on every rank and before any of them waits
    plan = signature.derived(BucketPlan.of)
    layout = plan.on_host if plan.nbytes < group.note_bytes else None
    own = (
        plan.device,
        told(weight) if plan.is_async else weight,
        layout and layout.read(arrays).tobytes(),
    )
    shared = group.handshake(operation, signature.digest, signature.describe, own)
    places, weights, notes = zip(*shared, strict=True)
    if UNREAD in weights:
        weights = all_weights(group, operation, weight, weights, places)
    is_read = type(weights) is tuple
    reduction = weighted(op, weights) if is_read else Reduction("sum", weights / weights.sum())
    if layout is None or None in notes:
        transport = group.ready(places)
        return buckets.all_reduce(
            group, transport, operation, signature, arrays, reduction
        ), weights
    out, parts = np.empty(layout.size, layout.dtype), list(map(layout.from_bytes, notes))
    group.run(operation, plan.nbytes, functools.partial(reduction.__call__, out, parts))
    return layout.unpack(out), weights


def _move(
    group: Group,
    transport: Transport,
    operation: str,
    flat: FlatTree,
    call: Callable[[Buffers, Buffers], None],
    shapes: Sequence[Shape],
    cuts: tuple[Cut | None, Cut],
) -> list[Array]:
    """New arrays of these shapes, which `call(outgoing, incoming)` fills a bucket at a time.

    `cuts` has the runs of the given arrays that go out, if any do, and those of the new ones that
    come in.
    """
    sends, recvs, finishes, nbytes, kinds = [], [], [], [], list[object]()
    pool = runtime.state(buckets.Pools).results
    for k, (spec, x) in enumerate(zip(flat.signature.specs, flat.arrays, strict=True)):
        buffers = memory(spec.backend, transport.on_device)
        output = (
            functools.partial(pool.output, buffers) if buffers is spec.backend else buffers.output
        )
        values, finish = output(shapes[k], spec.dtype, spec.device)
        sends.append(cuts[0](k, buffers.host(x)) if cuts[0] else [empty(values, 0)])
        recvs.append(cuts[1](k, values))
        finishes.append(finish)
        nbytes.append(max(spec.nbytes, values.nbytes))  # the larger is the same on all ranks
        kinds.append(k if nbytes[k] >= _ALONE_BYTES else (spec.dtype,))
    for bucket in buckets.plan_buckets(nbytes, kinds, group.bucket_bytes):
        outgoing = [
            runs[0].reshape(-1) if _is_flat(runs) else FlatLayout.of(runs, True).pack(runs)
            for runs in zip(*map(sends.__getitem__, bucket), strict=True)
        ]
        incoming, packed = [], []
        for runs in zip(*map(recvs.__getitem__, bucket), strict=True):
            if _is_flat(runs):
                incoming.append(runs[0].reshape(-1))
            else:
                layout = FlatLayout.of(runs, True)
                incoming.append(empty(runs[0], layout.size))
                packed.append((runs, layout, incoming[-1]))
        sent = sum([x.nbytes for x in outgoing])
        group.run(operation, sent, functools.partial(call, outgoing, incoming))
        for runs, layout, buffer in packed:
            for run, values in zip(runs, layout.unpack(buffer), strict=True):
                run[...] = values
    return [finish() for finish in finishes]


def _is_flat(runs: Buffers) -> bool:
    """Whether it is one array, which a transport can use where it lies."""
    x = runs[0]
    return len(runs) == 1 and (x.flags.c_contiguous if type(x) is np.ndarray else x.is_contiguous())


def _whole(k: int, values: Buffer) -> Buffers:
    return [values]


def _along(dims: Sequence[int], lengths: Sequence[Sequence[int]]) -> Cut:
    """Each array is cut along its dimension, into runs of its lengths."""

    def cut(k: int, values: Buffer) -> Buffers:
        bounds = itertools.pairwise(itertools.accumulate(lengths[k], initial=0))
        return [take(values, dims[k], start, stop) for start, stop in bounds]

    return cut


def _only(group: Group, position: int | None) -> Cut:
    """All of each array belongs to one rank, or to none."""
    return lambda k, x: [x if r == position else empty(x, 0) for r in range(group.size)]


def _in_order(flat: FlatTree, by_path: Mapping[Path, T]) -> list[T]:
    return [by_path[spec.path] for spec in flat.signature.specs]


def _resized(flat: FlatTree, dims: Sequence[int], lengths: Iterable[int]) -> list[Shape]:
    return list(map(resized, [spec.shape for spec in flat.signature.specs], dims, lengths))


def _ragged(signature: Signature, dims: tuple[int, ...]) -> dict[str, str]:
    """What each array is, with a star for the length that may differ between ranks."""
    return {
        tree.show(s.path, "tree"): f"{s.dtype}{[*s.shape[:d], '*', *s.shape[d + 1 :]]}"
        for s, d in zip(signature.specs, dims, strict=True)
    }


def all_gather(
    group: Group, operation: str, flat: FlatTree, dims: Dims
) -> tuple[list[Array], Lengths]:
    """Every rank's arrays joined along `dims`, and the lengths that the ranks gave."""
    signature, along = flat.signature, _in_order(flat, dims)
    flat.evaluate()
    described = signature.derived(_ragged, tuple(along))
    own = [buckets.device_of(signature), *[s.shape[dims[s.path]] for s in signature.specs]]
    places, *lengths = zip(*group.handshake(operation, described, described.copy, own), strict=True)
    transport, shapes = group.ready(places), _resized(flat, along, map(sum, lengths))
    call, cuts = _gathering(transport), (_whole, _along(along, lengths))
    results = _move(group, transport, operation, flat, call, shapes, cuts)
    return results, dict(zip([spec.path for spec in signature.specs], lengths, strict=True))


def _gathering(transport: Transport) -> Callable[[Buffers, Buffers], None]:
    return lambda outgoing, incoming: transport.all_gather(outgoing[0], incoming)


def reduce_scatter(
    group: Group, operation: str, flat: FlatTree, dims: Dims, lengths: Lengths, weight: float = 1
) -> list[Array]:
    """This rank's run, along `dims`, of the sum over ranks."""
    along, runs = _in_order(flat, dims), _in_order(flat, lengths)
    transport, weights = _handshake(group, operation, flat, along, weight)

    def call(outgoing: Buffers, incoming: Buffers) -> None:
        transport.reduce_scatter(outgoing, incoming[0], weighted("sum", weights))

    shapes = _resized(flat, along, [each[group.index] for each in runs])
    return _move(group, transport, operation, flat, call, shapes, (_along(along, runs), _whole))


def all_to_all(
    group: Group, operation: str, flat: FlatTree, split: Dims, join: Dims
) -> list[Array]:
    """Send equal runs along `split` to the ranks, and join what arrives along `join`."""
    splits, joins, size = _in_order(flat, split), _in_order(flat, join), group.size
    transport, _ = _handshake(group, operation, flat, list(zip(splits, joins, strict=True)))
    sent = [spec.shape[split[spec.path]] // size for spec in flat.signature.specs]
    runs = _resized(flat, splits, sent)
    taken = list(map(operator.getitem, runs, joins))
    shapes = list(map(resized, runs, joins, [n * size for n in taken]))
    cuts = _along(splits, [[n] * size for n in sent]), _along(joins, [[n] * size for n in taken])
    return _move(group, transport, operation, flat, transport.exchange, shapes, cuts)


def exchange_rows(
    group: Group, operation: str, flat: FlatTree, sent: Sequence[int], received: Sequence[int]
) -> list[Array]:
    """Send each rank a run of one array's rows, and join those that arrive. Lengths may differ."""
    flat.evaluate()
    described = flat.signature.derived(_ragged, (0,))
    places = group.handshake(
        operation, described, described.copy, buckets.device_of(flat.signature)
    )
    transport, shapes = group.ready(places), _resized(flat, [0], [sum(received)])
    cuts = _along([0], [sent]), _along([0], [received])
    return _move(group, transport, operation, flat, transport.exchange, shapes, cuts)


def permute(
    group: Group, operation: str, flat: FlatTree, pairs: list[tuple[int, int]]
) -> list[Array]:
    """Move arrays from source to destination. A rank that is no destination gets zeros."""
    transport, _ = _handshake(group, operation, flat, sorted(pairs))
    source = {to: start for start, to in pairs}.get(group.index)

    def arriving(k: int, values: Buffer) -> Buffers:
        if source is None:
            values[...] = 0
        return _only(group, source)(k, values)

    shapes = [spec.shape for spec in flat.signature.specs]
    cuts = _only(group, dict(pairs).get(group.index)), arriving
    return _move(group, transport, operation, flat, transport.exchange, shapes, cuts)


def broadcast(group: Group, operation: str, flat: FlatTree, root: int) -> list[Array]:
    """The arrays of the rank at position `root`."""
    transport, _ = _handshake(group, operation, flat, root)
    return agreed_broadcast(group, transport, operation, flat, root)


def agreed_broadcast(
    group: Group, transport: Transport, operation: str, flat: FlatTree, root: int
) -> list[Array]:
    """`broadcast`, for ranks that have just compared their trees and the root."""
    shapes = [spec.shape for spec in flat.signature.specs]
    cuts = _whole if group.index == root else None, _only(group, root)
    return _move(group, transport, operation, flat, _gathering(transport), shapes, cuts)
