"""`out_axes`: putting the ranks' or the microbatches' results together."""

import functools
import itertools
import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from pxmap import backends, tree
from pxmap.backends import dtypes
from pxmap.collectives import buckets, consistency, moves, reductions
from pxmap.collectives.flat_tree import PLAIN_VALUES, FlatTree, placed
from pxmap.errors import UsageError
from pxmap.mesh.group import Group
from pxmap.mesh.options import is_integer
from pxmap.sharding.array import Sharded
from pxmap.transforms import marks
from pxmap.transforms.marks import Mark, Mean, Sum, Weight
from pxmap.transport.reduction import Reduction
from pxmap.tree import Tree

#: For each term of a mark, its value and weight; or if they stay on a device, its name and None.
Tally: TypeAlias = list[tuple[Any, float | None]]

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


def find_rules(where: str, flat: FlatTree, out_axes: Tree) -> dict[int, Any]:
    """How to combine each leaf, by position. Leaves that are the same everywhere are left out."""
    structure, leaves = flat.signature, flat.leaves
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


def tally(mark: Mark, placeholder: bool) -> Tally:
    """What a rank tells the others about a mark. Scalars travel with the ranks' agreement."""
    found: Tally = []
    for term in mark.terms:
        weight = marks.weight_of(term, placeholder)
        unread = next(filter(marks.on_device, (term.value, getattr(term, "weight", 0))), None)
        if unread is None:
            found.append(_read(term, weight))
        else:  # reading it would make the host wait, so only its device is named
            found.append((backends.of(unread).device(unread), None))
    return found


def _read(term: Mean | Sum, weight: Weight) -> tuple[Any, float]:
    weight = backends.number(weight)
    return backends.number(term.value) if weight and is_scalar(term.value) else 0, weight


def settle(
    group: Group, own: Sequence[Mark], tallies: Sequence[Sequence[Tally]], placeholder: bool
) -> list[Mark]:
    """The marks of all ranks together, from every rank's `tally` of each."""
    terms = [term for mark in own for term in mark.terms]
    by_term = zip(*(itertools.chain(*each) for each in tallies), strict=True)
    settled, on_device = [], {}
    for n, (term, parts) in enumerate(zip(terms, by_term, strict=True)):
        weight, unread = marks.weight_of(term, placeholder), [w is None for _, w in parts]
        if all(unread) and isinstance(term, Mean) and is_scalar(term.value):
            on_device[n], homes = term, [home for home, _ in parts]
        elif any(unread) and not (all(unread) and isinstance(term, Sum)):
            parts = tuple(group.all_gather_object("a px.Mean or px.Sum", _read(term, weight)))
        settled.append(term if n in on_device else _settle_term(group, term, parts))
    if on_device:
        means = _settle_on_device(group, list(on_device.values()), homes, placeholder)
        settled = placed(settled, list(on_device), means)
    rest = iter(settled)
    return [marks.joined([next(rest) for _ in mark.terms]) for mark in own]


def _settle_term(group: Group, term: Mean | Sum, tallies: Sequence[tuple[Any, Any]]) -> Mean | Sum:
    x = term.value
    if isinstance(term, Sum):
        if not is_scalar(x) or tallies[0][1] is None:
            return Sum(reductions.psum(backends.detach(x), group.axes))
        return Sum(_scalar_like(x, sum(value for value, _ in tallies), np.dtype(np.int32)))
    total = sum(weight for _, weight in tallies)
    if not total:
        return Mean(marks.plain(Mean(x, 0)), 0)
    if is_scalar(x):
        mean = sum(value * weight for value, weight in tallies) / total
        return type(term)(_scalar_like(x, mean, dtypes.FLOAT32), total)
    weight = tallies[group.index][1]
    return type(term)(reductions.pmean(backends.detach(x), group.axes, weight=weight), total)


