"""The trial runs that show how to weigh a pipeline's loss: the swap check, and counting items."""

from collections.abc import Sequence
from typing import Any, NoReturn

from pxmap.backends import Array
from pxmap.mesh import scope
from pxmap.mesh.group import group_of
from pxmap.pipeline.execution import execute
from pxmap.pipeline.interpreter import Task
from pxmap.pipeline.operands import Operand
from pxmap.transforms import swap_check
from pxmap.transforms.microbatches import Leave
from pxmap.transforms.observation import Observation
from pxmap.transforms.samples import Column
from pxmap.transforms.swap_check import Cut, Refusal


def check(task: Task, pipeline: Any) -> None:
    """The swap check of the microbatches. An enclosing transform checks its own cut."""
    outer, batch = scope.current(), (task.x, task.target)
    if not pipeline.layers.loss or len(task.microbatches) < 2 or task.home.backend.name == "numpy":
        return
    if outer.trial and not outer.trial.observation:
        return

    def columns() -> list[Column]:
        return [Column(x, 0) for operand in batch for x in operand.flat.arrays if x.shape]

    def rehearse(arrays: Sequence[Array]) -> NoReturn:
        rows, given = scope.current().rows, iter(arrays)
        x, target = (
            Operand(flat.replace([next(given) if y.shape and rows else y for y in flat.arrays]), ks)
            for flat, ks in batch
        )
        _observe(task._replace(x=x, target=target, microbatches=[range(rows or task.rows)]))

    sizes = [0 if outer.placeholder else len(run) for run in task.microbatches]
    shape = outer.counts or task.rows, len(sizes)
    cut = Cut(pipeline, columns, [sizes], 0, False, rehearse, outer, 0, shape, guards_masks=False)
    try:
        swap_check.check_cuts(task.weighing, [cut])
    except Refusal as refusal:
        if not outer.tape:
            refusal.add_note("With no gradient, microbatches=1 shows the loss all of the rows.")
        raise


def count(task: Task) -> tuple[list[float], int]:
    """The totals of the loss's terms, and the rows, over all microbatches and data ranks."""
    outer, observation = scope.current(), Observation(seed=None)
    if outer.microbatch and outer.microbatch.partial:
        task.placement.layers.refuse(
            "its loss adds up terms of different weights, so it must see all of the batch, but "
            "it is inside accumulate. Give the pipeline more microbatches instead."
        )
    if outer.trial and outer.trial.observation:  # the loss is the whole batch's in any case
        outer.trial.observation.facts.add("collective")
    swap_check.observe(outer, lambda: _observe(task), observation, None)
    for group in task.placement.group, group_of(outer.mesh, outer.roles.data):
        observation = Observation.total(
            group.handshake("pipeline", None, dict, observation.figures())
        )
    return observation.counts, round(observation.values["rows"])


def _observe(task: Task) -> NoReturn:
    observation = scope.current().trial.observation
    observation.lean(task.params.flat.signature)
    execute(task._replace(observation=observation))
    raise Leave
