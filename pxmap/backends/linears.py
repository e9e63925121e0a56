"""What tensor parallelism needs from a framework's layers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol, TypeAlias, cast

from pxmap.backends import named
from pxmap.backends.modules import Place
from pxmap.backends.protocol import Array, Backend

#: A weight is (outputs, inputs), (inputs, outputs) or (ids, features).
Kind: TypeAlias = Literal["Linear", "Conv1D", "Embedding"]
Overrides: TypeAlias = list[tuple[Place, Any]]


class Linears(Protocol):
    def walk(self, module: Any) -> dict[str, Any]:
        """Every layer by dotted path, a shared one under each of its paths."""

    def table(self, layer: Any) -> dict[str, Any]:
        """The dict that holds a layer's own weights."""

    def kind(self, layer: Any) -> Kind | None:
        """None unless the layer computes exactly what that class does."""

    def method(self, layer: Any) -> Callable[..., Any] | None:
        """The function that calling the layer runs. It takes the layer first."""

    def replacing(
        self, layer: Any, call: Callable[..., Any], as_linear: Callable[..., Any] | None = None
    ) -> Overrides:
        """Overrides that stand in for `method`, and for MLX's `Embedding.as_linear`."""

    def unfused(self, layer: Any) -> Overrides:
        """Overrides that keep a layer from bypassing the layers inside it."""

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array: ...

    def lookup(self, layer: Any, ids: Array, start: int, total: int) -> Array:
        """Rows of an embedding that holds a run of `total` rows. Other ids give zeros."""

    def stamp(self, x: Array) -> Any:
        """A value that stays equal for as long as autodiff may treat two uses of `x` as one."""

    def replica(self, x: Array) -> Array:
        """A copy with no history, which autodiff follows if it follows `x`."""

    def trial(self) -> AbstractContextManager[Any]:
        """A context with dropout off, which an enclosing checkpoint does not record."""

    def evaluating(self, layer: Any) -> Overrides:
        """Overrides that take one layer out of training mode."""

    def no_grad(self) -> AbstractContextManager[Any]: ...

    def no_autocast(self) -> AbstractContextManager[Any]: ...

    def tolerance(self, x: Array) -> float:
        """A relative error that rounding stays below, in products of float32 arrays like `x`."""


def of(framework: Backend) -> Linears:
    return cast(Linears, named(f"{framework.name}.linears"))
