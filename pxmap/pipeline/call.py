"""One call of a pipeline, in either form.

A call runs its backward passes at once, in the schedule's order. The loss is a scalar, so whatever
an enclosing gradient then makes of it only multiplies their gradients by a number. That is done
when the enclosing backward pass arrives.
"""

import contextlib
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

from pxmap import backends, tree
from pxmap.backends import Array, Backend, dtypes, generators
from pxmap.collectives.consistency import Replicated, check_replicated
from pxmap.collectives.flat_tree import FlatTree, placed
from pxmap.collectives.reducer import GradReducer
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.group import group_of
from pxmap.mesh.scope import Tape
from pxmap.pipeline import schedules
from pxmap.pipeline.layers import StageAssignment, floats, pick
from pxmap.pipeline.mailbox import find_home, find_link, offered
from pxmap.pipeline.side_effects import check_side_effects
from pxmap.pipeline.stage import (
    Outcome,
    Task,
    Wanted,
    execute,
    marked,
)
from pxmap.transforms import marks, swap_check, trials
from pxmap.transforms.accumulate import counted, microbatch_sizes
from pxmap.transforms.marks import Mean, Weight
from pxmap.transforms.microbatches import Leave
from pxmap.transforms.samples import Column
from pxmap.transforms.swap_check import Record
from pxmap.transforms.weighing import Restart, Weighing, seeds
from pxmap.transport.base import Transport
from pxmap.tree import Tree

SAME_PARAMS = (
    "Every stage must start from the same parameters: build them from one seed, or copy rank 0's "
    "with px.broadcast."
)
SAME_BATCH = (
    "Every stage must pass the same batch, or copy the first's with px.broadcast. With px.local, "
    "choose the rows by the position along the data axis, not by the rank."
)
_NATIVE = "native autodiff cannot see through pipeline. Give it a loss=, and use px.value_and_grad."
_OUTPUT = (
    "pipeline: only the value of its loss= has a gradient, because each backward pass starts as "
    "soon as its microbatch is through. Move into loss= what is computed from the output or the "
    "aux, or detach them. Given a function, pipeline must wrap the whole loss, or the step."
)
#: Among a record's flags: a gradient has turned the swap check off, which holds for evaluation too.
_UNCHECKED = "check=False"


