"""`shard`: fully sharded data parallelism."""

import functools

from pxmap import tree
from pxmap.backends.absent import is_absent
from pxmap.collectives.flat_tree import FlatTree, Signature, Spec
from pxmap.errors import UsageError
from pxmap.mesh.group import Group
from pxmap.mesh.layout import Split, check_mesh
from pxmap.mesh.mesh import AxisName, Mesh
from pxmap.mesh.scope import Scope
from pxmap.sharding import origins
from pxmap.sharding.array import Sharded, was_written
from pxmap.sharding.layers import SHARDED_STEP
from pxmap.sharding.trees import flat_split, gather, split_tree
from pxmap.transforms.base import Function
from pxmap.transforms.pmap import DataParallel
from pxmap.transforms.samples import Column
from pxmap.transforms.step_plan import Argument, Arguments
from pxmap.tree import Tree


def shard(
    f: Function | None = None,
    axis: AxisName = "dp",
    *,
    gather: str = "step",
    in_axes: Tree = ...,
    out_axes: Tree = None,
    mesh: Mesh | None = None,
    group_size: int | None = None,
) -> Function:
    """`pmap`, with the weights, their gradients and the optimizer's state split along `axis` too.

    Float arrays in the replicated arguments, scalars aside, reach `f` as `px.Sharded` leaves, and
    are returned as such. Gradients are reduce-scattered, so each rank updates only its part.

    Args:
        f: the function. Without it, `shard` returns a decorator.
        axis: a mesh axis, or a tuple of them.
        gather: with "step", the differentiated function gets whole, plain arrays. With "layer" it
            gets `Sharded` leaves, which `apply` and `px.gathered` gather one layer at a time.
        in_axes: as for `pmap`.
        out_axes: as for `pmap`.
        mesh: as for `pmap`.
        group_size: as for `pmap`.
    """
    if gather not in ("step", "layer"):
        raise UsageError(f'shard: gather is "step" or "layer", not {gather!r}')
    if f is None:
        options = {"in_axes": in_axes, "out_axes": out_axes, "mesh": mesh}
        return functools.partial(shard, axis=axis, gather=gather, group_size=group_size, **options)
    transform = ShardedDataParallel(f, axis, in_axes, out_axes, mesh, group_size)
    transform.gather = gather
    return transform


class ShardedDataParallel(DataParallel):
    kind = "shard"
    gather: str

    def _enter(self, group: Group, arguments: Arguments, outer: Scope, compared: set[int]) -> Scope:
        for argument in arguments.all:
            parts = argument.parts
            for layout in parts.signature.on_meshes:
                check_mesh(layout, group.mesh)
            if not parts.signature.derived(_is_split, self.axes):
                self._split(group, argument, compared)
            else:  # only now is it sure that the caller has gone on with the parts
                for whole in self.cache.pop(("wholes", argument.name), ()):
                    origins.was_split(whole)
        arguments.kwargs.update({a.name: a.value for a in arguments.keywords})
        return outer._replace(gather=SHARDED_STEP if self.gather == "step" else self.gather)

    def _split(self, group: Group, argument: Argument, compared: set[int]) -> None:
        rows, split = {rows.spec.path for rows in argument.rows}, flat_split(self.axes)
        if len(rows) == len(argument.flat.arrays):
            return

        def choose(spec: Spec) -> Split | None:
            return None if spec.path in rows or argument.is_local(spec.path) else split(spec)

        self.cache["wholes", argument.name] = list(filter(origins.is_shared, argument.flat.arrays))
        before = tree.leaves(argument.value)
        argument.value = split_tree(FlatTree.of(argument.value), group.mesh, choose, release=False)
        argument.parts = FlatTree.of(argument.value)
        pairs = zip(argument.flat.arrays, argument.parts.layouts, strict=True)
        compared.update(id(x) for x, layout in pairs if layout)
        argument.sharded = [
            (x, part)
            for x, part in zip(before, tree.leaves(argument.value), strict=True)
            if isinstance(part, Sharded) and not isinstance(x, Sharded)
        ]

    def _leave(self, arguments: Arguments) -> None:
        """On one device, a write in place would have reached the caller's array."""
        for argument in arguments.all:
            for whole, part in argument.sharded:
                if was_written(part) and not is_absent(part.local):  # or it has been donated
                    Column(whole, 0).write(0, gather(part))


def _is_split(plan: Signature, axes: tuple[str, ...]) -> bool:
    """Whether the tree is laid out already, as it is from the second step on."""
    choose = flat_split(axes)
    for spec, layout in zip(plan.specs, plan.layouts, strict=True):
        wanted = choose(spec._replace(shape=layout.shape) if layout else spec)
        if wanted and not (layout and wanted in layout.splits):
            return False
    return True
