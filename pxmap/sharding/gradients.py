"""Summing a tree's gradient over the data axes, whatever its layouts."""

from collections.abc import Hashable
from typing import cast

from pxmap import tree
from pxmap.backends import Array, Backend, dtypes
from pxmap.collectives.flat_tree import FlatTree, Signature, placed
from pxmap.collectives.reducer import GradReducer, plan_of_sums
from pxmap.errors import UsageError
from pxmap.mesh.group import group_of
from pxmap.mesh.layout import check_mesh
from pxmap.mesh.mesh import Mesh
from pxmap.sharding.gathering import Gathering, gathering_of
from pxmap.sharding.zero_copy import Borrower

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


class TreeReducer:
    """One gradient's communication: gather the weights, then sum the ranks' gradients.

    `owner` names the gradient from step to step. With `layered`, each layer gathers and sums for
    itself. With `wide`, the gradients of half types come as float32.
    """

    #: After `begin`: the reducer to give gradients to during the backward pass, if that pays.
    overlapping: GradReducer | None = None
    _reducer: GradReducer | None = None

    def __init__(
        self,
        params: FlatTree,
        mesh: Mesh | None,
        data_axes: Axes,
        owner: Hashable,
        layered: bool,
        wide: bool,
    ) -> None:
        self.params, self.mesh, self.data_axes = params, mesh, data_axes
        self.owner, self.wide = owner, wide
        for layout in params.signature.on_meshes if data_axes else ():
            check_mesh(layout, mesh)
        gathers = bool(params.signature.sharded) and not layered
        self.gathering = gathering_of(params, only_flat=True) if gathers else None
        #: Those of the arrays that `gather` gives.
        self.layouts = (self.gathering or params).layouts
        if gathers:
            self.borrower = params.signature.derived(Borrower, params.layouts, data_axes)

    def gather(self) -> list[Array]:
        """The arrays to differentiate."""
        return self.borrower.gather(self.params) if self.gathering else self.params.arrays

    def begin(self) -> None:
        """Call it on all ranks before the backward pass that `finish` is to follow."""
        group, signature = group_of(self.mesh, self.data_axes), self.params.signature
        if self.gathering or group.size == 1:
            return
        if list(signature.derived(remaining_axes, self.data_axes)) == [self.data_axes]:
            sums = plan_of_sums(self.params) if self.wide else signature
            self._reducer = GradReducer(group, sums, self.owner)
            self.overlapping = self._reducer if self._reducer.overlapping else None

    @property
    def only_copies(self) -> bool:
        """Whether `finish` copies every gradient, so that they may share memory."""
        if self.gathering:
            return self.gathering.covers_all
        return bool(self._reducer and self._reducer.only_copies)

    def finish(self, grads: list[Array | None], divisor: float) -> list[Array]:
        """The sums over `divisor`, laid out as `params`. It takes `grads` over; None means zeros.

        The caller must have dropped what `gather` gave.
        """
        if self._reducer:
            return self._reducer.finish(grads, divisor)
        params = self.params
        framework = cast(Backend, params.signature.specs[0].backend)
        for k in (k for k, x in enumerate(grads) if x is None):
            x, layout, left = params.arrays[k], params.layouts[k], self.layouts[k]
            shape = x.shape if layout is None else left.local_shape if left else layout.shape
            x = framework.zeros(shape, x)
            grads[k] = framework.cast(x, dtypes.wide(framework.dtype(x))) if self.wide else x
        if self.gathering:
            self.borrower.give_back()
        where = self.mesh, self.data_axes
        return reduce_gradient(
            framework, params, grads, self.gathering, *where, divisor, self.owner
        )

    def abandon(self) -> None:
        """Call it instead of `finish` after a failure."""
        if self._reducer:
            self._reducer.abandon()


def reduce_gradient(
    framework: Backend,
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
