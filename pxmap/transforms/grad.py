"""`value_and_grad` and `grad`: the one place where a transform's context becomes communication."""

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from pxmap import backends, tree
from pxmap.backends import Array, Backend, dtypes, eager, generators
from pxmap.collectives import provenance
from pxmap.collectives.buckets import BucketPlan
from pxmap.collectives.consistency import Replicated, check_replicated
from pxmap.collectives.flat_tree import FlatTree, Signature, picker, placed
from pxmap.collectives.reducer import GradReducer
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.group import Group, group_of
from pxmap.mesh.options import is_integer
from pxmap.mesh.scope import Tape
from pxmap.runtime import runtime
from pxmap.sharding import origins
from pxmap.sharding.array import wrap
from pxmap.sharding.gathering import TreeReducer
from pxmap.sharding.heterogeneous import device_kinds, equalized
from pxmap.transforms import marks, results, swap_check, trials
from pxmap.transforms.base import Function, Splitter, Transformed
from pxmap.transforms.marks import Mark, Mean, Sum, Weight
from pxmap.transforms.microbatches import Leave, Microbatches, microbatches_in
from pxmap.transforms.step_plan import argument_name
from pxmap.transforms.swap_check import source_of
from pxmap.transforms.trials import Observation
from pxmap.transforms.weighing import FROM_DATA, Note, Restart, Weighing, is_counted, is_even, seeds
from pxmap.transport.reduction import Reduction
from pxmap.tree import Tree

_SAME = (
    "Under a data axis the differentiated argument must be the same on every rank. For a "
    "gradient with respect to the batch, use the framework's own autodiff."
)
_ONE_LOSS = (
    "Along a context axis every rank needs the same loss. It may use a value that a block has "
    "stored, which covers only this rank's positions: return that value from the block."
)
# Rescaling a larger gradient costs more than asking for the counts does.
_RESCALED_BYTES = 2**20
_first, _weight = operator.itemgetter(0), operator.attrgetter("weight")


@eager
def value_and_grad(
    f: Function | None = None,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    check: bool = True,
) -> Function:
    """A function that returns `f`'s loss and its gradient, on torch or MLX.

    Inside `pmap` or `accumulate`, both are those of the whole batch, and equal on every rank.

    Args:
        f: returns a scalar that is a mean over rows, or on torch over tokens; or a `px.Mean`, a
            `px.Sum`, or a sum of those.
        argnums: the position of the argument to differentiate, or several for a tuple.
        has_aux: `f` returns `(loss, aux)`, and the result is `((loss, aux), gradient)`. Float
            scalars, `px.Mean` and `px.Sum` in `aux` are combined; other arrays stay per-row.
        check: on a step's first call, test in trial runs that the parts of the batch give the
            whole's gradient, and raise if not. Turn it off for a loss that is meant to see only
            its own part.

    **Losses.** Each part counts by its share of what the loss is a mean over. A regulariser may be
    added. On torch, pxmap finds the count in `ignore_index`, class weights, `x[mask].mean()`, `(x *
    mask).sum() / mask.sum()` and sums of those. On MLX such a loss must be a `px.Mean`, unless all
    rows have the same mask. A part of weight zero is left out, even if it is NaN.

    **Aux.** A float scalar must be a mean over the rows or over the loss's tokens; a maximum is
    refused. An integer scalar is this rank's own inside the step, and the whole batch's count if
    the step returns it as it is.

    **Gradients** are yours to keep or change. Half types are summed in float32.

    - A leaf that no rank uses gets zeros, which a torch optimizer skips.
    - The differentiated argument must be the same on every rank. For a gradient with respect to the
      batch, or inside a gradient, use the framework's own autodiff. Through synchronised BatchNorm,
      that needs equal row counts.
    - `backward()` or `mx.grad` inside `pmap` gives this rank's gradient; pass it to `px.pmean`.
      From outside they cannot see through a transform, and raise.
    - Autocast and non-reentrant activation checkpointing work.

    **The swap check** runs the step up to its gradient on a few sets of rows, with dropout off. The
    loss, its terms, `aux` and a sample of the gradient must add up over two halves, A and B. Where
    noise blurs that, AB + BA must equal AA + BB. Generators, arguments and modules are put back
    afterwards, and a step that fails raises on every rank before any update.

    - A step with a collective is compared between one rank and several instead. One that calls
      `px.axis_index` or `px.axis_size`, or sends to particular ranks, is not checked.
    - It runs again when a `bool` or `str` argument takes a new value, a `float` one leaves 0,
      padding first appears, or on torch the loss gains a term. It also does after a gradient of 0,
      and when the row counts change if rows interact in groups.
    - A step that is wrapped anew in each iteration is checked once, unless it captures new values.
    - For a step's later gradients, only the loss runs again, since weights may have been updated.
    - Parts of one row run in pairs, and with over 256 MiB of weights, without a backward pass.
    """
    if f is None:
        return functools.partial(value_and_grad, argnums=argnums, has_aux=has_aux, check=check)
    return _differentiate(f, argnums, has_aux, True, check)


