"""What each layer costs, found by running it on a few rows, and what a run of layers costs."""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, costs, dtypes
from pxmap.collectives.flat_tree import FlatTree
from pxmap.mesh import scope
from pxmap.pipeline import balance
from pxmap.pipeline.balance import Table
from pxmap.pipeline.layers import Layers
from pxmap.pipeline.operands import floats
from pxmap.pipeline.packing import Home
from pxmap.transforms.marks import Mark
from pxmap.transforms.randomness import Streams
from pxmap.tree import Tree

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


class Estimates:
    def __init__(
        self, layers: Layers, params: FlatTree, batch: Tree, home: Home, slots: float
    ) -> None:
        self.layers, self.home, self.slots = layers, home, slots
        self.framework: Any = home.backend
        self.costs, self.params = self.framework.costs, params
        self.selections = layers.select(params.treedef)
        # As on a placeholder row, no BatchNorm statistic moves. The generators are put back too.
        with scope.entered(scope.Scope(rows=0)), Streams("plan"):
            self.few, self.more = (np.array(self._measure(batch, rows)) for rows in (_FEW, _MORE))
        self._count_weights()

    def _measure(self, batch: Tree, rows: int) -> list[list[float]]:
        """For each layer: its usage, and the bytes of its input."""

        def sample(x: Any) -> Any:
            if backends.framework_of(x) and x.shape:
                values = self.framework.host(x[:rows])
                return self.framework.from_host(
                    values[np.arange(rows) % len(values)], self.home.device
                )
            return x[np.arange(rows) % len(x)] if backends.is_array(x) and x.shape else x

        batch = tree.map(sample, batch)
        x, target = batch if self.layers.loss else (batch, None)
        found = []
        for n in range(len(self.layers)):
            given = sum(spec.nbytes for spec in FlatTree.of(x).signature.specs)
            try:
                usage, x = self._run(n, x, target)
            except Exception as error:
                error.add_note(f"This was in {self.layers.name(n)}, run by px.plan on {rows} rows.")
                raise
            found.append([*usage, given])
        return found

    def _run(self, n: int, x: Tree, target: Tree) -> tuple[costs.Usage, Tree]:
        params = floats(FlatTree.of(self.selections[n].of(self.params.leaves)), self.framework)
        given, outputs = floats(FlatTree.of(x), self.framework), []

        def layer(weights: list[Array], xs: list[Array]) -> list[Array]:
            y = self.layers.functions[n](params.rebuild(weights), given.rebuild(xs))
            if self.layers.loss and n == len(self.layers) - 1:
                y = tree.leaves(self.layers.loss(y, target))[0]
                y = y.value if isinstance(y, Mark) else y
            outputs.append(FlatTree.of(y))
            return floats(outputs[-1], self.framework).variables

        usage = self.costs.measure(layer, params.variables, given.variables)
        return usage, outputs[0].rebuild(list(map(backends.detach, outputs[0].arrays)))

    def _count_weights(self) -> None:
        """A tied weight counts for its first layer, and for any other stage that borrows it."""
        users = collections.defaultdict(list)
        for n, selection in enumerate(self.selections):
            for i in dict.fromkeys(selection.positions):
                users[i].append(n)
        self.weights = np.zeros((len(self.layers), 3))
        #: For a layer and the one before it with the same weight: its bytes and its gradient's.
        self.tied: dict[tuple[int, int], np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
        for i, spec in zip(self.params.signature.arrays, self.params.signature.specs, strict=True):
            trained = dtypes.is_inexact(spec.dtype)
            gradient = trained * math.prod(spec.shape) * dtypes.wide(spec.dtype).itemsize
            for n in users[i][:1]:
                self.weights[n] += spec.nbytes, gradient, trained * self.slots * spec.nbytes
            for pair in itertools.pairwise(users[i]):
                self.tied[pair] += spec.nbytes, gradient

    def for_rows(self, rows: int) -> "Tables":
        slope = np.maximum(self.more - self.few, 0) / (_MORE - _FEW)
        return Tables(self, np.maximum(self.more + slope * (rows - _MORE), 0))


class Tables:
    """The costs of every run of layers, for microbatches of one size."""

    def __init__(self, estimates: Estimates, usage: np.ndarray) -> None:
        self.layers = [
            Cost(*map(round, row)) for row in np.hstack([estimates.weights, usage[:, :3]])
        ]
        parameters, gradients, optimizer, held, _, self.flops = map(
            balance.sums, zip(*self.layers, strict=True)
        )
        updated = estimates.costs.UPDATE_COPIES * (parameters + optimizer)
        for (before, layer), (weight, gradient) in estimates.tied.items():
            parameters[before + 1 : layer + 1, layer + 1 :] += weight
            gradients[before + 1 : layer + 1, layer + 1 :] += gradient
        self.weights: Sequence[Table] = parameters, gradients, optimizer
        self.resident = parameters + gradients + optimizer
        self.held = held + np.append(usage[:, 3].round(), 0)[:, None]  # with the run's input
        self.backward = balance.maxima([cost.temporary for cost in self.layers])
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
