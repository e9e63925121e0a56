"""Scalars that are taken from, or applied to, all parts of an array, with their gradients.

Along a data axis each rank has its own loss, and gradients add up. Along any other axis every
rank computes the same loss, so a scalar's cotangent is already whole on each.
"""

from typing import Any

import numpy as np

from pxmap import backends
from pxmap.backends import Array
from pxmap.collectives import ops
from pxmap.collectives.autodiff import differentiable
from pxmap.collectives.consistency import Replicated, check_replicated
from pxmap.collectives.flat_tree import FlatTree
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.mesh.layout import Layout

_OPERATION = "a reduction of a px.Sharded"
_REMEDY = (
    "A scalar in arithmetic with a px.Sharded must be the same on every rank. Reduce one that "
    "comes from this rank's rows, such as their count, with px.psum, or call px.gather first."
)


def _groups(layout: Layout) -> list[tuple[Group, bool]]:
    """The groups that hold the parts, and whether each lies along data axes."""
    data_axes = set(scope.current().roles.data)
    groups = [layout.group(split.axes) for split in layout.splits]
    return [(group, data_axes.issuperset(group.axes)) for group in groups if group.size > 1]


def _linear(group: Group, x: Array, sum_forward: bool, sum_backward: bool) -> Array:
    def add(flat: FlatTree) -> list[Array]:
        return ops.all_reduce(group, _OPERATION, flat)[0]

    def keep(flat: FlatTree) -> list[Array]:
        return [backends.of(x).copy(x) for x in flat.arrays]

    forward, backward = (add if summed else keep for summed in (sum_forward, sum_backward))
    return differentiable(group, _OPERATION, FlatTree.of(x), forward, backward)[0]


def total(layout: Layout, x: Array) -> Array:
    """The sum of a scalar over the ranks that hold the parts."""
    for group, along_data in _groups(layout):
        x = _linear(group, x, sum_forward=True, sum_backward=along_data)
    return x


def compared_later(layout: Layout, x: Any) -> Any:
    """Have the ranks compare a scalar when the call ends, which costs no collective of its own."""
    if call := scope.current().call:
        if backends.is_array(x):
            call.scalars[layout.axes, "array", id(x)] = x
        elif isinstance(x, int | float | complex):
            call.scalars[layout.axes, "number", x] = x
    return x


def claims(call: scope.Call, group: Group) -> list[Replicated]:
    """The scalars that `compared_later` has collected, which must be equal on the ranks."""
    found = [x for (axes, *_), x in call.scalars.items() if set(axes).issuperset(group.axes)]
    return [Replicated("scalars", FlatTree.of(found), _REMEDY)] if found else []


def replicated(layout: Layout, x: Array) -> Array:
    """A plain scalar that is about to be applied to every part. Its gradient sums over them."""
    if not scope.current().tape:
        return compared_later(layout, x)
    for group, along_data in _groups(layout):
        check_replicated(
            group, "arithmetic", [Replicated("the scalar", FlatTree.of(x), _REMEDY)], True, None
        )
        x = x if along_data else _linear(group, x, sum_forward=False, sum_backward=True)
    return x


def extreme(layout: Layout, part: Array, op: str) -> Array:
    """The "max" or "min" of all parts. Tied elements share its gradient."""
    backend = backends.of(part)
    fixed, held = backend.detach(part), 0 not in part.shape
    best = getattr(fixed, op)() if held else backend.zeros((), part)
    for group, _ in _groups(layout):
        [best], _share = ops.all_reduce(group, _OPERATION, FlatTree.of(best), op, held)
        held = any(group.all_gather_object(_OPERATION, held))
    if not scope.current().tape:
        return best
    hits = backend.cast(fixed == best, np.dtype(np.float32))
    change = total(layout, ((part - fixed) * hits).sum()) / total(layout, hits.sum())
    return best + backend.cast(change, backend.dtype(part))
