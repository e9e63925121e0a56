"""What torch and MLX modules have in common: weights that sit in dicts or lists."""

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

from pxmap.backends.types import Array, Shape

Place: TypeAlias = tuple[Any, Any]  # a container and a key in it


class Lookup:
    """Reads many places with no Python loop."""

    def __init__(self, places: Iterable[Place]) -> None:
        places = list(places)
        self.tables, self.keys = [table for table, _ in places], [key for _, key in places]

    def __call__(self) -> list[Any]:
        return list(map(operator.getitem, self.tables, self.keys))


class Binding:
    """A context in which `values` stand at their places. A tied weight has several places.

    `overrides` set other entries, which need not exist yet; later ones win. It can be re-entered.
    """

    def __init__(
        self,
        places: dict[str, list[Place]],
        values: dict[str, Array],
        overrides: list[tuple[Place, Any]],
    ) -> None:
        self.changes = [(place, x) for name, x in values.items() for place in places[name]]
        self.overrides = overrides
        self.entries: list[tuple[list[Any], list[Any]]] = []

    def __enter__(self) -> None:
        saved = [table[key] for (table, key), _ in self.changes]
        self.entries.append((saved, [table.get(key) for (table, key), _ in self.overrides]))
        for (table, key), x in self.changes + self.overrides:
            table[key] = x

    def __exit__(self, *_: object) -> None:
        saved, hidden = self.entries.pop()
        for ((table, key), _x), old in zip(self.changes, saved, strict=True):
            table[key] = old
        for ((table, key), _x), old in zip(self.overrides, hidden, strict=True):
            if old is None:
                table.pop(key, None)
            else:
                table[key] = old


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

    places: dict[str, list[Place]]
    #: Gives what stands at each of `places` now.
    own: Lookup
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

    def bound(self, values: dict[str, Array], overrides: Sequence[Any] = ()) -> Binding:
        """A context in which the module computes with `values` instead of its own weights."""

    def call(self, binding: Binding, forward: Callable[[], Any]) -> Any:
        """`forward()` inside `binding`, which a checkpointed layer's second run finds too."""


class ModuleState(Protocol):
    """A framework's part in saving and loading a whole module."""

    def read(self, module: Any) -> list[tuple[list[str], Array]]:
        """Each array with all of its dotted paths."""

    def absent(self, module: Any) -> list[str]:
        """The paths of the weights that hold no values."""

    def write(self, module: Any, values: dict[str, Array]) -> None: ...


def label(name: str, module: Any) -> str:
    return f"{type(module).__name__}.{name}"


def left_out(name: str, module: Any) -> str:
    """Why a weight is absent after px.load: the module had retired when it was saved."""
    return (
        f"{label(name, module)} has no values, because the checkpoint has it only among the params "
        "beside the module. Pass those to apply, or call px.assign(module, params)."
    )
