"""`plan`: where to cut the layers, and how many microbatches to use.

Each layer's cost is found by running it on a few rows. Dynamic programming over all runs of layers
then gives the best cut.
"""

import collections
import dataclasses
import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pxmap import backends, tree
from pxmap.backends import dtypes
from pxmap.backends.stages import Usage
from pxmap.backends.types import Shape
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.direct import MeshFinder
from pxmap.mesh.mesh import Mesh
from pxmap.pipeline.blocks import Deal, Piece, as_layers, why_not
from pxmap.pipeline.cuts import Table, best_cut, maxima, sums
from pxmap.pipeline.layers import Layers
from pxmap.pipeline.mailbox import Home, find_home
from pxmap.pipeline.measuring import BlockMeter, measured
from pxmap.train.functional import Apply, modules_of
from pxmap.transforms import trials
from pxmap.transforms.base import Function
from pxmap.transforms.marks import Mark
from pxmap.transforms.pmap import row_bounds
from pxmap.transforms.randomness import Streams
from pxmap.tree import Tree

_PER_STAGE = 4  # microbatches for each stage, which keeps the idle share below a fifth


# Costs are taken to be linear in the rows. One row is a special case: more reshapes are views.
_FEW, _MORE = 2, 4


class Cost(NamedTuple):
    """Bytes, and the floating-point operations of a forward and a backward pass."""

    parameters: int
    gradients: int
    optimizer: int
    activations: int
    temporary: int
    flops: int

    @property
    def memory(self) -> int:
        return sum(self[:5])


@dataclasses.dataclass(frozen=True, repr=False)
class Partition:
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
    layers: Function | Sequence[Any],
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
) -> Partition:
    """The `split` with the quickest slowest stage, among all that fit, and its `microbatches`.

    It runs one layer at a time on a few rows, in this process alone, and starts no ranks.

    Args:
        layers: a list, as for `pipeline`. Or a loss or an `apply`, which is called as
            `f(params, batch)`. Its blocks are then the layers, and no weight is read.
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

    The estimate is for placed parameters and `donate=True`. It leaves out what `shard` and
    `tensor_parallel` save, and the allocator's overhead. If nothing fits, the error says by how
    much.
    """
    flat = FlatTree.of(params)
    found, module = (
        _blocks(flat, loss) if callable(layers) else (Layers("plan", layers, loss), None)
    )
    mesh = MeshFinder("plan", (axis,), mesh).find(scope.current())
    stages, axes = found.count_stages(mesh, axis), dict(mesh.axes) if mesh else {}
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
    x, target, rows = found.unpair(batch)
    if any(flat.layouts) and not module:
        _refuse("params are split over ranks already. Plan first, or use px.gather.")
    home = find_home([flat, x, target])
    if not home.backend.has_autodiff:
        _refuse("it estimates training, so it needs torch or MLX arrays")
    if mesh and data_axis in axes:
        rows = int(np.diff(row_bounds(rows, mesh.shape[data_axis], axes[data_axis].shares)).max())

    if module:
        estimates: Estimates = BlockEstimates(layers, *module, flat, batch, home, optimizer_slots)
    else:
        estimates = Estimates(found, flat.replace(flat.arrays), batch, home, optimizer_slots)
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


def _blocks(params: FlatTree, loss: Function | None) -> tuple[Layers, Any]:
    """The blocks of the module whose weights these are, and its `apply` with its pieces."""
    if loss is not None:
        _refuse("loss= is for a list of layers. A function computes its own loss.")
    deals = {x: Deal("plan", x.weights, 1, None, False) for _, x in modules_of(params)}
    for apply, deal in deals.items():
        if deal.pieces:
            return as_layers("plan", deal.pieces), (apply, deal.pieces)
    _refuse(why_not(list(deals.values())))


def _for_each(option: str, value: Any, stages: int) -> tuple[float, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,) * stages
    if len(values) != stages or not all(
        isinstance(x, numbers.Real) and float(x) > 0 for x in values
    ):
        _refuse(f"{option} must be a number above 0, or a list of {stages}, not {value!r}")
    return values


