"""The collectives that move arrays without arithmetic, and those that tell a rank where it is."""

import itertools
from collections.abc import Iterable
from typing import Any

import optree

from pxmap.backends import Array, eager, is_array
from pxmap.backends.types import Shape
from pxmap.collectives import ops
from pxmap.collectives.calls import Call, Handle, History, group_named
from pxmap.collectives.flat_tree import PLAIN_VALUES, FlatTree, Spec, placed
from pxmap.collectives.reductions import IndexGroups
from pxmap.errors import UsageError
from pxmap.mesh import background, scope
from pxmap.mesh.group import group_of
from pxmap.mesh.layout import take
from pxmap.mesh.mesh import AxisName, names
from pxmap.tree import Tree, flatten, show


def axis_index(axis_name: AxisName) -> int:
    """This rank's position along an axis of the enclosing mesh, or else in the whole job."""
    if trial := scope.current().trial:
        trial.asked_for_layout = True
    return group_named(axis_name).index


def axis_size(axis_name: AxisName) -> int:
    """The number of ranks along an axis of the enclosing mesh, or else in the whole job."""
    group, here = group_named(axis_name), scope.current()
    if here.trial:
        here.trial.asked_for_layout = True
    if here.call and group.size > 1 and not set(group.axes).isdisjoint(here.roles.data):
        History.of(here.call).note(counted=True)
    return group.size


@eager
def barrier(axis_name: AxisName | None = None, *, wait: bool = True) -> Any:
    """Return once every rank along the axis, or by default of the whole mesh, has called it."""
    if mesh := scope.current().mesh:
        group = group_of(mesh, tuple(mesh.shape) if axis_name is None else names(axis_name))
    else:
        group = group_named("dp" if axis_name is None else axis_name)

    def meet() -> None:
        group.handshake("barrier", None, dict, None)

    if not wait and group.size > 1 and background.available():
        future = background.submit(meet)
        return Handle(future.done, future.result)
    meet()
    return None if wait else Handle(lambda: True, lambda: None)


def _with_new_dim(shape: Shape, dim: int) -> Shape:
    return (*shape[:dim], 1, *shape[dim:])


def _without_lists(tree: Tree, kinds: Any) -> tuple[list[Any], dict[int, Any], Any]:
    """The leaves with None for strings and for lists of `kinds`; those, by position; the tree."""
    if is_array(tree):
        return [], {}, None

    def is_list(x: Any) -> bool:
        return type(x) in (list, tuple) and all(isinstance(each, kinds) for each in x)

    leaves, treedef = optree.tree_flatten(tree, is_list, namespace=flatten(tree)[1].namespace)
    lists = {i: x for i, x in enumerate(leaves) if isinstance(x, str | bytes) or is_list(x)}
    return placed(leaves, list(lists), [None] * len(lists)), lists, treedef


def _gather_lists(call: Call, lists: dict[int, Any], paths: list[Any], tiled: bool) -> list[Any]:
    own = {show(paths[i], "tree"): x for i, x in lists.items()}
    kinds = {
        name: "a string" if isinstance(x, str | bytes) else "a list" for name, x in own.items()
    }
    shared = call.group.handshake("all_gather", kinds, lambda: kinds, None if call.absent else own)
    gathered: list[Any] = []
    for (i, x), name in zip(lists.items(), own, strict=True):
        parts = [each[name] for each in shared if each]
        if isinstance(x, str | bytes):
            if len(set(parts)) > 1:
                call.refuse(paths[i], "is a string that differs between ranks. Put it in a list.")
            gathered.append(x)
        elif tiled or not any(parts):
            gathered.append(type(x)(itertools.chain(*parts)))
        else:
            gathered.append(parts)
    return gathered


@eager
def all_gather(
    tree: Tree,
    axis_name: AxisName,
    *,
    axis: int = 0,
    tiled: bool = False,
    axis_index_groups: IndexGroups = None,
    wait: bool = True,
) -> Any:
    """Every rank's arrays, in rank order, stacked along a new dimension `axis`.

    With `tiled` they are concatenated along `axis` instead, and their lengths may differ. A list
    of strings is gathered like an array with one dimension, and with `tiled` so is one of numbers.
    """
    leaves, lists, treedef = _without_lists(tree, PLAIN_VALUES if tiled else (str, bytes))
    call = Call(
        "all_gather", treedef.unflatten(leaves) if lists else tree, axis_name, axis_index_groups
    )
    gathered = _gather_lists(call, lists, treedef.paths(), tiled) if lists else []
    group, dims = call.group, call.dims(axis, "axis", extra=not tiled)
    if not tiled:
        call.map(lambda spec, x: x.reshape(_with_new_dim(spec.shape, dims[spec.path])))
    call.cut_if_absent()
    if call.absent and group.size > 1:
        call.map(lambda spec, x: take(x, dims[spec.path], 0, 0))
    lengths: ops.Lengths = {}

    def forward(flat: FlatTree) -> list[Array]:
        results, found = ops.all_gather(group, "all_gather", flat, dims)
        lengths.update(found)
        return results

    result = call.run(
        forward,
        lambda flat: ops.reduce_scatter(group, "all_gather's gradient", flat, dims, lengths),
        wait,
    )
    if not lists:
        return result

    def with_lists(arrays: Tree) -> Tree:
        return treedef.unflatten(placed(treedef.flatten_up_to(arrays), list(lists), gathered))

    return with_lists(result) if wait else Handle(result.done, lambda: with_lists(result.wait()))


