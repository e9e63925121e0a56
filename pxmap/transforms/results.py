"""`out_axes`: putting the ranks' or the microbatches' results together."""

import functools
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from pxmap import backends, tree
from pxmap.backends import dtypes
from pxmap.collectives import api, buckets, consistency
from pxmap.collectives.flat_tree import PLAIN_VALUES, FlatTree
from pxmap.errors import UsageError
from pxmap.mesh.group import Group
from pxmap.mesh.layout import resized
from pxmap.mesh.options import is_integer
from pxmap.sharding.array import Sharded
from pxmap.transforms import marks
from pxmap.transforms.marks import Mark, Mean, Sum
from pxmap.transport.reduction import Reduction
from pxmap.tree import Tree

#: For each term of some marks: its value and weight, or the device where they stay and None.
Tally: TypeAlias = list[tuple[Any, float | None]]

MARKED = "marked"
_REDUCTIONS = {"mean": api.pmean, "sum": api.psum, "max": api.pmax, "min": api.pmin}


def check_out_axes(out_axes: Tree) -> None:
    for rule in tree.leaves(out_axes):
        if not is_integer(rule) and not (isinstance(rule, str) and rule in _REDUCTIONS):
            raise UsageError(
                f"out_axes is None, an int, one of {list(_REDUCTIONS)}, or a tree of them, "
                f"but holds {rule!r}"
            )


def find_rules(where: str, flat: FlatTree, out_axes: Tree) -> dict[int, Any]:
    """How to combine each leaf, by position. Leaves that are the same everywhere are left out."""
    signature, leaves = flat.signature, flat.leaves
    rules = {i: MARKED for i in signature.others if isinstance(leaves[i], Mark)}
    if out_axes is None:
        return rules
    given = tree.spread(out_axes, signature.paths, "out_axes", "result")
    for i in signature.arrays + signature.others:
        rule, x, name = given[i], leaves[i], "result" + signature.names[i]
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
    return not getattr(x, "shape", ())


def tally(own: Sequence[Mark], placeholder: bool) -> Tally:
    """What a rank tells the others about its marks. Scalars travel with the ranks' handshake."""
    found: Tally = []
    for mark in own:
        for term in mark.terms:
            weight, value = marks.weight_of(term, placeholder), term.value
            if marks.on_device(value) or marks.on_device(value := getattr(term, "weight", 0)):
                found.append((backends.of(value).device(value), None))
            else:
                number = marks.read(term.value) if weight and is_scalar(term.value) else 0
                found.append((number, weight))
    return found


def settle(
    group: Group, own: Sequence[Mark], tallies: Sequence[Tally], placeholder: bool
) -> list[Mark]:
    """The marks of all ranks together, from every rank's `tally`."""
    by_term, settled = zip(*tallies, strict=True), list[list[Mean | Sum]]()
    on_device: list[tuple[Mean, list[Mean | Sum], int]] = []
    for mark in own:
        terms: list[Mean | Sum] = []
        settled.append(terms)
        for term in mark.terms:
            values, weights = zip(*next(by_term), strict=True)
            unread = weights.count(None)  # how many ranks have this term on a device
            fits = is_scalar(term.value) or marks.on_device(term.value)
            if unread == group.size and isinstance(term, Mean) and fits:
                on_device.append((term, terms, len(terms)))
                terms.append(term)
                homes = values  # the ranks' devices
                continue
            if unread and not (unread == group.size and isinstance(term, Sum)):
                values, weights = _read_by_all(group, term, placeholder)
            terms.append(_settle_term(group, term, values, weights))
    if on_device:
        means = _settle_on_device(group, [term for term, *_ in on_device], homes, placeholder)
        for (_, terms, n), mean in zip(on_device, means, strict=True):
            terms[n] = mean
    return list(map(marks.joined, settled))


def _read_by_all(group: Group, term: Mean | Sum, placeholder: bool) -> Iterable[tuple[Any, ...]]:
    """Every rank's value and weight, where only some of the ranks have them on a device."""
    weight = backends.number(marks.weight_of(term, placeholder))
    value = backends.number(term.value) if weight and is_scalar(term.value) else 0
    return zip(*group.all_gather_object("a px.Mean or px.Sum", (value, weight)), strict=True)