@dataclasses.dataclass
class _Search:
    tables: "Tables"
    in_flight: list[int]
    limits: tuple[float, ...]
    speeds: tuple[float, ...]

    def _excess(self, stage: int) -> Table:
        return self.tables.memory(self.in_flight[stage]) - self.limits[stage]

    def _times(self, stage: int) -> Table:
        return np.where(self._excess(stage) > 0, np.inf, self.tables.flops / self.speeds[stage])

    def fastest(self) -> list[range] | None:
        slowest, _ = best_cut(len(self.limits), self._times, np.maximum)
        if slowest == math.inf:
            return None

        def squares(stage: int) -> Table:
            times = self._times(stage)
            return np.where(times > slowest, np.inf, times**2 * self.speeds[stage])

        # Many cuts share one slowest stage. Of those, this is the most even.
        return best_cut(len(self.limits), squares, np.add)[1]

    def describe(self, runs: list[range], microbatches: int) -> Partition:
        costs = tuple(map(self.tables.cost, runs, self.in_flight))
        split, layers = tuple(map(len, runs)), tuple(self.tables.layers)
        return Partition(split, microbatches, layers, costs, self.limits, self.speeds)

    def explain_shortfall(self, microbatches: int) -> NoReturn:
        excess, runs = best_cut(
            len(self.limits), lambda s: np.maximum(self._excess(s), 0), np.maximum
        )
        closest = self.describe(runs, microbatches)
        over = np.subtract([cost.memory for cost in closest.stages], self.limits)
        _refuse(
            f"no split fits. The closest is {_size(excess)} short on stage {over.argmax()} "
            f"({math.ceil(excess):,} bytes). Use more stages, shorter rows, or checkpointing "
            f"inside the layers.\n{closest}"
        )


