"""`pipeline`: layers in order, on stages in order."""

from collections.abc import Sequence
from typing import Any

from pxmap.backends import eager
from pxmap.collectives.consistency import Replicated, check_replicated, is_full_check
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.finder import MeshFinder
from pxmap.mesh.group import Group, group_of
from pxmap.mesh.layout import Split
from pxmap.mesh.mesh import Mesh
from pxmap.pipeline import schedules
from pxmap.pipeline.call import SAME_PARAMS, Call
from pxmap.pipeline.layers import Layers, captured
from pxmap.pipeline.operands import differentiated
from pxmap.pipeline.placement import Placement
from pxmap.sharding.converting import on_device
from pxmap.sharding.gathering import gathering_of
from pxmap.sharding.trees import gather_parts, split_tree
from pxmap.transforms.base import Function, checked_group_size
from pxmap.transforms.records import Records
from pxmap.tree import Tree

_PLACEMENTS_KEPT = 8


def pipeline(
    layers: Sequence[Any],
    axis: str = "pp",
    *,
    microbatches: int,
    loss: Function | None = None,
    schedule: str = "1f1b",
    split: Sequence[int] | None = None,
    mesh: Mesh | None = None,
    group_size: int | None = None,
) -> "Pipeline":
    """The layers in order, as `f(params, x)`, run in microbatches on the stages along `axis`.

    Every rank passes the whole batch and gets the result. `f.place(params)` keeps each layer's
    parameters on its own stage only, and `f.picture()` draws the schedule.

    Args:
        layers: functions `fn(layer_params, x) -> x`, for a list of parameters. Or pairs
            `(key, fn)`, for a dict: a key is a name, a dotted prefix, a tuple of those, or None.
        axis: the mesh axis of the stages.
        microbatches: how many parts to cut the rows into.
        loss: `loss(output, target)`, which makes the result the loss function
            `f(params, (x, target))`, for `px.value_and_grad`. It may return `(loss, aux)`.
        schedule: "1f1b", "gpipe" or "interleaved".
        split: the number of layers on each stage; by default they are equal.
        mesh: found as for `pmap`.
        group_size: as for `pmap`.

    >>> import numpy as np
    >>> pipeline([np.multiply, np.add], microbatches=2)([2, 1], np.arange(3))
    array([1, 3, 5])
    """
    return Pipeline(layers, axis, microbatches, loss, schedule, split, mesh, group_size)


class Pipeline:
    where = __name__ = "pipeline"

    def __init__(
        self,
        layers: Sequence[Any],
        axis: str,
        microbatches: int,
        loss: Function | None,
        schedule: str,
        split: Sequence[int] | None,
        mesh: Mesh | None,
        group_size: int | None = None,
    ) -> None:
        self.layers = Layers(self.where, layers, loss)
        if not isinstance(axis, str):
            self.layers.refuse(f'axis is one name, such as "pp", not {axis!r}')
        if schedule not in schedules.NAMES:
            self.layers.refuse(f"schedule must be one of {list(schedules.NAMES)}, not {schedule!r}")
        self.axis, self.schedule, self.split = axis, schedule, self.layers.check_split(split)
        self.microbatches = self.layers.check_count("microbatches", microbatches)
        self.finder = MeshFinder(self.where, (axis,), mesh)
        self.group_size = checked_group_size(self.where, group_size)
        self.cache, self.records = direct.Cache(), Records()
        # They hold the layers, so those that the pool's ranks kept would be an earlier call's.
        self.placements = direct.Cache(kept=False)
        self._check_closures()

    def _check_closures(self) -> None:
        """Only what is passed in gets a gradient, so a captured parameter would get none."""
        tape, layers = scope.current().tape, self.layers
        if not tape or not layers.loss:
            return
        if differentiated(tape, FlatTree.of(captured([*layers.functions, layers.loss], set()))):
            layers.refuse(
                "it is built inside a differentiated function, and a layer or the loss captures "
                "an array that may need a gradient, but would get none. Pass that array in params "
                "or in the batch, or build the pipeline outside."
            )

    def _runs(self, stages: int) -> list[range]:
        return self.layers.runs(stages, self.split, self.schedule == "interleaved")

    def _placement(self, group: Group, parts: FlatTree) -> Placement:
        known = self.placements
        key = group, parts.signature
        if key not in known:
            if len(known) >= _PLACEMENTS_KEPT:
                known.clear()
            known[key] = Placement(self.layers, self._runs(group.size), group, parts)
        return known[key]

    @eager
    @direct.entry
    def __call__(self, params: Tree, batch: Tree) -> Any:
        outer = scope.current()
        if self.axis in outer.roles.data:
            self.layers.refuse(
                f'the batch is split along "{self.axis}". The stages need another axis.'
            )
        group = group_of(self.finder.find(outer), (self.axis,))
        calls = self.cache["calls"] = self.cache.get("calls", -1) + 1
        with scope.entered(
            outer._replace(mesh=group.mesh, roles=outer.roles._replace(stage=group.axes))
        ):
            params, batch = on_device(group.mesh, params), on_device(group.mesh, batch)
            parts = FlatTree.of(params)
            if any(parts.layouts) and gathering_of(parts, only_flat=True).steps:
                # Once for all microbatches: a sum over a data axis needs this rank's weight.
                parts = FlatTree.of(gather_parts(parts, only_flat=True))
            call = Call(self, self._placement(group, parts), parts, batch)
            return call.run(first=not calls, full_check=is_full_check(calls))

    @eager
    def place(self, params: Tree) -> Tree:
        """`params` with each layer's arrays on its own stage only, as `Sharded` leaves.

        Every rank calls it. Entries that no layer uses stay as they are.
        """
        mesh = self.finder.find(scope.current())
        if direct.wanted(mesh):
            return direct.call(mesh, self.place, (params,), {})
        params = on_device(mesh, params)
        group, parts = group_of(mesh, (self.axis,)), FlatTree.of(params)
        plain = parts.replace(parts.arrays)
        users = Placement(self.layers, self._runs(group.size), group, plain).users
        check_replicated(group, "place", [Replicated("params", parts, SAME_PARAMS)], True, None)
        if group.size == 1:
            return params
        specs = parts.signature.specs
        cuts = {specs[k].path: Split("stage", group.axes, owner=at[0]) for k, at in users.items()}
        return split_tree(parts, mesh, lambda spec: cuts.get(spec.path))

    def picture(self, stages: int | None = None) -> str:
        """The training schedule as text, with its idle share. `stages` overrides the mesh's."""
        if stages is None:
            stages = stages_of(self.where, self.finder.find(scope.current()), self.axis)
        runs = len(self._runs(self.layers.check_count("stages", stages)))
        return schedules.picture(schedules.build(self.schedule, stages, runs, self.microbatches))

    def __repr__(self) -> str:
        return f'<pipeline of {len(self.layers)} layers along "{self.axis}">'


def stages_of(where: str, mesh: Mesh | None, axis: str) -> int:
    """The axis's size. It starts no ranks."""
    if mesh and axis not in mesh.shape:
        raise UsageError(f'{where}: {mesh} has no axis "{axis}"; its axes are {list(mesh.shape)}')
    return mesh.shape[axis] if mesh else 1