def _settle_term(
    group: Group, term: Mean | Sum, values: Sequence[Any], weights: Sequence[Any]
) -> Mean | Sum:
    x = term.value
    if isinstance(term, Sum):
        if not is_scalar(x) or weights[0] is None:
            return Sum(api.psum(backends.detach(x), group.axes))
        with np.errstate(over="ignore"):
            return Sum(_scalar_like(x, sum(values), np.dtype(np.int32)))
    if not (total := sum(weights)):
        return Mean(marks.plain(Mean(x, 0)), 0)
    if is_scalar(x):
        mean = sum(map(operator.mul, values, weights)) / total
        return type(term)(_scalar_like(x, mean, dtypes.FLOAT32), total)
    weight = weights[group.index]
    return type(term)(api.pmean(backends.detach(x), group.axes, weight=weight), total)


def _settle_on_device(
    group: Group, terms: list[Any], homes: Sequence[str], placeholder: bool
) -> list[Mean]:
    """Means and their weights, in one sum that the host does not wait for."""
    like = next(filter(marks.on_device, (terms[0].value, terms[0].weight)))
    backend, entries = backends.of(like), []
    zero = backend.cast(backend.zeros((), like), dtypes.FLOAT32)
    for term in terms:
        weight, x = marks.weight_of(term, placeholder), backends.detach(term.value)
        if marks.is_zero(weight):
            x = backend.zeros(x.shape, x) if marks.on_device(x) else 0
        entries += [(zero[None] + marks.counted(x, weight)) * weight, zero + weight]
    flat = FlatTree.of(entries)
    transport = group.ready(homes)
    sums = buckets.all_reduce(group, transport, "px.Mean", flat.signature, flat.arrays, Reduction())
    return [
        Mean(marks.narrow(marks.share(total, weight).reshape(_shape(x.value)), x.value), weight)
        for x, total, weight in zip(terms, sums[::2], sums[1::2], strict=True)
    ]


def _scalar_like(x: Any, value: Any, at_least: np.dtype) -> Any:
    if (backend := backends.of_type(type(x))) is None:
        return value
    dtype = backend.dtype(x)
    if dtype.kind == "b" or (dtypes.is_inexact(at_least) and not dtypes.is_inexact(dtype)):
        dtype = at_least
    return backend.from_host(np.asarray(value).astype(dtype), backend.device(x))


def _describe(mark: Mark) -> str:
    names = []
    for term in mark.terms:
        names.append(f"a px.{'Sum' if type(term) is Sum else 'Mean'}{_shape(term.value)}")
    return " + ".join(names)


def find_marks(flat: FlatTree, root: str) -> tuple[list[int], dict[str, str]]:
    """The positions of the marks, and `describe_rules` for them."""
    positions, description = [], {}
    for i in flat.signature.others:
        if isinstance(mark := flat.leaves[i], Mark):
            positions.append(i)
            description[root + flat.signature.names[i]] = _describe(mark)
    return positions, description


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
        # By name, since `all_gather` would join a list that only the other rules' leaves fill.
        chosen = {f"result{flat.signature.names[i]}": i for i in rules if rules[i] == rule}
        values = {name: backends.detach(flat.leaves[i]) for name, i in chosen.items()}
        if is_integer(rule):
            values = api.all_gather(values, group.axes, axis=rule, tiled=True)
        else:
            values = _REDUCTIONS[rule](values, group.axes)
        combined |= {i: values[name] for name, i in chosen.items()}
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
        if problem := _why_not(values, rules.get(i)):
            raise UsageError(f"{where}: {root}{name} {problem}")
        leaves.append(_combine(values, rows, rules.get(i)))
    return leaves


def _why_not(values: list[Any], rule: Any) -> str | None:
    """Why one leaf's values in the microbatches cannot be combined by this rule, if so."""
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
    elif len({resized(tuple(x.shape), rule % x.ndim, 0) for x in values}) > 1:
        return (
            f"has the shapes {list(map(_shape, values))} in the microbatches, so it cannot be "
            "joined. Pad it to a fixed length, or return its .tolist()."
        )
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
