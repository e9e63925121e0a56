"""The types in which the backends and their parts are described."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

F = TypeVar("F", bound=Callable[..., Any])
Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
#: The forward or the backward half of a custom function.
Rule: TypeAlias = Callable[[list[Array]], list[Array]]
#: Takes the arrays to differentiate, and gives scalars, each with its weight in the gradient.
Objective: TypeAlias = Callable[[list[Array]], list[tuple[Array, float]]]
#: `functools.cache` for a function of a class, which mypy would not take to be hashable.
cache_by_class = cast(Callable[[F], F], functools.cache)


class Output(NamedTuple):
    """Host memory to receive into, and a function that then gives the array."""

    host: np.ndarray
    finish: Callable[[], Array]
