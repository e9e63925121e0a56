"""Running one stage's row of a schedule."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from pxmap import backends, tree
from pxmap.backends import Array, Backend
from pxmap.backends.stages import Backward, Gradients, Trace
from pxmap.collectives.autodiff import Tape
from pxmap.collectives.flat_tree import FlatTree
from pxmap.mesh import scope, watching
from pxmap.mesh.scope import Scope
from pxmap.pipeline import batches
from pxmap.pipeline.mailbox import Mailbox
from pxmap.pipeline.operands import Operand, floats
from pxmap.pipeline.packing import Home
from pxmap.pipeline.placement import Placement
from pxmap.pipeline.schedules import Action
from pxmap.transforms import marks, weighing
from pxmap.transforms.marks import Mark, Mean
from pxmap.transforms.microbatches import Microbatches
from pxmap.transforms.observation import Observation
from pxmap.transforms.weighing import Note, Weighing
from pxmap.tree import Tree


class Task(NamedTuple):
    """One call of a pipeline, as every stage sees it."""

    placement: Placement
    schedule: str
    home: Home
    params: Operand
    x: Operand
    target: Operand
    microbatches: list[range]
    training: bool
    weighing: Weighing
    #: The rows of a placeholder.
    least: int
    #: Whether this call compares by value what others only glance at.
    full_check: bool
    #: The loss's counts and rows over all data ranks, where the seeds must be exact.
    totals: tuple[list[float], int] | None = None
    #: In a trial of the pipeline itself.
    observation: Observation | None = None

    @property
    def rows(self) -> int:
        return self.microbatches[-1].stop


def microbatch_scope(where: str) -> Scope:
    """What the layers run in, for one pass over the microbatches."""
    outer = scope.current()
    microbatches = Microbatches(where, outer)
    microbatches.partial = microbatches.spent = True
    return outer._replace(microbatch=microbatches)


class Stage:
    """One stage's state during a call. `run` numbers a run of layers, and `m` a microbatch."""

    def __init__(self, task: Task, mail: Mailbox) -> None:
        self.task, self.mail, self.placement = task, mail, task.placement
        self.layers, self.last_run = self.placement.layers, len(self.placement.runs) - 1
        self.scope = microbatch_scope(self.layers.where)
        index, size = mail.group.index, mail.group.size
        self.previous, self.next = (index - 1) % size, (index + 1) % size
        self.framework = cast(Backend, mail.home.backend)
        self.arrays = self.placement.lend(mail, task.params.flat.arrays)
        self.pending: dict[tuple[int, int], tuple[Backward, list[bool]]] = {}
        self.modules: dict[int, Any] = {}
        self.tapes: dict[tuple[int, int], Tape] = {}
        #: On the last stage: each microbatch's result and row count.
        self.results: list[tuple[Tree, int]] = []
        #: How each microbatch's loss was weighed, and which leaves the user has marked.
        self.notes: list[Note] = []
        self.marked: list[bool] = []
        #: The total weight that the seeds assume, which the first loss with a weight decides.
        self.assumed: float | None = None
        #: The loss has turned out to need `Task.totals`.
        self.needs_totals = False
        #: The gradients of the input and of the target, by microbatch.
        self.x_grads: dict[range, Gradients] = {}
        self.target_grads: dict[range, Gradients] = {}
        if task.training:
            wanted = sorted(set(self.placement.own).intersection(task.params.wanted))
            #: The recorder's number for each array that this stage differentiates.
            self.numbers = {k: n for n, k in enumerate(wanted)}
            params = [self.arrays[k] for k in wanted]
            self.recorder = self.framework.stages.Recorder(params, mail.home.device)

    def run(self, row: Sequence[Action]) -> None:
        try:
            for kind, run, m in row:
                step = self._forward if kind == "F" else self._backward
                if watching.watchers:
                    watching.compute(f"{kind}{m}", functools.partial(step, run, m))
                else:
                    step(run, m)
                if kind != "F":
                    _release(self.tapes.pop((run, m)))
        finally:
            while self.tapes:
                _release(self.tapes.popitem()[1])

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
            x = Operand(FlatTree.of(value), wanted)
        else:
            x = task.x.take(rows, task.least)
        target = task.target.take(rows, task.least) if last and self.layers.loss else None
        compute = self._record if task.training else self._evaluate
        output, wanted = compute(run, m, x, target)
        if last:
            leaves = list(map(kept, self.report.leaves if target else output.leaves))
            self.results.append((output.treedef.unflatten(leaves), len(rows)))
            self.marked = [isinstance(leaf, Mark) for leaf in output.leaves]
            if target:
                self._keep_note(FlatTree(leaves, self.report.treedef))
        else:
            with self._explained(f"after {self.layers.name(self.placement.runs[run][-1])}", m):
                self.mail.put(self.next, ("F", run + 1, m), output, wanted)

    def _evaluate(self, run: int, m: int, x: Operand, target: Operand | None) -> Operand:
        """The run's output, with no backward pass to come."""
        with scope.entered(self._scope(m, None)):
            given = target.rebuild(copy=True) if target else None
            y = self._compute(run, m, self.arrays, x.rebuild(copy=not run))
            if target:
                y, _ = self._loss(m, y, given, None)
        # The layer may write to the same memory again before this has been sent.
        return Operand(FlatTree.of(y if run == self.last_run else tree.map(kept, y)), [])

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
                y = self._compute(run, m, arrays, x.rebuild(xs[:count], copy=True))
                if target:
                    y, loss = self._loss(m, y, given, tape)
            outputs.append(floats(FlatTree.of(y), self.framework))
            ys, seed = (
                self._seeded(loss, inner.rows or 0) if target else (outputs[-1].variables, None)
            )
            self.modules |= tape.modules
            end = None if tape.token is token else tape.token
            self.tapes[run, m] = tape
            return Trace(ys, seed, end, functools.partial(_replaying, inner))

        xs = x.variables + (target.variables if target else [])
        flags, backward = self.recorder.record(forward, [self.numbers[k] for k in used], xs)
        self.pending[run, m] = backward, flags
        output, candidates = outputs.pop()
        return Operand(output, [] if target else list(itertools.compress(candidates, flags)))

    def _compute(self, run: int, m: int, arrays: Sequence[Array], x: Tree) -> Tree:
        """The run's layers."""
        layers, placement = self.layers, self.placement
        values = placement.values(run, self.task.params.flat, arrays)
        for n in placement.runs[run]:
            try:
                x = layers.call(n, placement.selections[n].of(values), x)
            except Exception as error:
                error.add_note(self._note(f"in {layers.name(n)}", m))
                raise
        return x

    def _loss(self, m: int, y: Tree, target: Tree, tape: Tape | None) -> tuple[Tree, Mark]:
        """What the loss function returns, and the loss weighed. It sets `report` and `note`."""
        task, framework, rows = self.task, self.framework, scope.current().rows or 0
        observation = task.observation
        with contextlib.ExitStack() as stack:
            if not tape and framework.name != "numpy":
                # Without a graph, a mean over tokens would pass for one over rows.
                y, target = stack.enter_context(framework.stages.readable(y, target))
            recording = (
                framework.losses.recording() if observation else task.weighing.recording(framework)
            )
            with self._explained("in the loss", m), recording as scalars:
                result = self.layers.call("loss", y, target)
            given, aux = batches.loss_and_aux(self.layers, result, len(task.microbatches[m]))
            if tape:  # a count may lie in a checkpointed region
                stack.enter_context(tape.replaying())
            loss, note, reading = task.weighing.weigh(given, rows, scalars)
            if observation and scalars:
                observation.add_graph(framework, given, rows, reading, scalars)
        self.report, self.note = task.weighing.report(loss, aux, note)
        return result, loss

    def _keep_note(self, report: FlatTree) -> None:
        known, observation = self.task.weighing, self.task.observation
        self.notes.append(known.with_undecided(self.note, report))
        if observation:
            observation.add_report(report, self.note.rows, known.aux_by_count)

    def _seeded(self, loss: Mark, rows: int) -> tuple[list[Array], float]:
        """What the backward pass starts from, unless it counts for nothing, and its seed."""
        task, terms = self.task, _kept_weights(loss).terms
        if task.observation:
            seeds = task.observation.seeds(loss, rows)
        elif task.totals:
            seeds, _ = weighing.seeds(terms, rows, task.totals[1], task.totals[0])
        elif len(terms) > 1 or task.weighing.exact_seeds:
            self.needs_totals, seeds = True, [0] * len(terms)
        else:
            # All microbatches add to one gradient, so all must assume the same total.
            known = None if self.assumed is None else [self.assumed]
            seeds, assumed = weighing.seeds(terms, rows, task.rows, known)
            if self.assumed is None and weighing.is_counted(terms[0]) and assumed:
                self.assumed = assumed
        roots = [(x.value, seed) for x, seed in zip(terms, seeds, strict=True) if seed]
        if len(terms) > 1 and roots:
            return [sum(value * seed for value, seed in roots)], 1
        return [value for value, _ in roots], seeds[0]

    def _backward(self, run: int, m: int) -> None:
        (backward, flags), rows = self.pending.pop((run, m)), self.task.microbatches[m]
        cotangents = []
        if run < self.last_run:
            received = iter(self.mail.get(self.next, ("B", run, m))[0])
            cotangents = [next(received) if flag else None for flag in flags]

        def send(grads: Gradients) -> None:
            if run == self.last_run:
                end = len(grads) - len(self.task.target.wanted)
                grads, self.target_grads[rows] = grads[:end], list(map(kept, grads[end:]))
            if run:
                self.mail.put(self.previous, ("B", run - 1, m), FlatTree.of(grads))
            else:
                self.x_grads[rows] = list(map(kept, grads))

        layers = self.placement.runs[run]
        with self._explained(f"in the backward pass of layers {layers[0]} to {layers[-1]}", m):
            backward(cotangents, send)

    def _scope(self, m: int, tape: Tape | None) -> Scope:
        rows = 0 if self.scope.placeholder else len(self.task.microbatches[m])
        return self.scope._replace(rows=rows, tape=tape)

    def _note(self, place: str, m: int) -> str:
        return f"This was on pipeline stage {self.mail.group.index}, {place}, in microbatch {m}."

    @contextlib.contextmanager
    def _explained(self, place: str, m: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(self._note(place, m))
            raise


def _kept_weights(mark: Mark) -> Mark:
    """The same with weights on the host, through which a pipeline's messages go anyway."""
    terms = [
        type(x)(x.value, backends.number(x.weight)) if isinstance(x, Mean) else x
        for x in mark.terms
    ]
    return marks.joined(terms)


def _release(tape: Tape) -> None:
    """A collective's node in the graph refers to its tape. Python cannot collect that cycle."""
    tape.token, tape.modules = None, {}


def kept(x: Any) -> Any:
    """A copy of a leaf that does not hold on to its microbatch's activations."""
    if isinstance(x, Mark):
        return marks.mapped(_kept_weights(x), kept)
    framework = backends.framework_of(x)
    return framework.stages.constant(x) if framework else x


@contextlib.contextmanager
def _replaying(inner: Scope) -> Iterator[None]:
    with scope.entered(inner), inner.tape.replaying():
        yield
