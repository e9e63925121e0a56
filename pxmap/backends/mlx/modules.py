"""Calling an `mlx.nn.Module` with weights from outside."""

import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from pxmap.backends.layers import Anatomy, Places, find_layers
from pxmap.backends.mlx.arrays import copy
from pxmap.backends.modules import Binding, Place
from pxmap.backends.protocol import Array, BatchStatistics
from pxmap.errors import UsageError

_released: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()
_NO_CHECKPOINT = "If checkpointing did that, leave it out: every layer is recomputed already."


def _walk(node: Any, prefix: str, private: bool = False) -> Iterator[tuple[str, Place]]:
    """Every array that `Module.parameters` reports, with where it sits."""
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(node, nn.Module) and str(key).startswith("_") and not private:
            continue
        if isinstance(child, mx.array):
            yield f"{prefix}{key}", (node, key)
        elif isinstance(child, dict | list):
            yield from _walk(child, f"{prefix}{key}.", private)


def _children(node: Any) -> list[Any]:
    return [
        x for x in (node.values() if isinstance(node, dict) else node) if isinstance(x, dict | list)
    ]


_ANATOMY = Anatomy(
    children=_children,
    table=lambda node: node,
    is_list=lambda node: not isinstance(node, nn.Module),
    is_callable=callable,
)


class Weights:
    def __init__(self, module: nn.Module, statistics: BatchStatistics) -> None:
        self.module = module
        self.places: dict[str, list[Place]] = {}
        self.running: dict[str, Place] = {}
        names: dict[int, str] = {}
        for path, (table, key) in _walk(module, ""):
            if isinstance(table, nn.BatchNorm) and key.startswith("running_"):
                self.running[path] = table, key
            else:
                name = names.setdefault(id(table[key]), path)
                self.places.setdefault(name, []).append((table, key))
        self.first = {name: weakref.ref(at[0][0][at[0][1]]) for name, at in self.places.items()}
        trainable = dict(tree_flatten(module.trainable_parameters()))
        self.trainable = [name for name in self.places if name in trainable]
        self.frozen = [name for name in self.places if name not in trainable]
        self.batchnorms = [
            (layer, _class_with_statistics(type(layer), path, statistics))
            for path, layer in module.named_modules()
            if isinstance(layer, nn.BatchNorm)
        ]

    def read(self) -> dict[str, Array]:
        # Copies, because `+=` on a shared handle would change the module's weight too.
        return {name: copy(at[0][0][at[0][1]]) for name, at in self.places.items()}

    def buffers(self, batchnorm: bool) -> dict[str, Array]:
        return {name: table[key] for name, (table, key) in self.running.items() if batchnorm}

    def snapshot(self) -> Callable[[], None]:
        nodes = [self.module]
        for node in nodes:
            nodes += _children(node)
        # Plain attributes too: a cached table and the length that it is good for go together.
        nodes += [vars(node) for node in nodes if isinstance(node, nn.Module)]
        tables = [(node, node.copy()) for node in nodes]
        arrays = [table[key] for _, (table, key) in _walk(self.module, "", private=True)]
        copies = list(map(copy, arrays))

        def restore() -> None:
            for table, saved in tables:
                table.clear()
                (dict.update if isinstance(table, dict) else list.extend)(table, saved)
            for x, values in zip(arrays, copies, strict=True):
                x[...] = values  # `+=` changes the handle itself

        return restore

    def write(self, values: dict[str, Array]) -> None:
        for name, value in values.items():
            value = copy(value)
            for table, key in self.places[name]:
                table[key] = value

    def release(self, name: str) -> None:
        table, key = self.places[name][0]
        weight: Array = table[key]
        if id(weight) == id(self.first[name]()):
            self.write({name: mx.broadcast_to(mx.array(mx.nan, weight.dtype), weight.shape)})
            _released[id(table[key])] = table[key]

    def move(self, device: str, given: Collection[str]) -> None:
        """MLX's memory is unified."""

    def absent(self) -> list[str]:
        return [name for name, at in self.places.items() if id(at[0][0][at[0][1]]) in _released]

    def keeping_buffers(self) -> Binding:
        """A context at whose end the buffers are as they were."""
        return Binding({name: [at] for name, at in self.running.items()}, self.buffers(True), [])

    @functools.cached_property
    def layers(self) -> tuple[list[tuple[Any, Places]], Places]:
        return find_layers(self.module, self.places, _ANATOMY)

    def around(self, layer: nn.Module, wrapper: Callable[..., Any]) -> tuple[Place, Any]:
        forward = functools.partial(_without_side_effects, type(layer).__call__, layer)
        return (_ClassOf(layer), None), _Around(type(layer), functools.partial(wrapper, forward))

    def bound(self, values: dict[str, Array], overrides: Sequence[Any] = ()) -> Binding:
        # Python finds __call__ on the class, so a BatchNorm layer changes class for the call.
        own = [((_ClassOf(layer), None), cls) for layer, cls in self.batchnorms]
        return Binding(self.places, values, [*own, *overrides])

    def call(self, binding: Binding, args: Any, kwargs: Any) -> Any:
        with binding:
            return self.module(*args, **kwargs)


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

    def arrays() -> dict[str, Array]:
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
