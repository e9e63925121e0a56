"""`out_axes`: putting the ranks' or the microbatches' results together."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from pxmap import backends, tree
from pxmap.backends import devices, dtypes
from pxmap.collectives import moves, reductions, sameness
from pxmap.collectives.plan import PLAIN_VALUES, Flat
from pxmap.errors import UsageError
from pxmap.mesh.group import Group
from pxmap.mesh.options import is_integer
from pxmap.sharded.array import Sharded
from pxmap.transforms import marks
from pxmap.transforms.marks import Mark, Mean, Sum
from pxmap.tree import Tree

MARKED = "marked"
_REDUCTIONS = {
    "mean": reductions.pmean,
    "sum": reductions.psum,
    "max": reductions.pmax,
    "min": reductions.pmin,
}


def check_out_axes(out_axes: Tree) -> None:
    for rule in tree.leaves(out_axes):
        if not is_integer(rule) and not (isinstance(rule, str) and rule in _REDUCTIONS):
            raise UsageError(
                f"out_axes is None, an int, one of {list(_REDUCTIONS)}, or a tree of them, "
                f"but holds {rule!r}"
            )


def find_rules(where: str, flat: Flat, out_axes: Tree) -> dict[int, Any]:
    """How to combine each leaf, by position. Leaves that are the same everywhere are left out."""
    structure, leaves = flat.structure, flat.leaves
    rules = {i: MARKED for i in structure.others if isinstance(leaves[i], Mark)}
    if out_axes is None:
        return rules
    given = tree.spread(out_axes, structure.paths, "out_axes", "result")
    for i in structure.arrays + structure.others:
        rule, x, name = given[i], leaves[i], "result" + structure.names[i]
        if rule is None or i in rules or isinstance(x, str | bytes | Sharded):
            continue
        if not backends.is_array(x) and not isinstance(x, numbers.Number):
            raise UsageError(
                f"{where}: {name} is a {type(x).__name__}, which out_axes={rule!r} cannot combine. "
                "Return its arrays instead, or leave it out."
            )
        if is_integer(rule) and not -len(_shape(x)) <= rule < len(_shape(x)):
            raise UsageError(
                f"{where}: {name} has shape {_shape(x)}, so out_axes={rule} cannot join it. "
                'For a number, use "mean" or "sum".'
            )
        rules[i] = rule
    return rules


def _shape(x: Any) -> list[int]:
    return list(getattr(x, "shape", ()))


def is_scalar(x: Any) -> bool:
    return not _shape(x)


def tally(mark: Mark, placeholder: bool) -> tuple[Any, float]:
    """What a rank tells the others about a mark. Scalars travel with the ranks' agreement.

    On a GPU the value is None: reading it would make the host wait.
    """
    x = mark.value
    if backends.is_array(x) and devices.is_queued(backends.of(x).device(x)):
        return None, marks.weight_of(mark, placeholder)
    return _read(mark, placeholder)


def _read(mark: Mark, placeholder: bool) -> tuple[Any, float]:
    weight = marks.weight_of(mark, placeholder)
    return backends.number(mark.value) if weight and is_scalar(mark.value) else 0, weight


def settle(group: Group, mark: Mark, tallies: Sequence[tuple[Any, float]]) -> Mark:
    """The mark of all ranks together, from every rank's `tally`."""
    x, total = mark.value, sum(weight for _, weight in tallies)
    if isinstance(mark, Mean) and not total:
        return Mean(marks.plain(Mean(x, 0)), 0)
    unread = [value is None for value, _ in tallies]
    if is_scalar(x) and not all(unread):
        if any(unread):
            tallies = group.share("a px.Mean or px.Sum", _read(mark, not tallies[group.index][1]))
        parts = [(value, weight) for value, weight in tallies if weight]
        if isinstance(mark, Sum):
            return Sum(_scalar_like(x, sum(value for value, _ in parts), np.dtype(np.int32)))
        mean = sum(value * weight for value, weight in parts) / total
        return Mean(_scalar_like(x, mean, dtypes.FLOAT32), total)
    x = backends.detach(x)
    if isinstance(mark, Sum):
        return Sum(reductions.psum(x, group.axes))
    return Mean(reductions.pmean(x, group.axes, weight=tallies[group.index][1]), total)


