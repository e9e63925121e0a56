"""What a pipeline needs from a framework: backward passes that come later, and their costs."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

from pxmap.backends.modules import Override
from pxmap.backends.types import Array, Shape

Gradients: TypeAlias = list[Array | None]  # None where there is none


class Trace(NamedTuple):
    """What a forward pass leaves behind."""

    #: The float arrays of the output.
    outputs: list[Array]
    #: If the output is a loss: its weight in the gradient.
    seed: float | Array | None
    #: The end of the chain of collectives, if there were any.
    token: Array | None
    #: Gives the context in which the backward pass must run.
    replaying: Callable[[], AbstractContextManager[Any]]
    #: Other data ranks wait in those collectives, so the backward pass runs even from no output.
    awaited: bool = False


#: Takes the float parameters and the float inputs, and gives the output's float arrays.
Layer: TypeAlias = Callable[[list[Array], list[Array]], list[Array]]
#: Takes the differentiated parameters, the differentiated inputs, and a token.
Forward: TypeAlias = Callable[[list[Array], list[Array], Array], Trace]
#: Takes the outputs' cotangents, and a function to call with the inputs' as soon as it has them.
Backward: TypeAlias = Callable[[Gradients, Callable[[Gradients], None]], None]


class Usage(NamedTuple):
    """Of one forward and backward pass. The parameters and their gradients are not counted."""

    #: Bytes that are held from the forward pass to the backward pass, the output among them.
    activations: float
    #: The most that is needed beyond those.
    temporary: float
    flops: float


class Recorder(Protocol):
    """Runs the passes of one call through a stage's parameters."""

    #: Set when the weights' gradients may wait until `gradients`, whatever memory that takes.
    hurried: bool

    def record(
        self, forward: Forward, used: list[int], xs: list[Array]
    ) -> tuple[list[bool], Backward]:
        """Run `forward` on the parameters at `used`. Also says which outputs have gradients."""

    def unless_zero(self, seed: Array) -> AbstractContextManager[None]:
        """On an accelerator: a context in which backward passes add nothing if `seed` is 0."""

    def gradients(self) -> Gradients:
        """The sums, in at least float32. The caller may overwrite them."""


class Stages(Protocol):
    #: Takes the parameters, the `Accumulator` for their gradients by position, and their device.
    Recorder: Callable[[list[Array], Any, str], Recorder]
    #: Copies of the parameters and the optimizer's state that an update holds besides the old.
    UPDATE_COPIES: int
    #: Copies of the gradient that a backward pass holds besides the sum.
    GRADIENT_COPIES: int

    def unrecorded(self) -> AbstractContextManager[Any]:
        """A context in which no backward pass is prepared."""

    def recorded(self) -> AbstractContextManager[Any]:
        """A context in which one is, as in a differentiated function."""

    def intercepting(self, layer: Any, wrapper: Callable[..., Any]) -> Override:
        """What makes a layer's calls `wrapper(forward, *args, **kwargs)`, around any override."""

    def absent(self, like: Array, shape: Shape, reason: str) -> Array:
        """An array with no storage, of which any use is an error with this reason."""

    def readable(self, *trees: Any) -> AbstractContextManager[Any]:
        """Inside `unrecorded`: the trees again, such that `Losses.read` can read a loss of them."""

    def varying(self, xs: list[Array], constants: Any) -> list[bool]:
        """Which may depend on what is being differentiated. `constants` is the tape's."""

    def leaves(self, ys: list[Array]) -> set[Hashable]:
        """What stands for the differentiated arrays from which these were computed."""

    def isolated(self, xs: list[Array], constants: Any) -> list[Array]:
        """Arrays for a `Recorder`, which must not reach the enclosing gradient's graph."""

    def constant(self, x: Array) -> Array:
        """A copy of `x`, with nothing that leads back to how it was computed."""

    def measure(self, layer: Layer, params: list[Array], xs: list[Array]) -> Usage:
        """Run the layer, for `px.plan`. The answer depends on shapes only."""
