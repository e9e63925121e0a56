"""Unread arrays on MLX: its own lazy ones, of a class that tells pxmap to leave them lazy."""

import contextlib
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from pxmap.backends import unread
from pxmap.backends.types import Array, Shape
from pxmap.backends.unread import Source

reading, reduced = contextlib.nullcontext, unread.reduced

_IN_PLACE = (
    "setitem iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift"
)


class Unread(mx.array):
    __slots__ = ()  # or its class could not become `mx.array`

    _unread = True

    def __reduce_ex__(self, protocol: Any) -> Any:
        return mx.array, (unread.values(self),)

    def __deepcopy__(self, _: Any) -> Array:
        return unread.alias(self)


def _reading_first(name: str) -> Callable[..., Any]:
    def method(x: Array, *args: Any) -> Any:
        unread.load([x])
        return getattr(x, name)(*args)

    return method


for _name in _IN_PLACE.split():
    setattr(Unread, f"__{_name}__", _reading_first(f"__{_name}__"))


def zeros(source: Source, shape: Shape) -> Array:
    return source.backend.cast(mx.zeros(shape, mx.bool_), source.dtype)


def new(source: Source, layout: Any, shape: Shape) -> Array:
    if source.lazy is None:
        return Unread(zeros(source, shape))
    whole = source.backend.cast(source.lazy(), source.dtype)
    return Unread(layout.cut(whole) if layout else whole)


def fill(x: Array, values: Array) -> None:
    mx.eval(values)  # so that it holds on to no larger array
    x.__class__ = mx.array
    x[...] = values
    if record := unread.record(x):
        record.source = None
