"""What torch and MLX modules have in common: weights that sit in dicts or lists."""

import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn, Protocol, TypeAlias

from pxmap.backends import unread
from pxmap.backends.types import Array, Shape
from pxmap.errors import UsageError

Named: TypeAlias = dict[str, Array]  # by dotted path
Place: TypeAlias = tuple[Any, Any]  # a container and a key in it
Places: TypeAlias = dict[str, list[Place]]  # by a weight's name; a tied weight has several
Override: TypeAlias = tuple[Place, Any]
#: For each of some arrays: where it lies, and its changes in place as far as they are counted.
Marks: TypeAlias = tuple[list[int | None], list[int | None]]

# A tiny layer's own collectives cost more than the layer, and free next to nothing. In elements:
TINY_LAYER, TINY_LAYERS_IN_ALL = 2**15, 2**20


class Lookup:
    """Reads many places with no Python loop."""

    def __init__(self, places: Iterable[Place]) -> None:
        places = list(places)
        self.tables, self.keys = [table for table, _ in places], [key for _, key in places]

    def __call__(self) -> list[Any]:
        return list(map(operator.getitem, self.tables, self.keys))


class Binding:
    """A context in which `values` stand at their places. It can be re-entered.

    `overrides` set other entries, which need not exist yet. Later ones win.
    """

    def __init__(self, places: Places, values: Named, overrides: list[Override]) -> None:
        self.changes = [
            (table, key, x) for name, x in values.items() for table, key in places[name]
        ]
        self.overrides = overrides
        #: For each time that it has been entered: the weights and other entries that it hides.
        self.hidden: list[tuple[list[Array], list[Any]]] = []

    def __enter__(self) -> None:
        weights, others = [table[key] for table, key, _ in self.changes], []
        for table, key, x in self.changes:
            table[key] = x
        for (table, key), _ in self.overrides:
            others.append(table.get(key))
        for (table, key), x in self.overrides:
            table[key] = x
        self.hidden.append((weights, others))

    def __exit__(self, *_: object) -> None:
        weights, others = self.hidden.pop()
        for (table, key, _x), old in zip(self.changes, weights, strict=True):
            table[key] = old
        for ((table, key), _x), old in zip(self.overrides, others, strict=True):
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


