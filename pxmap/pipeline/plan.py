"""`plan`: where to cut the layers, and how many microbatches to use."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.finder import MeshFinder
from pxmap.mesh.mesh import Mesh
from pxmap.pipeline import balance, batches
from pxmap.pipeline.balance import Table
from pxmap.pipeline.estimates import Cost, Estimates, Tables
from pxmap.pipeline.function import stages_of
from pxmap.pipeline.layers import Layers
from pxmap.pipeline.packing import find_home
from pxmap.transforms.base import Function
from pxmap.transforms.pmap import row_bounds
from pxmap.tree import Tree

_PER_STAGE = 4  # microbatches for each stage, which keeps the idle share below a fifth


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """`split` and `microbatches` are for `px.pipeline`. Printing it gives a table."""

    split: tuple[int, ...]
    microbatches: int
    #: Each layer's cost for one microbatch, and each stage's at its peak.
    layers: tuple[Cost, ...]
    stages: tuple[Cost, ...]
    limits: tuple[float, ...]
    speeds: tuple[float, ...]

    def __repr__(self) -> str:
        rows = [["stage", "layers", *Cost._fields[:5], "peak", "limit", "MFLOP", "load"]]
        times = [cost.flops / speed for cost, speed in zip(self.stages, self.speeds, strict=True)]
        for stage, cost in enumerate(self.stages):
            first, count = sum(self.split[:stage]), self.split[stage]
            layers = f"{first}-{first + count - 1}" if count > 1 else str(first)
            sizes = map(_size, (*cost[:5], cost.memory, self.limits[stage]))
            load = f"{times[stage] / (max(times) or 1):.0%}"
            rows.append([str(stage), layers, *sizes, f"{cost.flops / 1e6:,.1f}", load])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        return "\n".join([f"split={list(self.split)}, microbatches={self.microbatches}", *lines])


def _size(nbytes: float) -> str:
    if nbytes == math.inf:
        return "none"
    power = min(4, (int(max(nbytes, 1)).bit_length() - 1) // 10)
    return f"{nbytes / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{nbytes:.0f} B"


def _refuse(problem: str) -> NoReturn:
    raise UsageError(f"plan: {problem}")


def plan(
    layers: Sequence[Any],
    params: Tree,
    batch: Tree,
    *,
    mesh: Mesh | None = None,
    memory: float | Sequence[float] | None = None,
    speed: Sequence[float] | None = None,
    loss: Function | None = None,
    microbatches: int | None = None,
    schedule: str = "1f1b",
    optimizer_slots: float = 2,
    axis: str = "pp",
    data_axis: str = "dp",
) -> Plan:
    """The `split` with the quickest slowest stage, among all that fit, and its `microbatches`.

    It runs one layer at a time on a few rows, in this process alone, and starts no ranks.

    Args:
        layers: as for `pipeline`.
        params: whole, before `place`. On torch they may be on the meta device.
        batch: a whole batch: `x`, or with `loss`, `(x, target)`.
        mesh: found as for `pmap`.
        memory: the bytes that each stage may use: one number, or one for each stage.
        speed: the stages' relative speeds. By default, the axis's shares.
        loss: as for `pipeline`. It counts as part of the last layer.
        microbatches: by default four for each stage, doubled until the layers fit.
        schedule: "1f1b" or "gpipe".
        optimizer_slots: the arrays of state that the optimizer keeps for each parameter.
        axis: the mesh axis of the stages.
        data_axis: the axis along which the rows are split, if the mesh has it.
    """
    found = Layers("plan", layers, loss)
    mesh = MeshFinder("plan", (axis,), mesh).find(scope.current())
    stages, axes = stages_of("plan", mesh, axis), dict(mesh.axes) if mesh else {}
    found.runs(stages, None, False)  # raises if there are too few layers
    limits = _for_each("memory", math.inf if memory is None else memory, stages)
    shares = axes[axis].shares if axes else None
    speeds = _for_each("speed", (shares or 1) if speed is None else speed, stages)
    if math.inf in speeds:
        _refuse(f"speed must be finite, not {speed!r}")
    if schedule not in ("1f1b", "gpipe"):
        _refuse(f'schedule must be "1f1b" or "gpipe", not {schedule!r}')
    if microbatches is not None:
        found.check_count("microbatches", microbatches)
    if not isinstance(optimizer_slots, int | float) or not 0 <= optimizer_slots < math.inf:
        _refuse(f"optimizer_slots must be a number from 0 up, not {optimizer_slots!r}")
    parts, (x, target, rows) = FlatTree.of(params), batches.unpair(found, batch)
    if any(parts.layouts):
        _refuse("params are split over ranks already. Plan first, or use px.gather.")
    home = find_home([parts, x, target])
    if home.backend.name == "numpy":
        _refuse("it estimates training, so it needs torch or MLX arrays")
    if mesh and data_axis in axes:
        rows = int(np.diff(row_bounds(rows, mesh.shape[data_axis], axes[data_axis].shares)).max())

    estimates = Estimates(found, parts.replace(parts.arrays), batch, home, optimizer_slots)
    count = min(rows, microbatches or _PER_STAGE * stages)
    while True:
        in_flight = [
            count if schedule == "gpipe" else min(count, stages - s) for s in range(stages)
        ]
        search = _Search(estimates.for_rows(-(-rows // count)), in_flight, limits, speeds)
        if runs := search.fastest():
            return search.describe(runs, count)
        if microbatches or count == rows:
            search.explain_shortfall(count)
        count = min(rows, 2 * count)


def _for_each(option: str, value: Any, stages: int) -> tuple[float, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,) * stages
    if len(values) != stages or not all(
        isinstance(x, numbers.Real) and float(x) > 0 for x in values
    ):
        _refuse(f"{option} must be a number above 0, or a list of {stages}, not {value!r}")
    return values


@dataclasses.dataclass
class _Search:
    tables: Tables
    in_flight: list[int]
    limits: tuple[float, ...]
    speeds: tuple[float, ...]

    def _excess(self, stage: int) -> Table:
        return self.tables.memory(self.in_flight[stage]) - self.limits[stage]

    def _times(self, stage: int) -> Table:
        return np.where(self._excess(stage) > 0, np.inf, self.tables.flops / self.speeds[stage])

    def fastest(self) -> list[range] | None:
        slowest, _ = balance.best_cut(len(self.limits), self._times, np.maximum)
        if slowest == math.inf:
            return None

        def squares(stage: int) -> Table:
            times = self._times(stage)
            return np.where(times > slowest, np.inf, times**2 * self.speeds[stage])

        # Many cuts share one slowest stage. Of those, this is the most even.
        return balance.best_cut(len(self.limits), squares, np.add)[1]

    def describe(self, runs: list[range], microbatches: int) -> Plan:
        costs = tuple(map(self.tables.cost, runs, self.in_flight))
        split, layers = tuple(map(len, runs)), tuple(self.tables.layers)
        return Plan(split, microbatches, layers, costs, self.limits, self.speeds)

    def explain_shortfall(self, microbatches: int) -> NoReturn:
        excess, runs = balance.best_cut(
            len(self.limits), lambda s: np.maximum(self._excess(s), 0), np.maximum
        )
        closest = self.describe(runs, microbatches)
        over = np.subtract([cost.memory for cost in closest.stages], self.limits)
        _refuse(
            f"no split fits. The closest is {_size(excess)} short on stage {over.argmax()} "
            f"({math.ceil(excess):,} bytes). Use more stages, shorter rows, or checkpointing "
            f"inside the layers.\n{closest}"
        )
