"""What a trial run changes in MLX. See `transforms/trials.py`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
from mlx import nn

from pxmap.backends.mlx import compiling, modules

unwatched = contextlib.nullcontext
guarded = modules.copy

_DRAWS = (
    *("bernoulli", "categorical", "gumbel", "laplace", "multivariate_normal", "normal"),
    *("permutation", "randint", "truncated_normal", "uniform"),
)


def _keyless(draw: Callable[..., Any]) -> Callable[..., Any]:
    """A draw from the global generator, which a trial seeds, watches and puts back."""
    return lambda *args, key=None, **kwargs: draw(*args, **kwargs)


@contextlib.contextmanager
def trial(repeatable: bool) -> Iterator[None]:
    changes: list[tuple[Any, str, Any]] = []
    if repeatable:
        changes += [
            (c, "__call__", lambda _, x: x) for c in (nn.Dropout, nn.Dropout2d, nn.Dropout3d)
        ]
        changes += [(mx.random, name, _keyless(getattr(mx.random, name))) for name in _DRAWS]
    with contextlib.ExitStack() as stack:
        if compiling.is_on():  # a graph that was traced without dropout must not be cached
            mx.disable_compile()
            stack.callback(mx.enable_compile)
        for owner, name, replacement in changes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield
