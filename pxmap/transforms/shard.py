"""`shard`: fully sharded data parallelism."""

import functools

from pxmap.backends import Array
from pxmap.backends.modules import is_absent
from pxmap.collectives.flat_tree import FlatTree, Signature, Spec
from pxmap.errors import UsageError
from pxmap.mesh.group import Group
from pxmap.mesh.layout import Split, check_mesh
from pxmap.mesh.mesh import AxisName, Mesh
from pxmap.mesh.scope import Scope
from pxmap.sharding import origins
from pxmap.sharding.array import Sharded, was_written
from pxmap.sharding.gathering import flat_split, gather, split_tree
from pxmap.sharding.layers import SHARDED_STEP
from pxmap.transforms.base import Function
from pxmap.transforms.habits import explains_jax
from pxmap.transforms.pmap import DataParallel, Step
from pxmap.transforms.samples import Column
from pxmap.transforms.step_plan import Arguments, is_below
from pxmap.tree import Tree


@explains_jax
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
    checked_options = *DataParallel.checked_options, "gather"
    gather: str

    def start(self, outer: Scope, group: Group, arguments: Arguments) -> Step:
        gather = SHARDED_STEP if self.gather == "step" else self.gather
        return _ShardedStep(
            self, outer._replace(sharded=group.axes, gather=gather), group, arguments
        )


class _ShardedStep(Step):
    def take_rows(self) -> Scope:
        #: The caller's leaves that this call has replaced with a `Sharded`, each with that.
        self.replaced: list[tuple[Array, Sharded]] = []
        for i, flat in enumerate(self.arguments.flats):
            for layout in flat.signature.on_meshes:
                check_mesh(layout, self.group.mesh)
            if len(self.arguments.plan.split.get(i, ())) == len(flat.arrays):
                continue
            if not flat.signature.derived(_is_split, self.group.axes):
                self._split(i)
            else:  # only now is it sure that the caller has gone on with the parts
                for whole in self.history.wholes.pop(i, ()):
                    origins.was_split(whole)
        return super().take_rows()

    def _split(self, i: int) -> None:
        arguments, split = self.arguments, flat_split(self.group.axes)
        rows = {rows.spec.path for rows in arguments.plan.split.get(i, ())}

        def choose(spec: Spec) -> Split | None:
            stays = spec.path in rows or is_below(spec.path, arguments.plan.local_paths[i])
            return None if stays else split(spec)

        before = FlatTree.of(arguments.values[i])
        self.history.wholes[i] = list(filter(origins.is_shared, before.arrays))
        arguments.replace(i, split_tree(before, self.group.mesh, choose, release=False))
        after = arguments.flats[i]
        # The parts count as compared. Listing the whole arrays instead would keep them alive.
        self.compared[i] = [] if arguments.plan.local_paths[i] else after.arrays
        self.replaced += [
            (x, part)
            for x, part in zip(before.leaves, after.leaves, strict=True)
            if isinstance(part, Sharded) and not isinstance(x, Sharded)
        ]

    def write_back(self) -> None:
        for whole, part in self.replaced:
            if was_written(part) and not is_absent(part.local):  # or it has been donated
                Column(whole, 0).write(0, gather(part))
        super().write_back()


def _is_split(signature: Signature, axes: tuple[str, ...]) -> bool:
    """Whether the tree is laid out already, as it is from the second step on."""
    choose = flat_split(axes)
    for spec, layout in zip(signature.specs, signature.layouts, strict=True):
        wanted = choose(spec._replace(shape=layout.shape) if layout else spec)
        if wanted and not (layout and wanted in layout.splits):
            return False
    return True
