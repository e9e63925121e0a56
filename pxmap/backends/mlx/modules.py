"""Calling an `mlx.nn.Module` with weights from outside, and retiring its own."""

import contextlib
import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from pxmap.backends import modules, unread
from pxmap.backends.modules import (
    Absent,
    BatchStatistics,
    Binding,
    Lookup,
    Named,
    Place,
    Places,
    is_absent,
    label,
)
from pxmap.backends.types import Array, Shape
from pxmap.backends.unread import is_unread
from pxmap.errors import UsageError

_NO_CHECKPOINT = "If checkpointing did that, leave it out: every layer is recomputed already."


def copy(x: Array) -> Array:
    if is_unread(x):
        return unread.alias(x)
    return x.astype(x.dtype)  # a new handle is enough: MLX never writes to an array's memory


def _walk(node: Any, prefix: str, private: bool = False) -> Iterator[tuple[str, Place]]:
    """Every array that `Module.parameters` reports, with where it sits."""
    for key, child in _items(node):
        if isinstance(node, nn.Module) and str(key).startswith("_") and not private:
            continue
        if isinstance(child, mx.array):
            yield f"{prefix}{key}", (node, key)
        elif isinstance(child, dict | list):
            yield from _walk(child, f"{prefix}{key}.", private)


def _items(node: Any) -> Iterable[tuple[Any, Any]]:
    return node.items() if isinstance(node, dict) else enumerate(node)


def _containers(node: Any) -> dict[Any, Any]:
    return {key: x for key, x in _items(node) if isinstance(x, dict | list)}


def _nodes(module: nn.Module) -> dict[int, tuple[Any, tuple[Any, ...]]]:
    """Every module, dict and list under `module`, by id, with the keys that lead to it."""
    found: dict[int, tuple[Any, tuple[Any, ...]]] = {}
    queue: list[tuple[Any, tuple[Any, ...]]] = [(module, ())]
    for node, keys in queue:
        if id(node) not in found:
            found[id(node)] = node, keys
            queue += [(x, (*keys, key)) for key, x in _containers(node).items()]
    return found


class WeightRef:
    def __init__(self, module: nn.Module, paths: list[Any], weight: Array, name: str) -> None:
        self.module, self.weight = weakref.ref(module), weakref.ref(weight)
        self.paths, self.label = paths, name

    def _along(self, path: tuple[Any, ...]) -> list[Any]:
        """The module, the containers below it, and the weight."""
        return list(itertools.accumulate(path, operator.getitem, initial=self.module()))

    def occupant(self) -> Any:
        try:
            first, *others = (self._along(path)[-1] for path in self.paths)
        except (LookupError, TypeError):
            return None
        return first if all(x is first for x in others) else None

    def is_current(self) -> bool:
        return (x := self.occupant()) is not None and x is self.weight()

    def retire(self, reason: str) -> None:
        weight: Array = self.weight()
        self._put(AbsentArray(weight.shape, weight.dtype, reason))

    def withhold(self, reason: str) -> Callable[[], None]:
        weight = self.weight()
        nodes = [x for path in self.paths for x in self._along(path) if isinstance(x, nn.Module)]
        classes = Binding({}, {}, [((_ClassOf(x), None), type(x)) for x in nodes])
        classes.__enter__()
        self.retire(reason)

        def give_back() -> None:
            self._put(weight)
            classes.__exit__()

        return give_back

    def _put(self, value: Array) -> None:
        for path in self.paths:
            nodes = self._along(path)[:-1]
            nodes[-1][path[-1]] = value
            for node in nodes:
                if isinstance(node, nn.Module):
                    guard(node)

    def attributes(self) -> dict[str, Any]:
        return {}


