"""One call of a pipeline: the stages agree, check what is new, run, and share the result."""

import contextlib
from typing import TYPE_CHECKING, Any

from pxmap import tree
from pxmap.backends import generators
from pxmap.collectives.consistency import Replicated, check_replicated
from pxmap.collectives.flat_tree import FlatTree
from pxmap.mesh import scope
from pxmap.mesh.group import group_of
from pxmap.pipeline import autodiff, batches, effects, rehearsals
from pxmap.pipeline.execution import Outcome, execute
from pxmap.pipeline.interpreter import Task
from pxmap.pipeline.operands import Operand, differentiated
from pxmap.pipeline.packing import find_home
from pxmap.pipeline.placement import Placement
from pxmap.transforms.records import Record
from pxmap.transforms.weighing import Restart, Weighing
from pxmap.tree import Tree

if TYPE_CHECKING:
    from pxmap.pipeline.function import Pipeline

SAME_PARAMS = (
    "Every stage must start from the same parameters: build them from one seed, or copy rank 0's "
    "with px.broadcast."
)
_SAME_BATCH = (
    "Every stage must pass the same batch, or copy the first's with px.broadcast. With px.local, "
    "choose the rows by the position along the data axis, not by the rank."
)
#: Among a record's flags: a gradient has turned the swap check off, which holds for evaluation too.
_UNCHECKED = "check=False"


class Call:
    def __init__(
        self, options: "Pipeline", placement: Placement, parts: FlatTree, batch: Tree
    ) -> None:
        self.options, self.placement, self.parts = options, placement, parts
        self.layers, self.group, self.outer = placement.layers, placement.group, scope.current()
        x, target, self.rows = batches.unpair(self.layers, batch)
        x.evaluate()  # raises under mx.compile, as it would with more stages
        self.flats = [parts, x, target]
        self.home = find_home(self.flats)
        self.framework: Any = self.home.backend if self.home.backend.name != "numpy" else None
        self.data_group = group_of(self.outer.mesh, self.outer.roles.data)

    def run(self, first: bool, full_check: bool) -> Tree:
        wanted, record = self._agree(self._record(first), full_check)
        task, tape = self._task(wanted, record, full_check), self.outer.tape
        if tape and not tape.check:
            record.flags.add(_UNCHECKED)
        checked = tape.check if tape else _UNCHECKED not in record.flags
        effects.check(task, record.flags, checked)
        while True:
            if checked:
                rehearsals.check(task, self.options)
            # A resumed run must draw what the unbroken one did, whichever of them restarts.
            draws = generators.Snapshot()
            with contextlib.suppress(Restart):
                return self._attempt(task)
            draws.restore()

    def _attempt(self, task: Task) -> Tree:
        if task.training and task.weighing.counts_first:
            task = task._replace(totals=rehearsals.count(task))
        result, gradients, outcome = execute(task)
        leaves, treedef = tree.flatten(result)
        if self.layers.loss:
            self._review(task, outcome)
        if task.training:
            leaves[0] = autodiff.with_gradient(task, self.flats, leaves[0], outcome, gradients)
        if self.framework:
            autodiff.forbid_gradients(task, self.flats, leaves)
        outer = self.outer
        if outer.roles.data or outer.tape or (outer.microbatch and outer.microbatch.open):
            for i, (form, marked) in enumerate(zip(outcome.forms, outcome.marked, strict=True)):
                if form and marked and not (i == 0 and task.totals):  # what encloses it needs them
                    leaves[i] = batches.marked(leaves[i], form)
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

    def _record(self, first: bool) -> Record:
        """What has been checked. Ranks that have found different records start again together."""
        records, mesh = self.options.records, self.group.mesh
        for group in [self.data_group, group_of(mesh, self.outer.roles.tensor)] if first else ():
            own = _progress(records.of(self.options, mesh))
            if len(set(group.handshake(self.layers.where, None, dict, own))) > 1:
                records.forget(mesh)
        return records.of(self.options, mesh)

    def _agree(self, record: Record, full_check: bool) -> tuple[list[list[int]], Record]:
        """Check that the stages make one call. Returns the arrays that any differentiates."""
        tape, loss = self.outer.tape, self.layers.loss
        wanted = [list[int]() for _ in self.flats]
        if loss and tape and tape.framework is self.framework and self.framework.recording():
            wanted = [differentiated(tape, flat) for flat in self.flats]
            wanted[0] = [k for k in wanted[0] if k in self.placement.users]
        if self.group.size == 1:
            return wanted, record
        claims = [
            Replicated("params", self.parts, SAME_PARAMS),
            Replicated("x", self.flats[1], _SAME_BATCH, always=True),
            Replicated("target", self.flats[2], _SAME_BATCH, always=True),
        ]
        options = {
            "schedule": self.options.schedule,
            "microbatches": str(self.options.microbatches),
            "split": str([len(run) for run in self.placement.runs]),
            "group_size": str(self.options.group_size or 1),
            "loss": "given" if loss else "None",
        }
        own = wanted, _progress(record)
        shared = check_replicated(
            self.group, self.layers.where, claims, full_check, own, options, lambda: options
        )
        all_wanted, progress = zip(*shared, strict=True)
        if len(set(progress)) > 1:
            record = self.options.records.forget(self.group.mesh)
        return [sorted(set().union(*each)) for each in zip(*all_wanted, strict=True)], record

    def _task(self, wanted: list[list[int]], record: Record, full_check: bool) -> Task:
        options, training = self.options, any(wanted)
        params, x, target = map(self._isolated if training else Operand, self.flats, wanted)
        # Ranks along a data axis run equally many, in case a layer gathers a sharded array.
        most, least = max(self.rows, *self.outer.counts, 1), options.group_size or 1
        microbatches = batches.microbatches(self.rows, most, options.microbatches, least)
        if len(microbatches) > 1 and self.rows > 1:
            batches.check_cuttable(self.layers, "x", x.flat, self.rows)
            batches.check_cuttable(self.layers, "target", target.flat, self.rows)
        # A check in evaluation sees no gradient, so it does not do for training.
        weighing = record.weighings.get(training) or Weighing(self.layers.where)
        record.weighings[training] = weighing
        return Task(
            *(self.placement, options.schedule, self.home, params, x, target, microbatches),
            *(training, weighing, least, full_check),
        )

    def _isolated(self, flat: FlatTree, wanted: list[int]) -> Operand:
        arrays = self.framework.stages.isolated(flat.arrays, self.outer.tape.constants)
        return Operand(flat if arrays is flat.arrays else flat.replace(arrays), wanted)


def _progress(record: Record) -> tuple[int, int]:
    return len(record.flags), len(record.weighings)
