"""The types in which the backends and their parts are described."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
#: The forward or the backward half of a custom function.
Rule: TypeAlias = Callable[[list[Array]], list[Array]]
#: Takes the arrays to differentiate, and gives scalars, each with its weight in the gradient.
Objective: TypeAlias = Callable[[list[Array]], list[tuple[Array, float]]]


class Output(NamedTuple):
    """Host memory to receive into, and a function that then gives the array."""

    host: np.ndarray
    finish: Callable[[], Array]