class Estimates:
    def __init__(
        self, layers: Layers, params: FlatTree, batch: Tree, home: Home, slots: float
    ) -> None:
        self.layers, self.home, self.slots = layers, home, slots
        self.framework = home.backend
        self.costs, self.params = self.framework.stages, params
        # As on a placeholder row, no BatchNorm statistic moves. The generators are put back too.
        with scope.entered(scope.Scope(rows=0)), Streams("plan"):
            self.few, self.more = (np.array(self._measure(batch, rows)) for rows in (_FEW, _MORE))
        self._count_weights()

    def _sample(self, batch: Tree, rows: int) -> Tree:
        def sample(x: Any) -> Any:
            if backends.framework_of(x) and x.shape:
                values = self.framework.host(x[:rows])
                return self.framework.from_host(
                    values[np.arange(rows) % len(values)], self.home.device
                )
            return x[np.arange(rows) % len(x)] if backends.is_array(x) and x.shape else x

        return tree.map(sample, batch)

    def _measure(self, batch: Tree, rows: int) -> Any:
        """For each layer: its usage, and the bytes of its input."""
        batch, self.selections = self._sample(batch, rows), self.layers.select(self.params.treedef)
        x, target = batch if self.layers.loss else (batch, None)
        found = []
        for n in range(len(self.layers)):
            given = FlatTree.of(x).signature.nbytes
            try:
                usage, x = self._run(n, x, target)
            except Exception as error:
                error.add_note(f"This was in {self.layers.name(n)}, run by px.plan on {rows} rows.")
                raise
            found.append([*usage, given])
        return found

    def _run(self, n: int, x: Tree, target: Tree) -> tuple[Usage, Tree]:
        def layer(params: Tree, x: Tree) -> Tree:
            y = self.layers.functions[n](params, x)
            if self.layers.loss and n == len(self.layers) - 1:
                y = tree.leaves(self.layers.loss(y, target))[0]
            return y.value if isinstance(y, Mark) else y

        return measured(self.home, layer, self.selections[n].of(self.params.leaves), x)

    def _weights(self) -> Iterator[tuple[list[int], Shape, np.dtype, bool]]:
        """For each weight: the layers that use it, its shape, its dtype, and if it is trained."""
        users = collections.defaultdict(list)
        for n, selection in enumerate(self.selections):
            for i in dict.fromkeys(selection.positions):
                users[i].append(n)
        for i, spec in zip(self.params.signature.arrays, self.params.signature.specs, strict=True):
            yield users[i], spec.shape, spec.dtype, dtypes.is_inexact(spec.dtype)

    def _count_weights(self) -> None:
        """A tied weight counts for its first layer, and for any other stage that borrows it."""
        self.weights = np.zeros((len(self.layers), 3))
        #: For a layer and the one before it with the same weight: its bytes and its gradient's.
        self.tied: dict[tuple[int, int], np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
        for users, shape, dtype, trained in self._weights():
            nbytes = math.prod(shape) * dtype.itemsize
            gradient = trained * math.prod(shape) * dtypes.wide(dtype).itemsize
            for n in users[:1]:
                self.weights[n] += nbytes, gradient, trained * self.slots * nbytes
            for pair in itertools.pairwise(users):
                self.tied[pair] += nbytes, gradient

    def for_rows(self, rows: int) -> "Tables":
        slope = np.maximum(self.more - self.few, 0) / (_MORE - _FEW)
        return Tables(self, np.maximum(self.more + slope * (rows - _MORE), 0))


class BlockEstimates(Estimates):
    """The layers are a module's blocks, each with what runs between it and the next."""

    def __init__(self, fn: Any, apply: Apply, pieces: list[Piece], *rest: Any) -> None:
        self.fn, self.apply, self.pieces = fn, apply, pieces
        super().__init__(as_layers("plan", pieces), *rest)

    def _measure(self, batch: Tree, rows: int) -> Any:
        self.meter = BlockMeter(self.apply, self.pieces, self.home)
        with trials.trial(None, hooks=(self.meter,)), trials.unwatched():
            self.fn(self.params.rebuild(self.params.arrays), self._sample(batch, rows))
        return self.meter.figures

    def _weights(self) -> Iterator[tuple[list[int], Shape, np.dtype, bool]]:
        meter = self.meter
        for name, users in meter.users.items():
            yield users, self.apply.weights.shapes[name], meter.dtypes[name], meter.is_trained(name)


class Tables:
    """The costs of every run of layers, for microbatches of one size."""

    def __init__(self, estimates: Estimates, usage: np.ndarray) -> None:
        self.layers = [
            Cost(*map(round, row)) for row in np.hstack([estimates.weights, usage[:, :3]])
        ]
        parameters, gradients, optimizer, held, _, self.flops = map(
            sums, zip(*self.layers, strict=True)
        )
        updated = estimates.costs.UPDATE_COPIES * (parameters + optimizer)
        for (before, layer), (weight, gradient) in estimates.tied.items():
            parameters[before + 1 : layer + 1, layer + 1 :] += weight
            gradients[before + 1 : layer + 1, layer + 1 :] += gradient
        self.weights: Sequence[Table] = parameters, gradients, optimizer
        self.resident = parameters + gradients + optimizer
        self.held = held + np.append(usage[:, 3].round(), 0)[:, None]  # with the run's input
        self.backward = maxima([cost.temporary for cost in self.layers])
        self.backward += estimates.costs.GRADIENT_COPIES * gradients
        # Clipping makes a second gradient. By then the activations are gone.
        self.update = updated + gradients

    def memory(self, in_flight: int) -> Table:
        return self.resident + np.maximum(in_flight * self.held + self.backward, self.update)

    def cost(self, run: range, in_flight: int) -> Cost:
        at = run.start, run.stop
        held = in_flight * self.held[at]
        temporary = max(self.backward[at], self.update[at] - held)
        return Cost(*map(int, (*(x[at] for x in self.weights), held, temporary, self.flops[at])))
