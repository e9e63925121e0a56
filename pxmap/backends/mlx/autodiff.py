"""Gradients through MLX's function transforms."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
from numpy.lib.array_utils import byte_bounds

from pxmap.backends.mlx.arrays import copy, evaluate, view
from pxmap.backends.protocol import Array, Objective, Rule
from pxmap.errors import UsageError

#: For each running gradient: whether its function has called `mx.jvp`.
_called_jvp: list[bool] = []


@contextlib.contextmanager
def _noticing_jvp() -> Iterator[None]:
    """After `mx.jvp`, MLX drops the graph behind any array that is evaluated, and its gradient."""
    jvp = mx.jvp

    def noticed(*args: Any, **kwargs: Any) -> Any:
        _called_jvp[-1:] = [True] if _called_jvp else []
        return jvp(*args, **kwargs)

    _called_jvp.append(False)
    mx.jvp = noticed
    try:
        yield
    finally:
        mx.jvp = jvp
        _called_jvp.pop()


def _refuse_jvp() -> None:
    raise UsageError(
        "the loss calls mx.jvp, and ranks communicate inside it or after it, as for a collective, "
        "BatchNorm, tensor_parallel or a pipeline. MLX would lose the gradient there. Take the "
        "inner derivative with mx.grad or mx.vjp, or by a finite difference."
    )


def recording() -> bool:
    return True


def tracked(x: Array) -> bool | None:
    return None if mx.issubdtype(x.dtype, mx.inexact) else False


def _listed(xs: Array | Sequence[Array]) -> list[Array]:
    return list(xs) if isinstance(xs, list | tuple) else [xs]


def custom(forward: Rule, backward: Rule, xs: list[Array], linear: bool) -> list[Array]:
    if any(_called_jvp):
        _refuse_jvp()
    function = mx.custom_function(lambda *xs: tuple(forward(list(xs))))
    function.vjp(lambda _, cotangents, __: tuple(backward(_listed(cotangents))))

    @function.jvp
    def push(primals: Array, tangents: Array) -> tuple[Array, ...]:
        if _called_jvp:  # it was imported by name
            _refuse_jvp()
        if not linear:  # with no rule, MLX would give zeros
            raise UsageError("this operation has no forward-mode derivative; use a backward pass")
        pairs = zip(_listed(primals), _listed(tangents), strict=True)
        return tuple(forward([mx.zeros_like(x) if t is None else t for x, t in pairs]))

    return _listed(function(*xs))


def gradients(f: Objective, xs: list[Array], lent: bool = False) -> list[Array | None]:
    def objective(leaves: list[Array]) -> Array:
        with _noticing_jvp():
            terms = [y.reshape(()) * seed for y, seed in f(leaves)]
        return sum(terms[1:], terms[0]) if terms else mx.array(0.0)

    return mx.grad(objective)(xs)  # lazy, so that the caller can evaluate them a few at a time


def watch(leaves: list[Array], arrived: Callable[[int, None], None], learning: bool) -> list[Array]:
    """If `learning`, tell `arrived` the order in which the backward pass reaches the leaves."""

    def watched(k: int, leaf: Array) -> Array:
        def backward(cotangents: list[Array]) -> list[Array]:
            arrived(k, None)
            return cotangents

        return custom(lambda xs: xs, backward, [leaf], linear=True)[0]

    return list(map(watched, range(len(leaves)), leaves)) if learning else leaves


def writable(xs: Sequence[Array]) -> list[bool]:
    # A gradient is made from this call's cotangent, so only another gradient can share its memory.
    evaluate(xs)
    views = list(map(view, xs))
    private = [x.flags.c_contiguous for x in views]
    reach, holder = 0, 0
    for (start, end), k in sorted((byte_bounds(x), k) for k, x in enumerate(views) if x.size):
        if start < reach:
            private[k] = private[holder] = False
        if end > reach:
            reach, holder = end, k
    return private


def unshared(xs: Sequence[Array]) -> list[Array]:
    return list(map(copy, xs))


def add_scaled(total: Array | None, x: Array, scale: float) -> Array:
    term = (x.astype(mx.float32) if x.itemsize < 4 else x) * scale
    return term if total is None else total + term
