"""Running a schedule: one stage's forward and backward passes."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pxmap import backends, tree
from pxmap.backends import Array
from pxmap.backends.accumulator import Accumulator
from pxmap.backends.modules import label
from pxmap.backends.stages import Backward, Gradients, Trace
from pxmap.collectives.flat_tree import FlatTree, placed
from pxmap.mesh import scope
from pxmap.mesh.group import group_of, watched_call
from pxmap.mesh.scope import Scope, Tape
from pxmap.pipeline import schedules
from pxmap.pipeline.layers import Layers, StageAssignment, floats, pick
from pxmap.pipeline.mailbox import Home, Mailbox
from pxmap.runtime import runtime
from pxmap.sharding.origins import differ
from pxmap.transforms import marks, weighing
from pxmap.transforms.marks import Mark, Mean, RowMean, Sum, Weight
from pxmap.transforms.microbatches import Microbatches, combine
from pxmap.transforms.randomness import Streams
from pxmap.transforms.trials import Observation
from pxmap.transforms.weighing import Note, Weighing, is_float_scalar
from pxmap.transport.base import Transport
from pxmap.tree import Tree


class Wanted(NamedTuple):
    """The numbers of the arrays that are differentiated."""

    params: list[int]
    x: list[int]
    target: list[int]


class Task(NamedTuple):
    """One call of a pipeline, as every stage sees it."""

    assignment: StageAssignment
    schedule: str
    home: Home
    params: FlatTree
    x: FlatTree
    target: FlatTree
    wanted: Wanted
    microbatches: list[range]
    weighing: Weighing
    #: The number of rows that stand in for an empty microbatch.
    least: int
    #: Whether this call also compares the values of buffers.
    full_check: bool
    #: What carries arrays between the stages' accelerators, if they all have one.
    link: Transport | None
    #: Runs a run of layers: it takes the task, the run, the arrays, the input and the microbatch.
    forward: Callable[["Task", int, list[Array], Tree, int], Tree]
    #: The data ranks add up their gradients in each backward pass, a layer at a time.
    by_layer: bool = False
    #: The loss's counts and rows over all data ranks, where the seeds must be exact.
    totals: tuple[list[Weight], int] | None = None
    #: In a trial of the pipeline itself.
    observation: Observation | None = None

    @property
    def rows(self) -> int:
        return self.microbatches[-1].stop

    @property
    def training(self) -> bool:
        return any(self.wanted)


@dataclasses.dataclass
class Outcome:
    """What a stage tells the others when it has finished. All but `drawn` are the last one's."""

    #: The names of the random generators that it used.
    drawn: list[str]
    #: For each leaf of the result: its mark's terms, and whether the user's function gave that.
    forms: Sequence[Tree] = ()
    marked: Sequence[bool] = ()
    #: How each microbatch's loss was weighed.
    notes: list[Note] = dataclasses.field(default_factory=list)
    #: The total weight that the seeds assume, which the first loss with a weight decides.
    assumed: Weight | None = None
    #: The loss has turned out to need `Task.totals`.
    needs_totals: bool = False


