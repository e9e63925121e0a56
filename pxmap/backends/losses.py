"""What a framework can tell about a plain loss: which means it adds up, and over how many items."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol

from pxmap.backends.types import Array


class Average(NamedTuple):
    """A part of a loss that is divided by something, which may be a count of items."""

    #: Where the count comes from. "labels": a cross-entropy's. "divisor", "factor": an array that a
    #: total is divided or multiplied by. "size": an array's shape. "number": a Python number, often
    #: only a constant. "compiled": what a compiled function saved.
    kind: Literal["labels", "divisor", "factor", "size", "number", "compiled"]
    #: A number or a scalar array, up to a constant factor. None if there is none to be found.
    count: Any
    #: The framework's records of the operations that made it, the earliest first.
    nodes: tuple[Any, ...] = ()
    #: Whether the loss multiplies it by something else that has a gradient.
    in_product: bool = False


class Reading(NamedTuple):
    averages: list[Average]
    #: The names of the operations that made the loss's other terms.
    others: frozenset[str]


class Scalars(Protocol):
    """The scalars that a loss function computed on its way."""

    #: Whether any may have been rounded to fewer than 32 bits, and whether any array was.
    rounded: bool
    narrow: bool

    def terms(self, loss: Array, averages: Sequence[Average]) -> list[tuple[Array, Array] | None]:
        """Each average's term in the loss, and the factor in front of it, if it can be found."""


class Losses(Protocol):
    def read(self, loss: Array, clamped: bool) -> Reading:
        """With `clamped`, a division by the number 1 may stand for one by a count of 0."""

    def recording(self, lean: bool = False) -> AbstractContextManager[Scalars]:
        """A context for the forward pass. If `lean`, no backward pass follows."""

    def label(self, loss: Array, count: float) -> None:
        """Make `read` find this count for the result of a custom function."""

    def divides_by(self, loss: Array, batch: Sequence[Array]) -> list[int]:
        """The arrays of the batch that make up a divisor of the loss that `read` does not find."""
