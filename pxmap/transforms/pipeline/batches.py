"""Cutting a pipeline's batch into microbatches, and joining their results."""

import itertools
from collections.abc import Sequence
from typing import Any

from pxmap import backends, tree
from pxmap.backends import Array, dtypes
from pxmap.collectives.plan import Flat
from pxmap.errors import UsageError
from pxmap.transforms import marks, results, window
from pxmap.transforms.accumulate import microbatch_sizes
from pxmap.transforms.base import Function
from pxmap.transforms.marks import Mark, Mean, Sum
from pxmap.tree import Tree


def unpair(where: str, batch: Tree, loss: Function | None) -> tuple[Flat, Flat]:
    """The input and the target."""
    if loss and not (isinstance(batch, tuple | list) and len(batch) == 2):
        raise UsageError(
            f"{where}: with a loss, the batch is a pair, as in f(params, (x, target)), but it is "
            f"a {type(batch).__name__}"
        )
    x, target = batch if loss else (batch, None)
    return Flat.of(x), Flat.of(target)


def count_rows(where: str, x: Flat, target: Flat) -> int:
    """The length that all the arrays, scalars aside, have along dimension 0."""
    lengths = {
        spec.shape[0]: (name, spec.path)
        for name, flat in (("x", x), ("target", target))
        for spec in flat.plan.specs
        if spec.shape
    }
    if len(lengths) > 1:
        found = [f"{tree.show(path, name)} has {n} rows" for n, (name, path) in lengths.items()]
        raise UsageError(
            f"{where}: {' but '.join(found[:2])}, so they cannot be cut into microbatches "
            "together. Let a layer make what is not per-row, or keep it among the parameters."
        )
    if not lengths:
        raise UsageError(f"{where}: the batch has no arrays with rows to cut into microbatches")
    if 0 in lengths:
        raise UsageError(f"{where}: the batch has no rows, so skip this call.")
    return next(iter(lengths))


def microbatches(rows: int, count: int) -> list[range]:
    bounds = itertools.accumulate(microbatch_sizes(rows, count, None), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(bounds)))


def take(arrays: Sequence[Array], rows: range) -> list[Array]:
    """These rows of each array, or for none a placeholder row."""
    run = slice(rows.start, rows.stop) if rows else slice(1)
    return [x[run] if x.shape else x for x in arrays]


def join_gradients(like: Array, parts: dict[range, Array | None]) -> Array:
    """The gradient of an array of the batch, from those of its microbatches."""
    backend, found = backends.of(like), list[Array]()
    for rows in sorted(filter(None, parts), key=lambda rows: rows.start):
        shape = (len(rows), *like.shape[1:]) if like.shape else ()
        found.append(backend.zeros(shape, like) if parts[rows] is None else parts[rows])
    return backend.concatenate(found, 0) if like.shape else sum(found[1:], found[0])


def weigh(where: str, result: Tree, rows: int) -> tuple[Any, float]:
    """The loss in what a loss function returned, and its weight."""
    loss = result[0] if isinstance(result, tuple | list) and len(result) == 2 else result
    value = loss.value if isinstance(loss, Mark) else loss
    weight = marks.weight_of(loss, not rows) if isinstance(loss, Mark) else rows
    if weight and not (backends.is_array(value) and _is_float_scalar(value)):
        found = (
            f"has shape {list(value.shape)} and dtype {value.dtype}"
            if backends.is_array(value)
            else f"is a {type(value).__name__}"
        )
        raise UsageError(
            f"{where}: loss must return a float scalar array, a px.Mean or px.Sum of one, or "
            f"(loss, aux), but its result {found}"
        )
    return loss, weight


def _is_float_scalar(x: Any) -> bool:
    if not backends.is_array(x):
        return isinstance(x, float)
    return results.is_scalar(x) and dtypes.is_inexact(backends.of(x).dtype(x))


def join(where: str, parts: Sequence[tuple[Tree, int]]) -> tuple[Tree, list[float | None]]:
    """One result from the microbatches' results and row counts, ready to be sent.

    It has plain values in place of marks. The second part has, for each leaf, the weight of a
    `Mean`, -1 for a `Sum`, or None.
    """
    flats = []
    for result, rows in parts:
        leaves, treedef = tree.flatten(result)
        marked = [Mean(x, rows) if _is_float_scalar(x) else x for x in leaves]
        flats.append((Flat(marked, treedef), rows))
        if rows and len(parts) > 1:
            _check_rows(where, flats[-1][0], rows)
    whole = window.combine(where, "result", flats)
    weights = [
        -1 if isinstance(x, Sum) else x.weight if isinstance(given, Mean) else None
        for x, given in zip(whole.leaves, leaves, strict=True)
    ]
    values = [marks.plain(x) if isinstance(x, Mark) else x for x in whole.leaves]
    return whole.treedef.unflatten(values), weights


def _check_rows(where: str, result: Flat, rows: int) -> None:
    """Any other dimension might have that length by chance."""
    for spec in result.plan.specs:
        if spec.shape and spec.shape[0] != rows:
            raise UsageError(
                f"{where}: {tree.show(spec.path, 'result')} is {spec} for a microbatch of {rows} "
                "row(s), so the microbatches cannot be joined. Keep the rows along dimension 0, or "
                "if it is not per-row, return it as a px.Mean or px.Sum."
            )


def marked(value: Any, weight: float | None) -> Any:
    """A leaf of what `join` gave, as it was before."""
    return value if weight is None else Sum(value) if weight < 0 else Mean(value, weight)
