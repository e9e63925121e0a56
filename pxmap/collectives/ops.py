"""The collectives on a flattened tree, without gradients.

Each first has the ranks agree on what they are doing, and returns new arrays in the order of
`flat.arrays`. Options that differ by leaf are keyed by path, so they hold for part of a tree too.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from pxmap import tree
from pxmap.backends import Array
from pxmap.backends.protocol import Output, Shape
from pxmap.collectives import buckets
from pxmap.collectives.plan import Flat, Spec
from pxmap.errors import UsageError
from pxmap.mesh.group import Group
from pxmap.transports.reduction import Reduction
from pxmap.tree import Path

Dims: TypeAlias = Mapping[Path, int]
Lengths: TypeAlias = dict[Path, Sequence[int]]  # each rank's length along an array's dimension


def _agree(group: Group, operation: str, flat: Flat, options: Any = None, value: Any = None) -> Any:
    def describe() -> dict[str, str]:
        return flat.plan.describe() | {"the options": repr(options)}

    return group.agree(operation, (flat.plan.digest, options), describe, value)


def _hosts(flat: Flat) -> list[np.ndarray]:
    flat.evaluate()
    return [spec.backend.host(x) for spec, x in zip(flat.plan.specs, flat.arrays, strict=True)]


def resized(shape: Shape, dim: int, length: Any) -> Shape:
    return (*shape[:dim], length, *shape[dim + 1 :])


def _output(spec: Spec, shape: Shape) -> Output:
    return spec.backend.output(shape, spec.dtype, spec.device)


def _cut(values: np.ndarray, dim: int, lengths: Sequence[int]) -> list[np.ndarray]:
    return np.split(values, list(itertools.accumulate(lengths[:-1])), dim)


def _reduction(op: str, weights: list[float]) -> Reduction:
    if not any(weights):
        if op == "mean":
            raise UsageError("pmean: every rank has weight 0, so there is no mean")
        weights = [1] * len(weights)
    most = max(weights)
    relative = None if min(weights) == most else [weight / most for weight in weights]
    if op == "mean":
        return Reduction("sum", relative, sum(weights) / most)
    return Reduction(op, relative)


def all_reduce(
    group: Group, operation: str, flat: Flat, op: str = "sum", weight: float | None = 1
) -> tuple[list[Array], float]:
    """The "sum", "mean", "max" or "min" over ranks of weight above 0, and this rank's share.

    A placeholder's weight is None. A whole group of them is no error: nobody uses its result.
    """
    flat.evaluate()
    given = _agree(group, operation, flat, value=weight)
    weights: list[float] = (
        [1] * group.size if set(given) == {None} else [each or 0 for each in given]
    )
    results = buckets.all_reduce(group, operation, flat.plan, flat.arrays, _reduction(op, weights))
    return results, (weight or 0) / (sum(weights) or 1)


def all_gather(group: Group, operation: str, flat: Flat, dims: Dims) -> tuple[list[Array], Lengths]:
    """Every rank's arrays joined along `dims`, and the lengths that the ranks gave."""
    specs, hosts = flat.plan.specs, _hosts(flat)
    shapes = {
        tree.show(s.path, "tree"): f"{s.dtype}{list(resized(s.shape, dims[s.path], '*'))}"
        for s in specs
    }
    own = [spec.shape[dims[spec.path]] for spec in specs]
    shared = group.agree(operation, shapes, lambda: shapes, own)
    lengths: Lengths = dict(zip((s.path for s in specs), zip(*shared, strict=True), strict=True))
    outputs = [_output(s, resized(s.shape, dims[s.path], sum(lengths[s.path]))) for s in specs]
    recvs = [
        _cut(o.host, dims[s.path], lengths[s.path]) for s, o in zip(specs, outputs, strict=True)
    ]
    return gather_into(group, operation, hosts, recvs, outputs), lengths


