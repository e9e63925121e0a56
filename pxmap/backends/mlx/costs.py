"""A layer's memory and arithmetic, from MLX's allocator and its graph."""

import contextlib
import gc
import math
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from pxmap.backends.costs import Layer, Usage
from pxmap.backends.types import Array

# MLX never writes to an array that the caller still holds.
UPDATE_COPIES = GRADIENT_COPIES = 1

_VIEWS = {"Broadcast", "ExpandDims", "Reshape", "Slice", "Split", "Squeeze", "Transpose"}


def _flops(node: dict[str, Any]) -> int:
    name, shapes = node["name"], [shape for _, shape, _ in node["inputs"]]
    made = sum(math.prod(shape) for _, shape, _ in node["outputs"])
    if "Matmul" in name or name.endswith("MM"):
        return 2 * made * shapes[0][-1]
    if name == "Convolution":
        return 2 * made * math.prod(shapes[1][1:])
    if name == "ScaledDotProductAttention":
        return 4 * made * shapes[1][-2]
    return 0 if name in _VIEWS else made


def _forward_flops(layer: Layer, params: list[Array], xs: list[Array], ys: list[Array]) -> int:
    nodes: list[dict[str, Any]] = []
    try:
        mx.export_function(
            nodes.append,
            lambda _, *given: layer(list(given[: len(params)]), list(given[len(params) :])),
            mx.zeros(()),
            *params,
            *xs,
        )
    except (ValueError, RuntimeError):  # it reads its arrays: take each weight as one product's
        positions = max([math.prod(y.shape[:-1]) for y in ys], default=1)
        return 2 * positions * sum(p.size for p in params) + sum(y.size for y in ys)
    return sum(_flops(node) for node in nodes if node["type"] == "primitive")


@contextlib.contextmanager
def _exact_counts() -> Iterator[None]:
    """No larger buffer is reused, and no unrelated garbage is freed."""
    limit, collecting = mx.set_cache_limit(0), gc.isenabled()
    mx.clear_cache()
    gc.disable()
    try:
        yield
    finally:
        mx.set_cache_limit(limit)
        if collecting:
            gc.enable()


def _in_use() -> int:
    mx.synchronize()
    return mx.get_active_memory()


def measure(layer: Layer, params: list[Array], xs: list[Array]) -> Usage:
    ys: list[Array] = []

    def objective(leaves: list[Array]) -> Array:
        ys.extend(layer(leaves[: len(params)], leaves[len(params) : -1]))
        return sum([y.sum().real.astype(mx.float32) for y in ys], leaves[-1])

    mx.eval(params, xs)
    with _exact_counts():
        before = _in_use()
        grads = mx.grad(objective)([*params, *xs, mx.zeros(())])  # lazy: holds what it will need
        mx.eval(ys)
        held = _in_use() - before
    del grads
    # MLX runs ahead of its worker thread, so the true peak varies from run to run.
    return Usage(held, held, 3 * _forward_flops(layer, params, xs, ys))
