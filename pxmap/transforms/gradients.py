"""`value_and_grad` and `grad`: the one place where a transform's context becomes communication."""

import functools
from collections.abc import Sequence
from typing import Any

from pxmap import tree
from pxmap.backends import eager
from pxmap.errors import UsageError
from pxmap.mesh import direct
from pxmap.mesh.options import is_integer
from pxmap.sharding import origins
from pxmap.transforms.base import Function, Splitter, Transformed
from pxmap.transforms.gradient_call import GradientCall
from pxmap.transforms.marks import Mark, Sum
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
