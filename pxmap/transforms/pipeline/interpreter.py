"""Running one stage's row of a schedule."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from pxmap import backends, tree
from pxmap.backends import Array, Framework, dtypes, stages
from pxmap.backends.stages import Backward, Gradients, Trace
from pxmap.collectives.autodiff import Tape
from pxmap.collectives.plan import Flat, Plan
from pxmap.mesh import scope, watching
from pxmap.mesh.scope import Scope
from pxmap.sharded.array import Sharded
from pxmap.transforms.base import Function
from pxmap.transforms.marks import Mark, Mean, Sum
from pxmap.transforms.pipeline import batches
from pxmap.transforms.pipeline.layers import Layers
from pxmap.transforms.pipeline.mailbox import Mailbox
from pxmap.transforms.pipeline.placement import Placement
from pxmap.transforms.pipeline.schedules import Action
from pxmap.tree import Tree


class Operand(NamedTuple):
    """A tree, and the numbers of those of its arrays that are differentiated."""

    flat: Flat
    wanted: list[int]

    def rebuild(self, differentiated: Sequence[Array]) -> Tree:
        return self.flat.rebuild(self._arrays(differentiated))

    def copy(self, differentiated: Sequence[Array] = ()) -> Tree:
        """`rebuild`, with arrays that a layer may change in place."""
        arrays = self._arrays(differentiated)
        return self.flat.rebuild([backends.of(x).copy(x) for x in arrays])

    def _arrays(self, differentiated: Sequence[Array]) -> list[Array]:
        arrays = list(self.flat.arrays)
        for k, x in zip(self.wanted, differentiated, strict=True):
            arrays[k] = x
        return arrays

    def rows(self, rows: range) -> "Operand":
        return Operand(self.flat.replace(batches.take(self.flat.arrays, rows)), self.wanted)


class Task(NamedTuple):
    """One call of a pipeline, as every stage sees it."""

    layers: Layers
    loss: Function | None
    placement: Placement
    params: Operand
    x: Operand
    target: Operand
    microbatches: list[range]
    #: What the layers run in.
    scope: Scope
    training: bool


class Stage:
    """One stage's state during a call."""

    def __init__(self, task: Task, mail: Mailbox) -> None:
        self.task, self.mail, self.group = task, mail, mail.group
        self.last_run = len(task.placement.runs) - 1
        self.framework = cast(Framework, mail.home.backend)
        self.arrays = task.placement.lend(mail, task.params.flat.arrays)
        self.differentiated = sorted(set(task.placement.own).intersection(task.params.wanted))
        self.pending: dict[tuple[int, int], tuple[Backward, list[bool]]] = {}
        self.modules: dict[int, Any] = {}
        #: On the last stage: each microbatch's result and row count.
        self.results: list[tuple[Tree, int]] = []
        #: The loss's total weight so far, and the total that the seeds assume.
        self.weight, self.guess = 0.0, 0.0
        #: The gradients of the input and of the target, by microbatch.
        self.x_grads: dict[range, Gradients] = {}
        self.target_grads: dict[range, Gradients] = {}
        if task.training:
            params = [self.arrays[k] for k in self.differentiated]
            self.recorder = stages.of(self.framework).recorder(params, mail.home.device)
            self.numbers = {k: n for n, k in enumerate(self.differentiated)}

    def run(self, row: Sequence[Action]) -> None:
        for kind, run, microbatch in row:
            step = self._forward if kind == "F" else self._backward
            if watching.watchers:
                watching.compute(f"{kind}{microbatch}", functools.partial(step, run, microbatch))
            else:
                step(run, microbatch)

    def gradients(self) -> dict[int, Array]:
        for module, _ in self.modules.values():  # or a lazy statistic would keep every step alive
            self.framework.evaluate(list(module.weights.buffers(batchnorm=True).values()))
        return dict(zip(self.differentiated, self.recorder.gradients(), strict=True))

    def _forward(self, run: int, m: int) -> None:
        task, size, rows = self.task, self.group.size, self.task.microbatches[m]
        if run:
            value, wanted = self.mail.get((run - 1) % size, ("F", run, m))
            x = Operand(Flat.of(value), wanted)
        else:
            x = task.x.rows(rows)
        target = task.target.rows(rows) if run == self.last_run and task.loss else None
        if task.training:
            output, wanted = self._record(run, m, x, target)
        else:
            with scope.entered(self._scope(m, None)):
                given = x.rebuild([]) if run else x.copy()
                y = self._compute(run, m, self.arrays, given, target and target.copy())
            # A copy, because the layer may write to the same memory for the next microbatch.
            output, wanted = Flat.of(y if run == self.last_run else tree.map(self._settled, y)), []
            if target:
                batches.weigh(task.layers.where, y, len(rows))
        if run < self.last_run:
            with self._explained(f"after {task.layers.name(task.placement.runs[run][-1])}", m):
                self.mail.put((run + 1) % size, ("F", run + 1, m), output, wanted)
        else:
            result = output.treedef.unflatten(map(self._settled, output.leaves))
            self.results.append((result, len(rows)))

    def _settled(self, x: Any) -> Any:
        """A leaf that no longer holds on to its microbatch's activations."""
        if isinstance(x, Mark):
            value = self._settled(x.value)
            return Sum(value) if isinstance(x, Sum) else Mean(value, backends.number(x.weight))
        framework = backends.framework_of(x)
        return stages.of(framework).constant(x) if framework else x

    def _scope(self, m: int, tape: Tape | None) -> Scope:
        rows = 0 if self.task.scope.placeholder else len(self.task.microbatches[m])
        return self.task.scope._replace(rows=rows, tape=tape)

    def _compute(self, run: int, m: int, arrays: Sequence[Array], x: Tree, target: Tree) -> Tree:
        """The run's layers, and after the last of all the loss."""
        layers, placement, flat = self.task.layers, self.task.placement, self.task.params.flat
        values, adapter = flat.leaves.copy(), self.task.scope.adapter
        for k in placement.used[run]:
            layout = placement.layouts[k]
            values[flat.structure.arrays[k]] = Sharded(arrays[k], layout) if layout else arrays[k]
        for n in placement.runs[run]:
            fn, args = layers.functions[n], (placement.selections[n].of(values), x)
            try:
                x = adapter.run(fn, args, {}, label=n) if adapter else fn(*args)
            except Exception as error:
                error.add_note(self._note(f"in {layers.name(n)}", m))
                raise
        if run < self.last_run or (loss := self.task.loss) is None:
            return x
        with self._explained("in the loss", m):
            return adapter.run(loss, (x, target), {}, label="loss") if adapter else loss(x, target)

    def _note(self, place: str, m: int) -> str:
        return f"This was on pipeline stage {self.group.index}, {place}, in microbatch {m}."

    @contextlib.contextmanager
    def _explained(self, place: str, m: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(self._note(place, m))
            raise

    def _record(
        self, run: int, m: int, x: Operand, target: Operand | None
    ) -> tuple[Flat, list[int]]:
        """The run's output, and which of its arrays have gradients."""
        used = [k for k in self.task.placement.used[run] if k in self.numbers]
        operands, outputs = [x, target] if target else [x], []

        def forward(params: list[Array], xs: list[Array], token: Array) -> Trace:
            arrays, tape = self.arrays.copy(), Tape(self.framework, token)
            for k, value in zip(used, params, strict=True):
                arrays[k] = value
            given = target and target.copy(xs[len(x.wanted) :])
            inner = self._scope(m, tape)
            with scope.entered(inner):
                y = self._compute(run, m, arrays, x.copy(xs[: len(x.wanted)]), given)
            outputs.append(Flat.of(y))
            if target:
                ys, seed = self._seeded(y, len(self.task.microbatches[m]))
            else:
                ys, seed = (
                    [outputs[-1].arrays[k] for k in floats(outputs[-1], self.framework)],
                    None,
                )
            self.modules |= tape.modules
            end = None if tape.token is token else tape.token
            return Trace(ys, seed, end, functools.partial(_replaying, inner))

        xs = [operand.flat.arrays[k] for operand in operands for k in operand.wanted]
        flags, backward = self.recorder.record(forward, [self.numbers[k] for k in used], xs)
        output = outputs.pop()
        self.pending[run, m] = backward, flags
        wanted = itertools.compress(floats(output, self.framework), flags)
        return output, [] if target else list(wanted)

    def _seeded(self, result: Tree, rows: int) -> tuple[list[Array], float]:
        """The loss, unless it counts for nothing, and its weight in the gradient."""
        loss, weight = batches.weigh(self.task.layers.where, result, rows)
        if not weight:
            return [], 0
        if isinstance(loss, Sum):
            return [loss.value], 1
        # A px.Mean's total weight is not known yet, so it is guessed, and corrected at the end.
        self.guess = self.guess or weight * self.task.microbatches[-1].stop / rows
        self.weight += weight
        return [loss.value if isinstance(loss, Mean) else loss], weight / self.guess

    def _backward(self, run: int, m: int) -> None:
        task, size, (backward, flags) = self.task, self.group.size, self.pending.pop((run, m))
        cotangents = []
        if run < self.last_run:
            received = iter(self.mail.get((run + 1) % size, ("B", run, m))[0])
            cotangents = [next(received) if flag else None for flag in flags]

        def send(grads: Gradients) -> None:
            rows = task.microbatches[m]
            if run == self.last_run:
                end = len(grads) - len(task.target.wanted)
                grads, self.target_grads[rows] = grads[:end], list(map(self._settled, grads[end:]))
            if run:
                self.mail.put((run - 1) % size, ("B", run - 1, m), Flat.of(grads))
            else:
                self.x_grads[rows] = list(map(self._settled, grads))

        layers = task.placement.runs[run]
        with self._explained(f"in the backward pass of layers {layers[0]} to {layers[-1]}", m):
            backward(cotangents, send)


def floats(flat: Flat, framework: Framework) -> list[int]:
    """The numbers of the arrays that can have a gradient."""
    return flat.plan.memo(_floats, framework.name)


def _floats(plan: Plan, name: str) -> list[int]:
    specs = enumerate(plan.specs)
    return [k for k, spec in specs if spec.backend.name == name and dtypes.is_inexact(spec.dtype)]


@contextlib.contextmanager
def _replaying(inner: Scope) -> Iterator[None]:
    with scope.entered(inner), inner.tape.replaying():
        yield
