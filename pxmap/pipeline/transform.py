"""`pipeline`: layers in order, on stages in order.

A call runs its backward passes at once, in the schedule's order. The loss is a scalar, so whatever
an enclosing gradient then makes of it only multiplies their gradients by a number. That is done
when the enclosing backward pass arrives.
"""

import contextlib
import functools
import itertools
import operator
import types
from collections.abc import Sequence
from typing import Any, NoReturn

from pxmap import backends, tree
from pxmap.backends import Array, captures, devices, dtypes, eager, generators
from pxmap.collectives.consistency import Replicated, check_replicated, is_full_check
from pxmap.collectives.flat_tree import FlatTree, placed
from pxmap.collectives.reducer import GradReducer
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.direct import MeshFinder
from pxmap.mesh.group import Group, group_of
from pxmap.mesh.layout import Split
from pxmap.mesh.mesh import Mesh
from pxmap.mesh.scope import Tape
from pxmap.pipeline import schedules
from pxmap.pipeline.layers import Layers, StageAssignment, floats, pick
from pxmap.pipeline.side_effects import check_side_effects
from pxmap.pipeline.stage import (
    Outcome,
    Task,
    Wanted,
    execute,
    find_home,
    marked,
)
from pxmap.sharding.array import Sharded
from pxmap.sharding.gathering import gather_parts, gathering_of, split_tree
from pxmap.sharding.heterogeneous import on_device
from pxmap.transforms import marks, swap_check, trials
from pxmap.transforms.accumulate import microbatch_sizes
from pxmap.transforms.base import Function, checked_group_size
from pxmap.transforms.marks import Mean, Weight
from pxmap.transforms.microbatches import Leave
from pxmap.transforms.samples import Column
from pxmap.transforms.swap_check import Record, Records
from pxmap.transforms.weighing import Restart, Weighing, seeds
from pxmap.transport.base import Transport
from pxmap.tree import Tree

