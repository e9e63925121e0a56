"""`value_and_grad` and `grad`: the one place where a transform's context becomes communication."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from pxmap import backends, tree
from pxmap.backends import Array, Backend, dtypes, eager, generators
from pxmap.backends.accumulator import Accumulator
from pxmap.backends.losses import Reading
from pxmap.collectives import provenance
from pxmap.collectives.autodiff import Tape, framework_of
from pxmap.collectives.consistency import Replicated, check_replicated
from pxmap.collectives.flat_tree import FlatTree, Layouts, Signature, Spec
from pxmap.collectives.reducer import GradReducer
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.group import group_of
from pxmap.mesh.options import is_integer
from pxmap.sharding import origins
from pxmap.sharding.array import wrap
from pxmap.sharding.gradients import TreeReducer
from pxmap.sharding.heterogeneous import device_kinds
from pxmap.transforms import marks, results, swap_check, trials, weighing
from pxmap.transforms.base import Function, Splitter, Transformed
from pxmap.transforms.marks import Mark, Sum, Weight
from pxmap.transforms.microbatches import Leave, Microbatches
from pxmap.transforms.observation import Observation
from pxmap.transforms.step_plan import argument_name
from pxmap.transforms.swap_check import source_of
from pxmap.transforms.weighing import Note, Restart, Seeding, Weighing
from pxmap.tree import Tree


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
    """
    if f is None:
        return functools.partial(value_and_grad, argnums=argnums, has_aux=has_aux, check=check)
    return _differentiate(f, argnums, has_aux, True, check)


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

    def __init__(
        self, fn: Function, argnums: Any, has_aux: bool, with_value: bool, check: bool
    ) -> None:
        super().__init__(fn)
        self.several = isinstance(argnums, tuple | list)
        self.argnums = tuple(argnums) if self.several else (argnums,)
        if not all(map(is_integer, self.argnums)) or not self.argnums:
            raise UsageError(f"argnums is an int or a tuple of ints, not {argnums!r}")
        self.has_aux, self.with_value, self.check = has_aux, with_value, check

    @eager
    @direct.entry
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = GradientCall(self, args, kwargs)
        with origins.differentiating(call.params.arrays):
            (loss, aux), grads = call.run()
        if self.with_value:
            return (loss, aux) if self.has_aux else loss, grads
        return (grads, aux) if self.has_aux else grads


_SAME = (
    "Under a data axis the differentiated argument must be the same on every rank. For a "
    "gradient with respect to the batch, use the framework's own autodiff."
)


def _first_unfit(plan: Signature) -> Spec | None:
    first = plan.specs[0].backend
    for spec in plan.specs:
        if not dtypes.is_inexact(spec.dtype) or spec.backend is not first or first.name == "numpy":
            return spec
    return None


def _on_stages(_: Signature, layouts: Layouts) -> set[int]:
    """The arrays that lie on one stage of a pipeline. The other stages never use them."""
    return {k for k, x in enumerate(layouts) if x and any(cut.kind == "stage" for cut in x.splits)}


