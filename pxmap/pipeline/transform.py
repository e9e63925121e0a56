"""`pipeline`, and its form for a list of layers."""

import functools
import types
from collections.abc import Sequence
from typing import Any, NoReturn

from pxmap import backends, tree
from pxmap.backends import Array, captures, eager
from pxmap.collectives.consistency import Replicated, check_replicated, is_full_check
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.direct import MeshFinder
from pxmap.mesh.group import Group, group_of
from pxmap.mesh.layout import Split
from pxmap.mesh.mesh import Mesh
from pxmap.mesh.options import is_integer
from pxmap.pipeline import schedules
from pxmap.pipeline.call import SAME_PARAMS, PipelineCall, differentiated
from pxmap.pipeline.function import PipelinedFunction
from pxmap.pipeline.layers import Layers, StageAssignment
from pxmap.sharding.array import Sharded
from pxmap.sharding.gathering import gather_parts, gathering_of, split_tree
from pxmap.sharding.heterogeneous import on_device
from pxmap.transforms.base import Function, checked_group_size
from pxmap.transforms.habits import explains_jax
from pxmap.transforms.swap_check import Records
from pxmap.tree import Tree

_ASSIGNMENTS_KEPT = 8


@explains_jax
def pipeline(
    layers: Function | Sequence[Any] | None = None,
    axis: str = "pp",
    *,
    microbatches: int,
    loss: Function | None = None,
    schedule: str = "1f1b",
    split: Sequence[int] | None = None,
    mesh: Mesh | None = None,
    group_size: int | None = None,
    in_axes: Tree = ...,
) -> Any:
    """Run a model in microbatches, with each run of its layers on one stage along `axis`.

    Every rank passes the whole batch and gets the result. A step's weights and optimizer state come
    back as `px.Sharded`, each on its own stage only, and `f.place(params)` lays them out that way.

    Args:
        layers: a step, a loss or an `apply` that calls a `px.functional` module, whose repeated
            blocks are dealt to the stages. Without it, `pipeline` returns a decorator. Or a list of
            `fn(layer_params, x) -> x`, which gives the function `f(params, x)`. For a dict of
            parameters, list pairs `(key, fn)`: a key is a name, a dotted prefix, a tuple of those,
            or None.
        axis: the mesh axis of the stages.
        microbatches: how many parts to cut the rows into.
        loss: for a list, `loss(output, target)`, which makes the result the loss function
            `f(params, (x, target))`, for `px.value_and_grad`. It may return `(loss, aux)`.
        schedule: "1f1b", "gpipe" or "interleaved".
        split: the number of blocks or layers on each stage. By default the stages get equal shares
            of a module's weights, or equal numbers of a list's layers.
        mesh: found as for `pmap`.
        group_size: as for `pmap`.
        in_axes: for a function, as for `pmap`.

    **Schedules.** With `p` stages and `m` microbatches, a stage is idle for (p - 1) / (m + p - 1)
    of a step. The first stage holds `p` microbatches under "1f1b", and all `m` under "gpipe".
    "interleaved" gives each stage two runs of layers, which about halves the idle share, for twice
    the transfers and 1.5 `p` microbatches. It needs two layers a stage. For more runs, let `split`
    list them all: they are dealt to the stages in turn.

    **A list of layers.** With a dotted prefix as its key, a layer gets the entries below it,
    without the prefix. Call `f.place(params)` before `opt.init`, or every stage holds every
    gradient.

    - A key that is used twice is a tied weight. It lies on its first stage, and is sent to the
      others on each call. For many short calls, pass it through `px.gather` once.
    - Activations are trees, which may hold integers, strings and None, and may change shape. Only
      arrays are cut into microbatches, so a list with an entry for each row is refused.
    - In `aux` and the output, float scalars are averaged, and other arrays are joined along
      dimension 0. Only the loss has a gradient, and only through `px.value_and_grad`.
    - The backward passes run inside the call, so a float16 loss scale belongs inside `loss`.
    - Stages may be unlike devices: write the layers with `px.dispatch`, and place the parameters.

    **Limits.** The loss is checked as under `pmap`, and the rules of `accumulate` for microbatches
    apply. A layer may not communicate along the pipeline's axis.

    - The first call refuses a layer of a list that leaves a value for a later stage, as through a
      hook, or that gets a differentiated array through a closure. State that passes between
      microbatches, such as a cache, needs `microbatches=1`.
    - Buffers that one stage changes reach all stages. Two stages may not change the same one.
    - A loss with several counts takes one more forward pass, and is refused inside `accumulate`.
    - Under `shard`, a stage gathers a list's layers once for all microbatches.
    - On MLX, a stage with a collective, as under `tensor_parallel`, runs its forward pass twice.
    - Between GPUs, a send waits for its receiver, and does not overlap the stage's computing.

    >>> import numpy as np
    >>> pipeline([np.multiply, np.add], microbatches=2)([2, 1], np.arange(3))
    array([1, 3, 5])
    """
    if not isinstance(axis, str):
        _refuse(f'axis is one name, such as "pp", not {axis!r}')
    if schedule not in schedules.NAMES:
        _refuse(f"schedule must be one of {list(schedules.NAMES)}, not {schedule!r}")
    if not is_integer(microbatches) or microbatches < 1:
        _refuse(f"microbatches must be a positive integer, not {microbatches!r}")
    options = axis, int(microbatches), schedule, split, mesh, group_size
    if layers is not None and not callable(layers):
        if in_axes is not ...:
            _refuse("in_axes is for a function. A list's batch is cut along dimension 0.")
        return Pipeline(layers, loss, *options)
    if loss is not None:
        _refuse("loss= is for a list of layers. A function computes its own loss.")
    if layers is None:
        return lambda f: PipelinedFunction(f, *options, in_axes)
    return PipelinedFunction(layers, *options, in_axes)


