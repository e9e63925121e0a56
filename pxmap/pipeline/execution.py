"""Running a task on all stages together, and sharing what each ends with."""

import contextlib
from typing import Any, NamedTuple

from pxmap.backends import Array
from pxmap.mesh import scope
from pxmap.pipeline import batches, schedules
from pxmap.pipeline.interpreter import Stage, Task
from pxmap.pipeline.mailbox import Mailbox
from pxmap.transforms.marks import Mark
from pxmap.transforms.randomness import Streams
from pxmap.transforms.weighing import Note
from pxmap.tree import Tree


class Outcome(NamedTuple):
    """What a stage tells the others when it has finished. All but `drawn` are the last one's."""

    drawn: list[str]
    forms: list[Mark | None]
    marked: list[bool]
    notes: list[Note]
    assumed: float | None
    needs_totals: bool


class Gradients(NamedTuple):
    #: Of the parameters that this stage computes with or has lent, by their numbers.
    params: dict[int, Array]
    #: Of the input, and then of the target.
    batch: list[Array]


def execute(task: Task) -> tuple[Tree, Gradients, Outcome]:
    """The result, this stage's gradients, and the last stage's outcome."""
    placement, training = task.placement, task.training
    group, runs, count = placement.group, len(placement.runs), len(task.microbatches)
    schedule = schedules.build(task.schedule, group.size, runs, count, training)
    shares_buffers = group.size > 1 and not scope.current().trial
    changed_buffers = placement.buffers.watch(task.full_check) if shares_buffers else dict
    with Mailbox(group, task.home) as mail:
        with _streams(task) as streams, _mode(task):
            stage = Stage(task, mail)
            stage.run(schedule[group.index])
        grads = stage.gradients() if training else {}
        if task.observation and grads and task.observation.seed is not None:
            specs = [task.params.flat.signature.specs[k] for k in grads]
            like = [stage.arrays[k] for k in grads]
            task.observation.add_gradient("params", specs, like, list(grads.values()))
        if training:
            placement.repay(mail, grads)
        result, forms = None, list[Mark | None]()
        if stage.results:
            result, forms = batches.join(placement.layers, stage.results)
        own = Outcome(
            streams.drawn, forms, stage.marked, stage.notes, stage.assumed, stage.needs_totals
        )
        trees, outcomes = mail.finish((result, stage.batch_gradients(), changed_buffers()), own)
    results, batch_grads, buffers = zip(*trees, strict=True)
    streams.advance({name for each in outcomes for name in each.drawn})
    if any(buffers):
        placement.buffers.update(buffers, group.index)
    return results[-1], Gradients(grads, [x for each in batch_grads for x in each]), outcomes[-1]


def _streams(task: Task) -> Streams:
    group = task.placement.group
    if group.size == 1:
        return Streams()
    flats = task.params.flat, task.x.flat, task.target.flat
    objects = [flat.leaves[i] for flat in flats for i in flat.signature.others]
    return Streams(f"{group.name} {group.index}", objects)


def _mode(task: Task) -> contextlib.AbstractContextManager[Any]:
    if task.training or task.home.backend.name == "numpy":
        return contextlib.nullcontext()
    return task.home.backend.stages.unrecorded()