def execute(task: Task) -> tuple[Tree, Outcome, dict[int, Array], list[Array]]:
    """Run the task on all stages together.

    Returns the result, the last stage's outcome, the gradients of the parameters that this stage
    uses or has lent, and those of the input followed by the target's.
    """
    assignment, group, training = task.assignment, task.assignment.group, task.training
    counts = group.size, len(assignment.runs), len(task.microbatches)
    schedule = schedules.build(task.schedule, *counts, training)
    shares_buffers = group.size > 1 and not scope.current().trial
    applies = assignment.applies.items() if shares_buffers else ()
    watches = {
        key: x.watch_buffers(task.full_check) for key, x in applies if x.weights.buffers(True)
    }
    flats = task.params, task.x, task.target
    objects = [flat.leaves[i] for flat in flats for i in flat.signature.others]
    apart = group.size > 1 and assignment.draws_apart
    streams = Streams(f"{group.name} {group.index}", objects) if apart else Streams()
    unrecorded = not training and task.home.backend.has_autodiff
    with Mailbox(group, task.home, task.link) as mail:
        mode = task.home.backend.stages.unrecorded() if unrecorded else contextlib.nullcontext()
        with streams, mode:
            stage = Stage(task, mail, own := Outcome(streams.drawn))
            stage.run(schedule)
        grads = stage.gradients() if training else {}
        joined = join_results(assignment.layers, stage.results) if stage.results else None
        changed = {key: found for key, watch in watches.items() if (found := watch())}
        of_batch = join_gradients(pick(task.x.arrays, task.wanted.x), stage.x_grads)
        of_batch += join_gradients(pick(task.target.arrays, task.wanted.target), stage.target_grads)
        # Weights may lie on a device, so they travel in the tree, and not in the pickled outcome.
        trees, outcomes = mail.finish(((joined, stage.assumed), of_batch, changed), own)
    results, batch_grads, buffers = zip(*trees, strict=True)
    (result, outcomes[-1].forms), outcomes[-1].assumed = results[-1]
    streams.advance({name for each in outcomes for name in each.drawn})
    if any(buffers):
        _share_buffers(assignment, buffers)
    return result, outcomes[-1], grads, list(itertools.chain(*batch_grads))


def _share_buffers(assignment: StageAssignment, changes: Sequence[dict[str, Tree]]) -> None:
    """Every stage has a copy of each module, and takes in the buffers that the others changed."""
    applies, latest = assignment.applies, dict[tuple[str, str], Array]()
    for each in changes:
        for key in sorted(each.keys() & applies.keys()):
            for name, x in each[key].items():
                first = latest.setdefault((key, name), x)
                if first is not x and differ(first, x):
                    assignment.layers.refuse(
                        f'it changed the buffer "{label(name, applies[key].module)}" differently '
                        "on two stages, so one change would be lost. Give each stage a module of "
                        "its own, or put all its uses on one stage with split=."
                    )
    own = changes[assignment.group.index]
    known = {key: applies[key].weights.buffers(True) for key in {key for key, _ in latest}}
    for (key, name), x in latest.items():
        if name in known[key] and name not in own.get(key, ()):
            backends.of(x).serialization.set_buffer(applies[key].module, name, x)


def microbatch_scope(where: str) -> Scope:
    """What the layers run in, for one pass over the microbatches."""
    outer = scope.current()
    microbatches = Microbatches(where, outer)
    microbatches.partial = microbatches.spent = True
    return outer._replace(microbatch=microbatches)


def next_microbatch(inside: Scope) -> Scope:
    assert inside.microbatch is not None
    inside.microbatch.started += 1
    return inside


