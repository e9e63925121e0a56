"""MLX's layers, for tensor parallelism. The names are described in `backends/linears.py`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from pxmap.backends.linears import Kind, Overrides
from pxmap.backends.mlx import arrays
from pxmap.backends.mlx.modules import _ClassOf
from pxmap.backends.protocol import Array

no_grad = no_autocast = contextlib.nullcontext
replica = mx.stop_gradient


def walk(module: nn.Module) -> dict[str, Any]:
    return dict(sorted(module.named_modules(), key=lambda pair: pair[0]))


def table(layer: nn.Module) -> dict[str, Any]:
    return layer


def kind(layer: nn.Module) -> Kind | None:
    if method(layer) is nn.Linear.__call__:
        return "Linear"
    return "Embedding" if method(layer) is nn.Embedding.__call__ else None


def method(layer: nn.Module) -> Callable[..., Any] | None:
    return type(layer).__call__ if callable(layer) else None


def replacing(
    layer: nn.Module, call: Callable[..., Any], as_linear: Callable[..., Any] | None = None
) -> Overrides:
    methods = {"__call__": _as_method(call)}
    if as_linear:
        methods["as_linear"] = _as_method(as_linear)
    return [((_ClassOf(layer), None), type(type(layer).__name__, (type(layer),), methods))]


def _as_method(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: fn(*args, **kwargs)


def unfused(layer: nn.Module) -> Overrides:
    return []


def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    return x @ weight.T if bias is None else mx.addmm(bias, x, weight.T)


def lookup(layer: nn.Embedding, ids: Array, start: int, total: int) -> Array:
    ids = mx.stop_gradient(mx.array(ids).astype(mx.int32))
    ids = mx.where(ids < 0, ids + total, ids) - start
    here = (ids >= 0) & (ids < len(layer.weight))
    return mx.where(here[..., None], layer.weight[mx.where(here, ids, 0)], 0)


def stamp(x: Array) -> Any:
    # `x += 1` keeps the Python object, but never the memory.
    arrays.evaluate([x])
    return np.asarray(x.view(mx.uint16) if x.dtype == mx.bfloat16 else x).ctypes.data


@contextlib.contextmanager
def trial() -> Iterator[None]:
    saved = {cls: cls.__call__ for cls in (nn.Dropout, nn.Dropout2d, nn.Dropout3d)}
    try:
        for cls in saved:
            cls.__call__ = lambda _, x: x
        yield
    finally:
        for cls, call in saved.items():
            cls.__call__ = call


def evaluating(layer: nn.Module) -> Overrides:
    return [((vars(layer), "_training"), False)]


def tolerance(x: Array) -> float:
    return 1e-3 if mx.default_device() == mx.cpu else 0.02  # GPUs may use TF32