class Weights(modules.Weights):
    _children = staticmethod(lambda node: _containers(node).values())
    _table = staticmethod(lambda node: node)
    _is_list = staticmethod(lambda node: not isinstance(node, nn.Module))
    _is_callable = staticmethod(callable)

    def __init__(self, module: nn.Module, statistics: BatchStatistics) -> None:
        places: Places = {}
        #: BatchNorm's running statistics, which MLX keeps among the frozen weights.
        self.running: dict[str, Place] = {}
        names: dict[int, str] = {}
        public = dict(_walk(module, ""))
        for path, (table, key) in public.items():
            if isinstance(table, nn.BatchNorm) and key.startswith("running_"):
                self.running[path] = table, key
            else:
                places.setdefault(names.setdefault(id(table[key]), path), []).append((table, key))
        super().__init__(module, places)
        #: The arrays whose names start with "_", which is how MLX's layers keep buffers.
        self.private = {k: at for k, at in _walk(module, "", private=True) if k not in public}
        with unguarded(module):
            trainable = dict(tree_flatten(module.trainable_parameters()))
        self.trainable = [name for name in self.places if name in trainable]
        self.frozen = self.in_snapshot = [name for name in self.places if name not in trainable]
        # Python finds __call__ on the class, so a BatchNorm layer changes class for the call.
        for path, layer in module.named_modules():
            if isinstance(layer, nn.BatchNorm):
                cls = _class_with_statistics(usual_class(layer), path, statistics)
                self.overrides.append(((_ClassOf(layer), None), cls))
        self.nodes = _nodes(module)
        self.tables = [node for node, _ in self.nodes.values()]
        self.children = Lookup((node, key) for node in self.tables for key in _containers(node))
        self.layer_states = [vars(node) for node in self.tables if isinstance(node, nn.Module)]
        self.outline = self._outline()

    def _outline(self) -> tuple[list[Any], ...]:
        frozen = map(frozenset, map(operator.itemgetter("_no_grad"), self.layer_states))
        return list(map(len, self.tables)), list(map(id, self.children())), list(frozen)

    def changed(self) -> bool:
        try:
            return self._outline() != self.outline
        except LookupError:
            return True

    def grew(self) -> bool:
        return list(map(len, self.tables)) != self.outline[0]

    def continue_from(self, old: "Weights") -> None:
        # One that a forward pass has left is more likely a result, such as an extra loss.
        self.private = {name: at for name, at in self.private.items() if name in old.private}

    def ref(self, name: str) -> WeightRef:
        places = self.places[name]
        paths = [(*self.nodes[id(table)][1], key) for table, key in places]
        return WeightRef(self.module, paths, places[0][0][places[0][1]], label(name, self.module))

    def marks(self, xs: Sequence[Any]) -> modules.Marks:
        return list(map(id, xs)), [None] * len(xs)

    def _plain(self, weights: list[Array]) -> Iterable[Array]:
        # Copies, because `+=` on a shared handle would change the module's weight too.
        return [copy(x) if type(x) is not AbsentArray else alike(x) for x in weights]

    def buffers(self, batchnorm: bool) -> Named:
        found, places = {}, self.private | self.running if batchnorm else self.private
        for name, (table, key) in places.items():
            held = key in table if isinstance(table, dict) else key < len(table)
            if held and isinstance(x := table[key], mx.array):
                found[name] = x
        return found

    def snapshot(self, batchnorm: bool) -> Callable[[], None]:
        nodes = [node for node, _ in _nodes(self.module).values()]
        nodes = [node for node in nodes if batchnorm or not isinstance(node, nn.BatchNorm)]
        # Plain attributes too: a cached table and the length that it is good for go together.
        nodes += [vars(node) for node in nodes if isinstance(node, nn.Module)]
        tables = [(node, dict(node) if isinstance(node, dict) else list(node)) for node in nodes]
        arrays = [table[key] for _, (table, key) in _walk(self.module, "", private=True)]
        copies = [(x, copy(x)) for x in arrays if not is_absent(x) and not is_unread(x)]
        # Whatever retires or revives these weights meanwhile is not a forward pass.
        weights = [at for name in (*self.trainable, *self.absent()) for at in self.places[name]]

        def restore() -> None:
            now = [(table, key, table[key]) for table, key in weights]
            for table, saved in tables:
                table.clear()
                (dict.update if isinstance(table, dict) else list.extend)(table, saved)
            for table, key, x in now:
                table[key] = x
            for x, values in copies:
                x[...] = values  # `+=` changes the handle itself

        return restore

    def write(self, values: Named) -> None:
        for name, value in values.items():
            value = copy(value)
            for table, key in self.places[name]:
                table[key] = value
        drop_guards(self.module)

    def saved(self) -> list[tuple[list[str], Array]]:
        arrays: dict[int, tuple[list[str], Array]] = {}
        for name, (table, key) in _walk(self.module, ""):
            arrays.setdefault(id(table[key]), ([], table[key]))[0].append(name)
        return list(arrays.values())

    def load(self, values: Named) -> None:
        self.write({name: x for name, x in values.items() if name in self.places})
        for name, (table, key) in self.running.items():
            table[key] = values.get(name, table[key])
        for name in self.places.keys() - values.keys():
            if (weight := self.ref(name)).is_current():
                weight.retire(self._left_out(name))

    def keeping_buffers(self) -> Binding:
        """A context at whose end the buffers are as they were."""
        places = {name: [at] for name, at in (self.private | self.running).items()}
        return Binding(places, self.buffers(True), [])

    def around(self, layer: nn.Module, wrapper: Callable[..., Any]) -> modules.Override:
        forward = functools.partial(_without_side_effects, type(layer).__call__, layer)
        return (_ClassOf(layer), None), _Around(type(layer), functools.partial(wrapper, forward))


