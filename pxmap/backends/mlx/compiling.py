"""What `transforms/compiled.py` needs of MLX's compiler and of its lazy graphs.

A compiled function only builds a graph, and cannot call Python while that is computed. But an
array that has been computed may be overwritten through numpy before the rest of the graph reads
it. `test_private_api.py` pins that, and the other undocumented behaviour that is used here.
"""

import inspect
import io
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from pxmap.backends.mlx.backend import backend
from pxmap.backends.types import Array, Shape

native = inspect.unwrap(mx.compile)
contiguous = mx.contiguous
#: An argument for every trace. What is made from it cannot be computed while tracing.
TOKEN = mx.array(0, mx.uint8)


def is_on() -> bool:
    """MLX does not tell whether `mx.disable_compile` has been called."""
    traces: list[None] = []
    probe = native(lambda: traces.append(None) or mx.zeros(()))  # type: ignore[func-returns-value]
    probe(), probe()
    return len(traces) == 1


def is_transformed(xs: Sequence[Array]) -> bool:
    """Whether `mx.grad`, or another of MLX's transforms, follows any of these arrays."""
    try:
        mx.async_eval(mx.depends(TOKEN, xs))
    except (ValueError, RuntimeError):
        return True
    return False


def unchanged(pairs: Sequence[tuple[Array, Array]]) -> list[bool]:
    """For each array and an earlier copy: whether `+=` or the like has not replaced its value."""
    names = {
        f"{side}_{k}": x for k, pair in enumerate(pairs) for side, x in zip("ab", pair, strict=True)
    }
    # An array with two names is drawn under the later one.
    mx.export_to_dot(graph := io.StringIO(), [x for x, _ in pairs], **names)
    changed = set(re.findall(r'"a_(\d+)"', graph.getvalue()))
    return [str(k) not in changed for k in range(len(pairs))]


def apart(xs: Sequence[Array]) -> list[Array]:
    """The same memory. While these are in a graph, `xs` share no kernel with what reads them."""
    return mx.depends(list(xs), [mx.array(0)]) if xs else []


def blanks(token: Array, like: Sequence[tuple[Shape, np.dtype]]) -> tuple[Array, list[Array]]:
    """New memory for `fill`, and arrays that lie end to end in it. They all have one dtype."""
    ends, dtype = list(itertools.accumulate(math.prod(shape) for shape, _ in like)), like[0][1]
    # The compiler merges equal operations, but not these. One item more keeps `full` a copy.
    memory = mx.full(((ends[-1] + 1) * dtype.itemsize,), mx.depends(token, [token]))
    parts = mx.split(memory.view(backend.from_host(np.zeros((), dtype), "mlx").dtype), ends)
    return memory, [x.reshape(shape) for x, (shape, _) in zip(parts, like, strict=False)]


def fill(memory: Array, xs: Sequence[Array]) -> None:
    """Give the blanks the values of arrays of MLX or numpy. `memory` has been computed."""
    values = backend.views(xs) if isinstance(xs[0], mx.array) else xs
    out = np.asarray(memory).view(values[0].dtype)[:-1]
    np.concatenate(values, axis=None, out=out)


class State:
    """The `inputs` and `outputs` of a compiled function, as they are now."""

    def __init__(self, state: Any) -> None:
        self.arrays: list[Array] = []
        self.containers: list[tuple[Any, Any]] = []
        stack = [state]
        while stack:
            if isinstance(node := stack.pop(), mx.array):
                self.arrays.append(node)
            elif isinstance(node, dict):
                self.containers.append((node, dict.copy(node)))
                stack += dict.values(node)
            elif isinstance(node, list | tuple):
                self.containers += [(node, node[:])] * isinstance(node, list)
                stack += node

    def restore(self) -> None:
        for node, items in self.containers:
            if isinstance(node, dict):
                dict.clear(node)
                dict.update(node, items)
            else:
                node[:] = items


def random_key() -> Callable[[], None]:
    """A function that puts the generator back where it is now."""
    key = mx.random.state[0]
    return lambda: backend.set_random_state(backend.random_state(key))