def _scalar_like(x: Any, value: Any, at_least: np.dtype) -> Any:
    if not backends.is_array(x):
        return value
    dtype = backends.of(x).dtype(x)
    if dtype.kind == "b" or (dtypes.is_inexact(at_least) and not dtypes.is_inexact(dtype)):
        dtype = at_least
    with np.errstate(over="ignore"):
        return backends.like(x, np.asarray(value).astype(dtype))


def describe_rules(flat: Flat, rules: dict[int, Any], root: str) -> dict[str, str]:
    """What the ranks must agree on about the leaves that are combined."""
    return {
        root + flat.structure.names[i]: (
            f"a px.{type(flat.leaves[i]).__name__}{_shape(flat.leaves[i].value)}"
            if rule == MARKED
            else f"combined by {rule!r}"
        )
        for i, rule in rules.items()
    }


def across_ranks(group: Group, flat: Flat, rules: dict[int, Any]) -> dict[int, Any]:
    """Apply every rule but MARKED, with one collective for each kind."""
    combined: dict[int, Any] = {}
    for rule in sorted(set(rules.values()) - {MARKED}, key=str):
        part = flat.without([i for i in range(len(flat.leaves)) if rules.get(i) != rule])
        values = part.treedef.unflatten(map(backends.detach, part.leaves))
        if is_integer(rule):
            values = moves.all_gather(values, group.axes, axis=rule, tiled=True)
        else:
            values = _REDUCTIONS[rule](values, group.axes)
        leaves = part.treedef.flatten_up_to(values)
        combined |= {i: leaves[i] for i in rules if rules[i] == rule}
    return combined


def across_microbatches(
    where: str, root: str, parts: Sequence[Flat], rows: Sequence[int], rules: dict[int, Any]
) -> list[Any]:
    """The leaves of one result for all parts, computed so that autodiff can follow it."""
    first, leaves = parts[0], []
    for part in parts:
        if part.treedef != first.treedef:
            raise UsageError(
                f"{where}: {root} has the structure {first.treedef} for one microbatch but "
                f"{part.treedef} for another. Return the same tree from each."
            )
    for i, name in enumerate(first.structure.names):
        values = [part.leaves[i] for part in parts]
        problem = _why_not(values, rules.get(i))
        if problem:
            raise UsageError(f"{where}: {root}{name} {problem}")
        leaves.append(_combine(values, rows, rules.get(i)))
    return leaves


def _why_not(values: list[Any], rule: Any) -> str | None:
    if len({type(x) if isinstance(x, Mark) else None for x in values}) > 1:
        return "is a px.Mean or px.Sum for only some microbatches. Mark it alike in all."
    if isinstance(values[0], Sharded) and any(x is not values[0] for x in values):
        return "is a px.Sharded that is made anew for each microbatch. Return its px.gather."
    if rule is None:
        comparable = backends.is_array(values[0]) or isinstance(values[0], PLAIN_VALUES)
        if comparable and len({sameness.fingerprint(Flat.of(x), True) for x in values}) > 1:
            return (
                "differs between microbatches. Return it as a px.Mean or px.Sum, or set out_axes."
            )
    elif not is_integer(rule):
        shapes = [_shape(x.value if rule == MARKED else x) for x in values]
        if any(shape != shapes[0] for shape in shapes):
            return f"has the shapes {shapes} in the microbatches. If it is per-row, use out_axes=0."
    return None


def _combine(values: list[Any], rows: Sequence[int], rule: Any) -> Any:
    if rule is None:
        return values[-1]
    if rule == MARKED:
        return marks.merge(values)
    if rule == "mean":
        return marks.merge(list(map(Mean, values, rows))).value
    if rule == "sum":
        return marks.merge(list(map(Sum, values))).value
    if not backends.is_array(values[0]):
        return max(values) if rule == "max" else min(values)
    backend = backends.of(values[0])
    if is_integer(rule):
        return backend.concatenate(values, rule)
    return functools.reduce(backend.maximum if rule == "max" else backend.minimum, values)
