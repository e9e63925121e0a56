"""One call of a pipeline: the stages agree, run the schedule, and share the result.

Under `px.value_and_grad` the backward passes run here too, in the schedule's order. The loss is
a scalar, so whatever is then made of it only multiplies their gradients by a number. That is done
when the enclosing backward pass arrives.
"""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from pxmap import backends, tree
from pxmap.backends import Array, Framework, dtypes, losses, stages
from pxmap.collectives.plan import Flat
from pxmap.collectives.sameness import Claim, check_same
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.group import group_of
from pxmap.sharded.parts import Parts
from pxmap.transforms import swap_check
from pxmap.transforms.marks import Mark, Mean
from pxmap.transforms.microbatches import Leave, Microbatches
from pxmap.transforms.observation import Observation
from pxmap.transforms.pipeline import batches, schedules
from pxmap.transforms.pipeline.interpreter import Stage, Task
from pxmap.transforms.pipeline.mailbox import Mailbox
from pxmap.transforms.pipeline.operands import Operand, differentiated, floats
from pxmap.transforms.pipeline.packing import find_home
from pxmap.transforms.pipeline.placement import Placement
from pxmap.transforms.randomness import Streams
from pxmap.transforms.samples import Column
from pxmap.transforms.swap_check import Cut
from pxmap.transforms.weighing import Note, Restart, Weighing, seeds
from pxmap.tree import Tree

if TYPE_CHECKING:
    from pxmap.transforms.pipeline.function import Pipeline

SAME_PARAMS = (
    "Every stage must start from the same parameters: build them from one seed, or copy rank 0's "
    "with px.broadcast."
)
_SAME_BATCH = (
    "Every stage must pass the same batch, or copy the first's with px.broadcast. With px.local, "
    "choose the rows by the position along the data axis, not by the rank."
)


class Outcome(NamedTuple):
    """What a stage tells the others when it has finished. All but `drawn` are the last one's."""

    drawn: list[str]
    forms: list[Mark | None]
    marked: list[bool]
    notes: list[Note]
    assumed: float | None
    needs_totals: bool


