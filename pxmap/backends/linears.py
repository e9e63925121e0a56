"""What the features that split layers need from a framework."""

import dataclasses
import inspect
import traceback
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from pxmap.backends.modules import Place
from pxmap.backends.types import Array, Shape

#: A "Compound" is a linear layer with arithmetic of its own: quantized, stacked or with an adapter.
Kind: TypeAlias = Literal["Linear", "Conv1D", "Embedding", "Compound", "Experts"]
Call: TypeAlias = Callable[..., Array]
Overrides: TypeAlias = list[tuple[Place, Any]]
#: An array's methods that give a Python value, on which code may branch.
READS = ("__bool__", "__float__", "__int__", "item", "tolist")
_LIBRARIES = ("pxmap", "torch", "mlx", "numpy")


class Dims(NamedTuple):
    """The dimensions of a weight that run along its layer's outputs and inputs, if it has them."""

    outputs: int | None = None
    inputs: int | None = None
    #: How many projections are fused along the outputs.
    blocks: int = 1


class Anatomy(NamedTuple):
    """A layer that can be split. An embedding's outputs are its ids.

    Experts count their hidden features, as the outputs of one weight and the inputs of another.
    """

    kind: Kind
    #: By the pattern of a weight's path below the layer.
    weights: dict[str, Dims]
    outputs: int
    inputs: int
    #: The inputs may be cut at multiples of this, or with 0 nowhere.
    unit: int = 1


class Parts(NamedTuple):
    """How an array is split along `dim`: the start of this rank's run, and the whole length."""

    start: int
    count: int  # type: ignore[assignment]
    #: All ranks' arrays as one, which autodiff follows, and this rank's part of its gradient.
    join: Callable[[Array], Array]
    cut: Callable[[Array], Array]
    #: Along the last dimension, they are the classes of logits.
    dim: int = -1


class Draw(NamedTuple):
    #: The latest split layer to have run.
    after: Hashable
    shape: Shape
    #: False for a dropout that is switched off.
    active: bool


@dataclasses.dataclass
class TrialLog:
    """What one run of a check did that its result does not show."""

    #: The value that stands in for every random number other than a dropout's.
    level: float
    after: Hashable = None
    draws: list[Draw] = dataclasses.field(default_factory=list)
    #: Whether `level` was used.
    noise: bool = False
    #: The user's functions that can branch on an array's values.
    readers: set[CodeType] = dataclasses.field(default_factory=set)

    def drew(self, shape: Shape, active: bool = True) -> None:
        self.draws.append(Draw(self.after, tuple(shape), active))

    def read(self) -> None:
        """Note the callers, if it is the user's code that turns an array into a Python value."""
        frames = (
            (frame.f_code, frame.f_globals.get("__name__", ""))
            for frame, _ in traceback.walk_stack(inspect.currentframe())
        )
        callers = [
            (code, module.partition(".")[0])
            for code, module in frames
            if not module.endswith(".linears") and code.co_name != "__torch_function__"
        ]
        if callers[0][1] not in _LIBRARIES:
            self.readers.update(code for code, package in callers if package not in _LIBRARIES)


class Linears(Protocol):
    def walk(self, module: Any) -> dict[str, Any]:
        """Every layer by dotted path, a shared one under each of its paths."""

    def table(self, layer: Any) -> dict[str, Any]:
        """The dict that holds a layer's own weights."""

    def anatomy(self, layer: Any) -> Anatomy | None:
        """None unless it is known what the layer computes."""

    def wrapped(self, layer: Any) -> list[str]:
        """The paths of the layers to which a library's wrapper hands its role on."""

    def method(self, layer: Any) -> Callable[..., Any] | None:
        """The function that calling the layer runs. It takes the layer first."""

    def replacing(
        self, layer: Any, call: Callable[..., Any], as_linear: Callable[..., Any] | None = None
    ) -> Overrides:
        """Overrides that stand in for `method`, and for MLX's `Embedding.as_linear`."""

    def wrapping(self, layer: Any, wrapper: Callable[..., Any]) -> Overrides:
        """Overrides that run `wrapper(forward, *args, **kwargs)` when the layer is called."""

    def unfused(self, layer: Any) -> Overrides:
        """Overrides that keep a layer from bypassing the layers inside it."""

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array: ...

    def lookup(
        self, layer: Any, forward: Call, start: int, count: int, add: Call, /, *args: Any, **kw: Any
    ) -> Array:
        """Call an embedding that holds a run of `count` rows. `add` sums the ranks' lookups."""

    def stand_in(self, local: Array, parts: Parts) -> Array:
        """What stands for the whole array. It is gathered now, or when it is first needed."""

    def part(self, x: Array, dim: int) -> Array | None:
        """This rank's part, if `x` is from `stand_in` and still split along `dim`."""

    def whole(self, x: Any) -> Any:
        """A plain array in place of the result of `stand_in`. Anything else is returned."""

    def stamp(self, x: Array) -> Any:
        """A value that stays equal for as long as autodiff may treat two uses of `x` as one."""

    def replica(self, x: Array) -> Array:
        """A copy with no history, which autodiff follows if it follows `x`."""

    def outside_checkpoints(self) -> AbstractContextManager[Any]:
        """A context that an enclosing checkpoint does not record."""

    def observing(self, seen: TrialLog) -> AbstractContextManager[Any]:
        """Inside a trial run: record draws, and make noise constant, the same for any shape."""

    def evaluating(self, layer: Any) -> Overrides:
        """Overrides that take one layer out of training mode."""

    def no_grad(self) -> AbstractContextManager[Any]: ...

    def no_autocast(self) -> AbstractContextManager[Any]: ...

    def tolerance(self, x: Array) -> float:
        """A relative error that rounding stays below, in products of float32 arrays like `x`."""
