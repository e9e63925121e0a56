"""Cutting a pipeline's batch into microbatches, and joining their results."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

from pxmap import backends, tree
from pxmap.backends import generators, origins
from pxmap.collectives.flat_tree import PLAIN_VALUES, FlatTree
from pxmap.pipeline.layers import Layers
from pxmap.pipeline.schedules import ranges
from pxmap.transforms import marks
from pxmap.transforms.accumulate import microbatch_sizes
from pxmap.transforms.marks import Mark, RowMean
from pxmap.transforms.microbatches import combine
from pxmap.transforms.weighing import is_float_scalar
from pxmap.tree import Path, Tree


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
    structure = flat.signature
    lengths = collections.Counter[Path]()
    for i in structure.others:
        x, path = flat.leaves[i], structure.paths[i]
        if isinstance(x, PLAIN_VALUES):
            if path and isinstance(path[-1], int):
                lengths[path[:-1]] += 1
        elif not callable(x) and not generators.is_generator(type(x)):
            inside = origins.reachable(x, lambda cls: bool(backends.of_type(cls)), callable)
            if any(tuple(y.shape[:1]) == (rows,) for y in inside):
                layers.refuse(
                    f"{tree.show(path, name)} is a {type(x).__name__} that holds rows, which "
                    "cannot be cut into microbatches. Make it a dict or a dataclass."
                )
    for path, length in lengths.items():
        entries = [i for i, at in enumerate(structure.paths) if at[: len(path)] == path]
        if length == rows == len(entries):
            layers.refuse(
                f"{tree.show(path, name)} has an entry for each of the {rows} rows, but only "
                "arrays are cut into microbatches. Pass an array of numbers, such as positions in "
                "a list that the layer captures. If it is not per-row, let the layer capture it."
            )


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


def join(layers: Layers, parts: Sequence[tuple[Tree, int]]) -> tuple[Tree, list[Mark | None]]:
    """One result from the microbatches' results and row counts, ready to be sent.

    It has plain values in place of marks. The second part has the marks, with values on the host
    only where one has several terms.
    """
    flats = []
    for result, rows in parts:
        leaves, treedef = tree.flatten(result)
        marked = [RowMean(x, rows) if is_float_scalar(x) else x for x in leaves]
        flats.append((FlatTree(marked, treedef), rows))
        if rows and len(parts) > 1:
            _check_rows(layers, flats[-1][0], rows)
    whole = combine(layers.where, "result", flats)
    forms = [
        marks.mapped(x, _on_host if len(x.terms) > 1 else lambda _: 0)
        if isinstance(x, Mark)
        else None
        for x in whole.leaves
    ]
    values = [marks.plain(x) if isinstance(x, Mark) else x for x in whole.leaves]
    return whole.treedef.unflatten(values), forms


def _on_host(x: Any) -> Any:
    return backends.of(x).host(x) if backends.is_array(x) else x


def _check_rows(layers: Layers, result: FlatTree, rows: int) -> None:
    """Any other dimension might have that length by chance."""
    for spec in result.signature.specs:
        if spec.shape and spec.shape[0] != rows:
            layers.refuse(
                f"{tree.show(spec.path, 'result')} is {spec} for a microbatch of {rows} row(s), so "
                "the microbatches cannot be joined. Keep the rows along dimension 0, or if it is "
                "not per-row, return it as a px.Mean or px.Sum."
            )


def marked(value: Any, form: Mark) -> Mark:
    """A leaf of what `join` gave, as it was before."""
    if len(form.terms) == 1:
        return marks.mapped(form, lambda _: value)
    return marks.mapped(form, lambda x: backends.like(value, x) if backends.is_array(x) else x)