class _ClassOf:
    """An object's class as a one-entry table, which a Binding can change and restore."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    def get(self, _: None) -> type:
        return type(self.layer)

    def __setitem__(self, _: None, cls: "type | _Around") -> None:
        if isinstance(cls, _Around):
            vars(self.layer)["_pxmap_call"], cls = cls.call, _wrapped_class(cls.base)
        elif "_pxmap_wraps" not in vars(cls):
            vars(self.layer).pop("_pxmap_call", None)
        object.__setattr__(self.layer, "__class__", cls)


class _Around(NamedTuple):
    base: type
    call: Callable[..., Any]


@functools.lru_cache(maxsize=256)
def _wrapped_class(cls: type) -> type:
    def call(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return vars(layer)["_pxmap_call"](*args, **kwargs)

    def trainable_parameters(layer: nn.Module) -> Any:
        # It would skip the parts in silence, and mlx.nn.utils.checkpoint would cut their gradient.
        if not vars(layer).get("_pxmap_running"):
            raise UsageError(
                f'under gather="layer", the weights of {cls.__name__} are whole only inside its '
                f"own call, but they were listed outside it. {_NO_CHECKPOINT}"
            )
        return cls.trainable_parameters(layer)  # type: ignore[attr-defined]

    methods = {"__call__": call, "trainable_parameters": trainable_parameters}
    return type(cls.__name__, (cls,), methods | {"_pxmap_wraps": True})


def _without_side_effects(
    call: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    """An array that a layer leaves on itself, such as an extra loss, would have no gradient."""

    def arrays() -> Named:
        return {
            path: table[key]
            for path, (table, key) in _walk(layer, "", private=True)
            if not isinstance(table, nn.BatchNorm) and mx.issubdtype(table[key].dtype, mx.inexact)
        }

    with Binding({}, {}, [((vars(layer), "_pxmap_running"), True)]):
        before, result = arrays(), call(layer, *args, **kwargs)
    for path, x in arrays().items():
        if x is not before.get(path):
            raise UsageError(
                f'{type(layer).__name__} stores an array in "{path}", through which '
                'gather="layer" cannot follow gradients on MLX. Return it, or use gather="step". '
                + _NO_CHECKPOINT
            )
    return result


def _class_with_statistics(cls: type, path: str, statistics: BatchStatistics) -> type:
    """A subclass in which only BatchNorm's own `__call__` is replaced."""
    call = functools.partialmethod(_batch_norm, path, statistics)
    base = type("BatchNorm", (nn.BatchNorm,), {"__call__": call})
    return base if cls is nn.BatchNorm else type(cls.__name__, (cls, base), {})


def _batch_norm(layer: nn.BatchNorm, path: str, statistics: BatchStatistics, x: Array) -> Array:
    from_batch = layer.training or not layer.track_running_stats
    found = statistics(path, x, tuple(range(x.ndim - 1))) if from_batch else None
    if found is None:
        return nn.BatchNorm.__call__(layer, x)
    mean, var, count = found
    if layer.track_running_stats and count:
        for key, seen in ("running_mean", mean), ("running_var", var * (count / (count - 1))):
            seen = mx.stop_gradient(seen).flatten().astype(layer[key].dtype)
            layer[key] = (1 - layer.momentum) * layer[key] + layer.momentum * seen
    y = ((x - mean) * mx.rsqrt(var + layer.eps)).astype(x.dtype)
    return layer.weight * y + layer.bias if "weight" in layer else y