class Stage:
    """One stage's state during a call. `run` numbers a run of layers, and `m` a microbatch."""

    def __init__(self, task: Task, mail: Mailbox, outcome: Outcome) -> None:
        self.task, self.mail, self.assignment, self.outcome = task, mail, task.assignment, outcome
        self.layers, self.last_run = self.assignment.layers, len(self.assignment.runs) - 1
        self.scope, self.training = microbatch_scope(self.layers.where), task.training
        index, size = mail.group.index, mail.group.size
        self.previous, self.next = (index - 1) % size, (index + 1) % size
        self.framework = mail.home.backend
        for layers in self.assignment.plain.values():
            layers.check()
        self.arrays = mail.lend(self.assignment, task.params.arrays)
        #: By run and microbatch: the backward pass with which outputs have gradients; the tape.
        self.pending: dict[tuple[int, int], tuple[Backward, list[bool]]] = {}
        self.tapes: dict[tuple[int, int], Tape] = {}
        self.modules: dict[int, Any] = {}
        #: `Outcome.assumed`, and by microbatch the loss's seed where the host does not know it.
        self.assumed: Weight | None = None
        self.seeds: dict[int, Array] = {}
        #: On the last stage: each microbatch's result and row count.
        self.results: list[tuple[FlatTree, int]] = []
        #: The gradients of the input and of the target, by microbatch.
        self.x_grads: dict[range, Gradients] = {}
        self.target_grads: dict[range, Gradients] = {}
        #: Data ranks meet in each backward pass, for experts or for weights, even frozen ones.
        meet = self.scope.gather == "layer" or bool(self.scope.roles.expert)
        self.in_step = meet and getattr(task.observation, "seed", 1) is not None
        if self.training:
            self.trained = self.assignment.trained(task.wanted.params)
            params, sums = (pick(self.arrays, self.trained.own), Accumulator(self.framework))
            self.recorder = self.framework.stages.Recorder(params, sums, mail.home.device)

    def run(self, schedule: schedules.Schedule) -> None:
        index = self.mail.group.index
        self.arrivals = schedules.arrivals(schedule, index) if self.task.link else {}
        # Each stage before this one has a backward pass to make after this one's last, so this one
        # puts off what they do not wait for. It holds that many microbatches fewer than the first.
        hurried = [x for x in schedule[index] if x.kind == "B"][-index - 1 :] if index else ()
        try:
            for kind, run, m in schedule[index]:
                if hurried and (kind, run, m) == hurried[0]:
                    self.recorder.hurried = True
                self._accept((kind, run, m), sending=False)
                step = self._forward if kind == "F" else self._backward
                if runtime.watchers:
                    watched_call(f"{kind}{m}", functools.partial(step, run, m))
                else:
                    step(run, m)
                if kind != "F":
                    _release(self.tapes.pop((run, m)))
        finally:
            while self.tapes:
                _release(self.tapes.popitem()[1])

    def _accept(self, action: Any, sending: bool) -> None:
        """Receive all that comes before this point in the stages' one order of transfers."""
        for key in self.arrivals.get((action, sending), ()):
            self.mail.accept(self.previous if key.kind == "F" else self.next, key)

    def gradients(self) -> dict[int, Array]:
        """Those of the parameters that this stage computes with or has lent, by their numbers."""
        if self.framework.is_lazy:  # or a lazy statistic would keep every step alive
            for apply, _ in self.modules.values():
                self.framework.evaluate(list(apply.weights.buffers(batchnorm=True).values()))
        own, found, observation = self.trained.own, self.recorder.gradients(), self.task.observation
        if observation and found and observation.seed is not None:
            specs = pick(self.task.params.signature.specs, own)
            observation.add_gradient("params", specs, pick(self.arrays, own), found)
        grads = dict(zip(own, found, strict=True))
        self.mail.repay(self.assignment, grads)
        return grads

    def _forward(self, run: int, m: int) -> None:
        task, rows, last = self.task, self.task.microbatches[m], run == self.last_run
        if run:
            x, wanted = self.mail.get(self.previous, ("F", run, m))
        else:
            x, wanted = take_rows(task.x, rows, task.least), task.wanted.x
        target = take_rows(task.target, rows, task.least) if last and self.layers.loss else None
        if self.training:
            output, wanted = self._record(run, m, x, wanted, target)
        else:
            output = self._evaluate(run, m, x, target)
        self._accept(("F", run, m), sending=True)
        if last:
            return self._keep_result(output, len(rows), weighed=bool(target))
        try:
            self.mail.put(self.next, ("F", run + 1, m), output, wanted)
        except Exception as error:
            self.assignment.annotate(error, f"after {self.assignment.last_of(run)}", m)
            raise

    def _keep_result(self, output: FlatTree, rows: int, weighed: bool) -> None:
        self.outcome.marked = [isinstance(leaf, Mark) for leaf in output.leaves]
        leaves = list(map(kept, self.report.leaves if weighed else output.leaves))
        if not weighed:
            leaves = [RowMean(x, rows) if is_float_scalar(x) else x for x in leaves]
        report = FlatTree(leaves, output.treedef)
        self.results.append((report, rows))
        if weighed:
            known, observation = self.task.weighing, self.task.observation
            self.outcome.notes.append(known.with_undecided(self.note, report))
            if observation:
                observation.add_report(report, self.note.rows, known.aux_by_count)

    def _evaluate(self, run: int, m: int, x: FlatTree, target: FlatTree | None) -> FlatTree:
        """The run's output, with no backward pass to come."""
        with scope.entered(self._scope(m, None)):
            given = x.rebuild(x.arrays) if run else copied(x)
            y = self.task.forward(self.task, run, self.arrays, given, m)
            if target:
                y, _ = self._loss(m, y, copied(target), None)
        # The layer may write to the same memory again before this has been sent.
        return FlatTree.of(y if run == self.last_run else tree.map(kept, y))

    def _record(
        self, run: int, m: int, x: FlatTree, wanted: list[int], target: FlatTree | None
    ) -> tuple[FlatTree, list[int]]:
        """The run's output, and which of its arrays have gradients. It adds to `pending`."""
        task, used, outputs = self.task, self.trained.by_run[run], []

        def forward(params: list[Array], xs: list[Array], token: Array) -> Trace:
            arrays = placed(self.arrays, pick(self.trained.own, used), params)
            tape = Tape(self.framework, token, cut=self.in_step)
            with scope.entered(inner := self._scope(m, tape)):
                given = copied(x, wanted, xs)
                y = task.forward(task, run, arrays, given, m)
                if target:
                    given = copied(target, task.wanted.target, xs[len(wanted) :])
                    y, loss = self._loss(m, y, given, tape)
            outputs.append(output := FlatTree.of(y))
            if target:
                ys, seed = self._roots(loss, inner.rows or 0)
                self.seeds[m] = seed if marks.on_device(seed) else None
            else:
                ys, seed = pick(output.arrays, floats(output, self.framework)), None
            self.modules |= tape.modules
            self.tapes[run, m] = tape
            end = None if tape.token is token else tape.token
            awaited = self.in_step and end is not None
            return Trace(ys, seed, end, functools.partial(_replaying, inner), awaited)

        xs = pick(x.arrays, wanted) + (pick(target.arrays, task.wanted.target) if target else [])
        flags, backward = self.recorder.record(forward, used, xs)
        self.pending[run, m], output = (backward, flags), outputs.pop()
        return output, list(itertools.compress(floats(output, self.framework), flags))

    def _loss(self, m: int, y: Tree, target: Tree, tape: Tape | None) -> tuple[Tree, Mark]:
        """What the loss function returns, and the loss weighed. It sets `report` and `note`."""
        task, framework, rows = self.task, self.framework, scope.current().rows or 0
        observation = task.observation
        with contextlib.ExitStack() as stack:
            if not tape and framework.has_autodiff:
                # Without a graph, a mean over tokens would pass for one over rows.
                y, target = stack.enter_context(framework.stages.readable(y, target))
            recording = (
                framework.losses.recording() if observation else task.weighing.recording(framework)
            )
            try:
                with recording as scalars:
                    result = self.layers.call_loss(y, target)
            except Exception as error:
                self.assignment.annotate(error, "in the loss", m)
                raise
            given, aux = loss_and_aux(self.layers, result, len(task.microbatches[m]))
            if tape:  # a count may lie in a checkpointed region
                stack.enter_context(tape.replaying())
            loss, note, reading = task.weighing.weigh(given, rows, scalars)
            if observation and scalars:
                observation.add_graph(framework, given, rows, reading, scalars)
        self.report, self.note = task.weighing.report(loss, aux, note)
        if not rows and type(loss) is Mean and marks.on_device(loss.weight):
            # The data ranks add up counts in another way when they lie on a device, so all must.
            self.report.leaves[0].weight = 0 * marks.weight_of(loss)
        return result, loss

    def _roots(self, loss: Mark, rows: int) -> tuple[list[Array], Weight]:
        """What the backward pass starts from, unless it counts for nothing, and its seed."""
        task, terms = self.task, loss.terms
        if task.observation:
            seeds = task.observation.seeds(loss, rows)
        elif task.totals:
            seeds, _ = weighing.seeds(terms, rows, task.totals[1], task.totals[0])
        elif len(terms) > 1 or task.weighing.exact_seeds:
            self.outcome.needs_totals, seeds = True, [0] * len(terms)
        elif task.by_layer and not isinstance(terms[0], Sum):
            # All data ranks add to one gradient too, so they agree on the total that they assume.
            weight = backends.number(marks.weight_of(terms[0], not rows))
            if not self.assumed:
                ranks = group_of(self.scope.mesh, self.scope.roles.data)
                weights = ranks.handshake(self.layers.where, None, dict, weight)
                self.assumed = sum(weights) * len(task.microbatches)
            seeds = [weight / (self.assumed or 1)]
        else:
            # All microbatches add to one gradient, so all must assume the same total.
            seeds, assumed = weighing.seeds(terms, rows, task.rows)
            if weighing.is_counted(terms[0]):
                if self.assumed is not None:
                    assumed = self.assumed + (self.assumed == 0) * assumed
                    seeds, _ = weighing.seeds(terms, rows, task.rows, [assumed])
                self.assumed = assumed
        if task.by_layer:  # once it is in the sum, a gradient of weight 0 cannot be taken out
            seeds = list(map(backends.number, seeds))
        pairs = zip(terms, seeds, strict=True)
        roots = [(x.value, seed) for x, seed in pairs if not marks.is_zero(seed)]
        if len(terms) > 1 and roots:
            return [sum(value * seed for value, seed in roots)], 1
        return [value for value, _ in roots], seeds[0]

    def _backward(self, run: int, m: int) -> None:
        (backward, flags), rows = self.pending.pop((run, m)), self.task.microbatches[m]
        cotangents, seed = [], self.seeds.pop(m, None)
        if run < self.last_run:
            received = self.mail.get(self.next, ("B", run, m))[0]
            seed, *given = received.treedef.unflatten(received.leaves)
            cotangents = placed([None] * len(flags), [k for k, x in enumerate(flags) if x], given)
            if seed is not None and not marks.on_device(seed):  # only the last stage has a GPU
                cotangents, seed = cotangents if marks.read(seed) else [None] * len(flags), None

        def send(grads: Gradients) -> None:
            if seed is not None:
                grads = [x if x is None else marks.counted(x, seed) for x in grads]
            self._accept(("B", run, m), sending=True)
            if run == self.last_run:
                end = len(grads) - len(self.task.wanted.target)
                grads, self.target_grads[rows] = grads[:end], list(map(kept, grads[end:]))
            if run:
                self.mail.put(self.previous, ("B", run - 1, m), FlatTree.of([seed, *grads]))
            else:
                self.x_grads[rows] = list(map(kept, grads))

        try:
            # A microbatch of weight 0 counts for nothing, even if its gradient is NaN.
            with contextlib.nullcontext() if seed is None else self.recorder.unless_zero(seed):
                backward(cotangents, send)
        except Exception as error:
            place = f"in the backward pass of {self.assignment.all_of(run)}"
            self.assignment.annotate(error, place, m)
            raise

    def _scope(self, m: int, tape: Tape | None) -> Scope:
        rows = 0 if self.scope.placeholder else len(self.task.microbatches[m])
        return next_microbatch(self.scope)._replace(rows=rows, tape=tape)