@eager
def all_to_all(
    tree: Tree,
    axis_name: AxisName,
    split_axis: int = 0,
    concat_axis: int = 0,
    *,
    tiled: bool = False,
    axis_index_groups: IndexGroups = None,
    wait: bool = True,
) -> Any:
    """Send entry `r` along `split_axis` to rank `r`, and stack what arrives along `concat_axis`.

    With `tiled`, `split_axis` is cut into equal runs, and what arrives is concatenated.
    """
    call = Call("all_to_all", tree, axis_name, axis_index_groups)
    group = call.group
    split, join = call.dims(split_axis, "split_axis"), call.dims(concat_axis, "concat_axis")
    for spec in call.flat.signature.specs:
        length = spec.shape[split[spec.path]]
        if length % group.size if tiled else length != group.size:
            need = f"a multiple of {group.size}" if tiled else f"{group.size}, or tiled=True"
            call.refuse(spec.path, f"is {spec}, but its length along split_axis must be {need}")

    def make_room(spec: Spec, x: Array) -> Array:
        path = spec.path
        if split[path] == join[path]:
            return x
        if split[path] < join[path]:
            join[path] += 1
        else:
            split[path] += 1
        return x.reshape(_with_new_dim(spec.shape, join[path]))

    def drop(spec: Spec, x: Array) -> Array:
        return x if split[spec.path] == join[spec.path] else x.squeeze(split[spec.path])

    if not tiled:
        call.map(make_room)
    return call.run(
        lambda flat: ops.all_to_all(group, "all_to_all", flat, split, join),
        lambda flat: ops.all_to_all(group, "all_to_all's gradient", flat, join, split),
        wait,
        after=None if tiled else drop,
    )


@eager
def ppermute(
    tree: Tree, axis_name: AxisName, perm: Iterable[tuple[int, int]], *, wait: bool = True
) -> Any:
    """Move arrays along (source, destination) pairs. A rank that is no destination gets zeros."""
    call = Call("ppermute", tree, axis_name)
    pairs = [(call.position(a, "a source"), call.position(b, "a destination")) for a, b in perm]
    reverse = [(b, a) for a, b in pairs]
    if len(dict(pairs)) < len(pairs) or len(dict(reverse)) < len(pairs):
        raise UsageError(f"ppermute: perm names a source or a destination twice: {pairs}")
    group = call.group
    return call.run(
        lambda flat: ops.permute(group, "ppermute", flat, pairs),
        lambda flat: ops.permute(group, "ppermute's gradient", flat, reverse),
        wait,
        after=None if pairs else lambda spec, x: spec.backend.zeros(spec.shape, x),
    )


@eager
def broadcast(tree: Tree, axis_name: AxisName, root: int = 0, *, wait: bool = True) -> Any:
    """The tree of the rank at position `root`. The others pass one of the same shapes."""
    call = Call("broadcast", tree, axis_name)
    group, root, flat = call.group, call.position(root, "root"), call.flat
    if texts := flat.signature.values:
        own = [flat.leaves[i] for i in texts]
        shared = group.handshake("broadcast", flat.signature.digest, flat.signature.describe, own)
        for i, text in zip(texts, shared[root], strict=True):
            flat.leaves[i] = text
    tape = call.scope.tape
    # Cut, or a zero gradient could meet NaN here. But in mx.checkpoint's second run, MLX would
    # then skip this rank's backward.
    if group.index != root and tape and not (tape.backward and tape.framework.name == "mlx"):
        call.map(lambda spec, x: spec.backend.detach(x))

    def backward(flat: FlatTree) -> list[Array]:
        totals, _ = ops.all_reduce(group, "broadcast's gradient", flat)
        pairs = zip(flat.signature.specs, totals, strict=True)
        return totals if group.index == root else [s.backend.zeros(s.shape, x) for s, x in pairs]

    return call.run(lambda flat: ops.broadcast(group, "broadcast", flat, root), backward, wait)