class Weights(ABC):
    """Where the arrays of one module are, by dotted path, with tied ones once.

    It describes the module as it was. Once that has `changed`, `apply` makes a new description.
    """

    trainable: list[str]
    frozen: list[str]
    #: The weights that `snapshot` covers, because they serve as buffers too.
    in_snapshot: Collection[str] = ()
    #: The float32 weights that must stay so when the others are narrowed.
    float32_only: Collection[str] = ()
    #: The tables of gradient hooks, for each weight that has any. They may be empty now.
    hooks: dict[str, list[Any]]
    #: What puts the whole batch's statistics into BatchNorm layers.
    overrides: list[Override]
    #: The weights that have a class or attributes of their own.
    special: Named

    def __init__(self, module: Any, places: Places) -> None:
        self.module, self.places = module, places
        #: Gives what stands at each of `places` now.
        self.own = Lookup(at[0] for at in places.values())
        self.shapes = {name: tuple(x.shape) for name, x in self.by_name().items()}
        #: The weights that are unread, or were. All ranks agree on them, whatever each has used.
        self.came_unread = [name for name, x in self.by_name().items() if unread.record(x)]
        self.hooks, self.overrides, self.special = {}, [], {}

    def by_name(self) -> Named:
        return dict(zip(self.places, self.own(), strict=True))

    def read(self, names: Collection[str] | None = None) -> Named:
        """These weights, or all of them, as plain arrays."""
        own = self.by_name()
        names = own if names is None else names
        return dict(zip(names, self._plain(list(map(own.__getitem__, names))), strict=True))

    def absent(self) -> list[str]:
        """The arrays that hold no values: `Absent`, or on torch's meta device."""
        own = (self.by_name() | self.buffers(True)).items()
        return [name for name, x in own if is_absent(x) or getattr(x, "is_meta", False)]

    def bound(self, values: Named, overrides: Sequence[Override] = ()) -> Binding:
        """A context in which the module computes with `values` instead of its own weights."""
        values = self.dressed(values) if self.special else values
        return Binding(self.places, values, [*self.overrides, *overrides])

    @functools.cached_property
    def layers(self) -> tuple[list[tuple[Any, Places]], Places, list[tuple[Any, Places]]]:
        """The layers to gather one at a time, all other places, and the tiny layers among those.

        A layer is a module in an outermost list. One that holds most of the model is opened too.
        """
        by_table: dict[int, list[tuple[str, Place]]] = {}
        for name, at in self.places.items():
            for place in at:
                by_table.setdefault(id(place[0]), []).append((name, place))

        def below(node: Any) -> Iterator[Any]:
            yield node
            for child in self._children(node):
                yield from below(child)

        def held(nodes: Iterable[Any]) -> Places:
            found: Places = {}
            for table in {id(self._table(node)): None for node in nodes}:
                for name, place in by_table.get(table, ()):
                    found.setdefault(name, []).append(place)
            return found

        def size(found: Places) -> int:
            return sum(math.prod(at[0][0][at[0][1]].shape) for at in found.values())

        layers: dict[int, tuple[Any, Places]] = {}
        rest, half = [], size(self.places) / 2

        def visit(node: Any, listed: bool) -> None:
            if listed and self._is_callable(node):
                found = held(below(node))
                if size(found) <= half or not any(map(self._is_list, below(node))):
                    layers[id(node)] = node, found
                    return
            rest.append(node)
            for child in self._children(node):
                visit(child, self._is_list(node))

        visit(self.module, False)
        apart, tiny, room = [], [], TINY_LAYERS_IN_ALL
        for node, found in layers.values():
            if size(found) <= min(TINY_LAYER, room):
                room -= size(found)
                rest.extend(below(node))
                tiny += [(node, found)] if found else []
            else:
                apart.append((node, found))
        return apart, held(rest), tiny

    # How to walk the framework's modules. A node's table is the container of its own weights.
    _children: Callable[[Any], Iterable[Any]]
    _table: Callable[[Any], Any]
    _is_list: Callable[[Any], bool]
    _is_callable: Callable[[Any], bool]

    @abstractmethod
    def _plain(self, weights: list[Array]) -> Iterable[Array]: ...

    @abstractmethod
    def changed(self) -> bool:
        """Whether the module's layers or weights are not those described here. It must be quick."""

    @abstractmethod
    def grew(self) -> bool:
        """Whether the forward pass that just ran has added or removed entries. Quicker still."""

    @abstractmethod
    def continue_from(self, old: Any) -> None:
        """Take over from the description that this one replaces."""

    @abstractmethod
    def ref(self, name: str) -> WeightRef: ...

    @abstractmethod
    def marks(self, xs: Sequence[Array]) -> Marks: ...

    @abstractmethod
    def buffers(self, batchnorm: bool) -> Named:
        """The arrays that are not weights, with or without BatchNorm's statistics."""

    @abstractmethod
    def snapshot(self, batchnorm: bool) -> Callable[[], None]:
        """Copy what a forward pass may change, and return the function that puts it back."""

    @abstractmethod
    def write(self, values: Named) -> None:
        """Give these weights copies of the values."""

    @abstractmethod
    def saved(self) -> list[tuple[list[str], Array]]:
        """The arrays that belong in a checkpoint, each once, with all of its paths."""

    @abstractmethod
    def load(self, values: Named) -> None:
        """Write `saved` arrays by their first paths. Those that are left out retire."""

    def _left_out(self, name: str) -> str:
        return (
            f"{label(name, self.module)} has no values, because the checkpoint has it only among "
            "the params beside the module. Pass those to apply, or call px.assign(module, params)."
        )

    @abstractmethod
    def around(self, layer: Any, wrapper: Callable[..., Any]) -> Override:
        """An override that makes a layer's calls `wrapper(forward, *args, **kwargs)`."""

    # MLX needs none of the rest. Its arrays have one class, and share no memory.

    def only_reads(self) -> bool:
        """Whether a call is known to change nothing in the module, and never to run again."""
        return False

    def is_bound(self) -> bool:
        """Whether values from outside stand in the module now, as far as that shows."""
        return False

    def check(self) -> None:
        """Raise if the trainable weights cannot be taken out of the module as separate arrays."""
        return None

    def move(self, device: str, given: Collection[str]) -> None:
        """Put the buffers, and the weights that are not `given`, on a device of this framework."""
        return None

    def dressed(self, values: Named) -> Named:
        """`values` with the classes and attributes of the module's `special` weights."""
        return values

    def bind_in_backward(self, binding: Binding, result: Any) -> None:
        """Enter `binding` again for the backward pass from `result`: layers may run again then."""
        return None


def label(name: str, module: Any) -> str:
    return f"{type(module).__name__}.{name}"


class Absent:
    """The base of each framework's array with no storage. Any use of its values is an error.

    pxmap's trees take it for an array of that framework, so it can stand wherever no values are
    read.
    """

    __slots__ = ()

    library: ClassVar[str]
    #: The error's message: why there are no values, and how to get some.
    absent_reason: str
    shape: Any
    dtype: Any

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(self.absent_reason)

    __array__ = __copy__ = __deepcopy__ = __reduce_ex__ = refuse

    def reduced(self) -> tuple[Any, ...]:
        """For the pool, which sends whole modules: how to pickle it after all."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"Absent({str(self.dtype).rpartition('.')[2]}{list(self.shape)})"


def is_absent(x: Any) -> bool:
    return isinstance(x, Absent)