def with_weights(mark: Mark, read: Callable[[Weight], Weight]) -> Mark:
    terms = [type(x)(x.value, read(x.weight)) if isinstance(x, Mean) else x for x in mark.terms]
    return marks.joined(terms)


def _release(tape: Tape) -> None:
    """A collective's node in the graph refers to its tape. Python cannot collect that cycle."""
    tape.token, tape.modules = None, {}


def kept(x: Any) -> Any:
    """A copy of a leaf that does not hold on to its microbatch's activations."""
    if isinstance(x, Mark):
        return marks.mapped(with_weights(x, lambda n: kept(marks.read(n))), kept)
    framework = backends.framework_of(x)
    return framework.stages.constant(x) if framework else x


@contextlib.contextmanager
def _replaying(inner: Scope) -> Iterator[None]:
    assert inner.tape is not None
    with scope.entered(inner), inner.tape.replaying():
        yield


def take_rows(flat: FlatTree, rows: range, least: int) -> FlatTree:
    """These rows of each array, or for none `least` placeholder rows."""
    run = slice(rows.start, rows.stop) if rows else slice(least)
    return flat.replace([x[run] if x.shape else x for x in flat.arrays])


def copied(flat: FlatTree, numbers: Sequence[int] = (), arrays: Sequence[Array] = ()) -> Tree:
    """A copy of the tree that a layer may change in place, with other arrays at `numbers`."""
    pairs = zip(flat.signature.specs, placed(flat.arrays, numbers, arrays), strict=True)
    return flat.rebuild([spec.backend.copy(x) for spec, x in pairs])


