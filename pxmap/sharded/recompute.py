"""A layer under MLX's autodiff, which keeps every array that a traced value has touched.

So the layer runs on untraced copies, and runs again when its gradient is due.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from pxmap import tree
from pxmap.backends import Array, Framework, dtypes, generators
from pxmap.collectives.autodiff import Tape
from pxmap.collectives.plan import PLAIN_VALUES, Flat, placed
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.sharded.parts import Gathering, Parts

Fetch = Callable[[], list[Array]]


def _floats(flat: Flat, framework: Framework) -> list[int]:
    specs = flat.plan.specs
    return [k for k, s in enumerate(specs) if s.backend is framework and dtypes.is_inexact(s.dtype)]


def _check_transparent(flat: Flat, what: str) -> None:
    for i in flat.structure.others:
        x = flat.leaves[i]
        if not isinstance(x, PLAIN_VALUES) and not callable(x) and type(x).__name__ != "Dtype":
            raise UsageError(
                f"a layer's {tree.show(flat.structure.paths[i], what)} is a {type(x).__name__}, "
                'through which gather="layer" cannot follow gradients on MLX. Pass arrays, or '
                'use gather="step".'
            )


def recomputing(
    parts: Parts,
    gathering: Gathering,
    fetches: tuple[Fetch, Fetch],
    run: Callable[..., Any],
    arguments: tuple[Any, Any],
) -> Any:
    """`run(wholes, *args, **kwargs)`. `fetches` gather for the forward and the backward pass."""
    here = scope.current()
    tape, framework = here.tape, here.tape.framework
    inputs = Flat.of(arguments)
    _check_transparent(inputs, "(args, kwargs)")
    at, own = _floats(inputs, framework), _floats(parts.flat, framework)
    draws = generators.Snapshot()

    def forward(wholes: list[Array], xs: Sequence[Array]) -> Flat:
        args, kwargs = inputs.rebuild(placed(inputs.arrays, at, xs))
        return Flat.of(run(wholes, *args, **kwargs))

    def untraced(wholes: list[Array]) -> list[Array]:
        pairs = zip(wholes, parts.flat.arrays, strict=True)
        return [framework.compact(x) if x is part else x for x, part in pairs]

    with scope.entered(here._replace(tape=None)):
        outputs = forward(untraced(fetches[0]()), [framework.compact(inputs.arrays[k]) for k in at])
    outputs.evaluate()
    _check_transparent(outputs, "result")
    out = _floats(outputs, framework)

    def backward(cotangents: list[Array]) -> list[Array]:
        if not tape.backward:  # its result would be a constant to the enclosing gradient
            raise UsageError(
                "MLX's own autodiff, as in a gradient penalty, reached a layer under "
                'gather="layer", where a gradient has no gradient. Use gather="step".'
            )
        given, inner = cotangents[:-1], Tape(framework)
        if tape.cut and not any(bool((x != 0).any()) for x in given):
            given = []  # a loss of weight 0 may have passed through NaN

        def objective(leaves: list[Array]) -> list[tuple[Array, float]]:
            inner.token = leaves[-1]
            ys = forward(placed(wholes, own, leaves), leaves[len(own) : -1]).arrays
            inner.backward = True
            terms = [(ys[k] * c.conj()).real.sum() for k, c in zip(out, given, strict=False)]
            return [*((term, 1.0) for term in terms), (inner.token, 0.0)]

        wholes, given = untraced(fetches[1]()), list(map(framework.compact, given))
        xs = [wholes[k] for k in own] + [framework.compact(inputs.arrays[k]) for k in at]
        with contextlib.ExitStack() as stack:
            stack.enter_context(scope.entered(here._replace(tape=inner)))
            stack.enter_context(draws.replayed())
            for module in here.call.modules.values() if here.call else ():
                stack.enter_context(module.weights.keeping_buffers())
            grads = framework.gradients(objective, [*xs, framework.compact(cotangents[-1])])
        framework.evaluate(grads)
        summed = gathering.of_some(tuple(own)).scatter_gradient(grads[: len(own)], here.data_axes)
        passed = list(map(framework.compact, grads[len(own) : -1]))
        return [*cotangents[:-1], *summed, *passed, cotangents[-1]]

    # The outputs go in too: what the layer captured gets its gradient through them.
    traced = [outputs.arrays[k] for k in out] + [parts.flat.arrays[k] for k in own]
    traced += [*(inputs.arrays[k] for k in at), tape.token]
    *ys, token = framework.custom(lambda xs: [*xs[: len(out)], xs[-1]], backward, traced, False)
    tape.token = token
    return outputs.rebuild(placed(outputs.arrays, out, ys))
