"""Norms and checks over a whole tree."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from pxmap import backends
from pxmap.backends import Array, Backend, dtypes
from pxmap.collectives import provenance
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.mesh import direct
from pxmap.mesh.layout import Layout
from pxmap.sharding.array import Sharded, sum_over_parts
from pxmap.transforms import marks
from pxmap.tree import Tree
from pxmap.tree import map as map_tree


def _total(tree: Tree, measure: Callable[[Backend, list[Array]], Array]) -> Array | None:
    """The sum of `measure` over all the tree's floats, wherever their parts are."""
    flat = FlatTree.of(tree)
    arrays: dict[Any, tuple[Layout | None, list[Array]]] = {}
    for spec, layout, x in zip(flat.signature.specs, flat.layouts, flat.arrays, strict=True):
        if dtypes.is_inexact(spec.dtype):
            key = spec.backend, layout and (layout.mesh, layout.axes)
            arrays.setdefault(key, (layout, []))[1].append(x)
    if floats := [np.float64(x) for x in flat.leaves if type(x) is float]:
        arrays.setdefault((backends.named("numpy"), None), (None, []))[1].extend(floats)
    terms = []
    for (backend, _), (layout, xs) in arrays.items():
        term = measure(backend, xs)
        terms.append(sum_over_parts(layout, term) if layout else term)
    if not terms:
        return None
    first, *others = sorted(terms, key=lambda x: backends.framework_of(x) is None)
    return sum((_beside(first, x) for x in others), first)


def _beside(x: Array, scalar: Array) -> Any:
    """A scalar that can be combined with `x`."""
    return scalar if backends.of(x) is backends.of(scalar) else backends.number(scalar)


@direct.entry
def global_norm(tree: Tree) -> Array:
    """The Euclidean norm of all the tree's floats together, computed in at least float32.

    >>> float(global_norm({"a": np.array([3.0, 4.0]), "b": np.array(12.0)}))
    13.0
    """
    squares = _total(tree, lambda backend, xs: backend.sum_of_squares(xs))
    return np.float32(0) if squares is None else squares**0.5


@direct.entry
def clip_by_global_norm(tree: Tree, max_norm: float) -> Tree:
    """The tree, scaled down so that its `global_norm` is at most `max_norm`."""
    if not backends.is_array(max_norm) and not (
        isinstance(max_norm, numbers.Real) and max_norm > 0
    ):
        raise UsageError(f"max_norm must be a positive number, but is {max_norm!r}")
    norm = global_norm(tree)
    backend = backends.of(norm)
    scale = 1 / backend.maximum(norm / max_norm, backend.zeros((), norm) + 1)

    def scaled(x: Array) -> Array:
        if isinstance(x, Sharded):
            return Sharded(scaled(x.local), x._layout)
        if not backends.is_array(x):
            return x * backends.number(scale) if type(x) is float else x
        if not dtypes.is_inexact(backends.of(x).dtype(x)):
            return x
        result = marks.narrow(x * _beside(x, scale), x)
        if provenance.unused([x]):
            provenance.note_unused([result])
        return result

    return map_tree(scaled, tree)


@direct.entry
def all_finite(tree: Tree) -> Array:
    """A boolean scalar: whether the tree is free of inf and NaN."""
    faults = _total(tree, lambda b, xs: b.cast(~b.all_finite(xs), np.dtype(np.int32)))
    return np.True_ if faults is None else faults == 0
