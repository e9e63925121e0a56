"""`value_and_grad` and `grad`: the one place where a transform's context becomes communication."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from pxmap import backends, tree
from pxmap.backends import Array, Framework, dtypes, eager
from pxmap.collectives.autodiff import Tape, framework_of
from pxmap.collectives.plan import Flat, Plan, Spec
from pxmap.collectives.sameness import check_same
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.group import group_of
from pxmap.mesh.options import is_integer
from pxmap.sharded.gradients import reduce_gradient
from pxmap.sharded.parts import Parts
from pxmap.transforms import marks, results
from pxmap.transforms.arguments import argument_name
from pxmap.transforms.base import Function, Splitter, Transformed
from pxmap.transforms.marks import Mark, Mean, Sum
from pxmap.transforms.window import Leave, Window
from pxmap.tree import Tree

_SAME = (
    "Under a data axis the differentiated argument must be the same on every rank. For a "
    "gradient with respect to the batch, use the framework's own autodiff."
)


def value_and_grad(
    f: Function | None = None, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """A function that returns `f`'s loss and its gradient, on torch or MLX.

    Inside `pmap` or `accumulate`, both are those of the whole batch, and equal on every rank.

    Args:
        f: returns a scalar that is a mean over rows, a `px.Mean` or a `px.Sum`.
        argnums: the position of the argument to differentiate, or several for a tuple.
        has_aux: `f` returns `(loss, aux)`, and the result is `((loss, aux), gradient)`. Float
            scalars, `px.Mean` and `px.Sum` in `aux` are combined; other arrays stay per-row.
    """
    if f is None:
        return functools.partial(value_and_grad, argnums=argnums, has_aux=has_aux)
    return _differentiate(f, argnums, has_aux, with_value=True)


def grad(
    f: Function | None = None, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """`value_and_grad` without the loss: it gives `gradient`, or `(gradient, aux)`."""
    if f is None:
        return functools.partial(grad, argnums=argnums, has_aux=has_aux)
    return _differentiate(f, argnums, has_aux, with_value=False)


def _differentiate(f: Function, argnums: Any, has_aux: bool, with_value: bool) -> Function:
    if not isinstance(f, Splitter):
        return Gradient(f, argnums, has_aux, with_value)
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
    return f.around(_differentiate(inner, argnums, has_aux, with_value), out_axes=out_axes)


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

    def __init__(self, fn: Function, argnums: Any, has_aux: bool, with_value: bool) -> None:
        super().__init__(fn)
        self.several = isinstance(argnums, tuple | list)
        self.argnums = tuple(argnums) if self.several else (argnums,)
        if not all(map(is_integer, self.argnums)) or not self.argnums:
            raise UsageError(f"argnums is an int or a tuple of ints, not {argnums!r}")
        self.has_aux, self.with_value = has_aux, with_value

    @eager
    @direct.entry
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        (loss, aux), grads = _Evaluation(self, args, kwargs).run()
        if self.with_value:
            return (loss, aux) if self.has_aux else loss, grads
        return (grads, aux) if self.has_aux else grads


def _first_unfit(plan: Plan) -> Spec | None:
    first = plan.specs[0].backend
    for spec in plan.specs:
        if not dtypes.is_inexact(spec.dtype) or spec.backend is not first or first.name == "numpy":
            return spec
    return None


def _has_float16(plan: Plan) -> bool:
    return any(spec.dtype == dtypes.FLOAT16 for spec in plan.specs)


class _Evaluation:
    """One call of a gradient function."""

    report: Flat  # the loss and aux
    weight: float
    scale: float  # of a microbatch's gradient, in the sum over all

    def __init__(self, function: Gradient, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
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

    def run(self) -> tuple[Tree, Tree]:
        window, params = self.window, self.params
        if window:
            window.check(self.name, params)
        arrays = self._whole_arrays()
        grads = self._backward(arrays)
        if window:
            window.add(self.framework, grads, self.scale, self.report, self.rows)
            if not window.last:
                raise Leave
            grads, self.report = window.close()
        report, total = self._settle_report()
        if window and isinstance(report[0], Mean):
            self.divisor = total or 1
        for k, x in enumerate(grads):
            if x is None:  # unused here, so zero here
                x = self.framework.zeros(arrays[k].shape, arrays[k])
                wide = dtypes.wide(self.framework.dtype(x))
                grads[k] = self.framework.cast(x, wide) if window else x
        del arrays
        grads = self._reduce(grads)
        leaves = [marks.plain(x) if isinstance(x, Mark) else x for x in report]
        others = params.structure.others
        parts = self.parts.without(others) if others else self.parts
        return self.report.treedef.unflatten(leaves), parts.rebuild(grads)

    def _whole_arrays(self) -> list[Array]:
        """The arrays to differentiate. Microbatches share one gather."""
        if not self.gathering:
            return self.params.arrays
        if self.window and self.window.gathered:
            return self.window.gathered
        arrays = self.gathering.gather(self.params.arrays)
        if self.window:
            self.window.gathered = arrays
        return arrays

    def _backward(self, arrays: list[Array]) -> list[Array | None]:
        """This rank's gradient. It also sets `report`, the loss and aux, and `weight`."""
        constants = [x for i, x in enumerate(self.args) if i not in self.positions], self.kwargs
        framework, tape = self.framework, Tape(self.framework, constants=constants)

        def objective(leaves: list[Array]) -> list[tuple[Array, float]]:
            tape.token = start = leaves[-1]
            loss = self._forward(leaves[:-1])
            seed = self._seed(loss)
            tape.cut = not seed
            cleanup.enter_context(tape.replaying())
            roots = [(loss.value, seed)] if seed and backends.is_array(loss.value) else []
            return roots if tape.token is start else [*roots, (tape.token, 0.0)]

        with scope.entered(self.scope._replace(tape=tape)), contextlib.ExitStack() as cleanup:
            token = framework.cast(framework.zeros((), self.params.arrays[0]), dtypes.FLOAT32)
            grads = framework.gradients(objective, [*arrays, token])
        for module, _ in tape.modules.values():
            framework.evaluate(list(module.weights.buffers(batchnorm=True).values()))
        tape.token, tape.modules, tape.constants = None, {}, None
        self.report.evaluate()
        return grads[:-1]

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

    def _reduce(self, grads: list[Array]) -> list[Array]:
        framework, here = self.framework, self.scope
        grads = reduce_gradient(
            framework, self.parts, grads, self.gathering, here.mesh, here.data_axes, self.divisor
        )
        if self.window:
            pairs = zip(grads, self.params.plan.specs, strict=True)
            return [framework.cast(x, spec.dtype) for x, spec in pairs]
        return grads
