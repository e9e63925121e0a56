"""`gather` and `scatter`: whole trees to parts and back."""

from collections.abc import Callable, Sequence
from typing import Any

from pxmap import backends, tree
from pxmap.backends import Array, dtypes, eager
from pxmap.collectives.autodiff import differentiable
from pxmap.collectives.consistency import Replicated, check_replicated
from pxmap.collectives.flat_tree import FlatTree, Spec
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.finder import MeshFinder
from pxmap.mesh.group import group_of
from pxmap.mesh.layout import Layout, Split, check_mesh, with_split
from pxmap.mesh.mesh import AxisName, Mesh, names
from pxmap.mesh.scope import Tape
from pxmap.sharding import origins
from pxmap.sharding.array import Sharded, wrap
from pxmap.sharding.converting import on_device
from pxmap.sharding.gathering import Gathering, gathering_of
from pxmap.tree import Tree

_SAME = "Every rank must start from the same whole: build it from one seed, or use px.broadcast."
INNER_BACKWARD = (
    "a layer calls backward() inside the backward pass, as reversible blocks do, and that cannot "
    'reach a px.Sharded weight. Use gather="step", or recompute the layer with '
    "torch.utils.checkpoint and use_reentrant=False."
)


@eager
@direct.entry
def gather(tree: Tree) -> Tree:
    """The tree with whole, plain arrays in place of its `Sharded` leaves. Every rank calls it."""
    return gather_parts(FlatTree.of(tree))


def gather_parts(flat: FlatTree, *, only_flat: bool = False, kept: tuple[str, ...] = ()) -> Tree:
    """Undo the cuts that `gathering_of` chooses, so that autodiff can follow."""
    gathering = gathering_of(flat, only_flat=only_flat, kept=kept)
    if not gathering.steps:
        return flat.rebuild(flat.arrays)
    still = [k for k, x in enumerate(flat.layouts) if x is gathering.layouts[k]]
    moved = flat.without([flat.signature.arrays[k] for k in still]) if still else flat
    found = iter(gathered_arrays(moved, gathering_of(moved, only_flat=only_flat, kept=kept)))
    triples = zip(flat.arrays, flat.layouts, gathering.layouts, strict=True)
    arrays = [x if old is new else next(found) for x, old, new in triples]
    return flat.unflatten(wrap(arrays, gathering.layouts))


def gathered_arrays(
    flat: FlatTree, gathering: Gathering, started: Callable[[], list[Array]] | None = None
) -> list[Array]:
    """`gathering.gather`, or the end of one that has `started`, with its gradient."""
    here, signature, first = scope.current(), flat.signature, gathering.steps[0]
    if here.tape:
        check_mesh(first.layouts[0], here.mesh)
        refuse_mlx_checkpoint(here.tape)
    pending = [started] if started else []
    # It holds an item until the enclosing gradient's backward pass has reached this gather. A call
    # of `backward` before that comes from another backward pass, inside a layer.
    expected: list[None] = []

    def forward(parts: FlatTree) -> list[Array]:
        return pending.pop()() if pending else gathering.gather(parts.arrays)

    def backward(grads: FlatTree) -> list[Array]:
        if expected and here.tape and here.tape.backward:
            raise UsageError(INNER_BACKWARD)
        if any(getattr(x, "is_sparse", False) for x in grads.arrays):
            grads = grads.replace([x.to_dense() for x in grads.arrays])
        if len(grads.arrays) == len(signature.specs):
            return gathering.scatter_gradient(grads.arrays, here.roles.data)
        # Frozen weights have no cotangents.
        paths = {spec.path for spec in grads.signature.specs}
        chosen = tuple(k for k, spec in enumerate(signature.specs) if spec.path in paths)
        return gathering.of_some(chosen).scatter_gradient(grads.arrays, here.roles.data)

    group = first.group
    tape, token = here.tape, here.tape and here.tape.token
    wholes = differentiable(group, "gather", flat, forward, backward, collective=None)
    if tape and tape.token is not token and tape.framework.tracked(tape.token):
        expected.append(None)
        tape.token = tape.framework.saving.signal(tape.token, expected.clear)
    return wholes