class GradientCall:
    weighing: Weighing
    #: This part's loss and aux, and how the loss was weighed.
    report: FlatTree
    note: Note
    #: While the graph lives: the loss as the function returned it, and what is known of its terms.
    given: Any
    reading: Reading | None
    scalars: Any
    seeding: Seeding

    def __init__(self, function: Gradient, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, list(args), kwargs
        self.scope = scope.current()
        if self.scope.tape:
            self._refuse(
                "it is inside another px gradient. For the inner one use the framework's own "
                "autodiff, such as torch.autograd.grad or mx.grad."
            )
        self.group = group_of(self.scope.mesh, self.scope.roles.data)
        self.microbatches: Microbatches | None = self.scope.microbatch
        self.rows = 1 if self.scope.rows is None else self.scope.rows
        self.owner = source_of(function.fn)
        self._find_params()
        where, wide = (self.scope.mesh, self.scope.roles.data), bool(self.microbatches)
        self.reducer = TreeReducer(self.params, *where, self.owner, self.layered, wide)

    def _refuse(self, problem: str) -> NoReturn:
        raise UsageError(f"{self.function.where}: {problem}")

    def _find_params(self) -> None:
        function, count = self.function, len(self.args)
        self.positions = [i % count for i in function.argnums if -count <= i < count]
        if len(set(self.positions)) < len(function.argnums):
            self._refuse(f"argnums={function.argnums} does not fit {count} positional arguments")
        names = [argument_name(function.names, i) for i in self.positions]
        chosen = tuple(self.args[i] for i in self.positions)
        self.name = f"({', '.join(names)})" if function.several else names[0]
        self.parts = FlatTree.of(chosen if function.several else chosen[0])
        self.params = params = self.parts
        structure, call = params.signature, self.scope.call
        for i in structure.others:
            x = params.leaves[i]
            if isinstance(x, float | complex | marks.Local) or backends.owner_of(type(x)):
                self._refuse(
                    f"{self.name}{structure.names[i]} is a {type(x).__name__}, not an array. "
                    "To differentiate a module, get its parameters from px.functional."
                )
        if not params.arrays:
            self._refuse(f"{self.name} has no arrays to differentiate")
        if spec := params.signature.derived(_first_unfit):
            self._refuse(
                f"{tree.show(spec.path, self.name)} is {spec.backend.name}'s {spec.dtype}, "
                "but only float arrays of one framework, torch or MLX, can be differentiated. "
                "Pass it in another argument."
            )
        if call and not call.split.isdisjoint(map(id, params.arrays)):
            self._refuse(f"{self.name} holds rows of the batch. {_SAME}")
        framework = framework_of(params)
        assert framework is not None
        self.framework: Backend = framework
        sharded = any(self.parts.layouts)
        #: Ranks sum their gradients during the backward pass, one layer at a time.
        self.layered = sharded and self.scope.gather == "layer"

    def run(self) -> tuple[Tree, Tree]:
        """The loss and aux, and the gradient, of the whole batch."""
        here, microbatches = self.scope, self.microbatches
        if microbatches:
            microbatches.check(self.name, self.params)
        self.weighing = swap_check.weighing_for(self.function.where, self.owner)
        if self.group.size > 1 and device_kinds(self.group):
            self.weighing.by_rows = True  # another framework's ranks could not read the counts
        if here.trial and here.trial.observation:
            self._observe(here.trial.observation)
            raise Leave
        with contextlib.ExitStack() as cleanup:
            while True:
                if self.function.check and not (microbatches and microbatches.gradients > 1):
                    swap_check.check(self.weighing, self._again, self.args)
                # A resumed run must draw what the unbroken one did, whichever of them restarts.
                draws = self.weighing.may_restart and not microbatches and generators.Snapshot()
                try:
                    return self._run()
                except Restart:
                    if microbatches:
                        raise  # `accumulate` starts again from its first
                    if draws:
                        draws.restore()
                    for apply in self.modules:  # their statistics have seen this batch already
                        cleanup.callback(apply.snapshot())

    def _again(self, arrays: dict[int, Array]) -> None:
        """The same call in the present scope, for a check that cannot run the whole step."""
        function = copy.copy(self.function)
        function.fn, args, kwargs = trials.substituted(
            (function.fn, self.args, self.kwargs), arrays
        )
        GradientCall(function, args, kwargs).run()

    def _run(self) -> tuple[Tree, Tree]:
        microbatches, params, here = self.microbatches, self.params, self.scope
        if not microbatches or microbatches.last:
            self.reducer.begin()
        try:
            report, grads = self._differentiate()
        except BaseException:
            self.reducer.abandon()
            raise
        if microbatches:
            pairs = zip(grads, params.signature.specs, strict=True)
            grads = [self.framework.cast(x, spec.dtype) for x, spec in pairs]
        if here.checks:
            here.checks.gradients += 1
        if self.unused:
            provenance.note_unused([grads[k] for k in self.unused])
        leaves = [marks.plain(x) if isinstance(x, Mark) else x for x in report]
        if self.group.size > 1:
            self._note_reduced(report, leaves, grads)
        others = params.signature.others
        parts = self.parts.without(others) if others else self.parts
        return self.report.treedef.unflatten(leaves), parts.rebuild(grads)

    def _note_reduced(self, report: list[Any], leaves: list[Any], grads: list[Array]) -> None:
        provenance.note_reduced(grads, "sum" if isinstance(report[0], Sum) else "mean")
        for mark, x, name in zip(report, leaves, self.report.signature.names, strict=True):
            if isinstance(mark, Mark) and backends.is_array(x):
                provenance.note_reduced([x], "sum" if isinstance(mark, Sum) else "mean")
            elif name in self.weighing.aux_totals and self.scope.call:
                self.scope.call.partial_sums.append(x)

    def _differentiate(self) -> tuple[list[Any], list[Array]]:
        """The leaves of the loss and aux, and the gradient, over all ranks and microbatches."""
        microbatches = self.microbatches
        overlapping = self.reducer.overlapping
        arrays, plan = self._whole_arrays(), self.params.signature
        self.seeding = seeding = Seeding(self.scope, self.weighing, plan, overlapping, self.layered)
        grads = self._backward(arrays, seeding.seeds, self.weighing.recording, overlapping)
        notes = [self.note]
        if microbatches:
            grads = self._accumulate(microbatches, grads, lazily=bool(overlapping))
            self.report, notes = microbatches.close(), microbatches.notes
        report, notes = self._settle(notes, self._not_used(grads, overlapping))
        grads, divisor = seeding.corrected(grads, report[0], weighing.is_even(notes))
        late = divisor if backends.is_array(divisor) else None  # the host must not wait for it
        divisor = divisor if late is None else 1
        del arrays
        grads = self.reducer.finish(grads, divisor)
        return report, grads if late is None else [x / late for x in grads]

    def _whole_arrays(self) -> list[Array]:
        """The arrays to differentiate. Microbatches share one gather."""
        if self.microbatches and self.microbatches.gathered:
            return self.microbatches.gathered
        arrays = self.reducer.gather()
        if self.microbatches and self.reducer.gathering:
            self.microbatches.gathered = arrays
        return arrays

    def _backward(
        self,
        arrays: list[Array],
        seeds: Callable[[Mark, Note, bool], Sequence[Weight]],
        recording: Callable[[Backend], Any],
        overlapping: GradReducer | None = None,
    ) -> list[Array | None]:
        """This part's gradient, less what `overlapping` has taken. It sets `report` and `note`.

        `seeds` is as `Seeding.seeds`.
        """
        constants = [x for i, x in enumerate(self.args) if i not in self.positions], self.kwargs
        framework, tape = self.framework, Tape(self.framework, constants=constants)
        tape.check = self.function.check

        def objective(leaves: list[Array]) -> list[tuple[Array, Weight]]:
            tape.token = start = leaves[-1]
            leaves = leaves[:-1]
            if overlapping:
                leaves = overlapping.watch(
                    leaves, self._with_earlier if self.microbatches else None
                )
            with recording(framework) as self.scalars:
                loss, aux = self._forward(leaves)
            self.modules = [apply for apply, _ in tape.modules.values()]
            cleanup.enter_context(tape.replaying())  # a count may lie in a checkpointed region
            loss = self._weigh(loss, aux)
            coupled = tape.token is not start
            pairs = zip(loss.terms, seeds(loss, self.note, coupled), strict=True)
            roots = [(x.value, seed) for x, seed in pairs if not marks.is_zero(seed)]
            roots = [root for root in roots if backends.is_array(root[0])]
            tape.cut = not roots
            return [*roots, (tape.token, 0.0)] if coupled else roots

        with scope.entered(self.scope._replace(tape=tape)), contextlib.ExitStack() as cleanup:
            token = framework.cast(framework.zeros((), self.params.arrays[0]), dtypes.FLOAT32)
            grads = framework.gradients(objective, [*arrays, token], self._only_copied())
        if not overlapping:  # with the loss, which would cost MLX another trip to its thread
            framework.evaluate([*grads, *[term.value for term in self.report.leaves[0].terms]])
        for module in self.modules:
            framework.evaluate(list(module.weights.buffers(batchnorm=True).values()))
        tape.token, tape.modules, tape.constants = None, {}, None
        self.scalars = self.reading = self.given = None  # they lead to the graph
        self.report.evaluate()
        self.note = self.weighing.with_undecided(self.note, self.report)
        if self.scope.call:
            self.note = self.weighing.with_batch(self.note, self.scope.call.columns)
        return grads[:-1]

    def _only_copied(self) -> bool:
        if self.scope.trial and self.scope.trial.observation:
            return True
        return self.reducer.only_copies

    def _forward(self, leaves: list[Array]) -> tuple[Any, Tree]:
        params = self.parts.unflatten(wrap(leaves, self.reducer.layouts))
        args = self.args.copy()
        for i, value in zip(
            self.positions, params if self.function.several else [params], strict=True
        ):
            args[i] = value
        loss, aux = self.scope.run(self.function.fn, args, self.kwargs), None
        if self.function.has_aux:
            if not isinstance(loss, tuple | list) or len(loss) != 2:
                self._refuse(
                    f"with has_aux it must return (loss, aux), not a {type(loss).__name__}"
                )
            loss, aux = loss
        for term in loss.terms if isinstance(loss, Mark) else [loss]:
            self._check_term(term, among_others=isinstance(loss, marks.Terms))
        return loss, aux

    def _check_term(self, term: Any, among_others: bool) -> None:
        value = term.value if isinstance(term, Mark) else term
        if backends.framework_of(value) is self.framework:
            dtype = self.framework.dtype(value)
            if not results.is_scalar(value) or not dtypes.is_inexact(dtype) or dtype.kind == "c":
                self._refuse(f"the loss must be a real scalar, but is {dtype}{list(value.shape)}")
        elif term is value or not (among_others or marks.is_zero(marks.weight_of(term))):
            hint = " To return more, use has_aux=True." if isinstance(value, tuple) else ""
            self._refuse(
                f"the loss must be a scalar array of {self.framework.name}, "
                f"not a {type(value).__name__}.{hint}"
            )
        weight = getattr(term, "weight", None)
        if backends.framework_of(weight) is self.framework and self.framework.tracked(weight):
            self._refuse("the weight of a px.Mean is a count and has no gradient; detach it")

    def _weigh(self, given: Any, aux: Tree) -> Mark:
        self.given = given
        loss, self.note, self.reading = self.weighing.weigh(given, self.rows, self.scalars)
        self.report, self.note = self.weighing.report(loss, aux, self.note)
        return loss

    def _accumulate(
        self, microbatches: Microbatches, grads: list[Array | None], lazily: bool
    ) -> list[Array | None]:
        """Add this microbatch's gradient. After the last, return the sums."""
        microbatches.reports.append((self.report, self.rows))
        microbatches.notes.append(self.note)
        accumulator = self._accumulator(microbatches)
        for k in range(len(grads)):
            accumulator.add(k, grads[k], self.seeding.scale)
            grads[k] = None
        if not lazily:  # or MLX's sums must stay lazy, for the reducer to compute in turn
            self.framework.evaluate(list(accumulator.sums.values()))
        if not microbatches.last:
            raise Leave
        return list(map(accumulator.take, range(len(grads))))

    def _accumulator(self, microbatches: Microbatches) -> Accumulator:
        if microbatches.accumulator is None:
            microbatches.accumulator = Accumulator(self.framework.add_scaled)
        return microbatches.accumulator

    def _with_earlier(self, k: int, gradient: Array) -> Array | None:
        """The last microbatch's gradient of one array, joined by those of the others."""
        assert self.microbatches is not None
        return self._accumulator(self.microbatches).take(k, gradient, self.seeding.scale)

    def _not_used(self, grads: list[Array | None], overlapping: GradReducer | None) -> set[int]:
        """The weights for which torch would leave this rank's gradient at None."""
        if self.framework.name != "torch" or type(None) not in map(type, grads):
            return set()
        found = {k for k, x in enumerate(grads) if x is None}
        found -= overlapping.given if overlapping else set()
        return found - self.params.signature.derived(_on_stages, self.parts.layouts)

    def _settle(self, notes: list[Note], unused: set[int]) -> tuple[list[Any], list[Note]]:
        """The leaves of the loss and aux over all ranks, and the notes of all parts, reviewed.

        It sets `unused`, the weights that no rank used.
        """
        report, here = self.report, scope.current()
        leaves, self.unused = report.leaves.copy(), unused
        if self.group.size > 1:
            assert here.call is not None
            rules = results.find_rules(self.function.where, report, None)
            layout = results.describe_rules(report, rules, "(loss, aux)")
            compared = here.call.compared.issuperset(map(id, self.params.arrays))
            own = [leaves[i] for i in rules]
            tallies = [results.tally(mark, here.placeholder) for mark in own]
            shared = check_replicated(
                self.group,
                "value_and_grad",
                [Replicated(self.name, self.parts, _SAME, compared)],
                here.call.full_check,
                (tallies, list(map(tuple, notes)), self.unused),
                layout,
                lambda: layout,
            )
            all_tallies, all_notes, all_unused = zip(*shared, strict=True)
            notes = [Note(*note) for each in all_notes for note in each]
            self.unused = set.intersection(*all_unused)
        if len(notes) > 1:
            self.weighing.review(notes, self.seeding.allows_uneven)
        if self.group.size > 1:
            settled = results.settle(self.group, own, all_tallies, here.placeholder)
            for i, mark in zip(rules, settled, strict=True):
                leaves[i] = mark
        return leaves, notes

    def _observe(self, observation: Observation) -> None:
        """In a trial: record the loss, its terms and aux, and a sample of the gradient."""
        arrays = self._whole_arrays()
        lean = observation.lean(self.params.signature)

        def seeds(loss: Mark, *_: object) -> list[Weight]:
            observation.add_graph(self.framework, self.given, self.rows, self.reading, self.scalars)
            return [0] * len(loss.terms) if lean else observation.seeds(loss, self.rows)

        recorder = self.framework.losses
        grads = self._backward(arrays, seeds, lambda _: recorder.recording(lean))
        # The next gather ends any loan: ending it while `arrays` lives would stop all later ones.
        observation.add_report(self.report, self.rows, self.weighing.aux_by_count)
        if not lean:
            with trials.unwatched():
                observation.add_gradient(self.name, self.params.signature.specs, arrays, grads)