_ASSIGNMENTS_KEPT = 8
_SAME_PARAMS = (
    "Every stage must start from the same parameters: build them from one seed, or copy rank 0's "
    "with px.broadcast."
)
_SAME_BATCH = (
    "Every stage must pass the same batch, or copy the first's with px.broadcast. With px.local, "
    "choose the rows by the position along the data axis, not by the rank."
)
_NATIVE = "native autodiff cannot see through pipeline. Give it a loss=, and use px.value_and_grad."
_OUTPUT = (
    "pipeline: only the value of its loss= has a gradient, because each backward pass starts as "
    "soon as its microbatch is through. Move into loss= what is computed from the output or the "
    "aux, or detach them."
)
#: Among a record's flags: a gradient has turned the swap check off, which holds for evaluation too.
_UNCHECKED = "check=False"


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
    checked_options = "layers", "microbatches", "group_size"

    def __init__(
        self,
        layers: Sequence[Any],
        axis: str,
        microbatches: int,
        loss: Function | None,
        schedule: str,
        split: Sequence[int] | None,
        mesh: Mesh | None,
        group_size: int | None,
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
        # They refer to the layers, which the pool sends anew, so its ranks must not keep them.
        self.assignments = direct.Cache(kept=False)
        self._check_closures()

    def _check_closures(self) -> None:
        """Only what is passed in gets a gradient, so a captured parameter would get none."""
        tape, layers = scope.current().tape, self.layers
        held = [layers.functions, layers.loss]
        if tape and layers.loss and _differentiated(tape, FlatTree.of(captured(held, set()))):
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
            call = PipelineCall(self, self._assign(group, flat), flat, batch)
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
        check_replicated(group, "place", [Replicated("params", flat, _SAME_PARAMS)], True, None)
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


class PipelineCall:
    """One call: the stages agree on it, check what is new, run, and share the result."""

    def __init__(
        self, pipeline: Pipeline, assignment: StageAssignment, params: FlatTree, batch: Tree
    ) -> None:
        self.pipeline, self.layers, self.group = pipeline, pipeline.layers, assignment.group
        self.assignment = assignment
        x, target, self.rows = self.layers.unpair(batch)
        x.evaluate()  # raises under mx.compile, as it would with more stages
        #: The parameters, the input and the target, as the caller passed them.
        self.given = [params, x, target]
        self.home, self.outer = find_home(self.given), scope.current()
        self.framework = self.home.backend
        self.data_group = group_of(self.outer.mesh, self.outer.roles.data)
        self.link: Transport | None = None

    def run(self, first: bool, full_check: bool) -> Tree:
        wanted, record = self._handshake(self._record(first), full_check)
        task, tape = self._task(wanted, record, full_check), self.outer.tape
        if tape and not tape.check:
            record.flags.add(_UNCHECKED)
        checked = tape.check if tape else _UNCHECKED not in record.flags
        check_side_effects(task, record.flags, checked)
        while True:
            if checked:
                check_loss(task, self.pipeline)
            # A resumed run must draw what the unbroken one did, whichever of them restarts.
            draws = generators.Snapshot()
            with contextlib.suppress(Restart):
                return self._attempt(task)
            draws.restore()

    def _record(self, first: bool) -> Record:
        """What has been checked. Ranks that have found different records start again together."""
        records, mesh = self.pipeline.records, self.group.mesh
        for group in [self.data_group, group_of(mesh, self.outer.roles.tensor)] if first else ():
            own = _progress(records.of(self.pipeline, mesh))
            if len(set(group.handshake(self.layers.where, None, dict, own))) > 1:
                records.forget(mesh)
        return records.of(self.pipeline, mesh)

    def _handshake(self, record: Record, full_check: bool) -> tuple[Wanted, Record]:
        """Check that the stages make one call. Returns the arrays that any differentiates."""
        tape, pipeline, (params, x, target) = self.outer.tape, self.pipeline, self.given
        wanted = [list[int]() for _ in self.given]
        recording = tape and tape.framework is self.framework and self.framework.recording()
        if self.layers.loss and tape and recording:
            wanted = [_differentiated(tape, flat) for flat in self.given]
            wanted[0] = list(filter(self.assignment.users.__contains__, wanted[0]))
        if self.group.size == 1:
            return Wanted(*wanted), record
        claims = [
            Replicated("params", params, _SAME_PARAMS),
            Replicated("x", x, _SAME_BATCH, always=True),
            Replicated("target", target, _SAME_BATCH, always=True),
        ]
        options = {
            "schedule": pipeline.schedule,
            "microbatches": str(pipeline.microbatches),
            "split": str(list(map(len, self.assignment.runs))),
            "group_size": str(pipeline.group_size or 1),
            "loss": "given" if self.layers.loss else "None",
        }
        device = self.home.device
        own = wanted, _progress(record), device if devices.is_async(device) else None
        shared = check_replicated(
            self.group, self.layers.where, claims, full_check, own, options, lambda: options
        )
        all_wanted, progress, places = zip(*shared, strict=True)
        if all(places) and (transport := self.group.ready(places)).is_async:
            self.link = transport
        if len(set(progress)) > 1:
            record = pipeline.records.forget(self.group.mesh)
        return Wanted(*[sorted(set().union(*x)) for x in zip(*all_wanted, strict=True)]), record

    def _task(self, wanted: Wanted, record: Record, full_check: bool) -> Task:
        pipeline, training = self.pipeline, any(wanted)
        params, x, target = map(self._isolated, self.given) if training else self.given
        # Ranks along a data axis run equally many, in case a layer gathers a sharded array.
        most, least = max(self.rows, *self.outer.counts, 1), pipeline.group_size or 1
        count = min(pipeline.microbatches, -(-most // least))
        sizes = microbatch_sizes(self.rows, count, None, least)
        microbatches = schedules.ranges(itertools.accumulate(sizes, initial=0))
        if len(microbatches) > 1 and self.rows > 1:
            self.layers.check_cuttable("x", x, self.rows)
            self.layers.check_cuttable("target", target, self.rows)
        # A check in evaluation sees no gradient, so it does not do for training.
        weighing = record.weighings.get(training) or Weighing(self.layers.where)
        record.weighings[training] = weighing
        return Task(
            *(self.assignment, pipeline.schedule, self.home, params, x, target),
            *(wanted, microbatches, weighing, least, full_check, self.link),
        )

    def _isolated(self, flat: FlatTree) -> FlatTree:
        assert self.outer.tape is not None
        arrays = self.framework.stages.isolated(flat.arrays, self.outer.tape.constants)
        return flat if arrays is flat.arrays else flat.replace(arrays)

    def _attempt(self, task: Task) -> Tree:
        if task.training and task.weighing.counts_first:
            task = task._replace(totals=count_items(task))
        result, outcome, grads, batch_grads = execute(task)
        leaves, treedef = tree.flatten(result)
        if self.layers.loss:
            self._review(task, outcome)
        if task.training:
            inputs, held = self._held(task.wanted, grads)
            leaves[0] = self._with_gradient(task, outcome, leaves[0], inputs, held + batch_grads)
        if self.framework.has_autodiff:
            self._forbid_gradients(leaves, start=int(task.training))
        outer = self.outer
        # An enclosing transform needs the weights of the user's px.Mean and px.Sum.
        if outer.roles.data or outer.tape or (outer.microbatch and outer.microbatch.open):
            for i, (form, by_user) in enumerate(zip(outcome.forms, outcome.marked, strict=True)):
                if form and by_user and not (i == 0 and task.totals):
                    leaves[i] = marked(leaves[i], form)
        return treedef.unflatten(leaves)

    def _review(self, task: Task, outcome: Outcome) -> None:
        """Raise `Restart` unless every microbatch was weighed rightly."""
        notes = outcome.notes
        if task.training:  # all data ranks must come to know the same
            shared = self.data_group.handshake(self.layers.where, None, dict, notes)
            notes = [note for each in shared for note in each]
        else:  # data ranks do not meet, so none of them may ask for another check
            notes = [note._replace(new=False, undecided=()) for note in notes]
        task.weighing.review(notes, rescaled=True)
        if outcome.needs_totals:
            task.weighing.counts_first = True
            raise Restart

    def _held(self, wanted: Wanted, grads: dict[int, Array]) -> tuple[list[Array], list[Array]]:
        """The differentiated arrays that this stage holds, and the gradients of its parameters."""
        trained, (params, x, target) = self.assignment.trained(wanted.params), self.given
        if trained.replicated and self.group.size > 1:
            whole = FlatTree.of({k: params.arrays[k] for k in trained.replicated})
            numbers = [spec.path[0] for spec in whole.signature.specs]
            reducer = GradReducer(
                self.group, whole.signature, None, overlap=False, wide=True, exact=True
            )
            sums = reducer.finish(list(map(grads.pop, numbers, itertools.repeat(None))))
            grads.update(zip(numbers, sums, strict=True))
        batch = pick(x.arrays, wanted.x) + pick(target.arrays, wanted.target)
        held = list(map(grads.pop, trained.held, itertools.repeat(None)))
        return pick(params.arrays, trained.held) + batch, held

    def _with_gradient(
        self, task: Task, outcome: Outcome, loss: Any, inputs: list[Array], grads: list[Array]
    ) -> Any:
        """The loss, such that an enclosing gradient that weighs it as usual is right."""
        form = marked(loss, outcome.forms[0])
        weight = getattr(form, "weight", 0)
        if task.totals:  # this rank's share of the whole batch's loss, as a mean over its rows
            (totals, all_rows), terms = task.totals, form.terms
            shares, _ = seeds(terms, 0 if self.outer.placeholder else task.rows, all_rows, totals)
            correction = all_rows / task.rows
            pairs = zip(terms, shares, strict=True)
            loss = sum((marks.plain(x) * (share * correction) for x, share in pairs), 0 * loss)
        else:
            correction = 1 if outcome.assumed is None else marks.share(outcome.assumed, weight)
        if backends.is_array(loss) and inputs and self.outer.tape:
            pull = functools.partial(_pull, self.outer.tape, inputs, grads, correction)
            value = [loss]
            [loss] = self.framework.custom(lambda _: value, pull, inputs, False)
        if not task.totals and not outcome.marked[0] and type(form) is Mean:
            self.framework.losses.label(loss, weight)
        return loss

    def _forbid_gradients(self, leaves: list[Any], start: int) -> None:
        """Make it an error to differentiate the leaves from `start` on, which would give zeros."""
        framework = self.framework
        chosen = [
            i
            for i in range(start, len(leaves))
            if backends.framework_of(leaves[i]) is framework
            and dtypes.is_inexact(framework.dtype(leaves[i]))
        ]
        if not chosen or not framework.recording():
            return
        inputs = [x for flat in self.given for x in pick(flat.arrays, floats(flat, framework))]
        inputs = [x for x in inputs if framework.tracked(x) is not False]
        problem = _OUTPUT if self.outer.tape else _NATIVE

        def refuse(_: list[Array]) -> NoReturn:
            raise UsageError(problem)

        if inputs:
            values = pick(leaves, chosen)
            guarded = framework.custom(lambda _: values, refuse, inputs, False)
            framework.evaluate(guarded)
            leaves[:] = placed(leaves, chosen, guarded)


def _progress(record: Record) -> tuple[int, int]:
    return len(record.flags), len(record.weighings)


def _differentiated(tape: Tape, flat: FlatTree) -> list[int]:
    """The numbers of the arrays that may need a gradient."""
    found = floats(flat, tape.framework)
    flags = tape.framework.stages.varying(pick(flat.arrays, found), tape.constants)
    return list(itertools.compress(found, flags))


def _pull(
    tape: Tape, inputs: list[Array], grads: list[Array], correction: Weight, seeds: list[Array]
) -> list[Array]:
    """The enclosing backward pass's rule: `grads`, which it empties, times the loss's seed."""
    if not tape.backward or not grads:
        raise UsageError(_NATIVE)
    framework, factor = tape.framework, marks.read(seeds[0]) * correction
    is_one = not marks.on_device(factor) and factor == 1
    pulled, grads[:] = grads.copy(), []
    found = map(getattr, pulled, itertools.repeat("dtype"), itertools.repeat(None))
    if is_one and all(map(operator.is_, found, map(operator.attrgetter("dtype"), inputs))):
        return pulled
    for k, x in enumerate(inputs):  # one at a time, so that the gradient is never held twice
        if pulled[k] is None or marks.is_zero(factor):  # a loss of weight 0 is cut, even if NaN
            pulled[k] = framework.zeros(x.shape, x)
        elif not is_one:
            pulled[k] = marks.counted(pulled[k] * factor, factor)
        pulled[k] = framework.cast(pulled[k], framework.dtype(x))
    return pulled


def check_loss(task: Task, pipeline: object) -> None:
    """The swap check of the microbatches. An enclosing transform checks its own cut."""
    outer, batch, loss = scope.current(), (task.x, task.target), task.assignment.layers.loss
    if not loss or len(task.microbatches) < 2 or not task.home.backend.has_autodiff:
        return
    if outer.trial and not trials.observation_in(outer):
        return

    def columns() -> list[Column]:
        return [Column(x, 0) for flat in batch for x in flat.arrays if x.shape]

    def rehearse(arrays: Sequence[Array]) -> NoReturn:
        rows, given = scope.current().rows, iter(arrays)
        x, target = (
            flat.replace([next(given) if y.shape and rows else y for y in flat.arrays])
            for flat in batch
        )
        _observe(task._replace(x=x, target=target, microbatches=[range(rows or task.rows)]))

    sizes = [0 if outer.placeholder else len(run) for run in task.microbatches]
    shape = outer.counts or task.rows, len(sizes)
    cut = swap_check.Cut(
        pipeline, columns, [sizes], 0, False, rehearse, outer, 0, shape, guards_masks=False
    )
    try:
        swap_check.check_cuts(task.weighing, [cut])
    except swap_check.Refusal as refusal:
        if not outer.tape:
            refusal.add_note("With no gradient, microbatches=1 shows the loss all of the rows.")
        raise


def count_items(task: Task) -> tuple[list[Weight], int]:
    """The totals of the loss's terms, and the rows, over all microbatches and data ranks."""
    outer, count = scope.current(), trials.Count()
    if outer.microbatch and outer.microbatch.partial:
        task.assignment.layers.refuse(
            "its loss adds up terms of different weights, so it must see all of the batch, but "
            "it is inside accumulate. Give the pipeline more microbatches instead."
        )
    if enclosing := trials.observation_in(outer):  # the loss is the whole batch's in any case
        enclosing.facts.add("collective")
    swap_check.observe(outer, lambda: _observe(task), count, None)
    for group in task.assignment.group, group_of(outer.mesh, outer.roles.data):
        totals = count.add_up(group, "pipeline")
    return totals, count.all_rows


def _observe(task: Task) -> NoReturn:
    observation = trials.observation_in(scope.current())
    assert observation is not None
    observation.lean(task.params.signature)
    execute(task._replace(observation=observation))
    raise Leave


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
