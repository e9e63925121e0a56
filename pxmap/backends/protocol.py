"""What pxmap needs from an array library. Each backend is a module that provides these names."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from pxmap.backends.modules import Binding, Lookup, Place

Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
Rule: TypeAlias = Callable[[list[Array]], list[Array]]
Objective: TypeAlias = Callable[[list[Array]], list[tuple[Array, float]]]
Slots: TypeAlias = dict[str, Any]  # an optimizer's state for one parameter
#: Each group's parameter positions, and the options that it overrides.
Groups: TypeAlias = list[tuple[list[int], dict[str, Any]]]
#: By position, for the parameters that have sat out a step because no loss used them: how many
#: steps each has taken, or None if it sits out this one.
Ages: TypeAlias = dict[int, int | None]
#: What an optimizer may read to update one element.
Reach: TypeAlias = Literal["element", "array", "tree"]

#: An optimizer may keep smaller arrays end to end in one allocation, and update them as one.
FUSED_BELOW_BYTES = 128 * 1024


class Output(NamedTuple):
    """Host memory to receive into, and a function that then gives the array."""

    host: np.ndarray
    finish: Callable[[], Array]


class Backend(Protocol):
    name: str

    def signature(self, xs: Sequence[Array]) -> Hashable:
        """A value that changes when any shape, dtype or device does. It must be quick."""

    def matcher(self, xs: Sequence[Array]) -> Callable[..., bool] | None:
        """`match(*ys)`, true only if the signature is that of `xs`, where that is quicker."""

    def dtype(self, x: Array) -> np.dtype: ...

    def device(self, x: Array) -> str: ...

    def find_device(self, name: str) -> str:
        """A device's full name, or a LookupError with the reason why there is none."""

    def evaluate(self, xs: Sequence[Array]) -> None:
        """Compute lazy arrays now."""

    def host(self, x: Array) -> np.ndarray:
        """The values in row-major host memory: the array's own where possible."""

    def from_host(self, values: np.ndarray, device: str) -> Array:
        """An array of these values, which may take over their memory."""

    def output(self, shape: Shape, dtype: np.dtype, device: str) -> Output: ...

    def pack(self, xs: Sequence[Array]) -> np.ndarray:
        """Arrays of one dtype and device, end to end in new host memory."""

    def bytes_of(self, xs: Sequence[Array]) -> Any:
        """The bytes of `pack(xs)`, for small arrays that are all vectors or all not."""

    def sample(self, xs: Sequence[Array], positions: np.ndarray) -> bytes:
        """The bytes of each array's entries at its row of flat `positions`."""

    def unpack(self, flat: np.ndarray, like: Sequence[Array]) -> list[Array]:
        """The reverse of `pack`. It may take over the memory of `flat`."""

    def copy(self, x: Array) -> Array: ...

    def compact(self, x: Array) -> Array:
        """A copy that keeps no larger array alive."""

    def broadcast_to(self, x: Array, shape: Shape) -> Array: ...

    def cast(self, x: Array, dtype: np.dtype) -> Array: ...

    def zeros(self, shape: Shape, like: Array) -> Array: ...

    def concatenate(self, xs: Sequence[Array], axis: int) -> Array: ...

    def maximum(self, a: Array, b: Array) -> Array: ...

    def minimum(self, a: Array, b: Array) -> Array: ...

    def sum_of_squares(self, xs: Sequence[Array]) -> Array:
        """A scalar, computed in at least float32."""

    def all_finite(self, xs: Sequence[Array]) -> Array: ...

    def detach(self, x: Array) -> Array: ...

    def random_state(self) -> Any:
        """The state of the global generator."""

    def set_random_state(self, state: Any) -> None: ...

    def random_bytes(self, state: Any) -> bytes:
        """A state as bytes, to hash and to compare."""

    def seed(self, seed: int) -> None: ...


class BatchStatistics(Protocol):
    def __call__(self, path: str, x: Array, axes: Shape) -> tuple[Array, Array, float] | None:
        """A BatchNorm layer's mean, variance and item count, or None to leave the layer alone."""


class WeightRef(Protocol):
    """A weak reference to one weight of a module, as it is now."""

    #: Its path and its module's class, for errors.
    label: str

    def occupant(self) -> Any:
        """What stands in the weight's place now, if anything does."""

    def is_current(self) -> bool:
        """Whether the module still has this weight, in the same memory."""

    def retire(self, reason: str) -> None:
        """Make the weight `Absent`, and free it."""

    def withhold(self, reason: str) -> Callable[[], None]:
        """Make the weight `Absent` until the returned function is called."""

    def attributes(self) -> dict[str, Any]:
        """The attributes that the user has set on it."""