def _settle_on_device(
    group: Group, terms: list[Any], homes: list[str], placeholder: bool
) -> list[Mean]:
    """Scalar means and their weights, in one sum that the host does not wait for."""
    like = next(filter(marks.on_device, (terms[0].value, terms[0].weight)))
    backend, entries = backends.of(like), []
    zero = backend.cast(backend.zeros((1,), like), dtypes.FLOAT32)
    for term in terms:
        weight = marks.weight_of(term, placeholder)
        value = 0 if marks.is_zero(weight) else marks.counted(backends.detach(term.value), weight)
        entries += [(zero + value) * weight, zero + weight]
    flat = FlatTree.of(backend.concatenate(entries, 0))
    transport = group.ready(homes)
    [sums] = buckets.all_reduce(
        group, transport, "px.Mean", flat.signature, flat.arrays, Reduction()
    )
    return [
        Mean(marks.narrow(marks.share(sums[2 * n], sums[2 * n + 1]), term.value), sums[2 * n + 1])
        for n, term in enumerate(terms)
    ]


def _scalar_like(x: Any, value: Any, at_least: np.dtype) -> Any:
    if not backends.is_array(x):
        return value
    dtype = backends.of(x).dtype(x)
    if dtype.kind == "b" or (dtypes.is_inexact(at_least) and not dtypes.is_inexact(dtype)):
        dtype = at_least
    with np.errstate(over="ignore"):
        return backends.like(x, np.asarray(value).astype(dtype))


def _describe(mark: Mark) -> str:
    names = [f"a px.{'Sum' if type(x) is Sum else 'Mean'}{_shape(x.value)}" for x in mark.terms]
    return " + ".join(names)


def describe_rules(flat: FlatTree, rules: dict[int, Any], root: str) -> dict[str, str]:
    """What the ranks must agree on about the leaves that are combined."""
    return {
        root + flat.signature.names[i]: (
            _describe(flat.leaves[i]) if rule == MARKED else f"combined by {rule!r}"
        )
        for i, rule in rules.items()
    }


def across_ranks(group: Group, flat: FlatTree, rules: dict[int, Any]) -> dict[int, Any]:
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
    where: str, root: str, parts: Sequence[FlatTree], rows: Sequence[int], rules: dict[int, Any]
) -> list[Any]:
    """The leaves of one result for all parts, computed so that autodiff can follow it."""
    first, leaves = parts[0], []
    for part in parts:
        if part.treedef != first.treedef:
            raise UsageError(
                f"{where}: {root} has the structure {first.treedef} for one microbatch but "
                f"{part.treedef} for another. Return the same tree from each."
            )
    for i, name in enumerate(first.signature.names):
        values = [part.leaves[i] for part in parts]
        problem = _why_not(values, rules.get(i))
        if problem:
            raise UsageError(f"{where}: {root}{name} {problem}")
        leaves.append(_combine(values, rows, rules.get(i)))
    return leaves


def _why_not(values: list[Any], rule: Any) -> str | None:
    forms = {tuple(type(t) is Sum for t in x.terms) if isinstance(x, Mark) else () for x in values}
    if len(forms) > 1:
        return (
            "is a px.Mean or px.Sum for only some microbatches, or has other terms in some. Give "
            "it the same terms in all: one with no items is px.Mean(0 * y.sum(), 0)."
        )
    if isinstance(values[0], Sharded) and any(x is not values[0] for x in values):
        return "is a px.Sharded that is made anew for each microbatch. Return its px.gather."
    if rule is None:
        comparable = backends.is_array(values[0]) or isinstance(values[0], PLAIN_VALUES)
        if comparable and len({consistency.fingerprint(FlatTree.of(x), True) for x in values}) > 1:
            return (
                "differs between microbatches. Return it as a px.Mean or px.Sum, or set out_axes."
            )
    elif not is_integer(rule):
        shapes = [_shape(x.terms[0].value if rule == MARKED else x) for x in values]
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
