"""Running one stage's row of a schedule."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from pxmap import backends, tree
from pxmap.backends import Array, Framework, stages
from pxmap.backends.stages import Backward, Gradients, Trace
from pxmap.collectives.autodiff import Tape
from pxmap.collectives.plan import Flat
from pxmap.mesh import scope, watching
from pxmap.mesh.scope import Scope
from pxmap.sharded.array import Sharded
from pxmap.transforms.marks import Mark, Mean, Sum
from pxmap.transforms.pipeline import batches
from pxmap.transforms.pipeline.mailbox import Mailbox
from pxmap.transforms.pipeline.operands import Operand, floats
from pxmap.transforms.pipeline.placement import Placement
from pxmap.transforms.pipeline.schedules import Action
from pxmap.tree import Tree


class Task(NamedTuple):
    """One call of a pipeline, as every stage sees it."""

    placement: Placement
    params: Operand
    x: Operand
    target: Operand
    microbatches: list[range]
    #: What the layers run in.
    scope: Scope
    training: bool


class Stage:
    """One stage's state during a call. `run` numbers a run of layers, and `m` a microbatch."""

    def __init__(self, task: Task, mail: Mailbox) -> None:
        self.task, self.mail, self.placement = task, mail, task.placement
        self.layers, self.last_run = self.placement.layers, len(self.placement.runs) - 1
        index, size = mail.group.index, mail.group.size
        self.previous, self.next = (index - 1) % size, (index + 1) % size
        self.framework = cast(Framework, mail.home.backend)
        self.arrays = self.placement.lend(mail, task.params.flat.arrays)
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
            wanted = sorted(set(self.placement.own).intersection(task.params.wanted))
            #: The recorder's number for each array that this stage differentiates.
            self.numbers = {k: n for n, k in enumerate(wanted)}
            params = [self.arrays[k] for k in wanted]
            self.recorder = stages.of(self.framework).Recorder(params, mail.home.device)

    def run(self, row: Sequence[Action]) -> None:
        for kind, run, m in row:
            step = self._forward if kind == "F" else self._backward
            if watching.watchers:
                watching.compute(f"{kind}{m}", functools.partial(step, run, m))
            else:
                step(run, m)

    def gradients(self) -> dict[int, Array]:
        """Those of the parameters that this stage computes with."""
        for module, _ in self.modules.values():  # or a lazy statistic would keep every step alive
            self.framework.evaluate(list(module.weights.buffers(batchnorm=True).values()))
        return dict(zip(self.numbers, self.recorder.gradients(), strict=True))

    def batch_gradients(self) -> list[Array]:
        """Those of the input on the first stage, and of the target on the last."""
        return self.task.x.join(self.x_grads) + self.task.target.join(self.target_grads)

    def _forward(self, run: int, m: int) -> None:
        task, rows, last = self.task, self.task.microbatches[m], run == self.last_run
        if run:
            value, wanted = self.mail.get(self.previous, ("F", run, m))
            x = Operand(Flat.of(value), wanted)
        else:
            x = task.x.take(rows)
        target = task.target.take(rows) if last and self.layers.loss else None
        compute = self._record if task.training else self._evaluate
        output, wanted = compute(run, m, x, target)
        if last:
            self.results.append((output.treedef.unflatten(map(_kept, output.leaves)), len(rows)))
        else:
            with self._explained(f"after {self.layers.name(self.placement.runs[run][-1])}", m):
                self.mail.put(self.next, ("F", run + 1, m), output, wanted)

    def _evaluate(self, run: int, m: int, x: Operand, target: Operand | None) -> Operand:
        """The run's output, with no backward pass to come."""
        with scope.entered(self._scope(m, None)):
            given = target.rebuild(copy=True) if target else None
            y = self._compute(run, m, self.arrays, x.rebuild(copy=not run), given)
        if target:
            batches.weigh(self.layers, y, len(self.task.microbatches[m]))
        # The layer may write to the same memory again before this has been sent.
        return Operand(Flat.of(y if run == self.last_run else tree.map(_kept, y)), [])

    def _record(self, run: int, m: int, x: Operand, target: Operand | None) -> Operand:
        """The run's output. Its backward pass is kept in `pending`."""
        used = [k for k in self.placement.used[run] if k in self.numbers]
        outputs, count = [], len(x.wanted)

        def forward(params: list[Array], xs: list[Array], token: Array) -> Trace:
            arrays, tape = self.arrays.copy(), Tape(self.framework, token)
            for k, value in zip(used, params, strict=True):
                arrays[k] = value
            inner = self._scope(m, tape)
            with scope.entered(inner):
                given = target.rebuild(xs[count:], copy=True) if target else None
                y = self._compute(run, m, arrays, x.rebuild(xs[:count], copy=True), given)
            outputs.append(floats(Flat.of(y), self.framework))
            ys, seed = self._seeded(y, m) if target else (outputs[-1].variables, None)
            self.modules |= tape.modules
            end = None if tape.token is token else tape.token
            return Trace(ys, seed, end, functools.partial(_replaying, inner))

        xs = x.variables + (target.variables if target else [])
        flags, backward = self.recorder.record(forward, [self.numbers[k] for k in used], xs)
        self.pending[run, m] = backward, flags
        output, candidates = outputs.pop()
        return Operand(output, [] if target else list(itertools.compress(candidates, flags)))

    def _compute(self, run: int, m: int, arrays: Sequence[Array], x: Tree, target: Tree) -> Tree:
        """The run's layers, and after the last of all the loss."""
        layers, placement, flat = self.layers, self.placement, self.task.params.flat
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
        if run < self.last_run or (loss := layers.loss) is None:
            return x
        with self._explained("in the loss", m):
            return adapter.run(loss, (x, target), {}, label="loss") if adapter else loss(x, target)

    def _seeded(self, result: Tree, m: int) -> tuple[list[Array], float]:
        """The loss, unless it counts for nothing, and its weight in the gradient."""
        rows, total = len(self.task.microbatches[m]), self.task.microbatches[-1].stop
        loss, weight = batches.weigh(self.layers, result, rows)
        if not weight:
            return [], 0
        if isinstance(loss, Sum):
            return [loss.value], 1
        # A px.Mean's total weight is not known yet, so it is guessed, and corrected at the end.
        self.guess = self.guess or weight * total / rows
        self.weight += weight
        return [loss.value if isinstance(loss, Mean) else loss], weight / self.guess

    def _backward(self, run: int, m: int) -> None:
        (backward, flags), rows = self.pending.pop((run, m)), self.task.microbatches[m]
        cotangents = []
        if run < self.last_run:
            received = iter(self.mail.get(self.next, ("B", run, m))[0])
            cotangents = [next(received) if flag else None for flag in flags]

        def send(grads: Gradients) -> None:
            if run == self.last_run:
                end = len(grads) - len(self.task.target.wanted)
                grads, self.target_grads[rows] = grads[:end], list(map(_kept, grads[end:]))
            if run:
                self.mail.put(self.previous, ("B", run - 1, m), Flat.of(grads))
            else:
                self.x_grads[rows] = list(map(_kept, grads))

        layers = self.placement.runs[run]
        with self._explained(f"in the backward pass of layers {layers[0]} to {layers[-1]}", m):
            backward(cotangents, send)

    def _scope(self, m: int, tape: Tape | None) -> Scope:
        rows = 0 if self.task.scope.placeholder else len(self.task.microbatches[m])
        return self.task.scope._replace(rows=rows, tape=tape)

    def _note(self, place: str, m: int) -> str:
        return f"This was on pipeline stage {self.mail.group.index}, {place}, in microbatch {m}."

    @contextlib.contextmanager
    def _explained(self, place: str, m: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(self._note(place, m))
            raise


def _kept(x: Any) -> Any:
    """A copy of a leaf that does not hold on to its microbatch's activations."""
    if isinstance(x, Mark):
        value = _kept(x.value)
        return Sum(value) if isinstance(x, Sum) else Mean(value, backends.number(x.weight))
    framework = backends.framework_of(x)
    return stages.of(framework).constant(x) if framework else x


@contextlib.contextmanager
def _replaying(inner: Scope) -> Iterator[None]:
    with scope.entered(inner), inner.tape.replaying():
        yield
