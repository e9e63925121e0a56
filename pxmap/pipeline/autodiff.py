"""A pipeline's result as the enclosing gradient sees it.

The backward passes have run already, in the schedule's order. The loss is a scalar, so whatever is
then made of it only multiplies their gradients by a number. That is done when the enclosing
backward pass arrives.
"""

from collections.abc import Sequence
from typing import Any, NoReturn, cast

from pxmap import backends
from pxmap.backends import Array, Backend, dtypes
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.pipeline import batches
from pxmap.pipeline.execution import Gradients, Outcome
from pxmap.pipeline.interpreter import Task
from pxmap.pipeline.operands import floats
from pxmap.transforms.marks import Mean
from pxmap.transforms.weighing import seeds

_NATIVE = "native autodiff cannot see through pipeline. Give it a loss=, and use px.value_and_grad."
_OUTPUT = (
    "pipeline: only the value of its loss= has a gradient, because each backward pass starts as "
    "soon as its microbatch is through. Move into loss= what is computed from the output or the "
    "aux, or detach them."
)


def with_gradient(
    task: Task, given: Sequence[FlatTree], loss: Any, outcome: Outcome, gradients: Gradients
) -> Any:
    """The loss, such that an enclosing gradient that weighs it as usual is right.

    `given` has the parameters, the input and the target, as the caller passed them.
    """
    form, framework = outcome.forms[0], cast(Backend, task.home.backend)
    assert form is not None
    weight = getattr(form, "weight", 0)
    if task.totals:  # this rank's share of the whole batch's loss, as a mean over its rows
        (totals, all_rows), terms = task.totals, batches.marked(loss, form).terms
        shares, _ = seeds(terms, 0 if scope.current().placeholder else task.rows, all_rows, totals)
        correction = all_rows / task.rows
        pairs = zip(terms, shares, strict=True)
        loss = sum((x.value * (share * correction) for x, share in pairs), 0 * loss)
    else:
        correction = outcome.assumed / weight if outcome.assumed and weight else 1
    loss = _attach(framework, loss, *_held(task, given, gradients), correction)
    if not task.totals and not outcome.marked[0] and type(form) is Mean:
        framework.losses.label(loss, weight)
    return loss


def _held(
    task: Task, given: Sequence[FlatTree], gradients: Gradients
) -> tuple[list[Array], list[Array | None]]:
    """The differentiated arrays that this stage holds, and their gradients."""
    placement, (params, x, target), grads = task.placement, given, gradients.params
    held = sorted(set(placement.held).intersection(task.params.wanted))
    whole = {k: params.arrays[k] for k in held if k not in placement.owners}
    if whole and placement.group.size > 1:
        placement.add_up(cast(Backend, task.home.backend), whole, grads)
    inputs = [params.arrays[k] for k in held]
    inputs += [x.arrays[k] for k in task.x.wanted] + [target.arrays[k] for k in task.target.wanted]
    return inputs, [*(grads.pop(k, None) for k in held), *gradients.batch]


def _attach(
    framework: Backend,
    loss: Any,
    inputs: list[Array],
    grads: list[Array | None],
    correction: float,
) -> Array:
    """The loss, with `grads` times `correction` as its gradient."""
    tape = scope.current().tape
    if not backends.is_array(loss) or not inputs:
        return loss

    def pull(cotangents: list[Array]) -> list[Array]:
        if not tape.backward or not grads:
            raise UsageError(_NATIVE)
        factor, pulled = backends.number(cotangents[0]) * correction, []
        for x in reversed(inputs):
            grad = grads.pop()  # one at a time, so that the gradient is never held twice
            if grad is None or not factor:  # a loss of weight 0 is cut, even if it is NaN
                grad = framework.zeros(x.shape, x)
            elif factor != 1:
                grad = grad * factor
            same = grad.dtype == x.dtype
            pulled.append(grad if same else framework.cast(grad, framework.dtype(x)))
        return pulled[::-1]

    return framework.custom(lambda _: [loss], pull, inputs, False)[0]


def forbid_gradients(task: Task, given: Sequence[FlatTree], leaves: list[Any]) -> None:
    """Make it an error to differentiate any leaf but the loss, which would give zeros."""
    framework = cast(Backend, task.home.backend)
    chosen = [
        i
        for i in range(1 if task.training else 0, len(leaves))
        if backends.framework_of(leaves[i]) is framework
        and dtypes.is_inexact(framework.dtype(leaves[i]))
    ]
    if not chosen or not framework.recording():
        return
    inputs = [x for flat in given for x in floats(flat, framework).variables]
    inputs = [x for x in inputs if framework.tracked(x) is not False]
    problem = _OUTPUT if scope.current().tape else _NATIVE

    def refuse(_: list[Array]) -> NoReturn:
        raise UsageError(problem)

    if inputs:
        values = [leaves[i] for i in chosen]
        guarded = framework.custom(lambda _: values, refuse, inputs, False)
        framework.evaluate(guarded)
        for i, x in zip(chosen, guarded, strict=True):
            leaves[i] = x