# An `mx.array` always has values, so another object takes the place of a retired weight.

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul"
_OTHER_USES = "neg abs lt le gt ge eq ne getitem setitem iter bool int float mlx_array"


class AbsentArray(Absent):
    library = "mlx"

    def __init__(self, shape: Shape, dtype: mx.Dtype, reason: str) -> None:
        self.shape, self.dtype, self.absent_reason = tuple(shape), dtype, reason
        self.ndim, self.size, self.itemsize = len(shape), math.prod(shape), dtype.size
        self.nbytes = self.size * self.itemsize

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # MLX's modules pass over whatever is not an array, and would save a file without it.
        return mx.array

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(mx.array, name):
            raise AttributeError(name)
        self.refuse()

    def reduced(self) -> tuple[Any, ...]:
        return _new, (self.shape, self.dtype, self.absent_reason)


for _name in [side + op for op in _ARITHMETIC.split() for side in ("", "r")] + _OTHER_USES.split():
    setattr(AbsentArray, f"__{_name}__", Absent.refuse)
# MLX's functions reject it with a TypeError that shows only the name of its class.
AbsentArray.__name__ = "Absent (a weight with no values; see px.assign)"


def _new(shape: Shape, dtype: mx.Dtype, reason: str) -> Array:
    return AbsentArray(shape, dtype, reason)  # pickle could not find the class by that name


def alike(x: AbsentArray) -> Array:
    return AbsentArray(x.shape, x.dtype, x.absent_reason)


def _require_values(xs: Any) -> None:
    if AbsentArray in map(type, xs):
        next(x for x in xs if type(x) is AbsentArray).refuse()


class _CheckedCall:
    """A `__call__` that looks at the layer's weights first. On the class it is the usual one."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.owner: Any = owner

    def __get__(self, layer: Any, cls: Any) -> Any:
        if layer is not None and AbsentArray in map(type, dict.values(layer)):
            _require_values(dict.values(layer))
        usual: Any = super(self.owner, cls if layer is None else layer)
        return usual.__call__


class _Guarded:
    """Mixed into a module that holds absent weights, so that using them gives their own error."""

    __slots__ = ()

    usual: type

    def parameters(self) -> Any:
        return _with_values(super().parameters())  # type: ignore[misc]

    def trainable_parameters(self) -> Any:
        return _with_values(super().trainable_parameters())  # type: ignore[misc]

    def load_weights(self: Any, *args: Any, **kwargs: Any) -> Any:
        with unguarded(self):
            self.load_weights(*args, **kwargs)
        drop_guards(self)
        return self

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _new_guarded, (self.usual,), vars(self), None, iter(dict.items(self))


def _with_values(tree: Any) -> Any:
    _require_values([x for _, x in tree_flatten(tree)])
    return tree


@functools.lru_cache(maxsize=256)
def _guarded_class(usual: type) -> type:
    members = {"usual": usual, "__module__": usual.__module__}
    if any("__call__" in vars(base) for base in usual.__mro__):
        members["__call__"] = _CheckedCall()
    return type(usual.__name__, (_Guarded, usual), members)


def _new_guarded(usual: type) -> Any:
    return dict.__new__(_guarded_class(usual))


def usual_class(layer: nn.Module) -> type:
    cls = type(layer)
    return vars(cls).get("usual", cls) if isinstance(layer, _Guarded) else cls


def guard(layer: nn.Module) -> None:
    if not isinstance(layer, _Guarded):
        object.__setattr__(layer, "__class__", _guarded_class(usual_class(layer)))


@contextlib.contextmanager
def unguarded(module: nn.Module) -> Iterator[None]:
    """A context in which the module lists its absent weights like any others."""
    cls = type(module)
    object.__setattr__(module, "__class__", usual_class(module))
    try:
        yield
    finally:
        object.__setattr__(module, "__class__", cls)


def drop_guards(module: nn.Module) -> None:
    """Give the layers their own classes back, if all weights have values again."""
    if not any(type(x) is AbsentArray for _, x in tree_flatten(module)):
        for layer in module.modules():
            object.__setattr__(layer, "__class__", usual_class(layer))