@eager
def grad(
    f: Function | None = None,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    check: bool = True,
) -> Function:
    """`value_and_grad` without the loss: it gives `gradient`, or `(gradient, aux)`."""
    if f is None:
        return functools.partial(grad, argnums=argnums, has_aux=has_aux, check=check)
    return _differentiate(f, argnums, has_aux, False, check)


def _differentiate(
    f: Function, argnums: Any, has_aux: bool, with_value: bool, check: bool
) -> Function:
    if not isinstance(f, Splitter):
        return Gradient(f, argnums, has_aux, with_value, check)
    # The gradient moves inside, where it can be reduced once and saves memory.
    if f.out_axes is None or isinstance(f.out_axes, str):
        loss_rule = aux_rules = f.out_axes
    elif has_aux and isinstance(f.out_axes, tuple | list) and len(f.out_axes) == 2:
        loss_rule, aux_rules = f.out_axes
    else:
        loss_rule = aux_rules = 0
    if loss_rule not in (None, "mean", "sum") or {"max", "min"} & set(tree.leaves(aux_rules)):
        raise UsageError(
            f'a gradient of {f.where} needs the loss combined by "mean" or "sum", and no "max" '
            f'or "min" in aux, but out_axes is {f.out_axes!r}'
        )
    inner = f.fn if isinstance(f.fn, Splitter) else _marking_sums(f.fn, f.out_axes)
    rest = tree.map(lambda rule: None if rule == "sum" else rule, aux_rules)
    out_axes = None if not has_aux else ((None, rest), None) if with_value else (None, rest)
    return f.around(_differentiate(inner, argnums, has_aux, with_value, check), out_axes=out_axes)


def _marking_sums(fn: Function, out_axes: Tree) -> Function:
    if "sum" not in tree.leaves(out_axes):
        return fn

    @functools.wraps(fn)
    def marked(*args: Any, **kwargs: Any) -> Any:
        leaves, treedef = tree.flatten(fn(*args, **kwargs))
        rules = tree.spread(out_axes, treedef.paths(), "out_axes", "result")
        return treedef.unflatten(
            Sum(x) if rule == "sum" and not isinstance(x, Mark) else x
            for x, rule in zip(leaves, rules, strict=True)
        )

    return marked


class Gradient(Transformed):
    kind = "value_and_grad"
    checked_options = "fn", "argnums", "has_aux"

    def __init__(
        self,
        fn: Function,
        argnums: int | Sequence[int],
        has_aux: bool,
        with_value: bool,
        check: bool,
    ) -> None:
        super().__init__(fn)
        self.several = isinstance(argnums, tuple | list)
        self.argnums: tuple[Any, ...] = (*argnums,) if self.several else (argnums,)  # type: ignore[misc]
        if not all(map(is_integer, self.argnums)) or not self.argnums:
            raise UsageError(f"argnums is an int or a tuple of ints, not {argnums!r}")
        self.has_aux, self.with_value, self.check = has_aux, with_value, check

    @eager
    @direct.entry
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if run := runtime.thread.compiled:
            (loss, aux), grads = run.gradient(self, args, kwargs)
        else:
            (loss, aux), grads = self.evaluate(args, kwargs)
        if self.with_value:
            return (loss, aux) if self.has_aux else loss, grads
        return (grads, aux) if self.has_aux else grads

    def evaluate(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Tree, Tree]:
        call = GradientCall(self, args, kwargs)
        with origins.differentiating(call.params.arrays):
            return call.run()