class PipelineCall:
    """One call: the stages agree on it, check what is new, run, and share the result."""

    #: See `Task`. It needs an enclosing gradient that weighs this loss as it is.
    by_layer = False

    def __init__(
        self,
        pipeline: Any,
        assignment: StageAssignment,
        params: FlatTree,
        x: FlatTree,
        target: FlatTree,
        rows: int,
    ) -> None:
        self.pipeline, self.layers, self.group = pipeline, assignment.layers, assignment.group
        self.assignment, self.rows, self.forward = assignment, rows, assignment.forward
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
        self._check_layers(task, record, checked)
        while True:
            if checked:
                check_loss(task, self.pipeline)
            # A resumed run must draw what the unbroken one did, whichever of them restarts.
            draws = generators.Snapshot()
            with contextlib.suppress(Restart):
                return self._attempt(task)
            draws.restore()

    def _check_layers(self, task: Task, record: Record, checked: bool) -> None:
        if len(task.microbatches) > 1 and self.rows > 1:
            self.layers.check_cuttable("x", task.x, self.rows)
            self.layers.check_cuttable("target", task.target, self.rows)
        check_side_effects(task, record.flags, checked)

    def _record(self, first: bool) -> Record:
        """What has been checked. Ranks that have found different records start again together."""
        records, mesh = self.pipeline.records, self.group.mesh
        for group in [self.data_group, group_of(mesh, self.outer.roles.same_rows)] if first else ():
            own = _progress(records.of(self.pipeline, mesh))
            if len(set(group.handshake(self.layers.where, None, dict, own))) > 1:
                records.forget(mesh)
        return records.of(self.pipeline, mesh)

    def _claims(self) -> list[Replicated]:
        params, x, target = self.given
        return [
            Replicated("params", params, SAME_PARAMS),
            Replicated("x", x, SAME_BATCH, always=True),
            Replicated("target", target, SAME_BATCH, always=True),
        ]

    def _wanted(self) -> list[list[int]]:
        tape = self.outer.tape
        recording = tape and tape.framework is self.framework and self.framework.recording()
        if not (self.layers.loss and tape and recording):
            return [[] for _ in self.given]
        params, *batch = (differentiated(tape, flat) for flat in self.given)
        return [list(filter(self.assignment.users.__contains__, params)), *batch]

    def _handshake(self, record: Record, full_check: bool) -> tuple[Wanted, Record]:
        """Check that the stages make one call. Returns the arrays that any differentiates."""
        pipeline, claims, wanted = self.pipeline, self._claims(), self._wanted()
        if self.group.size == 1:
            return Wanted(*wanted), record
        options = {
            "schedule": pipeline.schedule,
            "microbatches": str(pipeline.microbatches),
            "split": str(list(map(len, self.assignment.runs))),
            "group_size": str(pipeline.group_size or 1),
            "loss": "given" if self.layers.loss else "None",
        }
        own = wanted, _progress(record), offered(self.home)
        shared = check_replicated(
            self.group, self.layers.where, claims, full_check, own, options, lambda: options
        )
        all_wanted, progress, places = zip(*shared, strict=True)
        self.link = find_link(self.group, places)
        if len(set(progress)) > 1:
            record = pipeline.records.forget(self.group.mesh)
        return Wanted(*[sorted(set().union(*x)) for x in zip(*all_wanted, strict=True)]), record

    def _task(self, wanted: Wanted, record: Record, full_check: bool) -> Task:
        pipeline, training = self.pipeline, any(wanted)
        if training and self.outer.roles.expert and not self.by_layer:
            raise UsageError(
                f"{self.layers.where}: experts get gradients from several ranks, whose shares "
                "must be known by then. Under expert_parallel, wrap the gradient or the whole "
                "step, as in pipeline(value_and_grad(f))."
            )
        params, x, target = map(self._isolated, self.given) if training else self.given
        microbatches, least = cut_rows(pipeline, self.rows), pipeline.group_size or 1
        # A check in evaluation sees no gradient, so it does not do for training.
        weighing = record.weighings.get(training) or Weighing(self.layers.where)
        record.weighings[training] = weighing
        return Task(
            *(self.assignment, pipeline.schedule, self.home, params, x, target),
            *(wanted, microbatches, weighing, least, full_check, self.link),
            *(self.forward, self.by_layer),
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
            forbid_gradients(self.framework, self.given, leaves, start=int(task.training))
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
        framework, tape = self.framework, self.outer.tape
        assert tape is not None

        def pull(seeds: list[Array]) -> list[Array]:
            if not tape.backward or not grads:
                raise UsageError(_NATIVE)
            factor = marks.read(seeds[0]) * correction
            if self.by_layer:  # all have the same, but for a rank whose rows count for nothing
                own = backends.number(factor)
                factor = max(self.data_group.handshake("pipeline", None, dict, own), key=abs)
            return _scaled(framework, inputs, grads, factor) + seeds[1:]

        if inputs and self.by_layer:  # the token brings such a rank to its part of the gradient
            zero, chained = framework.zeros((), tape.token), [*inputs, tape.token]
            value = [loss if backends.is_array(loss) else zero + loss, zero]
            loss, tape.token = framework.custom(lambda _: value, pull, chained, False)
        elif inputs and backends.is_array(loss):
            value = [loss]
            [loss] = framework.custom(lambda _: value, pull, inputs, False)
        if not task.totals and not outcome.marked[0] and type(form) is Mean:
            self.framework.losses.label(loss, weight)
        return loss


def cut_rows(pipeline: Any, rows: int) -> list[range]:
    """The microbatches. Data ranks run equally many, in case a layer gathers a sharded array."""
    most, least = max(rows, *scope.current().counts, 1), pipeline.group_size or 1
    sizes = microbatch_sizes(rows, min(pipeline.microbatches, -(-most // least)), None, least)
    return schedules.ranges(itertools.accumulate(sizes, initial=0))


def forbid_gradients(
    framework: Backend, given: Sequence[FlatTree], leaves: list[Any], start: int = 0
) -> None:
    """Make it an error to differentiate the leaves from `start` on, which would give zeros."""
    chosen = [
        i
        for i in range(start, len(leaves))
        if backends.framework_of(leaves[i]) is framework
        and dtypes.is_inexact(framework.dtype(leaves[i]))
    ]
    if not chosen or not framework.recording():
        return
    inputs = [x for flat in given for x in pick(flat.arrays, floats(flat, framework))]
    inputs = [x for x in inputs if framework.tracked(x) is not False]
    problem = _OUTPUT if scope.current().tape else _NATIVE

    def refuse(_: list[Array]) -> NoReturn:
        raise UsageError(problem)

    if inputs:
        values = pick(leaves, chosen)
        guarded = framework.custom(lambda _: values, refuse, inputs, False)
        framework.evaluate(guarded)
        leaves[:] = placed(leaves, chosen, guarded)


def _progress(record: Record) -> tuple[int, int]:
    return len(record.flags), len(record.weighings)


def differentiated(tape: Tape, flat: FlatTree) -> list[int]:
    """The numbers of the arrays that may need a gradient."""
    found = floats(flat, tape.framework)
    flags = tape.framework.stages.varying(pick(flat.arrays, found), tape.constants)
    return list(itertools.compress(found, flags))


def _scaled(
    framework: Backend, inputs: list[Array], grads: list[Array], factor: Weight
) -> list[Array]:
    """The gradients of `inputs` for the enclosing backward pass. It empties `grads`."""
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
    outer = scope.current()
    if outer.microbatch and outer.microbatch.partial:
        task.assignment.layers.refuse(
            "its loss adds up terms of different weights, so it must see all of the batch, but "
            "it is inside accumulate. Give the pipeline more microbatches instead."
        )
    if enclosing := trials.observation_in(outer):  # the loss is the whole batch's in any case
        enclosing.facts.add("collective")
    return counted(outer, "pipeline", lambda: _observe(task), task.assignment.group)


def _observe(task: Task) -> NoReturn:
    observation = trials.observation_in(scope.current())
    assert observation is not None
    observation.lean(task.params.signature)
    execute(task._replace(observation=observation))
    raise Leave