def refuse_mlx_checkpoint(tape: Tape) -> None:
    """A gather during MLX's backward pass means that a checkpoint took a Sharded for a constant."""
    if tape.backward and tape.framework.is_lazy:
        raise UsageError(
            "mx.checkpoint cannot follow gradients into a px.Sharded, so they would be zero. Leave "
            'it out, as gather="layer" recomputes each layer anyway, or call px.gather first.'
        )


def relayout(flat: FlatTree, layouts: Sequence[Layout | None]) -> list[Array]:
    """The arrays of `flat` in other layouts. Plain arrays must be the same on every rank."""
    arrays = list(flat.arrays)
    for k, (old, new) in enumerate(zip(flat.layouts, layouts, strict=True)):
        if old is new:
            continue
        x, done = arrays[k], len(old.splits) if old else 0
        if old and not (new and new.splits[:done] == old.splits):
            one = FlatTree.of(Sharded(x, old))  # one at a time, so that few wholes are alive
            [x], done = gathering_of(one).gather([x]), 0
        arrays[k] = backends.of(x).compact(new.cut(backends.detach(x), done)) if new else x
        origins.follow(flat.arrays[k], arrays[k])
    return arrays


def split_tree(
    flat: FlatTree, mesh: Mesh | None, choose: Callable[[Spec], Split | None], release: bool = True
) -> Tree:
    """Add to each array the cut that `choose` gives for its path and whole shape, if any.

    With `release`, a module that has these whole arrays as its weights frees them, once the caller
    has dropped its own references.
    """
    layouts = []
    for spec, layout in zip(flat.signature.specs, flat.layouts, strict=True):
        whole = spec._replace(shape=layout.shape) if layout else spec
        split = choose(whole)
        layouts.append(with_split(layout, mesh, whole.shape, split) if split else layout)
    arrays = relayout(flat, layouts)
    for old, new in zip(flat.arrays, arrays, strict=True):
        if release and new is not old:
            origins.was_split(old)
    return flat.unflatten(wrap(arrays, tuple(layouts)))


def flat_split(axes: tuple[str, ...]) -> Callable[[Spec], Split | None]:
    """The choice of `shard`: every float array but scalars."""
    split = Split("flat", axes)
    return lambda spec: split if spec.shape and dtypes.is_inexact(spec.dtype) else None


@eager
@direct.entry
def scatter(
    tree: Tree,
    axis: AxisName = "dp",
    *,
    init: Callable[[str, Any], Array] | None = None,
    mesh: Mesh | None = None,
) -> Tree:
    """Split the tree's float arrays, scalars aside, as `shard` would. Every rank calls it.

    Args:
        tree: the same on every rank. Its arrays may be on torch's meta device.
        axis: a mesh axis, or a tuple of them.
        init: `init(dotted_path, array)` makes each whole array instead, one at a time, for a model
            that no rank can hold. Then the tree's own values are never read or computed.
        mesh: found as for `pmap`.
    """
    axes = names(axis)
    mesh = MeshFinder("scatter", axes, mesh).find(scope.current())
    if direct.wanted(mesh):
        return direct.call(mesh, scatter, (tree, axis), {"init": init, "mesh": mesh})
    group = group_of(mesh, axes)

    def split(value: Tree, name: str) -> Tree:
        flat = FlatTree.of(value)
        check_replicated(group, "scatter", [Replicated(name, flat, _SAME)], True, None)
        return on_device(mesh, split_tree(flat, mesh, flat_split(axes)))

    return split(tree, "tree") if init is None else _made_by(init, tree, split)


def _made_by(init: Callable[[str, Any], Array], value: Tree, split: Callable[..., Tree]) -> Tree:
    leaves, treedef = tree.flatten(value)
    paths = treedef.paths()
    signature = FlatTree(leaves, treedef).signature
    for i in (i for i in signature.arrays if not isinstance(leaves[i], Sharded)):
        old, name = leaves[i], tree.dotted(paths[i])
        leaves[i] = init(name, old)
        if not backends.is_array(leaves[i]) or leaves[i].shape != old.shape:
            found = getattr(leaves[i], "shape", type(leaves[i]).__name__)
            raise UsageError(
                f'scatter: init must return an array of shape {list(old.shape)} for "{name}", '
                f"but returned {found}"
            )
        leaves[i] = split(leaves[i], tree.show(paths[i], "tree"))
        origins.follow(old, getattr(leaves[i], "local", leaves[i]))
        origins.was_split(old)
    return treedef.unflatten(leaves)
