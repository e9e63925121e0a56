"""Wrappers that tell a transform what a value is: `Mean`, `Sum` and `local`."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from pxmap import backends
from pxmap.backends import dtypes
from pxmap.collectives.reductions import as_weight
from pxmap.errors import UsageError
from pxmap.tree import Tree


def _checked(value: Any, mark: str) -> Any:
    if not backends.is_array(value) and not isinstance(value, numbers.Number):
        raise UsageError(f"px.{mark} takes one array or number, not a {type(value).__name__}")
    return value


class Mean:
    """A result that is a mean over `weight` items, such as unmasked labels, not over rows.

    Transforms combine the parts by these weights and hand back the plain value. A part of weight
    0 is left out, even if it is NaN. The weight is a count: no gradient flows through it.
    """

    __slots__ = ("value", "weight")

    def __init__(self, value: Any, weight: Any) -> None:
        self.value, self.weight = _checked(value, "Mean"), weight

    def __repr__(self) -> str:
        return f"Mean({self.value!r}, {self.weight!r})"


class Sum:
    """A result whose parts are added up. Transforms hand back the plain total.

    All of `value` is added, so a regulariser in it counts once for each rank and microbatch.
    """

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = _checked(value, "Sum")

    def __repr__(self) -> str:
        return f"Sum({self.value!r})"


class Local:
    __slots__ = ("tree",)

    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    def __repr__(self) -> str:
        return f"local({self.tree!r})"

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "px.local marks one rank's own rows, but here one process would send the same rows to "
            "every rank. Pass the whole batch, or load each rank's rows inside px.launch."
        )


def local(batch: Tree) -> Any:
    """Mark an argument as this rank's own part already. Ranks may hold any number of rows."""
    return batch if isinstance(batch, Local) else Local(batch)


Mark = Mean | Sum


def weight_of(mark: Mark, placeholder: bool = False) -> float:
    if placeholder:
        return 0
    if not isinstance(mark, Mean):
        return 1
    if type(weight := mark.weight) in (int, float) and 0 <= weight < math.inf:
        return float(weight)
    return as_weight(weight, "the weight of a px.Mean")


def plain(mark: Mark) -> Any:
    """The value. A mean of nothing is 0."""
    if weight_of(mark):
        return mark.value
    x = mark.value
    return backends.of(x).zeros(x.shape, x) if backends.is_array(x) else 0.0


def merge(marks: Sequence[Mark]) -> Mark:
    """One mark for several parts, computed so that autodiff can follow it."""
    parts = [(mark.value, weight) for mark in marks if (weight := weight_of(mark))]
    if not parts:
        return Mean(plain(marks[0]), 0)
    total = sum(weight for _, weight in parts)
    if isinstance(marks[0], Sum):
        return Sum(narrow(sum(_wide(x) for x, _ in parts), parts[0][0]))
    mean = sum(_wide(x) * (weight / total) for x, weight in parts)
    return Mean(narrow(mean, parts[0][0]), total)


def _wide(x: Any) -> Any:
    if not backends.is_array(x):
        return x
    backend = backends.of(x)
    dtype = backend.dtype(x)
    return backend.cast(x, np.dtype(np.int32) if dtype.kind == "b" else dtypes.wide(dtype))


def narrow(x: Any, like: Any) -> Any:
    """`x` in the dtype of `like`, if both are float arrays."""
    if not backends.is_array(x) or not backends.is_array(like):
        return x
    dtype = backends.of(like).dtype(like)
    return backends.of(x).cast(x, dtype) if dtypes.is_inexact(dtype) else x
