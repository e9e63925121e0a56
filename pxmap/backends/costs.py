"""What `px.plan` needs from a framework: the memory and arithmetic of one layer."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

from pxmap.backends.types import Array

#: Takes the float parameters and the float inputs, and gives the output's float arrays.
Layer: TypeAlias = Callable[[list[Array], list[Array]], list[Array]]


class Usage(NamedTuple):
    """Of one forward and backward pass. The parameters and their gradients are not counted."""

    #: Bytes that are held from the forward pass to the backward pass, the output among them.
    activations: float
    #: The most that is needed beyond those.
    temporary: float
    flops: float


class Costs(Protocol):
    #: Copies of the parameters and the optimizer's state that an update holds besides the old.
    UPDATE_COPIES: int
    #: Copies of the gradient that a backward pass holds besides the sum.
    GRADIENT_COPIES: int

    def measure(self, layer: Layer, params: list[Array], xs: list[Array]) -> Usage:
        """Run the layer. The answer depends on shapes only."""
