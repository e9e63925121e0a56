"""The collectives on a flattened tree, without gradients.

Each starts with a handshake, and returns new arrays in the order of
`flat.arrays`. Options that differ by leaf are keyed by path, so they hold for part of a tree too.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from pxmap import tree
from pxmap.backends import Array
from pxmap.backends.flat_layout import memory
from pxmap.backends.types import Output, Shape
from pxmap.collectives import buckets
from pxmap.collectives.buckets import BucketPlan
from pxmap.collectives.flat_tree import FlatTree, Spec
from pxmap.errors import UsageError
from pxmap.mesh.group import Group
from pxmap.mesh.layout import resized
from pxmap.transport.base import Buffer, Transport, empty
from pxmap.transport.reduction import Reduction
from pxmap.tree import Path

Dims: TypeAlias = Mapping[Path, int]
Lengths: TypeAlias = dict[Path, Sequence[int]]  # each rank's length along an array's dimension


def _handshake(
    group: Group, operation: str, flat: FlatTree, options: object, weight: float = 1
) -> tuple[Transport, tuple[float, ...]]:
    """Compare the ranks' trees and options. Return the transport, and every rank's weight."""
    signature = flat.signature

    def describe() -> dict[str, str]:
        return signature.describe() | {"the options": repr(options)}

    flat.evaluate()
    own = signature.derived(BucketPlan.of).device, weight
    shared = group.handshake(operation, (signature.digest, options), describe, own)
    homes, weights = zip(*shared, strict=True)
    return group.ready(homes), weights


def _buffers(transport: Transport, flat: FlatTree) -> list[Buffer]:
    pairs = zip(flat.signature.specs, flat.arrays, strict=True)
    return [memory(spec.backend, transport.on_device).host(x) for spec, x in pairs]


def _output(transport: Transport, spec: Spec, shape: Shape) -> Output:
    return memory(spec.backend, transport.on_device).output(shape, spec.dtype, spec.device)


def _cut(values: Buffer, dim: int, lengths: Sequence[int]) -> list[Buffer]:
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [values[(slice(None),) * dim + (slice(a, b),)] for a, b in bounds]


def _cut_evenly(values: Buffer, dim: int, parts: int) -> list[Buffer]:
    return _cut(values, dim, [values.shape[dim] // parts] * parts)


@functools.lru_cache(maxsize=64)
def weighted(op: str, weights: tuple[float | None, ...]) -> Reduction:
    """The "sum", "mean", "max" or "min" over the ranks whose weight is above 0.

    A placeholder's weight is None. A whole group of them is no error: nobody uses its result.
    """
    known = [1.0] * len(weights) if set(weights) == {None} else [each or 0 for each in weights]
    if not any(known):
        if op == "mean":
            raise UsageError("pmean: every rank has weight 0, so there is no mean")
        known = [1] * len(known)
    # Relative to the largest, so that half precision neither overflows nor underflows.
    most = max(known)
    relative = None if min(known) == most else [weight / most for weight in known]
    return (
        Reduction("sum", relative, sum(known) / most) if op == "mean" else Reduction(op, relative)
    )


def all_reduce(
    group: Group, operation: str, flat: FlatTree, op: str = "sum", weight: float | None = 1
) -> tuple[list[Array], Sequence[float | None]]:
    """The reduction that `weighted` describes, and the weights of all ranks.

    A small tree travels inside the handshake, and so costs one round instead of two.
    """
    signature, arrays = flat.signature, flat.arrays
    if signature.lazy:
        flat.evaluate()  # under mx.compile it raises, on every rank and before any of them waits
    plan = signature.derived(BucketPlan.of)
    layout = plan.on_host if plan.nbytes < group.note_bytes else None
    own = plan.device, weight, layout and layout.read(arrays).tobytes()
    shared = group.handshake(operation, signature.digest, signature.describe, own)
    homes, weights, notes = zip(*shared, strict=True)
    reduction = weighted(op, weights)
    if layout is None or None in notes:
        transport = group.ready(homes)
        return buckets.all_reduce(
            group, transport, operation, signature, arrays, reduction
        ), weights
    out, parts = np.empty(layout.size, layout.dtype), list(map(layout.from_bytes, notes))
    group.run(operation, plan.nbytes, functools.partial(reduction, out, parts))
    return layout.unpack(out), weights


def all_gather(
    group: Group, operation: str, flat: FlatTree, dims: Dims
) -> tuple[list[Array], Lengths]:
    """Every rank's arrays joined along `dims`, and the lengths that the ranks gave."""
    specs = flat.signature.specs
    flat.evaluate()
    shapes = {
        tree.show(s.path, "tree"): f"{s.dtype}"
        f"{['*' if d == dims[s.path] else n for d, n in enumerate(s.shape)]}"
        for s in specs
    }
    own = [buckets.home(flat.signature), *(spec.shape[dims[spec.path]] for spec in specs)]
    homes, *shared = zip(*group.handshake(operation, shapes, lambda: shapes, own), strict=True)
    lengths: Lengths = dict(zip((s.path for s in specs), shared, strict=True))
    transport = group.ready(homes)
    outputs = [
        _output(transport, s, resized(s.shape, dims[s.path], sum(lengths[s.path]))) for s in specs
    ]
    recvs = [
        _cut(o.host, dims[s.path], lengths[s.path]) for s, o in zip(specs, outputs, strict=True)
    ]
    return _gather(group, transport, operation, _buffers(transport, flat), recvs, outputs), lengths


