"""Cutting a pipeline's batch into microbatches, and joining their results."""

import itertools
from collections.abc import Sequence
from typing import Any

from pxmap import backends, tree
from pxmap.backends import Array, captures, generators
from pxmap.backends.stages import Gradients
from pxmap.collectives.flat_tree import FlatTree, placed
from pxmap.mesh import scope
from pxmap.pipeline.layers import Layers
from pxmap.pipeline.schedules import ranges
from pxmap.transforms import lists, marks
from pxmap.transforms.accumulate import microbatch_sizes
from pxmap.transforms.marks import Mark, Sum
from pxmap.transforms.microbatches import combine
from pxmap.transforms.weighing import is_float_scalar
from pxmap.tree import Tree


def unpair(layers: Layers, batch: Tree) -> tuple[FlatTree, FlatTree, int]:
    """The input, the target, and the length that their arrays have along dimension 0."""
    if layers.loss and not (isinstance(batch, tuple | list) and len(batch) == 2):
        layers.refuse(
            "with a loss, the batch is a pair, as in f(params, (x, target)), but it is "
            f"a {type(batch).__name__}"
        )
    x, target = map(FlatTree.of, batch if layers.loss else (batch, None))
    lengths = {
        spec.shape[0]: (name, spec.path)
        for name, flat in (("x", x), ("target", target))
        for spec in flat.signature.specs
        if spec.shape
    }
    if len(lengths) > 1:
        found = [f"{tree.show(path, name)} has {n} rows" for n, (name, path) in lengths.items()]
        layers.refuse(
            f"{' but '.join(found[:2])}, so they cannot be cut into microbatches together. Let a "
            "layer make what is not per-row, or keep it among the parameters."
        )
    if not lengths:
        layers.refuse("the batch has no arrays with rows to cut into microbatches")
    if 0 in lengths:
        layers.refuse("the batch has no rows, so skip this call.")
    return x, target, next(iter(lengths))


def check_cuttable(layers: Layers, name: str, flat: FlatTree, rows: int) -> None:
    """Only arrays in a tree are cut, so any other rows would reach every microbatch whole."""
    if not flat.signature.others:
        return
    finder = lists.Finder(layers.where, None)
    finder.rows[False] = rows
    finder.add(lists.Node(name, (), flat.rebuild(flat.arrays), 0, False), {(): 0}, lambda _: False)
    finder.stated = {node.name for node in finder.plain}
    with scope.entered(scope.current()._replace(rows=rows)):  # so that it remembers nothing
        finder.decide()
    for node in finder.split:
        layers.refuse(
            f"{node.name} has an entry for each of the {rows} rows, but only "
            "arrays are cut into microbatches. Pass an array of numbers, such as positions in "
            "a list that the layer captures. If it is not per-row, let the layer capture it."
        )
    for node in finder.objects:
        inside = captures.reachable(
            node.value, lambda cls: bool(backends.of_type(cls)), _is_no_data
        )
        if any(tuple(y.shape[:1]) == (rows,) for y in inside):
            layers.refuse(
                f"{node.name} is a {type(node.value).__name__} that holds rows, which "
                "cannot be cut into microbatches. Make it a dict or a dataclass."
            )


def _is_no_data(x: Any) -> bool:
    return callable(x) or generators.is_generator(type(x))


def take(flat: FlatTree, rows: range, least: int) -> FlatTree:
    """These rows of each array, or for none `least` placeholder rows."""
    run = slice(rows.start, rows.stop) if rows else slice(least)
    return flat.replace([x[run] if x.shape else x for x in flat.arrays])


def copied(flat: FlatTree, numbers: Sequence[int] = (), arrays: Sequence[Array] = ()) -> Tree:
    """A copy of the tree that a layer may change in place, with other arrays at `numbers`."""
    pairs = zip(flat.signature.specs, placed(flat.arrays, numbers, arrays), strict=True)
    return flat.rebuild([spec.backend.copy(x) for spec, x in pairs])


def join_gradients(arrays: Sequence[Array], grads: dict[range, Gradients]) -> list[Array]:
    """The gradients of arrays of the batch, from those of the microbatches, if there are any."""
    joined = []
    for n, x in enumerate(arrays if grads else ()):
        backend, parts = backends.of(x), list[Array]()
        for rows in sorted(filter(None, grads), key=lambda rows: rows.start):
            shape = (len(rows), *x.shape[1:]) if x.shape else ()
            parts.append(backend.zeros(shape, x) if grads[rows][n] is None else grads[rows][n])
        joined.append(backend.concatenate(parts, 0) if x.shape else sum(parts[1:], parts[0]))
    return joined


def microbatches(rows: int, most: int, count: int, group_size: int) -> list[range]:
    """At most `count` runs of rows. There are as many as a batch of `most` rows would have."""
    count = min(count, -(-most // group_size))
    return ranges(itertools.accumulate(microbatch_sizes(rows, count, None, group_size), initial=0))


def loss_and_aux(layers: Layers, result: Tree, rows: int) -> tuple[Any, Tree]:
    """What a loss function returned, checked."""
    paired = isinstance(result, tuple | list) and len(result) == 2
    loss, aux = result if paired else (result, None)
    value = loss.terms[0].value if isinstance(loss, Mark) else loss
    weight = marks.weight_of(loss.terms[0], not rows) if isinstance(loss, Mark) else rows
    if not marks.is_zero(weight) and not (backends.is_array(value) and is_float_scalar(value)):
        found = (
            f"has shape {list(value.shape)} and dtype {value.dtype}"
            if backends.is_array(value)
            else f"is a {type(value).__name__}"
        )
        layers.refuse(
            "loss must return a float scalar array, a px.Mean or px.Sum of one, or (loss, aux), "
            f"but its result {found}"
        )
    return loss, aux


def join(layers: Layers, parts: list[tuple[FlatTree, int]]) -> tuple[Tree, list[Tree]]:
    """One result from the microbatches' results and row counts, ready to be sent.

    Marks such as `px.Mean` cannot be sent, so the result has their plain values. The second list
    has each leaf's terms, if any, from which `marked` restores it on every stage.
    """
    for result, rows in parts if len(parts) > 1 else ():
        _check_rows(layers, result, rows)
    whole = combine(layers.where, "result", parts)
    values = [marks.plain(x) if isinstance(x, Mark) else x for x in whole.leaves]
    forms = [
        [(type(t).__name__, t.value if t is not x else 0, marks.weight_of(t)) for t in x.terms]
        if isinstance(x, Mark)
        else None
        for x in whole.leaves
    ]
    return whole.treedef.unflatten(values), forms


def _check_rows(layers: Layers, result: FlatTree, rows: int) -> None:
    """Rows must lie along dimension 0: another one might have their number only by chance."""
    for spec in result.signature.specs:
        if rows and spec.shape and spec.shape[0] != rows:
            layers.refuse(
                f"{tree.show(spec.path, 'result')} is {spec} for a microbatch of {rows} row(s), so "
                "the microbatches cannot be joined. Keep the rows along dimension 0, or if it is "
                "not per-row, return it as a px.Mean or px.Sum."
            )


def marked(value: Any, form: Tree) -> Mark:
    """A leaf of what `join` gave, as it was before."""
    terms = [Sum(x) if kind == "Sum" else getattr(marks, kind)(x, n) for kind, x, n in form]
    return marks.joined(terms) if len(terms) > 1 else marks.holding(terms[0], value)
