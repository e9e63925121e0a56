"""Norms and checks over a whole tree."""

import functools
import numbers
import operator
from collections.abc import Callable

import numpy as np

from pxmap import backends
from pxmap.backends import Array, Backend, dtypes
from pxmap.collectives.plan import Flat
from pxmap.errors import UsageError
from pxmap.transforms import marks
from pxmap.tree import Tree


def _over_floats(
    flat: Flat, measure: Callable[[Backend, list[Array]], Array], join: Callable[..., Array]
) -> Array | None:
    arrays: dict[Backend, list[Array]] = {}
    for spec, x in zip(flat.plan.specs, flat.arrays, strict=True):
        if dtypes.is_inexact(spec.dtype):
            arrays.setdefault(spec.backend, []).append(x)
    if floats := [np.float64(x) for x in flat.leaves if type(x) is float]:
        arrays.setdefault(backends.named("numpy"), []).extend(floats)
    if not arrays:
        return None
    first, *others = (
        measure(b, arrays[b]) for b in sorted(arrays, key=lambda b: b.name == "numpy")
    )
    return functools.reduce(join, map(backends.number, others), first)


def global_norm(tree: Tree) -> Array:
    """The Euclidean norm of all the tree's floats together, computed in at least float32.

    >>> float(global_norm({"a": np.array([3.0, 4.0]), "b": np.array(12.0)}))
    13.0
    """
    squares = _over_floats(Flat.of(tree), lambda b, xs: b.sum_of_squares(xs), operator.add)
    return np.float32(0) if squares is None else squares**0.5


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
        if not backends.is_array(x):
            return x * backends.number(scale) if type(x) is float else x
        if not dtypes.is_inexact(backends.of(x).dtype(x)):
            return x
        return marks.narrow(x * (scale if backends.of(x) is backend else backends.number(scale)), x)

    flat = Flat.of(tree)
    return flat.treedef.unflatten(map(scaled, flat.leaves))


def all_finite(tree: Tree) -> Array:
    """A boolean scalar: whether the tree is free of inf and NaN."""
    finite = _over_floats(Flat.of(tree), lambda b, xs: b.all_finite(xs), operator.and_)
    return np.True_ if finite is None else finite