class Weights(Protocol):
    """The arrays of one module, by dotted path, with tied ones once."""

    places: dict[str, list["Place"]]
    #: Gives what stands at each of `places` now.
    own: "Lookup"
    trainable: list[str]
    frozen: list[str]

    def hooked(self) -> list[str]:
        """The weights that have gradient hooks."""

    def changed(self) -> bool:
        """Whether the module's layers or weights are not those described here. It must be quick."""

    def grew(self) -> bool:
        """Whether the forward pass that just ran has added or removed entries. Quicker still."""

    def continue_from(self, old: Any) -> None:
        """Take over from the description that this one replaces."""

    def is_bound(self) -> bool:
        """Whether values from outside stand in the module now, as far as that shows."""

    def check(self) -> None:
        """Raise if the trainable weights cannot be taken out of the module as separate arrays."""

    def ref(self, name: str) -> WeightRef: ...

    def marks(self, xs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """For each array: where it lies, and its changes in place as far as they are counted."""

    def read(self) -> dict[str, Array]:
        """The trainable and frozen weights, as plain arrays."""

    def buffers(self, batchnorm: bool) -> dict[str, Array]:
        """The other arrays, with or without BatchNorm's statistics."""

    def snapshot(self, batchnorm: bool) -> Callable[[], None]:
        """Copy what a forward pass may change, and return the function that puts it back."""

    def in_snapshot(self) -> list[str]:
        """The weights that a snapshot covers, because they serve as buffers too."""

    def write(self, values: dict[str, Array]) -> None: ...

    def move(self, device: str, given: Collection[str]) -> None:
        """Put the buffers, and the weights that are not `given`, on a device of this framework."""

    def absent(self) -> list[str]:
        """The weights that hold no values: `Absent`, or on torch's meta device."""

    def dressed(self, values: dict[str, Array]) -> dict[str, Array]:
        """`values` with the classes and attributes of the module's own weights."""

    @property
    def layers(self) -> tuple[list[tuple[Any, Any]], Any]:
        """What `layers.find_layers` finds."""

    def around(self, layer: Any, wrapper: Callable[..., Any]) -> Any:
        """An override that makes a layer's calls `wrapper(forward, *args, **kwargs)`."""

    def bound(self, values: dict[str, Array], overrides: Sequence[Any] = ()) -> "Binding":
        """A context in which the module computes with `values` instead of its own weights."""

    def call(self, binding: "Binding", forward: Callable[[], Any]) -> Any:
        """`forward()` inside `binding`, which a checkpointed layer's second run finds too."""


class Stepper(Protocol):
    """An optimizer class, for one list of parameters. It keeps no arrays between calls."""

    def init(self, params: list[Array]) -> list[Slots]: ...

    def step(
        self,
        params: list[Array],
        grads: list[Array],
        slots: list[Slots],
        extra: dict[str, Any],
        count: Array,
        donate: bool,
        ages: Ages,
    ) -> tuple[list[Array], list[Slots], dict[str, Any]]:
        """New parameters and slots, and any state that belongs to no one parameter.

        A slot comes back as the same dict only if it holds the same arrays.
        """


class Framework(Backend, Protocol):
    """A backend with autodiff, modules and optimizers."""

    def recording(self) -> bool:
        """Whether autodiff may be recording operations."""

    def tracked(self, x: Array) -> bool | None:
        """Whether autodiff follows `x`, or None if the framework does not tell."""

    def custom(self, forward: Rule, backward: Rule, xs: list[Array], linear: bool) -> list[Array]:
        """`forward(xs)`, with `backward` as its gradient. Both may read their arrays' memory."""

    def gradients(self, f: Objective, xs: list[Array], lent: bool = False) -> list[Array | None]:
        """The gradient of the weighted sum of the (scalar, weight) pairs that `f` returns.

        If `lent`, the caller only copies them, so they may have any strides and share any memory.
        """

    def watch(
        self, leaves: list[Array], arrived: Callable[[int, Array | None], None], learning: bool
    ) -> list[Array]:
        """The leaves to differentiate. `arrived` gets each gradient, or if lazy only its turn."""

    def writable(self, xs: Sequence[Array]) -> list[bool]:
        """Which of these results of `gradients` may be overwritten."""

    def unshared(self, xs: Sequence[Array]) -> list[Array]:
        """Results of `gradients`, such that a change to one cannot show in another."""

    def add_scaled(self, total: Array | None, x: Array, scale: float) -> Array:
        """`total + scale * x` in at least float32. It may overwrite `total`."""

    def weights(self, module: Any, statistics: BatchStatistics) -> Weights: ...

    def stepper(
        self, cls: type, options: dict[str, Any], groups: Groups, attributes: list[dict[str, Any]]
    ) -> Stepper:
        """`attributes` are to be set on each parameter, where the framework has any."""

    def reach(self, cls: type) -> Reach: ...

    def gpu_count(self) -> int: ...

    def select(self, device: str) -> None:
        """Compute on this device from now on, where arrays do not say where they are."""

    def limit_threads(self, count: int) -> None: ...
