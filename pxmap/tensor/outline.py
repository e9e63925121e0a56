"""What a plan needs to know of a module. Nothing here keeps the module or an array."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pxmap import backends, tree
from pxmap.backends.linears import Anatomy, Dims
from pxmap.mesh.options import is_integer

#: Some attention layers of transformers read their head counts from the model's configuration.
_IN_CONFIG = ("num_attention_heads", "num_key_value_heads")


def below(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def holders(path: str) -> Iterator[str]:
    """A path and all above it, the nearest first.

    >>> list(holders("a.b"))
    ['a.b', 'a', '']
    """
    yield path
    while path:
        path = path.rpartition(".")[0]
        yield path


@functools.lru_cache(maxsize=4096)
def without_indices(path: str) -> str:
    """The pattern of a path and its like in the other repeated blocks.

    >>> without_indices("layers.10.fc1")
    'layers.*.fc1'
    """
    return re.sub(r"(?<![^.])[0-9]+(?![^.])", "*", path)


class Layer(NamedTuple):
    #: Every path at which it is found.
    paths: list[str]
    cls: str
    anatomy: Anatomy | None
    callable: bool
    #: The names in `params` of its own weights, which differ from its path if they are tied.
    weights: dict[str, str]
    integers: dict[str, int]
    #: The layers below it that take its role, and whether it is an adapter of PEFT.
    wrapped: list[str]
    adapts: bool
    #: The plan that a model of transformers has for the layers below it.
    published: dict[str, str]


def _class_name(layer: Any) -> str:
    """PEFT calls its adapters Linear and Embedding too."""
    cls = type(layer)
    return (
        f"{cls.__module__}.{cls.__name__}" if cls.__module__.startswith("peft.") else cls.__name__
    )


def _integers(layer: Any) -> dict[str, int]:
    own = dict(vars(layer))
    if "head_dim" in own:
        config = getattr(own.get("config"), "__dict__", {})
        own |= {f"config.{key}": config.get(key) for key in _IN_CONFIG if key not in own}
    return {key: value for key, value in own.items() if is_integer(value)}


class Outline:
    """A module's layers and weights."""

    def __init__(self, module: Any) -> None:
        framework = backends.owner_of(type(module))
        assert framework is not None
        self.framework, self.cls, api = framework, type(module).__name__, framework.linears
        weights = framework.weights(module, lambda path, x, axes: None)
        self.shapes = {name: tuple(x.shape) for name, x in weights.read().items()}
        self.trainable, self.frozen = frozenset(weights.trainable), frozenset(weights.frozen)
        owned: dict[int, dict[str, str]] = {}
        for name, places in weights.places.items():
            for table, key in places:
                owned.setdefault(id(table), {})[key] = name
        found: dict[int, Layer] = {}
        for path, x in (modules := api.walk(module)).items():
            if id(x) not in found:
                found[id(x)] = Layer(
                    [],
                    _class_name(x),
                    api.anatomy(x),
                    bool(api.method(x)),
                    owned.get(id(api.table(x)), {}),
                    _integers(x),
                    api.wrapped(x),
                    below(path, "base_layer") in modules,
                    # Asked of the class, because a wrapper may pass for the model inside it.
                    dict(x.tp_plan or {}) if hasattr(type(x), "tp_plan") else {},
                )
            found[id(x)].paths.append(path)
        self.layers = {layer.paths[0]: layer for layer in found.values()}
        #: By any path of a layer: its first.
        self.first = {path: first for first, layer in self.layers.items() for path in layer.paths}
        #: By path: the layers at or below it. By weight: the paths of the layers that own it.
        self.inside: dict[str, list[str]] = {}
        self.users: dict[str, list[str]] = {}
        for first, layer in self.layers.items():
            for holder in {up for path in layer.paths for up in holders(path)}:
                self.inside.setdefault(holder, []).append(first)
            for name in layer.weights.values():
                self.users.setdefault(name, []).extend(layer.paths)
        #: By path: the weights at or below it, including those that lie in a list or a dict.
        self.weights: dict[str, set[str]] = {}
        for name in self.shapes:
            for holder in {
                up for path in (name, *self.users.get(name, ())) for up in holders(path)
            }:
                self.weights.setdefault(holder, set()).add(name)
        #: By the path of a layer that can be split: each weight's owner, key and dimensions.
        self.parts: dict[str, list[tuple[str, str, Dims]]] = {}
        for path, layer in self.layers.items():
            if layer.anatomy:
                self._dissect(path, layer.anatomy)
        #: Equal for two modules that any plan treats alike.
        self.key = framework, self.trainable, self.frozen, repr((self.shapes, self.layers))

    def _dissect(self, path: str, anatomy: Anatomy) -> None:
        found = self.parts[path] = []
        for owner in self.inside[path]:
            for key in self.layers[owner].weights:
                name = below(owner[len(path) :].lstrip("."), key)
                dims = [x for pattern, x in anatomy.weights.items() if tree.matches(pattern, name)]
                if dims:
                    found.append((owner, key, dims[0]))
                elif anatomy.kind in ("Compound", "Experts"):  # its own code would use this weight
                    self.layers[path] = self.layers[path]._replace(anatomy=None)

    def unit(self, path: str) -> str:
        """The layer that is split as one with this one: its adapter, or else itself."""
        above = [up for up in holders(path) if up in self.parts and self.layers[up].anatomy]
        return above[-1] if above else self.first[path]

    def paths(self, integers: bool) -> list[str]:
        """What a pattern can name: integer attributes, or layers."""
        found = [(path, layer) for layer in self.layers.values() for path in layer.paths]
        if integers:
            return [below(path, key) for path, layer in found for key in layer.integers]
        return [path for path, _ in found if path]