def _gather(
    group: Group,
    transport: Transport,
    operation: str,
    own: Sequence[Buffer],
    recvs: buckets.Parts,
    outputs: Sequence[Output],
) -> list[Array]:
    """Fill `recvs[i][r]`, a part of `outputs[i]`, with rank `r`'s `own[i]`."""
    buckets.move(
        group,
        operation,
        lambda outgoing, incoming: transport.all_gather(outgoing[0], incoming),
        [[values] for values in own],
        recvs,
        [output.host.nbytes for output in outputs],
    )
    return [output.finish() for output in outputs]


def reduce_scatter(
    group: Group, operation: str, flat: FlatTree, dims: Dims, lengths: Lengths, weight: float = 1
) -> list[Array]:
    """This rank's run, along `dims`, of the sum over ranks."""
    specs = flat.signature.specs
    transport, weights = _handshake(group, operation, flat, [dims[s.path] for s in specs], weight)
    reduction, own = weighted("sum", weights), _buffers(transport, flat)
    outputs = [
        _output(transport, s, resized(s.shape, dims[s.path], lengths[s.path][group.index]))
        for s in specs
    ]
    buckets.move(
        group,
        operation,
        lambda outgoing, incoming: transport.reduce_scatter(outgoing, incoming[0], reduction),
        [_cut(x, dims[s.path], lengths[s.path]) for s, x in zip(specs, own, strict=True)],
        [[output.host] for output in outputs],
        [spec.nbytes for spec in specs],
    )
    return [output.finish() for output in outputs]


def all_to_all(
    group: Group, operation: str, flat: FlatTree, split: Dims, join: Dims
) -> list[Array]:
    """Send equal runs along `split` to the ranks, and join what arrives along `join`."""
    specs = flat.signature.specs
    transport, _ = _handshake(
        group, operation, flat, [(split[s.path], join[s.path]) for s in specs]
    )
    sends, recvs, outputs = [], [], []
    for spec, values in zip(specs, _buffers(transport, flat), strict=True):
        sends.append(_cut_evenly(values, split[spec.path], group.size))
        shape, dim = sends[-1][0].shape, join[spec.path]
        outputs.append(_output(transport, spec, resized(shape, dim, shape[dim] * group.size)))
        recvs.append(_cut_evenly(outputs[-1].host, dim, group.size))
    buckets.move(group, operation, transport.exchange, sends, recvs, [s.nbytes for s in specs])
    return [output.finish() for output in outputs]


def _only(group: Group, values: Buffer, position: int | None) -> list[Buffer]:
    nothing = empty(values, 0)
    return [values if r == position else nothing for r in range(group.size)]


def permute(
    group: Group, operation: str, flat: FlatTree, pairs: list[tuple[int, int]]
) -> list[Array]:
    """Move arrays from source to destination. A rank that is no destination gets zeros."""
    specs = flat.signature.specs
    transport, _ = _handshake(group, operation, flat, sorted(pairs))
    destination = dict(pairs).get(group.index)
    source = {to: start for start, to in pairs}.get(group.index)
    outputs = [_output(transport, spec, spec.shape) for spec in specs]
    if source is None:
        for output in outputs:
            output.host[...] = 0
    sends = [_only(group, values, destination) for values in _buffers(transport, flat)]
    recvs = [_only(group, output.host, source) for output in outputs]
    buckets.move(group, operation, transport.exchange, sends, recvs, [s.nbytes for s in specs])
    return [output.finish() for output in outputs]


def broadcast(group: Group, operation: str, flat: FlatTree, root: int) -> list[Array]:
    """The arrays of the rank at position `root`."""
    transport, _ = _handshake(group, operation, flat, root)
    return agreed_broadcast(group, transport, operation, flat, root)


def agreed_broadcast(
    group: Group, transport: Transport, operation: str, flat: FlatTree, root: int
) -> list[Array]:
    """`broadcast`, for ranks that have just compared their trees and the root."""
    outputs = [_output(transport, spec, spec.shape) for spec in flat.signature.specs]
    own = _buffers(transport, flat) if group.index == root else [empty(o.host, 0) for o in outputs]
    recvs = [_only(group, output.host, root) for output in outputs]
    return _gather(group, transport, operation, own, recvs, outputs)