def join_gradients(arrays: Sequence[Array], grads: dict[range, Gradients]) -> list[Array]:
    """The gradients of arrays of the batch, from those of the microbatches, if there are any."""
    joined = []
    for n, x in enumerate(arrays if grads else ()):
        backend, parts = backends.of(x), list[Array]()
        for rows in sorted(filter(None, grads), key=lambda rows: rows.start):
            shape = (len(rows), *x.shape[1:]) if x.shape else ()
            parts.append(backend.zeros(shape, x) if grads[rows][n] is None else grads[rows][n])
        joined.append(backend.concatenate(parts, 0) if x.shape else sum(parts[1:], parts[0]))
    return joined


def loss_and_aux(layers: Layers, result: Tree, rows: int) -> tuple[Any, Tree]:
    """What a loss function returned, checked."""
    paired = isinstance(result, tuple | list) and len(result) == 2
    loss, aux = result if paired else (result, None)
    value = loss.terms[0].value if isinstance(loss, Mark) else loss
    weight = marks.weight_of(loss.terms[0], not rows) if isinstance(loss, Mark) else rows
    if not marks.is_zero(weight) and not (backends.is_array(value) and is_float_scalar(value)):
        found = (
            f"has shape {list(value.shape)} and dtype {value.dtype}"
            if backends.is_array(value)
            else f"is a {type(value).__name__}"
        )
        layers.refuse(
            "loss must return a float scalar array, a px.Mean or px.Sum of one, or (loss, aux), "
            f"but its result {found}"
        )
    return loss, aux


