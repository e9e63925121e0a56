"""One call of a gradient function: its backward pass, and the sums over ranks."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from pxmap import backends, tree
from pxmap.backends import Array, Framework, dtypes
from pxmap.collectives.autodiff import Tape, framework_of
from pxmap.collectives.plan import Flat, Plan, Spec
from pxmap.collectives.reducer import Reducer
from pxmap.collectives.sameness import check_same
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.group import group_of
from pxmap.sharded.borrowing import Borrower
from pxmap.sharded.gradients import early_reducer, reduce_gradient
from pxmap.sharded.parts import Parts
from pxmap.transforms import marks, results
from pxmap.transforms.arguments import argument_name
from pxmap.transforms.marks import Mark, Mean, Sum
from pxmap.transforms.window import Leave, Window
from pxmap.transports.reduction import Reduction
from pxmap.tree import Tree

if TYPE_CHECKING:
    from pxmap.transforms.gradients import Gradient

_SAME = (
    "Under a data axis the differentiated argument must be the same on every rank. For a "
    "gradient with respect to the batch, use the framework's own autodiff."
)


def _first_unfit(plan: Plan) -> Spec | None:
    first = plan.specs[0].backend
    for spec in plan.specs:
        if not dtypes.is_inexact(spec.dtype) or spec.backend is not first or first.name == "numpy":
            return spec
    return None


def _has_float16(plan: Plan) -> bool:
    return any(spec.dtype == dtypes.FLOAT16 for spec in plan.specs)


def _source_of(fn: Any) -> Hashable:
    """What names a loss from step to step, although each step may make the function anew."""
    while inner := getattr(fn, "__wrapped__", None) or getattr(fn, "func", None):
        fn = inner
    return getattr(fn, "__code__", None) or type(fn).__qualname__


class Evaluation:
    """One call of a gradient function."""

    report: Flat  # the loss and aux
    weight: float
    scale: float  # of a microbatch's gradient, in the sum over all
    reducer: Reducer | None = None

    def __init__(self, function: "Gradient", args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, list(args), kwargs
        self.scope = scope.current()
        if self.scope.tape:
            self._refuse(
                "it is inside another px gradient. For the inner one use the framework's own "
                "autodiff, such as torch.autograd.grad or mx.grad."
            )
        self.group = group_of(self.scope.mesh, self.scope.data_axes)
        self.window: Window | None = self.scope.microbatch
        self.rows = 1 if self.scope.rows is None else self.scope.rows
        self._find_params()
        #: What the sum of the ranks' gradients is still to be divided by.
        self.divisor = 1.0

    def _refuse(self, problem: str) -> None:
        raise UsageError(f"{self.function.where}: {problem}")

    def _find_params(self) -> None:
        function, count = self.function, len(self.args)
        self.positions = [i % count for i in function.argnums if -count <= i < count]
        if len(set(self.positions)) < len(function.argnums):
            self._refuse(f"argnums={function.argnums} does not fit {count} positional arguments")
        names = [argument_name(function.names, i) for i in self.positions]
        chosen = tuple(self.args[i] for i in self.positions)
        self.name = f"({', '.join(names)})" if function.several else names[0]
        self.parts = Parts.of(chosen if function.several else chosen[0])
        self.params = params = self.parts.flat
        structure, call = params.structure, self.scope.call
        for i in structure.others:
            x = params.leaves[i]
            if isinstance(x, float | complex | marks.Local) or backends.owner_of(type(x)):
                self._refuse(
                    f"{self.name}{structure.names[i]} is a {type(x).__name__}, not an array. "
                    "To differentiate a module, get its parameters from px.functional."
                )
        if not params.arrays:
            self._refuse(f"{self.name} has no arrays to differentiate")
        if spec := params.plan.memo(_first_unfit):
            self._refuse(
                f"{tree.show(spec.path, self.name)} is {spec.backend.name}'s {spec.dtype}, "
                "but only float arrays of one framework, torch or MLX, can be differentiated. "
                "Pass it in another argument."
            )
        if call and not call.split.isdisjoint(map(id, params.arrays)):
            self._refuse(f"{self.name} holds rows of the batch. {_SAME}")
        framework = framework_of(params)
        assert framework is not None
        self.framework: Framework = framework
        sharded = any(self.parts.layouts)
        #: Ranks sum their gradients during the backward pass, one layer at a time.
        self.layered = sharded and self.scope.gather == "layer"
        gathers = sharded and not self.layered
        self.gathering = self.parts.gathering(only_flat=True) if gathers else None
        if gathers:
            self.borrower = params.plan.memo(Borrower, self.parts.layouts, self.scope.data_axes)

    def run(self) -> tuple[Tree, Tree]:
        window, params, here = self.window, self.params, self.scope
        if window:
            window.check(self.name, params)
        if not self.gathering and (not window or window.last):
            owner = _source_of(self.function.fn)
            self.reducer = early_reducer(self.parts, here.mesh, here.data_axes, owner, bool(window))
        try:
            report, grads = self._differentiate()
        except BaseException:
            if self.reducer:
                self.reducer.abandon()
            raise
        if window:
            pairs = zip(grads, params.plan.specs, strict=True)
            grads = [self.framework.cast(x, spec.dtype) for x, spec in pairs]
        leaves = [marks.plain(x) if isinstance(x, Mark) else x for x in report]
        others = params.structure.others
        parts = self.parts.without(others) if others else self.parts
        return self.report.treedef.unflatten(leaves), parts.rebuild(grads)

    def _differentiate(self) -> tuple[list[Any], list[Array]]:
        """The leaves of the loss and aux, and the gradient, over all ranks and microbatches."""
        window, framework, here = self.window, self.framework, self.scope
        early = self.reducer if self.reducer and self.reducer.overlapping else None
        arrays = self._whole_arrays()
        grads = self._backward(arrays, early)
        if window and early:  # MLX's sums must stay lazy, for the reducer to compute in turn
            grads = [self._with_earlier(k, x) for k, x in enumerate(grads)]
            window.add(framework, [None] * len(grads), self.scale, self.report, self.rows)
            self.report = window.close()[1]
        elif window:
            window.add(framework, grads, self.scale, self.report, self.rows)
            if not window.last:
                raise Leave
            grads, self.report = window.close()
        report, total = self._settle_report()
        if window and isinstance(report[0], Mean):
            self.divisor = total or 1
        if self.reducer:
            return report, self.reducer.finish(grads, self.divisor)
        for k, x in enumerate(grads):
            if x is None:  # unused here, so zero here
                x = framework.zeros(arrays[k].shape, arrays[k])
                grads[k] = framework.cast(x, dtypes.wide(framework.dtype(x))) if window else x
        del arrays
        if self.gathering:
            self.borrower.give_back()
        where, owner = (here.mesh, here.data_axes), _source_of(self.function.fn)
        grads = reduce_gradient(
            framework, self.parts, grads, self.gathering, *where, self.divisor, owner
        )
        return report, grads

    def _with_earlier(self, k: int, gradient: Array | None) -> Array | None:
        """The last microbatch's gradient of one array, joined by those of the others."""
        assert self.window is not None
        total, sums = None, self.window.sums
        if sums:
            total, sums[k] = sums[k], None
        if gradient is None or not self.scale:
            return total
        return self.framework.add_scaled(total, gradient, self.scale)

    def _whole_arrays(self) -> list[Array]:
        """The arrays to differentiate. Microbatches share one gather."""
        if not self.gathering:
            return self.params.arrays
        if self.window and self.window.gathered:
            return self.window.gathered
        arrays = self.borrower.gather(self.parts)
        if self.window:
            self.window.gathered = arrays
        return arrays

    def _backward(self, arrays: list[Array], early: Reducer | None) -> list[Array | None]:
        """This rank's gradient, less what `early` has taken. It also sets `report` and `weight`."""
        constants = [x for i, x in enumerate(self.args) if i not in self.positions], self.kwargs
        framework, tape = self.framework, Tape(self.framework, constants=constants)

        def objective(leaves: list[Array]) -> list[tuple[Array, float]]:
            tape.token = start = leaves[-1]
            leaves = leaves[:-1]
            if early:
                leaves = early.watch(leaves, self._with_earlier if self.window else None)
            loss = self._forward(leaves)
            seed = self._seed(loss)
            if early:
                early.reduction, self.divisor = Reduction(divisor=self.divisor), 1
            tape.cut = not seed
            cleanup.enter_context(tape.replaying())
            roots = [(loss.value, seed)] if seed and backends.is_array(loss.value) else []
            return roots if tape.token is start else [*roots, (tape.token, 0.0)]

        with scope.entered(self.scope._replace(tape=tape)), contextlib.ExitStack() as cleanup:
            token = framework.cast(framework.zeros((), self.params.arrays[0]), dtypes.FLOAT32)
            grads = framework.gradients(objective, [*arrays, token], self._only_copied())
        if not early:  # with the loss, which would cost MLX another trip to its thread
            framework.evaluate([*grads, self.report.leaves[0].value])
        for module, _ in tape.modules.values():
            framework.evaluate(list(module.weights.buffers(batchnorm=True).values()))
        tape.token, tape.modules, tape.constants = None, {}, None
        self.report.evaluate()
        return grads[:-1]

    def _only_copied(self) -> bool:
        if self.gathering:
            return self.gathering.covers_all
        return bool(self.reducer and self.reducer.only_copies)

    def _forward(self, leaves: list[Array]) -> Mark:
        params = self.parts.rebuild(leaves, self.gathering.layouts if self.gathering else None)
        args = self.args.copy()
        for i, value in zip(
            self.positions, params if self.function.several else [params], strict=True
        ):
            args[i] = value
        fn, adapter, aux = self.function.fn, self.scope.adapter, None
        loss = adapter.run(fn, args, self.kwargs) if adapter else fn(*args, **self.kwargs)
        if self.function.has_aux:
            if not isinstance(loss, tuple | list) or len(loss) != 2:
                self._refuse(
                    f"with has_aux it must return (loss, aux), not a {type(loss).__name__}"
                )
            loss, aux = loss
        self.by_rows = not isinstance(loss, Mark)
        self._check_loss(loss)
        loss = Mean(loss, self.rows) if self.by_rows else loss
        self.weight = marks.weight_of(loss, self.scope.placeholder)
        self.report = Flat.of(tree.map(self._reported, (loss, aux)))
        return loss

    def _check_loss(self, loss: Any) -> None:
        value = loss if self.by_rows else loss.value
        if backends.framework_of(value) is self.framework:
            dtype = self.framework.dtype(value)
            if not results.is_scalar(value) or not dtypes.is_inexact(dtype) or dtype.kind == "c":
                self._refuse(f"the loss must be a real scalar, but is {dtype}{list(value.shape)}")
        elif self.by_rows or marks.weight_of(loss):
            hint = " To return more, use has_aux=True." if isinstance(value, tuple) else ""
            self._refuse(
                f"the loss must be a scalar array of {self.framework.name}, "
                f"not a {type(value).__name__}.{hint}"
            )
        weight = getattr(loss, "weight", None)
        if backends.framework_of(weight) is self.framework and self.framework.tracked(weight):
            self._refuse("the weight of a px.Mean is a count and has no gradient; detach it")

    def _reported(self, x: Any) -> Any:
        """A leaf of the loss or aux, detached, and marked if it is to be combined."""
        if isinstance(x, Sum):
            return Sum(backends.detach(x.value))
        if isinstance(x, Mean):
            return Mean(backends.detach(x.value), marks.weight_of(x, self.scope.placeholder))
        x = backends.detach(x)
        floating = dtypes.is_inexact(backends.of(x).dtype(x)) if backends.is_array(x) else False
        scalar = isinstance(x, float) or (floating and results.is_scalar(x))
        return Mean(x, self.rows) if scalar else x

    def _seed(self, loss: Mark) -> float:
        """This rank's share of the loss. Scaling afterwards would be wrong through a collective."""
        self.scale = self.weight
        if self.group.size == 1 or (self.window and not self.layered):
            return float(self.weight > 0)
        if isinstance(loss, Sum):
            self.scale = 1
            return self.weight
        weights: Sequence[float] = self.scope.counts
        if not self.by_rows:
            operation = "value_and_grad of a px.Mean"
            weights = self.group.agree(operation, None, dict, self.weight)
        self.scale = sum(weights)
        if not self.scale:
            return 0
        # A small seed would flush small gradients to 0, but a sum of large ones may overflow.
        if self.params.plan.memo(_has_float16) and not self.layered:
            self.divisor = sum(weights) / max(weights)
            return self.weight / max(weights)
        return self.weight / sum(weights)

    def _settle_report(self) -> tuple[list[Any], float]:
        """The leaves of the loss and aux over all ranks, and the loss's total weight."""
        report, here = self.report, scope.current()
        leaves = report.leaves.copy()
        if self.group.size > 1:
            assert here.call is not None
            rules = results.find_rules(self.function.where, report, None)
            layout = results.describe_rules(report, rules, "(loss, aux)")
            compared = here.call.compared.issuperset(map(id, self.params.arrays))
            shared = check_same(
                self.group,
                "value_and_grad",
                [self.parts.claim(self.name, self.group, _SAME, compared)],
                here.call.thorough,
                [results.tally(leaves[i], here.placeholder) for i in rules],
                layout,
                lambda: layout,
            )
            for n, i in enumerate(rules):
                leaves[i] = results.settle(self.group, leaves[i], [each[n] for each in shared])
        return leaves, marks.weight_of(leaves[0])