def gather_into(
    group: Group,
    operation: str,
    hosts: Sequence[np.ndarray],
    recvs: buckets.Parts,
    outputs: Sequence[Output],
) -> list[Array]:
    """Fill `recvs[i][r]`, a part of `outputs[i]`, with rank `r`'s `hosts[i]`."""
    transport = group.ready()
    buckets.move(
        group,
        operation,
        lambda outgoing, incoming: transport.all_gather(outgoing[0], incoming),
        [[values] for values in hosts],
        recvs,
        [output.host.nbytes for output in outputs],
    )
    return [output.finish() for output in outputs]


def reduce_scatter(
    group: Group, operation: str, flat: Flat, dims: Dims, lengths: Lengths, weight: float = 1
) -> list[Array]:
    """This rank's run, along `dims`, of the sum over ranks."""
    specs, hosts = flat.plan.specs, _hosts(flat)
    weights = _agree(group, operation, flat, [dims[spec.path] for spec in specs], weight)
    reduction, transport = _reduction("sum", weights), group.ready()
    outputs = [
        _output(s, resized(s.shape, dims[s.path], lengths[s.path][group.index])) for s in specs
    ]
    buckets.move(
        group,
        operation,
        lambda outgoing, incoming: transport.reduce_scatter(outgoing, incoming[0], reduction),
        [_cut(x, dims[s.path], lengths[s.path]) for s, x in zip(specs, hosts, strict=True)],
        [[output.host] for output in outputs],
        [spec.nbytes for spec in specs],
    )
    return [output.finish() for output in outputs]


def all_to_all(group: Group, operation: str, flat: Flat, split: Dims, join: Dims) -> list[Array]:
    """Send equal runs along `split` to the ranks, and join what arrives along `join`."""
    specs, hosts = flat.plan.specs, _hosts(flat)
    _agree(group, operation, flat, [(split[spec.path], join[spec.path]) for spec in specs])
    sends, recvs, outputs = [], [], []
    for spec, values in zip(specs, hosts, strict=True):
        sends.append(np.split(values, group.size, split[spec.path]))
        shape, dim = sends[-1][0].shape, join[spec.path]
        outputs.append(_output(spec, resized(shape, dim, shape[dim] * group.size)))
        recvs.append(np.split(outputs[-1].host, group.size, dim))
    buckets.move(group, operation, group.ready().exchange, sends, recvs, [s.nbytes for s in specs])
    return [output.finish() for output in outputs]


def _only(group: Group, values: np.ndarray, position: int | None) -> list[np.ndarray]:
    nothing = np.empty(0, values.dtype)
    return [values if r == position else nothing for r in range(group.size)]


def permute(group: Group, operation: str, flat: Flat, pairs: list[tuple[int, int]]) -> list[Array]:
    """Move arrays from source to destination. A rank that is no destination gets zeros."""
    specs, hosts = flat.plan.specs, _hosts(flat)
    _agree(group, operation, flat, sorted(pairs))
    destination = dict(pairs).get(group.index)
    source = {to: start for start, to in pairs}.get(group.index)
    outputs = [_output(spec, spec.shape) for spec in specs]
    if source is None:
        for output in outputs:
            output.host[...] = 0
    sends = [_only(group, values, destination) for values in hosts]
    recvs = [_only(group, output.host, source) for output in outputs]
    buckets.move(group, operation, group.ready().exchange, sends, recvs, [s.nbytes for s in specs])
    return [output.finish() for output in outputs]


def broadcast(group: Group, operation: str, flat: Flat, root: int) -> list[Array]:
    """The arrays of the rank at position `root`."""
    specs = flat.plan.specs
    flat.evaluate()  # under mx.compile, every rank must raise and not only the root
    hosts = _hosts(flat) if group.index == root else [np.empty(0, spec.dtype) for spec in specs]
    _agree(group, operation, flat, root)
    outputs = [_output(spec, spec.shape) for spec in specs]
    recvs = [_only(group, output.host, root) for output in outputs]
    return gather_into(group, operation, hosts, recvs, outputs)