class GradientCall:
    """One call of a gradient function: weigh the loss, seed the backward pass, accumulate, reduce.

    Under `accumulate` there is one for each microbatch, and all but the last end in `Leave`.
    """

    weighing: Weighing
    seeding: "Seeding"
    #: This part's loss and aux, and how the loss was weighed.
    report: FlatTree
    note: Note
    #: The `px.functional` modules that the loss called.
    modules: Sequence[scope.Applied] = ()
    #: The positions of the weights that no rank used.
    unused: set[int]
    equalize: Callable[[Tree], Tree] | None = None
    #: The ranks that have shared the work on this rank's rows, if any.
    context: Group | None = None

    def __init__(self, function: Gradient, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.scope = here = scope.current()
        for hook in here.hooks:
            hook.gradient(function, args, kwargs)
        if here.tape:
            self._refuse(
                "it is inside another px gradient. For the inner one use the framework's own "
                "autodiff, such as torch.autograd.grad or mx.grad."
            )
        self.group = group_of(here.mesh, here.roles.data)
        self.microbatches, self.checks = microbatches_in(here), swap_check.checks_in(here)
        self.rows = 1 if here.rows is None else here.rows
        self.owner = source_of(function.fn)
        self.params = params = self._find_params()
        self.framework = params.signature.specs[0].backend
        #: Ranks sum their gradients during the backward pass, one layer at a time.
        self.layered = here.gather == "layer" and bool(params.signature.sharded)
        self.reducer = TreeReducer(
            params, here.mesh, here.roles.data, self.owner, self.layered, bool(self.microbatches)
        )

    def _refuse(self, problem: str) -> NoReturn:
        raise UsageError(f"{self.function.where}: {problem}")

    def _find_params(self) -> FlatTree:
        function, count = self.function, len(self.args)
        self.positions, names = list[int](), []
        for i in function.argnums:
            if not -count <= i < count or i % count in self.positions:
                self._refuse(
                    f"argnums={function.argnums} does not fit {count} positional arguments"
                )
            self.positions.append(i % count)
            names.append(argument_name(function.names, i % count))
        chosen = tuple(map(self.args.__getitem__, self.positions))
        self.name = f"({', '.join(names)})" if function.several else names[0]
        params, call = FlatTree.of(chosen if function.several else chosen[0]), self.scope.call
        if problem := params.signature.derived(_why_not_differentiable):
            self._refuse(self.name + problem)
        if call and not call.split.isdisjoint(map(id, params.arrays)):
            self._refuse(f"{self.name} holds rows of the batch. {_SAME}")
        return params.loaded()

    def _find_weighing(self) -> swap_check.Checks | None:
        """Set `weighing`, and return the checks that this gradient is subject to, if any."""
        where, microbatches = self.function.where, self.microbatches
        if checks := self.checks if self.checks and self.checks.cuts else None:
            self.weighing = checks.weighing(where, self.owner)
        else:
            self.weighing = Weighing(where, due=False, by_rows=True)
        if device_kinds(self.group):
            self.weighing.by_rows = True  # another framework's ranks could not read the counts
        if not self.function.check or (microbatches and microbatches.gradients > 1):
            return None
        return checks

    def run(self) -> tuple[Tree, Tree]:
        """The loss and aux, and the gradient, of the whole batch."""
        here, microbatches = self.scope, self.microbatches
        if microbatches:
            microbatches.check(self.name, self.params)
        checks = self._find_weighing()
        if here.trial and (observation := trials.observation_in(here)):
            self._observe(observation)
            raise Leave
        undo: list[Callable[[], None]] = []
        try:
            while True:
                if checks and (self.weighing.due or self.weighing.only_for is not None):
                    swap_check.check(checks, self.weighing, self._again, self.args)
                # A resumed run must draw what the unbroken one did, whichever of them restarts.
                draws = not microbatches and self.weighing.may_restart and generators.Snapshot()
                try:
                    return self._attempt()
                except Restart:
                    if microbatches:
                        raise  # `accumulate` starts again from its first
                    if draws:
                        draws.restore()
                    # The modules' statistics have seen this batch, and must not count it twice.
                    undo += [apply.snapshot() for apply in self.modules]
        finally:
            while undo:
                undo.pop()()

    def _again(self, arrays: dict[int, Array]) -> None:
        """The same call in the present scope, for a check that cannot run the whole step."""
        function = copy.copy(self.function)
        function.fn, args, kwargs = trials.substituted(
            (function.fn, self.args, self.kwargs), arrays
        )
        GradientCall(function, args, kwargs).run()

    def _attempt(self) -> tuple[Tree, Tree]:
        """It raises `Restart` on all ranks if the parts turn out to have been weighed wrongly."""
        microbatches, params, reducer = self.microbatches, self.params, self.reducer
        if not microbatches or microbatches.last:
            reducer.begin()
        try:
            self.seeding = seeding = Seeding(
                *(self.scope, self.group, microbatches, self.weighing, params.signature),
                *(reducer.overlapping, self.layered),
            )
            grads, notes = self._backward(None), [self.note]
            if microbatches:
                grads = self._accumulate(microbatches, grads)
                self.report, notes = microbatches.close(), microbatches.notes
            if reducer.overlapping:
                reducer.overlapping.flush(grads)
            report, notes = self._settle(notes, self._not_used(grads))
            grads, divisor = seeding.corrected(grads, report[0], is_even(notes))
            if isinstance(divisor, int | float):
                grads = reducer.finish(grads, divisor)
            else:  # it is on a device, and the host must not wait for it
                grads = [x / divisor for x in reducer.finish(grads, 1)]
        except BaseException:
            reducer.abandon()
            raise
        return self._result(report, grads)

    def _result(self, report: list[Any], grads: list[Array]) -> tuple[Tree, Tree]:
        here, params, signature = self.scope, self.params, self.params.signature
        if self.microbatches and not signature.derived(_is_wide):
            pairs = zip(grads, signature.specs, strict=True)
            grads = [self.framework.cast(x, spec.dtype) for x, spec in pairs]
        if self.checks:
            self.checks.gradients.append(self.weighing)
        params = params.without(signature.others) if signature.others else params
        values = [marks.plain(x) if isinstance(x, Mark) else x for x in report]
        if self.context:
            values, grads = self._averaged(self.context, values, grads)
        if self.equalize:
            values, found = self.equalize((values, params.rebuild(grads)))
            grads = FlatTree.of(found).arrays
        if self.unused:
            provenance.note_unused([grads[k] for k in self.unused])
        if self.group.size > 1 and here.call:
            provenance.note_reduced(here, grads, "sum" if type(report[0]) is Sum else "mean")
            for mark, x, name in zip(report, values, self.report.signature.names, strict=True):
                if isinstance(mark, Mark) and backends.is_array(x):
                    provenance.note_reduced(here, [x], "sum" if type(mark) is Sum else "mean")
                elif name in self.weighing.aux_totals:
                    here.call.partial_sums.append(x)
        return self.report.treedef.unflatten(values), params.rebuild(grads)

    def _averaged(self, group: Group, values: list[Any], grads: list[Array]) -> tuple[Any, Any]:
        """Each rank has differentiated the whole loss through only its own share of the work."""
        values = equalized(group, values)
        loss = Replicated("the loss", FlatTree.of(values[0]), _ONE_LOSS)
        told = check_replicated(group, "value_and_grad", [loss], True, self.unused)
        self.unused, plan = set.intersection(*told), self.params.signature.derived(BucketPlan.of)
        return values, GradReducer(group, plan, self.owner, False).finish(grads, group.size)

    def _whole_arrays(self) -> list[Array]:
        """The arrays to differentiate. Microbatches share one gather."""
        if not (self.microbatches and self.reducer.gathering):
            return self.reducer.gather()
        self.microbatches.gathered = self.microbatches.gathered or self.reducer.gather()
        return self.microbatches.gathered

    def _backward(self, observation: Observation | None) -> list[Array | None]:
        """This part's gradient, less what an overlapping reducer has taken on the way.

        It sets `report` and `note`. With an `observation` it is a trial, which records there.
        """
        here, framework, weighing = self.scope, self.framework, self.weighing
        arrays, args, overlapping = self._whole_arrays(), list(self.args), self.reducer.overlapping
        for i in self.positions:
            args[i] = None
        tape = Tape(framework, constants=(args.copy(), self.kwargs), check=self.function.check)
        tape.context = group_of(here.mesh, here.roles.context) if here.roles.context else None
        lean = observation is not None and observation.lean(self.params.signature)

        def objective(leaves: list[Array]) -> list[tuple[Array, Weight]]:
            tape.token = start = leaves[-1]
            leaves = leaves[:-1]
            if overlapping:
                tape.pace = overlapping.pace if overlapping.on_accelerator else None
                leaves = overlapping.watch(
                    leaves, self._with_earlier if self.microbatches else None
                )
            recording = (
                framework.losses.recording(lean) if observation else weighing.recording(framework)
            )
            with recording as scalars:
                tape.leaves = leaves
                given, aux = self._forward(args.copy(), leaves)
                tape.leaves = ()
            self.modules = list(map(_first, tape.modules.values()))
            tape.begin_backward()  # already now, since a count may lie in a checkpointed region
            loss, note, reading = weighing.weigh(given, self.rows, scalars)
            self.report, self.note = weighing.report(loss, aux, note)
            coupled = tape.token is not start
            if overlapping and tape.pace:
                overlapping.compare_losses()
            if observation is None:
                found = self.seeding.seeds(loss, self.note, coupled)
            else:
                assert scalars is not None
                observation.add_graph(framework, given, self.rows, reading, scalars)
                found = [0] * len(loss.terms) if lean else observation.seeds(loss, self.rows)
            roots = roots_of(loss, found)
            tape.cut = not roots
            return [*roots, (tape.token, 0.0)] if coupled else roots

        token = framework.cast(framework.zeros((), arrays[0]), dtypes.FLOAT32)
        only_copied = observation is not None or self.reducer.only_copies
        with scope.entered(here._replace(tape=tape)):
            try:
                grads = framework.gradients(objective, [*arrays, token], only_copied)
            finally:
                tape.end_backward()
        if framework.is_lazy:
            self._evaluate([] if overlapping else grads)
        self.equalize, self.context = tape.equalize, tape.context
        tape.token, tape.modules, tape.constants = None, {}, None  # they lead to the graph
        self._complete_note()
        if observation and not lean:
            with trials.unwatched():
                self._sample(observation, arrays, grads)
        return grads[:-1]

    def _sample(self, observation: Observation, arrays: list[Array], grads: list[Any]) -> None:
        """Parts differ in size from rank to rank, and must not keep the rest from adding up."""
        alike: dict[tuple[str, ...], list[int]] = {}
        for k, layout in enumerate(self.reducer.layouts):
            alike.setdefault(layout.axes if layout else (), []).append(k)
        for pick in map(picker, alike.values()):
            observation.add_gradient(
                self.name, *map(pick, (self.params.signature.specs, arrays, grads))
            )

    def _complete_note(self) -> None:
        if self.weighing.aux_undecided:
            self.note = self.weighing.with_undecided(self.note, self.report)
        if self.scope.call:
            self.note = self.weighing.with_batch(self.note, self.scope.call.columns)

    def _evaluate(self, grads: list[Array | None]) -> None:
        if grads:  # with the loss, which would cost MLX another trip to its thread
            self.framework.evaluate([*grads, *[term.value for term in self.report.leaves[0].terms]])
        for module in self.modules:
            self.framework.evaluate(list(module.weights.buffers(batchnorm=True).values()))
        self.report.evaluate()

    def _forward(self, args: list[Any], leaves: list[Array]) -> tuple[Any, Tree]:
        """The loss as the function returns it, and aux."""
        function, params = self.function, self.params.unflatten(wrap(leaves, self.reducer.layouts))
        for i, value in zip(self.positions, params if function.several else [params], strict=True):
            args[i] = value
        fn = function.fn if self.weighing.hidden else backends.resumed(function.fn)
        loss, aux = self.scope.run(fn, args, self.kwargs), None
        if function.has_aux:
            if not isinstance(loss, tuple | list) or len(loss) != 2:
                self._refuse(
                    f"with has_aux it must return (loss, aux), not a {type(loss).__name__}"
                )
            loss, aux = loss
        for term in loss.terms if isinstance(loss, Mark) else [loss]:
            if problem := why_not_a_loss(self.framework, term, type(loss) is marks.Terms):
                self._refuse(problem)
        return loss, aux

    def _observe(self, observation: Observation) -> None:
        """In a trial: record the loss, its terms and aux, and a sample of the gradient."""
        self._backward(observation)
        observation.add_report(self.report, self.rows, self.weighing.aux_by_count)

    def _accumulate(
        self, microbatches: Microbatches, grads: list[Array | None]
    ) -> list[Array | None]:
        """Add this microbatch's gradient. After the last, return the sums."""
        microbatches.reports.append((self.report, self.rows))
        microbatches.notes.append(self.note)
        accumulator = microbatches.accumulator_on(self.framework)
        wide = not self.reducer.compute and self.params.signature.derived(_is_wide)
        accumulator.add_all(grads, self.seeding.scale, wide)
        # An overlapping reducer computes lazy sums itself, a bucket at a time.
        if self.framework.is_lazy and not self.reducer.overlapping:
            self.framework.evaluate(list(accumulator.sums.values()))
        if not microbatches.last:
            raise Leave
        return accumulator.take_all(len(self.params.arrays))

    def _with_earlier(self, k: int, gradient: Array) -> Array | None:
        """The last microbatch's gradient of one array, joined by those of the others."""
        assert self.microbatches is not None
        accumulator = self.microbatches.accumulator_on(self.framework)
        return accumulator.take(k, gradient, self.seeding.scale)

    def _not_used(self, grads: list[Array | None]) -> set[int]:
        """The weights for which torch would leave this rank's gradient at None."""
        if not self.framework.records_graph or type(None) not in map(type, grads):
            return set()
        found = {k for k, x in enumerate(grads) if x is None}
        given = self.reducer.overlapping.given if self.reducer.overlapping else ()
        return found.difference(given, self.params.signature.derived(_on_stages))

    def _settle(self, notes: list[Note], unused: set[int]) -> tuple[list[Any], list[Note]]:
        """The leaves of the loss and aux over all ranks, and the notes of all parts, reviewed.

        One handshake carries all of it, and shows that the ranks differentiate the same tree.
        """
        report, here, group = self.report, scope.current(), self.group
        leaves, self.unused = report.leaves.copy(), unused
        if group.size == 1:
            if len(notes) > 1:
                self.weighing.review(notes, self.seeding.allows_uneven)
            return leaves, notes
        assert here.call is not None
        marked, description = results.find_marks(report, "(loss, aux)")
        own, placeholder = list(map(leaves.__getitem__, marked)), here.rows == 0
        told = check_replicated(
            group,
            "value_and_grad",
            [
                Replicated(
                    self.name, self.params, _SAME, False, here.call.has_compared(self.params.arrays)
                )
            ],
            here.call.full_check,
            (results.tally(own, placeholder), list(map(tuple, notes)), unused),
            description,
            description.copy,
        )
        tallies, all_notes, all_unused = zip(*told, strict=True)
        notes = list(map(Note._make, itertools.chain(*all_notes)))
        self.unused = set.intersection(*all_unused)
        self.weighing.review(notes, self.seeding.allows_uneven)
        return placed(leaves, marked, results.settle(group, own, tallies, placeholder)), notes


def _has_float16(signature: Signature) -> bool:
    return any(spec.dtype == dtypes.FLOAT16 for spec in signature.specs)


class Seeding:
    """Seeds one part's backward pass before the other parts' counts are known.

    A seed is the part's share of the loss, which depends on every part's count. There are three
    ways to it, and the cheapest that is right is taken:

    - Take the counts to follow the rows, and rescale the gradient afterwards if they did not.
    - Ask the other ranks for their counts first. It costs a handshake, and is needed where the
      gradient leaves, or meets a collective, during the backward pass.
    - Under `accumulate`, count all microbatches in a pass of their own. Only that serves several
      terms with different counts, or a backward pass that is not linear in its seed.

    `layered` says that ranks sum the gradient layer by layer as it is made.
    """

    #: What the part's gradient is to be multiplied by, and the sum of all then divided by.
    scale: Weight = 1
    divisor: Weight = 1
    #: The seeds assume a total count, which `scale` stands for.
    guessed = False
    #: Whether the gradient will be right if the parts' counts turn out uneven.
    allows_uneven = False

    def __init__(
        self,
        here: scope.Scope,
        group: Group,
        microbatches: Microbatches | None,
        known: Weighing,
        params: Signature,
        reducer: GradReducer | None,
        layered: bool,
    ) -> None:
        self.scope, self.known, self.params, self.layered = here, known, params, layered
        self.reducer = reducer
        self.microbatches, self.group = microbatches, group
        self.rows = 1 if here.rows is None else here.rows
        self.all_rows = self.microbatches.rows if self.microbatches else sum(here.counts) or 1

    def seeds(self, loss: Mark, note: Note, collectives: bool) -> list[Weight]:
        """Each term's seed. `collectives` says whether the forward pass had any."""
        counted: list[Any] = list(filter(is_counted, terms := loss.terms))
        totals = self._totals(counted, len(terms) > 1, note, collectives or self.layered)
        found, assumed = seeds(terms, self.rows, self.all_rows, totals)
        if totals is None and self.allows_uneven and counted:
            self.guessed, self.scale = True, assumed
        self.allows_uneven |= totals is not None
        # A small seed would flush small gradients to 0, but a sum of large ones may overflow.
        if self.params.derived(_has_float16) and not self.layered and not isinstance(loss, Sum):
            boost = self.all_rows / max([1, *self.scope.counts])
            found = [seed * boost for seed in found]
            if self.microbatches:
                self.scale = self.scale / boost
            else:
                self.divisor = boost
        if self.reducer:
            self.reducer.reduction, self.divisor = Reduction(divisor=self.divisor), 1
        return found

    def _totals(
        self, counted: list[Mean], several: bool, note: Note, coupled: bool
    ) -> list[Weight] | None:
        """The total count of each counted term, unless the counts are taken to follow the rows."""
        microbatches = self.microbatches
        if microbatches and microbatches.totals is not None:
            return microbatches.totals
        exact = several or self.known.exact_seeds
        partial = bool(microbatches and microbatches.partial)
        if microbatches and partial and counted and exact:
            microbatches.must_count = True
            raise Restart
        cheap = partial or not (self.reducer or self.params.nbytes > _RESCALED_BYTES)
        self.allows_uneven = cheap and not (coupled or exact)
        # Whether the counts may differ from the rows. All ranks give the same answer.
        from_data = note.unit in FROM_DATA or self.known.unit is not None
        if not (counted if note.unit == "marks" else from_data):
            return None
        if self.group.size == 1 and not partial:
            return [marks.weight_of(term) for term in counted]
        if self.allows_uneven and (partial or not any(map(marks.on_device, map(_weight, counted)))):
            return None
        totals = self._over_ranks(counted or [Mean(0, 0)])
        if self.reducer and not coupled:
            self.reducer.release()
        if partial:  # the other microbatches are taken to be like this one
            totals = [totals[0] * self.all_rows / (sum(self.scope.counts) or 1)]
            self.guessed, self.scale = True, totals[0]
        return totals

    def _over_ranks(self, terms: Sequence[Mean]) -> list[Weight]:
        # Any value will do, but copying a number to a device would make the host wait.
        own = [Mean(count, count) for count in map(marks.weight_of, terms)]
        placeholder = self.scope.placeholder
        with scope.entered(self.scope):  # outside the gradient's tape
            tallies = results.tally(own, placeholder)
            shared = self.group.handshake("value_and_grad of a px.Mean", len(own), dict, tallies)
            totals: list[Any] = results.settle(self.group, own, shared, placeholder)
        return [mark.weight for mark in totals]

    def corrected(
        self, grads: list[Array | None], loss: Mark, even: bool
    ) -> tuple[list[Array | None], Weight]:
        """This rank's gradient and the divisor of the sum, given the whole batch's loss."""
        if not self.guessed or (even and not self.microbatches):
            return grads, self.divisor
        total = next((x.weight for x in loss.terms if type(x) is Mean), 0)
        if self.microbatches:  # they were added up times their scales
            return grads, total + (total == 0)
        if total:
            grads = [x if x is None else x * (self.scale / total) for x in grads]
        return grads, self.divisor


def roots_of(loss: Mark, seeds: Sequence[Weight]) -> list[tuple[Array, Weight]]:
    """Where a backward pass starts: each term's array and seed. A term of seed 0 may be NaN."""
    roots = []
    for term, seed in zip(loss.terms, seeds, strict=True):
        if not marks.is_zero(seed) and backends.is_array(term.value):
            roots.append((term.value, seed))
    return roots


def why_not_a_loss(framework: Backend, term: Any, among_others: bool) -> str | None:
    """What is wrong with a loss, or with one term of it."""
    value = term.value if isinstance(term, Mark) else term
    cls: type = type(value)
    if backends.of_type(cls) is framework:
        dtype = framework.dtype(value)
        if value.shape or not dtypes.is_inexact(dtype) or dtype.kind == "c":
            return f"the loss must be a real scalar, but is {dtype}{list(value.shape)}"
    elif term is value or not (among_others or marks.is_zero(marks.weight_of(term))):
        hint = " To return more, use has_aux=True." if isinstance(value, tuple) else ""
        return f"the loss must be a scalar array of {framework.name}, not a {cls.__name__}.{hint}"
    is_array = isinstance(term, Mean) and backends.framework_of(term.weight) is framework
    if is_array and framework.tracked(term.weight):
        return "the weight of a px.Mean is a count and has no gradient; detach it"
    return None


def _why_not_differentiable(signature: Signature) -> str | None:
    """The rest of a sentence that starts with the tree's name."""
    for i in signature.others:
        cls = signature.types[i]
        if issubclass(cls, float | complex | marks.Local) or backends.owner_of(cls):
            return (
                f"{signature.names[i]} is a {cls.__name__}, not an array. "
                "To differentiate a module, get its parameters from px.functional."
            )
    if not signature.specs:
        return " has no arrays to differentiate"
    first = signature.specs[0].backend
    for spec in signature.specs:
        if not dtypes.is_inexact(spec.dtype) or spec.backend is not first or not first.has_autodiff:
            return (
                f"{tree.show(spec.path)} is {spec.backend.name}'s {spec.dtype}, "
                "but only float arrays of one framework, torch or MLX, can be differentiated. "
                "Pass it in another argument."
            )
    return None


def _is_wide(signature: Signature) -> bool:
    return all(spec.dtype == dtypes.wide(spec.dtype) for spec in signature.specs)


def _on_stages(signature: Signature) -> set[int]:
    """The arrays that lie on one stage of a pipeline. The other stages never use them."""
    layouts = enumerate(signature.layouts)
    return {k for k, x in layouts if x and any(cut.kind == "stage" for cut in x.splits)}
