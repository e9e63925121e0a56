"""Summing a tree's gradient over the data axes, whatever its layouts."""

from collections.abc import Hashable

from pxmap import tree
from pxmap.backends import Array, dtypes
from pxmap.collectives.buckets import BucketPlan
from pxmap.collectives.flat_tree import FlatTree, Signature, merger, picker
from pxmap.collectives.reducer import GradReducer, has_none
from pxmap.errors import UsageError
from pxmap.mesh.group import group_of
from pxmap.mesh.layout import check_mesh
from pxmap.mesh.mesh import Mesh
from pxmap.sharding.gathering import Gathering

Axes = tuple[str, ...]


class _Replicas:
    """The arrays at some positions, which are the same on all ranks along some data `axes`."""

    def __init__(self, signature: Signature, axes: Axes, positions: list[int]) -> None:
        self.axes, self.pick = axes, picker(positions)
        self.merge = merger(positions, len(signature.specs))
        self.plan = BucketPlan(self.pick(signature.specs))


class _TreePlan:
    """What a `TreeReducer` has to do for one signature."""

    def __init__(self, signature: Signature, data_axes: Axes, layered: bool) -> None:
        specs, layouts = signature.specs, signature.layouts
        gathers = signature.sharded and not layered
        self.gathering = Gathering(specs, layouts, only_flat=True, kept=()) if gathers else None
        self.layouts = self.gathering.layouts if self.gathering else layouts
        by_axes: dict[Axes, list[int]] = {}
        for k, (spec, layout) in enumerate(zip(specs, layouts, strict=True)):
            for split in layout.splits if layout else ():
                shared = set(split.axes) & set(data_axes)
                if shared and (split.kind != "flat" or len(shared) < len(split.axes)):
                    raise UsageError(
                        f"{tree.show(spec.path, 'params')} is split {layout}, which does not fit a "
                        f"batch that is split along {data_axes}. Use px.gather first."
                    )
            left = tuple(name for name in data_axes if not layout or name not in layout.axes)
            by_axes.setdefault(left, []).append(k)
        #: Whether one all-reduce over all the data axes is all that it takes.
        self.replicated = not gathers and list(by_axes) == [data_axes]
        if gathers and data_axes:
            by_axes.pop((), None)  # the reduce-scatter leaves nothing to do for these
        self.replicas = [_Replicas(signature, axes, at) for axes, at in by_axes.items()]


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
            if layout.mesh is not mesh:
                check_mesh(layout, mesh)
        self._plan = plan = params.signature.derived(_TreePlan, data_axes, layered)
        #: `layouts` are those of the arrays that `gather` gives.
        self.gathering, self.layouts = plan.gathering, plan.layouts

    def gather(self) -> list[Array]:
        """The arrays to differentiate."""
        arrays = self.params.arrays
        return self.gathering.gather(arrays, recycle=True) if self.gathering else arrays

    def begin(self) -> None:
        """Call it on all ranks before the backward pass that `finish` is to follow."""
        if self._plan.replicated and (group := group_of(self.mesh, self.data_axes)).size > 1:
            plan = self._plan.replicas[0].plan
            self._reducer = GradReducer(group, plan, self.owner, wide=self.wide)
            self.overlapping = self._reducer if self._reducer.overlapping else None

    @property
    def only_copies(self) -> bool:
        """Whether `finish` copies every gradient, so that they may share memory."""
        if self.gathering:
            return self.gathering.covers_all
        return bool(self._reducer and self._reducer.only_copies)

    def finish(self, grads: list[Array], divisor: float) -> list[Array]:
        """The sums over `divisor`, laid out as `params`. It takes `grads` over; None means zeros.

        The ranks must have compared their `params` since the backward pass.
        """
        if self._reducer:
            return self._reducer.finish(grads, divisor)
        if has_none(grads):
            grads = [self._zeros(k) if x is None else x for k, x in enumerate(grads)]
        # Without a gathering, the backward pass has summed each part along its own axes.
        if self.gathering:
            where = self.data_axes, divisor, self.owner
            grads = self.gathering.scatter_gradient(grads, *where, in_step=True)
        for replicas in self._plan.replicas:
            group, own = group_of(self.mesh, replicas.axes), replicas.pick(grads)
            scattered = self.gathering is not None and replicas.axes != self.data_axes
            left = 1 if scattered else divisor
            if group.size > 1:
                reducer = GradReducer(group, replicas.plan, self.owner, False, wide=self.wide)
                own = reducer.finish(own, left)
            elif left != 1:
                own = [x / left for x in own]
            elif not scattered:
                own = replicas.plan.specs[0].backend.unshared(own)
            grads = replicas.merge([*grads, *own])
        return grads

    def _zeros(self, k: int) -> Array:
        """The gradient of an array that the loss did not use."""
        spec, layout, left = self.params.signature.specs[k], self.params.layouts[k], self.layouts[k]
        shape = spec.shape if layout is None else left.local_shape if left else layout.shape
        zeros = spec.backend.zeros(shape, self.params.arrays[k])
        return spec.backend.cast(zeros, dtypes.wide(spec.dtype)) if self.wide else zeros

    def abandon(self) -> None:
        """Call it instead of `finish` after a failure."""
        if self._reducer:
            self._reducer.abandon()
