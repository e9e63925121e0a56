"""A layer under MLX's autodiff, which keeps every array that a traced value has touched.

So the layer runs on untraced copies, and runs again when its gradient is due.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, Backend, captures, dtypes, generators
from pxmap.collectives.flat_tree import PLAIN_VALUES, FlatTree, placed
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.scope import Tape
from pxmap.sharding.gathering import Gathering

Fetch = Callable[[], list[Array]]

_REPEAT_TOLERANCE = 0.02  # a GPU may add in another order each time


def _floats(flat: FlatTree, framework: Backend) -> list[int]:
    specs = flat.signature.specs
    return [k for k, s in enumerate(specs) if s.backend is framework and dtypes.is_inexact(s.dtype)]


def _check_transparent(flat: FlatTree, what: str) -> None:
    for i in flat.signature.others + flat.signature.sharded:
        x = flat.leaves[i]
        if not isinstance(x, PLAIN_VALUES) and not callable(x) and type(x).__name__ != "Dtype":
            raise UsageError(
                f"a layer's {tree.show(flat.signature.paths[i], what)} is a {type(x).__name__}, "
                'through which gather="layer" cannot follow gradients on MLX. Pass arrays, or '
                'use gather="step".'
            )


def _held_arrays(mlx: Backend, run: Callable[..., Any]) -> dict[int, Array]:
    """The MLX arrays in the layer's attributes, and in what it captures."""
    found = captures.reachable(run, lambda cls: backends.of_type(cls) is mlx, _is_outside)
    return {id(x): x for x in found}


def _is_outside(x: Any) -> bool:
    """pxmap's own records lead to every other layer, and hold nothing that this one could write."""
    return str(type(x).__module__).startswith("pxmap.")


def _forbid_gradient(framework: Backend, x: Array, token: Array) -> None:
    """Make it an error for the loss to depend on an array that a layer has left behind."""

    def refuse(_: list[Array]) -> list[Array]:
        raise UsageError(
            f"the loss uses an array of shape {list(x.shape)} that a layer stored in a list, a "
            'dict or an object. Under gather="layer" on MLX it would get no gradient. Return it '
            'from the layer, or use gather="step".'
        )

    x[...] = framework.custom(lambda xs: xs[:1], refuse, [framework.copy(x), token], False)[0]


def _check_repeated(framework: Backend, first: Array, second: Array) -> None:
    a, b = (
        np.nan_to_num(np.abs(framework.host(x)).astype(float), posinf=0) for x in (first, second)
    )
    if a.shape != b.shape or np.linalg.norm(a - b) > _REPEAT_TOLERANCE * np.linalg.norm(a):
        raise UsageError(
            'under gather="layer" MLX runs each layer again for its gradient, and one gave another '
            "result the second time. If it draws from a generator object of its own, use a global "
            'generator, or pass that one to the step. If it has other state, use gather="step".'
        )


def recomputing(
    parts: FlatTree,
    gathering: Gathering,
    fetches: tuple[Fetch, Fetch],
    run: Callable[..., Any],
    arguments: tuple[Any, Any],
) -> Any:
    """`run(wholes, *args, **kwargs)`. `fetches` gather for the forward and the backward pass."""
    here = scope.current()
    assert here.tape is not None
    tape, framework = here.tape, here.tape.framework
    inputs = FlatTree.of(arguments)
    _check_transparent(inputs, "(args, kwargs)")
    at, own = _floats(inputs, framework), _floats(parts, framework)
    draws = generators.Snapshot()

    def forward(wholes: list[Array], xs: Sequence[Array]) -> FlatTree:
        args, kwargs = inputs.rebuild(placed(inputs.arrays, at, xs))
        return FlatTree.of(run(wholes, *args, **kwargs))

    def untraced(wholes: list[Array]) -> list[Array]:
        pairs = zip(wholes, parts.arrays, strict=True)
        return [framework.compact(x) if x is part else x for x, part in pairs]

    # What the layer does besides returning arrays is looked into only in full checks.
    held = (
        _held_arrays(framework, run)
        if (full_check := bool(here.call and here.call.full_check))
        else {}
    )
    copies = untraced(fetches[0]()), [framework.compact(inputs.arrays[k]) for k in at]
    with scope.entered(here._replace(tape=None)):
        outputs = forward(*copies)
    modules = here.call.modules.values() if here.call and full_check else ()
    buffers = {id(x) for each in modules for x in each.weights.buffers(batchnorm=True).values()}
    stored = [
        x
        for i, x in (_held_arrays(framework, run) if full_check else {}).items()
        if i not in held and i not in buffers and framework.tracked(x) is not False
        if cast(Any, framework).is_computed_from(x, [*copies[0], *copies[1]])
    ]
    del copies, held
    outputs.evaluate()
    _check_transparent(outputs, "result")
    out = _floats(outputs, framework)
    firsts = [framework.copy(outputs.arrays[k]) for k in out] if full_check else []

    def backward(cotangents: list[Array]) -> list[Array]:
        if not tape.backward:  # its result would be a constant to the enclosing gradient
            raise UsageError(
                "MLX's own autodiff, as in a gradient penalty, reached a layer under "
                'gather="layer", where a gradient has no gradient. Use gather="step".'
            )
        given, inner, again = cotangents[:-1], Tape(framework), list[Array]()
        if tape.cut and not any(bool((x != 0).any()) for x in given):
            given = []  # a loss of weight 0 may have passed through NaN

        def objective(leaves: list[Array]) -> list[tuple[Array, float]]:
            inner.token = leaves[-1]
            ys = forward(placed(wholes, own, leaves), leaves[len(own) : -1]).arrays
            inner.backward = True
            again[:] = [ys[k] for k in out] if full_check and given else []
            terms = [(ys[k] * c.conj()).real.sum() for k, c in zip(out, given, strict=False)]
            return [*((term, 1.0) for term in terms), (inner.token, 0.0)]

        wholes, given = untraced(fetches[1]()), list(map(framework.compact, given))
        xs = [wholes[k] for k in own] + [framework.compact(inputs.arrays[k]) for k in at]
        with contextlib.ExitStack() as stack:
            stack.enter_context(scope.entered(here._replace(tape=inner)))
            stack.enter_context(draws.replayed())
            for module in here.call.modules.values() if here.call else ():
                stack.enter_context(cast(Any, module.weights).keeping_buffers())
            grads = framework.gradients(objective, [*xs, framework.compact(cotangents[-1])])
        framework.evaluate([*grads, *again])
        for first, second in zip(firsts, again, strict=False):
            _check_repeated(framework, first, second)
        summed = gathering.of_some(tuple(own)).scatter_gradient(grads[: len(own)], here.roles.data)
        passed = list(map(framework.compact, grads[len(own) : -1]))
        return [*cotangents[:-1], *summed, *passed, cotangents[-1]]

    # The outputs go in too: what the layer captured gets its gradient through them.
    traced = [outputs.arrays[k] for k in out] + [parts.arrays[k] for k in own]
    traced += [*(inputs.arrays[k] for k in at), tape.token]
    *ys, token = framework.custom(lambda xs: [*xs[: len(out)], xs[-1]], backward, traced, False)
    tape.token = token
    for x in stored:
        _forbid_gradient(framework, x, token)
    return outputs.rebuild(placed(outputs.arrays, out, ys))
