"""What the transforms have in common whose ranks all run the function on the same rows."""

from typing import Any

from pxmap import tree
from pxmap.backends import Backend
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.direct import MeshFinder
from pxmap.mesh.group import Group, group_of
from pxmap.mesh.mesh import AxisName, Mesh, names
from pxmap.mesh.scope import Scope
from pxmap.sharding.heterogeneous import device_kinds, equalized
from pxmap.transforms import marks
from pxmap.transforms.base import Function, Transformed
from pxmap.transforms.marks import Local, Mark
from pxmap.tree import Tree


class SameRows(Transformed):
    #: The field of `Roles` that its axes get.
    role: str

    def __init__(self, fn: Function, axis: AxisName, mesh: Mesh | None) -> None:
        super().__init__(fn)
        self.axes = names(axis)
        self.finder = MeshFinder(self.where, self.axes, mesh)

    def group(self, outer: Scope) -> Group:
        """Its ranks, unless it cannot run here."""
        if getattr(outer.roles, self.role):
            raise UsageError(
                f"{self.where} was called inside another {self.kind}. Use one for both, with a "
                "tuple of axes if need be."
            )
        if repeated := set(self.axes) & set(outer.roles.data + outer.roles.same_rows):
            what = "the batch" if repeated & set(outer.roles.data) else "the work"
            raise UsageError(
                f'{self.where}: {what} is split along "{repeated.pop()}", but {self.role} '
                "parallelism needs the same batch on every rank. Give it another axis."
            )
        group = group_of(self.finder.find(outer), self.axes)
        if kinds := device_kinds(group):
            raise UsageError(
                f'{self.where}: the ranks along "{group.name}" compute on {kinds}, which round '
                "differently, so their whole weights would drift apart. Use one kind of device "
                "along this axis."
            )
        return group


def unwrapped(x: Any) -> Any:
    """What a `px.local`, `px.Mean` or `px.Sum` holds."""
    return x.tree if isinstance(x, Local) else x.value if isinstance(x, Mark) else x


def opened(flat: FlatTree) -> FlatTree:
    """The same, with what `px.local`, `px.Mean` and `px.Sum` hold in their place."""
    if flat.signature.kinds.isdisjoint({Local, *marks.KINDS}):
        return flat
    return FlatTree.of(tree.map(unwrapped, flat.rebuild(flat.arrays)))


def without_stand_ins(framework: Backend, result: Tree) -> Tree:
    """The result with its arrays gathered, since outside one rank alone may read them."""
    whole, leaves = framework.linears.whole, tree.leaves(result)
    one_of_each = dict(zip(map(type, leaves), leaves, strict=True)).values()
    return tree.map(whole, result) if any(whole(x) is not x for x in one_of_each) else result


def settled(
    group: Group, result: Tree, full_check: bool, differentiated: bool
) -> tuple[Tree, FlatTree, FlatTree]:
    """The result with a GPU's rounding evened out, the same flattened, and what to compare."""
    tape = scope.current().tape
    # What follows from an equal gradient is equal, and may be very large.
    if not tape and (full_check or not differentiated):
        result = equalized(group, result)
    claim = opened(flat := FlatTree.of(result))
    if full_check and (tape or claim is not flat):  # not yet made equal
        claim = FlatTree.of(equalized(group, claim.treedef.unflatten(claim.leaves)))
    return result, flat, claim


def unmarked(outer: Scope, result: Tree, flat: FlatTree) -> Tree:
    """An enclosing transform still needs the weights of `px.Mean` and `px.Sum` results."""
    nested = outer.roles.data or outer.tape or outer.microbatch or outer.rows is not None
    if nested or flat.signature.kinds.isdisjoint(marks.KINDS):
        return result
    return tree.map(lambda x: marks.plain(x) if isinstance(x, Mark) else x, result)