def join_results(layers: Layers, parts: list[tuple[FlatTree, int]]) -> tuple[Tree, list[Tree]]:
    """One result from the microbatches' results and row counts, ready to be sent.

    Marks such as `px.Mean` cannot be sent, so the result has their plain values. The second list
    has each leaf's terms, if any, from which `marked` restores it on every stage.
    """
    for result, rows in parts if len(parts) > 1 else ():
        _check_rows(layers, result, rows)
    whole = combine(layers.where, "result", parts)
    values = [marks.plain(x) if isinstance(x, Mark) else x for x in whole.leaves]
    forms = [
        [(type(t).__name__, t.value if t is not x else 0, marks.weight_of(t)) for t in x.terms]
        if isinstance(x, Mark)
        else None
        for x in whole.leaves
    ]
    return whole.treedef.unflatten(values), forms


def _check_rows(layers: Layers, result: FlatTree, rows: int) -> None:
    """Rows must lie along dimension 0: another one might have their number only by chance."""
    for spec in result.signature.specs:
        if rows and spec.shape and spec.shape[0] != rows:
            layers.refuse(
                f"{tree.show(spec.path, 'result')} is {spec} for a microbatch of {rows} row(s), so "
                "the microbatches cannot be joined. Keep the rows along dimension 0, or if it is "
                "not per-row, return it as a px.Mean or px.Sum."
            )


def marked(value: Any, form: Tree) -> Mark:
    """A leaf of what `join_results` gave, as it was before."""
    terms = [Sum(x) if kind == "Sum" else getattr(marks, kind)(x, n) for kind, x, n in form]
    return marks.joined(terms) if len(terms) > 1 else marks.holding(terms[0], value)