class Call:
    def __init__(
        self,
        options: "Pipeline",
        placement: Placement,
        parts: Parts,
        batch: Tree,
        weighing: Weighing,
    ) -> None:
        self.options, self.placement, self.parts, self.weighing = (
            options,
            placement,
            parts,
            weighing,
        )
        self.layers, self.group, self.outer = placement.layers, placement.group, scope.current()
        x, target, self.rows = batches.unpair(self.layers, batch)
        x.evaluate()  # raises under mx.compile, as it would with more stages
        self.flats = [parts.flat, x, target]
        self.home = find_home(self.flats)
        self.framework: Any = self.home.backend if self.home.backend.name != "numpy" else None
        self.least = options.group_size or 1
        # Ranks along a data axis run equally many, in case a layer gathers a sharded array.
        most = max(self.rows, *self.outer.counts, 1)
        self.microbatches = batches.microbatches(self.rows, most, options.microbatches, self.least)
        self.data_group = group_of(self.outer.mesh, self.outer.data_axes)

    def run(self, thorough: bool) -> Tree:
        wanted = self._agree(self.options.schedule, self.options.microbatches, thorough)
        while True:
            if any(wanted):
                self._check(wanted)
            with contextlib.suppress(Restart):
                return self._attempt(wanted)

    def _attempt(self, wanted: list[list[int]]) -> Tree:
        outer, task = self.outer, self._task(self.flats, wanted, self.microbatches)
        if task.training and self.weighing.counts_first:
            task = task._replace(totals=self._count(task))
        grads, trees, outcome = self._run_schedule(task)
        leaves, treedef = tree.flatten(trees[-1][0])
        if self.layers.loss:
            self._review(outcome, task.training)
        if task.training:
            batch_grads = [x for _, each in trees for x in each]
            inputs, all_grads = self._gradients(wanted, grads, batch_grads)
            leaves[0] = self._differentiable(task, leaves[0], outcome, inputs, all_grads)
        self._guard(leaves, 1 if task.training else 0)
        if outer.data_axes or outer.tape or (outer.microbatch and outer.microbatch.open):
            for i, (form, marked) in enumerate(zip(outcome.forms, outcome.marked, strict=True)):
                if form and marked and not (i == 0 and task.totals):  # what encloses it needs them
                    leaves[i] = batches.marked(leaves[i], form)
        return treedef.unflatten(leaves)

    def _run_schedule(self, task: Task) -> tuple[dict[int, Array], list[Tree], Outcome]:
        """This stage's gradients, each stage's result and batch gradients, and the outcome."""
        group, training = self.group, task.training
        runs, count = len(self.placement.runs), len(task.microbatches)
        schedule = schedules.build(self.options.schedule, group.size, runs, count, training)
        with Mailbox(group, self.home) as mail:
            with self._streams() as streams, self._mode(training):
                stage = Stage(task, mail)
                stage.run(schedule[group.index])
            grads = stage.gradients() if training else {}
            if task.observation and grads and task.observation.seed is not None:
                specs = [self.parts.flat.plan.specs[k] for k in grads]
                like = [stage.arrays[k] for k in grads]
                task.observation.add_gradient("params", specs, like, list(grads.values()))
            if training:
                self.placement.repay(mail, grads)
            result, forms = (
                batches.join(self.layers, stage.results) if stage.results else (None, [])
            )
            own = Outcome(
                streams.drawn, forms, stage.marked, stage.notes, stage.assumed, stage.needs_totals
            )
            trees, outcomes = mail.finish((result, stage.batch_gradients()), own)
        streams.advance({name for each in outcomes for name in each.drawn})
        return grads, trees, outcomes[-1]

    def _review(self, outcome: Outcome, training: bool) -> None:
        notes = outcome.notes
        if training:  # all data ranks must come to know the same
            shared = self.data_group.agree(self.layers.where, None, dict, notes)
            notes = [note for each in shared for note in each]
        else:  # there will be no check of another form
            notes = [note._replace(new=False, undecided=()) for note in notes]
        self.weighing.review(notes, rescaled=True)
        if outcome.needs_totals:
            self.weighing.counts_first = True
            raise Restart

    def _check(self, wanted: list[list[int]]) -> None:
        """The swap check of the microbatches. An enclosing transform checks its own cut."""
        outer, batch = self.outer, self.flats[1:]
        if len(self.microbatches) < 2 or not outer.tape.check:
            return
        if outer.trial and not outer.trial.observation:
            return

        def columns() -> list[Column]:
            return [Column(x, 0) for flat in batch for x in flat.arrays if x.shape]

        def rehearse(arrays: Sequence[Array]) -> NoReturn:
            here, given = scope.current(), iter(arrays)
            flats = [
                flat.replace([next(given) if x.shape and here.rows else x for x in flat.arrays])
                for flat in batch
            ]
            run = range(here.rows or self.rows)
            self._observe(self._task([self.flats[0], *flats], wanted, [run]))

        sizes = [0 if outer.placeholder else len(run) for run in self.microbatches]
        shape = outer.counts or self.rows, len(sizes)
        cut = Cut(
            self.options,
            columns,
            [sizes],
            0,
            False,
            rehearse,
            outer,
            shape=shape,
            guards_masks=False,
        )
        swap_check.check_cuts(self.weighing, [cut])

    def _observe(self, task: Task) -> NoReturn:
        here = scope.current()
        here.trial.observation.lean(self.parts.flat.plan)
        inner = here._replace(microbatch=task.scope.microbatch)
        self._run_schedule(task._replace(scope=inner, observation=here.trial.observation))
        raise Leave

    def _count(self, task: Task) -> tuple[list[float], int]:
        """The totals of the loss's terms, from a run that leaves no trace."""
        outer, observation = self.outer, Observation(seed=None)
        if outer.microbatch and outer.microbatch.partial:
            self.layers.refuse(
                "its loss adds up terms of different weights, so it must see all of the batch, but "
                "it is inside accumulate. Give the pipeline more microbatches instead."
            )
        if outer.trial and outer.trial.observation:  # the loss is the whole batch's in any case
            outer.trial.observation.facts.add("collective")
        swap_check.observe(outer, lambda: self._observe(task), observation, None)
        for group in self.group, self.data_group:
            observation = Observation.total(
                group.agree("pipeline", None, dict, observation.figures())
            )
        return observation.counts, round(observation.values["rows"])

    def _differentiable(
        self,
        task: Task,
        loss: Any,
        outcome: Outcome,
        inputs: list[Array],
        grads: list[Array | None],
    ) -> Any:
        """The loss, such that an enclosing gradient that weighs it as usual is right."""
        form = outcome.forms[0]
        assert form is not None
        weight = getattr(form, "weight", 0)
        if task.totals:  # this rank's share of the whole batch's loss, as a mean over its rows
            totals, all_rows = task.totals
            terms, rows = (
                batches.marked(loss, form).terms,
                0 if self.outer.placeholder else self.rows,
            )
            shares, _ = seeds(terms, rows, all_rows, totals)
            correction = all_rows / self.rows
            loss = sum(
                (x.value * (s * correction) for x, s in zip(terms, shares, strict=True)), 0 * loss
            )
        else:
            correction = outcome.assumed / weight if outcome.assumed and weight else 1
        loss = self._attach(loss, inputs, grads, correction)
        if not task.totals and not outcome.marked[0] and type(form) is Mean:
            losses.of(self.framework).label(loss, weight)
        return loss

    def _agree(self, name: str, microbatches: int, thorough: bool) -> list[list[int]]:
        """Check that the stages make one call. Returns the arrays that any differentiates."""
        tape, loss = self.outer.tape, self.layers.loss
        wanted = [list[int]() for _ in self.flats]
        if loss and tape and tape.framework is self.framework and self.framework.recording():
            wanted = [differentiated(tape, flat) for flat in self.flats]
            wanted[0] = [k for k in wanted[0] if k in self.placement.users]
        if self.group.size == 1:
            return wanted
        claims = [
            self.parts.claim("params", self.group, SAME_PARAMS),
            Claim("x", self.flats[1], _SAME_BATCH, always=True),
            Claim("target", self.flats[2], _SAME_BATCH, always=True),
        ]
        options = {
            "schedule": name,
            "microbatches": str(microbatches),
            "split": str([len(run) for run in self.placement.runs]),
            "group_size": str(self.least),
            "loss": "given" if loss else "None",
        }
        shared = check_same(
            self.group, self.layers.where, claims, thorough, wanted, options, lambda: options
        )
        return [sorted(set().union(*each)) for each in zip(*shared, strict=True)]

    def _task(self, flats: list[Flat], wanted: list[list[int]], cuts: list[range]) -> Task:
        outer, training = self.outer, any(wanted)
        params, x, target = map(self._isolated if training else Operand, flats, wanted)
        microbatches = Microbatches(self.layers.where, outer)
        microbatches.partial = microbatches.spent = True
        inner = outer._replace(microbatch=microbatches)
        return Task(
            self.placement, params, x, target, cuts, inner, training, self.weighing, self.least
        )

    def _isolated(self, flat: Flat, wanted: list[int]) -> Operand:
        arrays = stages.of(self.framework).isolated(flat.arrays, self.outer.tape.constants)
        return Operand(flat if arrays is flat.arrays else flat.replace(arrays), wanted)

    def _streams(self) -> Streams:
        sources: list[Any] = []
        if self.group.size > 1:
            sources = (
                backends.loaded() if self.framework else [*backends.loaded(), self.home.backend]
            )
        return Streams(sources, f"{self.group.name} {self.group.index}")

    def _mode(self, training: bool) -> contextlib.AbstractContextManager[Any]:
        if training or not self.framework:
            return contextlib.nullcontext()
        return stages.of(self.framework).unrecorded()

    def _gradients(
        self, wanted: list[list[int]], grads: dict[int, Array], batch_grads: list[Array]
    ) -> tuple[list[Array], list[Array | None]]:
        """The differentiated arrays that this stage holds, and their gradients."""
        placement, arrays = self.placement, self.flats[0].arrays
        held = sorted(set(placement.held).intersection(wanted[0]))
        whole = {k: arrays[k] for k in held if k not in placement.owners}
        if whole and self.group.size > 1:
            placement.add_up(self.framework, whole, grads)
        inputs = [arrays[k] for k in held]
        inputs += [self.flats[n].arrays[k] for n in (1, 2) for k in wanted[n]]
        return inputs, [*(grads.pop(k, None) for k in held), *batch_grads]

    def _attach(
        self, loss: Any, inputs: list[Array], grads: list[Array | None], correction: float
    ) -> Array:
        """The loss, with `grads` as its gradient."""
        framework: Framework = self.framework
        tape = self.outer.tape
        if not backends.is_array(loss) or not inputs:
            return loss

        def pull(cotangents: list[Array]) -> list[Array]:
            if not tape.backward or not grads:
                self._refuse_native()
            factor, pulled = backends.number(cotangents[0]) * correction, []
            for x in reversed(inputs):
                grad = grads.pop()  # one at a time, so that the gradient is never held twice
                if grad is None or not factor:  # a loss of weight 0 is cut, even if it is NaN
                    grad = framework.zeros(x.shape, x)
                elif factor != 1:
                    grad = grad * factor
                same = grad.dtype == x.dtype
                pulled.append(grad if same else framework.cast(grad, framework.dtype(x)))
            return pulled[::-1]

        return framework.custom(lambda _: [loss], pull, inputs, False)[0]

    def _guard(self, leaves: list[Any], start: int) -> None:
        """Make it an error to differentiate the leaves from `start` on, which would give zeros."""
        framework = self.framework
        if not framework or not framework.recording():
            return
        chosen = [
            i
            for i in range(start, len(leaves))
            if backends.framework_of(leaves[i]) is framework
            and dtypes.is_inexact(backends.of(leaves[i]).dtype(leaves[i]))
        ]
        if not chosen:
            return
        inputs = [x for flat in self.flats for x in floats(flat, framework).variables]
        inputs = [x for x in inputs if framework.tracked(x) is not False]
        if inputs:
            values = [leaves[i] for i in chosen]
            guarded = framework.custom(lambda _: values, self._refuse_output, inputs, False)
            framework.evaluate(guarded)
            for i, x in zip(chosen, guarded, strict=True):
                leaves[i] = x

    def _refuse_native(self) -> NoReturn:
        raise UsageError(
            f"native autodiff cannot see through {self.layers.where}. Give it a loss=, and use "
            "px.value_and_grad."
        )

    def _refuse_output(self, _: list[Array]) -> NoReturn:
        if not self.outer.tape:
            self._refuse_native()
        self.layers.refuse(
            "only the value of its loss= has a gradient, because each backward pass starts as soon "
            "as its microbatch is through. Move into loss= what is computed from the output or the "
            "aux, or detach them."
        )
