"""Computing in a narrower type than the float32 in which the weights are kept.

Weights are narrowed before they travel. On torch, autocast then brings whatever meets them to
their type. MLX would widen the weight instead, so there a module's inputs are narrowed too.
Buffers keep their type on both: a table of rotary angles in bfloat16 would be wrong.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from pxmap import backends, tree
from pxmap.backends import dtypes, eager
from pxmap.backends.modules import Named, Weights
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.tree import Tree

T = TypeVar("T")


def checked_dtype(dtype: Any) -> np.dtype | None:
    """The narrow type that a name or a framework's dtype stands for, if any."""
    name = getattr(dtype, "__name__", str(dtype)).rpartition(".")[2]
    if dtype is None or name == "float32":
        return None
    if name not in ("bfloat16", "float16"):
        raise UsageError(
            f'shard: compute_dtype is "bfloat16", "float16" or "float32", not {dtype!r}'
        )
    return dtypes.by_name(name)


@dataclasses.dataclass(frozen=True)
class Compute(scope.Hook):
    """The options of `shard` that change how a module computes."""

    dtype: np.dtype | None
    remat: bool
    #: The types of device on which torch computes.
    devices: frozenset[str]

    def bind(
        self, apply: Any, values: Named, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Named, list[Any]]:
        if self.dtype and not apply.framework.has_autocast:  # frozen weights are narrowed too
            values = apply.weights.read(apply.allowed - values.keys()) | values
        return values, []

    def run(
        self, fn: Callable[..., T], args: Sequence[Any], kwargs: dict[str, Any], label: Hashable
    ) -> T:
        with contextlib.ExitStack() as stack:
            for device in self.devices if self.dtype else ():
                stack.enter_context(backends.named("torch").saving.autocast(device, self.dtype))
            return fn(*args, **kwargs)


def compute_dtype() -> np.dtype | None:
    """The type in which float32 weights are to be gathered and used here, if it is another."""
    here = scope.current()
    hook = here.hook(Compute) if here.hooks else None
    return hook.dtype if hook else None


def _cast(old: np.dtype, new: np.dtype, x: Any) -> Any:
    backend = backends.framework_of(x)
    return backend.cast(x, new) if backend and backend.dtype(x) == old else x


@eager
def _cast_tree(old: np.dtype, new: np.dtype, value: Tree) -> Tree:
    leaves, treedef = tree.flatten(value)
    cast = {id(x): _cast(old, new, x) for x in leaves}  # so that `query is key` stays true
    same = all(cast[id(x)] is x for x in leaves)
    return value if same else treedef.unflatten(cast[id(x)] for x in leaves)


def prepared(weights: Weights, values: Named) -> Named:
    """Whole weights, with the types and classes that the module is to find."""
    if dtype := compute_dtype():
        values = dict(values)
        for name, x in values.items():
            if name in weights.float32_only:
                values[name] = _cast(dtype, dtypes.FLOAT32, x)
            elif not backends.of(x).has_autocast:
                values[name] = _cast(dtypes.FLOAT32, dtype, x)
    return weights.dressed(values) if weights.special else values


def narrowed(forward: functools.partial[T], has_autocast: bool) -> functools.partial[T]:
    """A module's call in the compute type. Its results are float32 again, for the loss's sake."""
    hook = scope.current().hook(Compute)
    if not hook or not (dtype := hook.dtype):
        return forward

    def call(*args: Any, **kwargs: Any) -> T:
        if not has_autocast:
            args, kwargs = _cast_tree(dtypes.FLOAT32, dtype, (args, kwargs))
        return _cast_tree(dtype, dtypes.FLOAT32, hook.run(forward.func, args, kwargs, None))

    return functools.partial(call, *forward.args, **forward.keywords)
