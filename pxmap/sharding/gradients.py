"""Summing a tree's gradient over the data axes, whatever its layouts."""

from collections.abc import Hashable

from pxmap import tree
from pxmap.backends import Array, Framework
from pxmap.collectives.flat_tree import FlatTree, Signature, placed
from pxmap.collectives.reducer import GradReducer, plan_of_sums
from pxmap.errors import UsageError
from pxmap.mesh.group import group_of
from pxmap.mesh.layout import check_mesh
from pxmap.mesh.mesh import Mesh
from pxmap.sharding.gathering import Gathering

Axes = tuple[str, ...]


def remaining_axes(plan: Signature, data_axes: Axes) -> dict[Axes, list[int]]:
    """The positions of the arrays, by the data axes along which they are not split."""
    found: dict[Axes, list[int]] = {}
    for k, (spec, layout) in enumerate(zip(plan.specs, plan.layouts, strict=True)):
        for split in layout.splits if layout else ():
            shared = set(split.axes) & set(data_axes)
            if shared and (split.kind != "flat" or len(shared) < len(split.axes)):
                raise UsageError(
                    f"{tree.show(spec.path, 'params')} is split {layout}, which does not fit a "
                    f"batch that is split along {data_axes}. Use px.gather first."
                )
        left = tuple(name for name in data_axes if not layout or name not in layout.axes)
        found.setdefault(left, []).append(k)
    return found


def early_reducer(
    params: FlatTree, mesh: Mesh | None, data_axes: Axes, owner: Hashable, wide: bool
) -> GradReducer | None:
    """A reducer to make before the backward pass, if one sum over all data axes is all it takes.

    With `wide`, the gradients of half types are float32.
    """
    for layout in params.signature.on_meshes if data_axes else ():
        check_mesh(layout, mesh)
    group, flat = group_of(mesh, data_axes), params
    if group.size == 1 or [data_axes] != list(flat.signature.derived(remaining_axes, data_axes)):
        return None
    return GradReducer(group, plan_of_sums(flat) if wide else flat.signature, owner)


def reduce_gradient(
    framework: Framework,
    params: FlatTree,
    grads: list[Array],
    gathering: Gathering | None,
    mesh: Mesh | None,
    data_axes: Axes,
    divisor: float,
    owner: Hashable,
) -> list[Array]:
    """The sum of the ranks' gradients over `divisor`, laid out as `params`, in private memory.

    `grads` are those of the arrays that `gathering` gave. Without it they are those of the parts,
    and the backward pass has summed them along their own axes.
    """
    for layout in params.signature.on_meshes if data_axes else ():
        check_mesh(layout, mesh)
    if gathering:
        grads = gathering.scatter_gradient(grads, data_axes, divisor, owner)
    for axes, at in params.signature.derived(remaining_axes, data_axes).items():
        group, own = group_of(mesh, axes), list(map(grads.__getitem__, at))
        scattered = gathering is not None and axes != data_axes
        left = 1 if scattered else divisor
        if group.size > 1:
            plan = params.replace(placed([None] * len(grads), at, own)).signature
            own = GradReducer(group, plan, owner, overlap=False).finish(own, left)
        elif left != 1:
            own = [x / left for x in own]
        elif not scattered:
            own = framework.unshared(own)
        grads = placed(grads, at, own)
    return grads