def _refuse(problem: str) -> NoReturn:
    raise UsageError(f"pipeline: {problem}")


class Pipeline:
    where = __name__ = "pipeline"
    checked_options = "layers", "microbatches", "group_size"

    def __init__(
        self,
        layers: Sequence[Any],
        loss: Function | None,
        axis: str,
        microbatches: int,
        schedule: str,
        split: Sequence[int] | None,
        mesh: Mesh | None,
        group_size: int | None,
    ) -> None:
        self.layers = Layers(self.where, layers, loss)
        self.axis, self.schedule, self.split = axis, schedule, self.layers.check_split(split)
        self.microbatches = microbatches
        self.finder = MeshFinder(self.where, (axis,), mesh)
        self.group_size = checked_group_size(self.where, group_size)
        self.cache, self.records = direct.Cache(), Records()
        # They refer to the layers, which the pool sends anew, so its ranks must not keep them.
        self.assignments = direct.Cache(kept=False)
        self._check_closures()

    def _check_closures(self) -> None:
        """Only what is passed in gets a gradient, so a captured parameter would get none."""
        tape, layers = scope.current().tape, self.layers
        held = [layers.functions, layers.loss]
        if tape and layers.loss and differentiated(tape, FlatTree.of(captured(held, set()))):
            layers.refuse(
                "it is built inside a differentiated function, and a layer or the loss captures "
                "an array that may need a gradient, but would get none. Pass that array in params "
                "or in the batch, or build the pipeline outside."
            )

    def _runs(self, stages: int) -> list[range]:
        return self.layers.runs(stages, self.split, self.schedule == "interleaved")

    def _assign(self, group: Group, params: FlatTree) -> StageAssignment:
        known, key = self.assignments, (group, params.signature)
        if key not in known:
            if len(known) >= _ASSIGNMENTS_KEPT:
                known.clear()
            known[key] = StageAssignment(self.layers, self._runs(group.size), group, params)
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
        roles = outer.roles._replace(stage=group.axes)
        with scope.entered(outer._replace(mesh=group.mesh, roles=roles)):
            flat, batch = FlatTree.of(on_device(group.mesh, params)), on_device(group.mesh, batch)
            if flat.signature.sharded and gathering_of(flat, only_flat=True).steps:
                # Once for all microbatches: a sum over a data axis needs this rank's weight.
                flat = FlatTree.of(gather_parts(flat, only_flat=True))
            call = PipelineCall(self, self._assign(group, flat), flat, *self.layers.unpair(batch))
            return call.run(not calls, is_full_check(calls))

    @eager
    def place(self, params: Tree) -> Tree:
        """`params` with each layer's arrays on its own stage only, as `Sharded` leaves.

        Every rank calls it. Entries that no layer uses stay as they are.
        """
        mesh = self.finder.find(scope.current())
        if direct.wanted(mesh):
            return direct.call(mesh, self.place, (params,), {})
        params = on_device(mesh, params)
        group, flat = group_of(mesh, (self.axis,)), FlatTree.of(params)
        users = self._assign(group, flat.replace(flat.arrays)).users
        check_replicated(group, "place", [Replicated("params", flat, SAME_PARAMS)], True, None)
        if group.size == 1:
            return params
        specs = flat.signature.specs
        cuts = {specs[k].path: Split("stage", group.axes, owner=at[0]) for k, at in users.items()}
        return split_tree(flat, mesh, lambda spec: cuts.get(spec.path))

    def picture(self, stages: int | None = None) -> str:
        """The training schedule as text, with its idle share. `stages` overrides the mesh's."""
        if stages is None:
            stages = self.layers.count_stages(self.finder.find(scope.current()), self.axis)
        runs = len(self._runs(self.layers.check_count("stages", stages)))
        return schedules.picture(schedules.build(self.schedule, stages, runs, self.microbatches))

    def __repr__(self) -> str:
        return f'<pipeline of {len(self.layers)} layers along "{self.axis}">'


def captured(held: Tree, seen: set[int]) -> list[Array]:
    """The arrays in a tree, and in its functions' closures, defaults and bound arguments."""
    found = []
    for x in tree.leaves(held):
        if isinstance(x, Sharded) or backends.is_array(x):
            found.append(x.local if isinstance(x, Sharded) else x)
        elif id(x) not in seen:
            seen.add(id(x))
            found += captured(_held_by(x), seen)
    return found


def _held_by(fn: Any) -> list[Any]:
    if isinstance(fn, functools.partial):
        return [fn.func, fn.args, fn.keywords]
    if not isinstance(fn, types.FunctionType):
        return []
    return [fn.__defaults__, fn.__kwdefaults__, captures.cell_values(fn)]
