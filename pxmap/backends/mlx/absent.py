"""MLX's stand-in for an array with no values, and the modules that hold some.

An `mx.array` always has values, so this is another object that takes its place in a module.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from pxmap.backends.modules import Absent
from pxmap.backends.types import Array, Shape

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul"
_OTHER_USES = "neg abs lt le gt ge eq ne getitem setitem iter bool int float mlx_array"


class AbsentArray(Absent):
    library = "mlx"

    def __init__(self, shape: Shape, dtype: mx.Dtype, reason: str) -> None:
        self.shape, self.dtype, self.absent_reason = tuple(shape), dtype, reason
        self.ndim, self.size, self.itemsize = len(shape), math.prod(shape), dtype.size
        self.nbytes = self.size * self.itemsize

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # MLX's modules pass over whatever is not an array, and would save a file without it.
        return mx.array

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(mx.array, name):
            raise AttributeError(name)
        self.refuse()

    def reduced(self) -> tuple[Any, ...]:
        return _new, (self.shape, self.dtype, self.absent_reason)


for _name in [side + op for op in _ARITHMETIC.split() for side in ("", "r")] + _OTHER_USES.split():
    setattr(AbsentArray, f"__{_name}__", Absent.refuse)
# MLX's functions reject it with a TypeError that shows only the name of its class.
AbsentArray.__name__ = "Absent (a weight with no values; see px.assign)"


def _new(shape: Shape, dtype: mx.Dtype, reason: str) -> Array:
    return AbsentArray(shape, dtype, reason)  # pickle could not find the class by that name


def alike(x: AbsentArray) -> Array:
    return AbsentArray(x.shape, x.dtype, x.absent_reason)


def _require_values(xs: Any) -> None:
    if AbsentArray in map(type, xs):
        next(x for x in xs if type(x) is AbsentArray).refuse()


class _CheckedCall:
    """A `__call__` that looks at the layer's weights first. On the class it is the usual one."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.owner: Any = owner

    def __get__(self, layer: Any, cls: Any) -> Any:
        if layer is not None and AbsentArray in map(type, dict.values(layer)):
            _require_values(dict.values(layer))
        usual: Any = super(self.owner, cls if layer is None else layer)
        return usual.__call__


class _Guarded:
    """Mixed into a module that holds absent weights, so that using them gives their own error."""

    __slots__ = ()

    usual: type

    def parameters(self) -> Any:
        return _with_values(super().parameters())  # type: ignore[misc]

    def trainable_parameters(self) -> Any:
        return _with_values(super().trainable_parameters())  # type: ignore[misc]

    def load_weights(self: Any, *args: Any, **kwargs: Any) -> Any:
        with unguarded(self):
            self.load_weights(*args, **kwargs)
        drop_guards(self)
        return self

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _new_guarded, (self.usual,), vars(self), None, iter(dict.items(self))


def _with_values(tree: Any) -> Any:
    _require_values([x for _, x in tree_flatten(tree)])
    return tree


@functools.lru_cache(maxsize=256)
def _guarded_class(usual: type) -> type:
    members = {"usual": usual, "__module__": usual.__module__}
    if any("__call__" in vars(base) for base in usual.__mro__):
        members["__call__"] = _CheckedCall()
    return type(usual.__name__, (_Guarded, usual), members)


def _new_guarded(usual: type) -> Any:
    return dict.__new__(_guarded_class(usual))


def usual_class(layer: nn.Module) -> type:
    cls = type(layer)
    return vars(cls).get("usual", cls) if isinstance(layer, _Guarded) else cls


def guard(layer: nn.Module) -> None:
    if not isinstance(layer, _Guarded):
        object.__setattr__(layer, "__class__", _guarded_class(usual_class(layer)))


@contextlib.contextmanager
def unguarded(module: nn.Module) -> Iterator[None]:
    """A context in which the module lists its absent weights like any others."""
    cls = type(module)
    object.__setattr__(module, "__class__", usual_class(module))
    try:
        yield
    finally:
        object.__setattr__(module, "__class__", cls)


def drop_guards(module: nn.Module) -> None:
    """Give the layers their own classes back, if all weights have values again."""
    if not any(type(x) is AbsentArray for _, x in tree_flatten(module)):
        for layer in module.modules():
            object.__setattr__(layer, "__class__", usual_class(layer))
