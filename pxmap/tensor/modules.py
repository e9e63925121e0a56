"""Making an unmodified module compute with parts of its weights."""

from collections.abc import Callable
from typing import Any, TypeAlias

from pxmap.backends import Array
from pxmap.backends.linears import Overrides
from pxmap.backends.types import Shape
from pxmap.mesh.layout import Split
from pxmap.tensor.blueprint import Blueprint, Outline
from pxmap.tensor.products import Products
from pxmap.tensor.roles import Role

#: A function like `Products.linear`.
Linear: TypeAlias = Callable[[Array, Array, Array | None, Split, int, str], Array]


def unnamed(shape: Shape, split: Split) -> str:
    """What to call a layer in hand-written code, where it has no path."""
    return f'a "{"row" if split.dim else "column"}" layer of {list(shape)}'


class Model:
    """A module's layers, and the overrides that have been made for them."""

    def __init__(self, module: Any) -> None:
        self.outline = Outline(module)
        self.api = self.outline.framework.linears
        self.layers = self.api.walk(module)
        self.fits: dict[Any, Any] = {}
        self.guards: dict[Any, Overrides] = {}

    def evaluating(self, only_statistics: bool = False) -> Overrides:
        layers = (self.layers[path] for path in self.outline.layers)
        chosen = (x for x in layers if not only_statistics or hasattr(x, "running_mean"))
        return [x for layer in chosen for x in self.api.evaluating(layer)]

    def overrides(
        self, blueprint: Blueprint, products: Products, linear: Linear | None = None
    ) -> Overrides:
        """What makes the layers compute by `products`, or the linear ones by `linear` if given."""
        found = [x for path in self.outline.layers for x in self.api.unfused(self.layers[path])]
        for path, role in blueprint.roles.items():
            found += self._replacing(path, role, products, linear or products.linear)
        for (path, key), value in blueprint.quotients(products.group.size).items():
            if not products.wide:
                found.append(((vars(self.layers[path]), key), value))
        return found

    def _replacing(self, path: str, role: Role, products: Products, linear: Linear) -> Overrides:
        """The stand-ins read their layer's weights when they are called."""
        outlined = self.outline.layers[path]
        shape, transposed = self.outline.shapes[outlined.weights["weight"]], outlined.transposed
        split, inputs = role.weight_split(products.group.axes), shape[0 if transposed else 1]
        name = f'"{path}" of {self.outline.cls}' if path else unnamed(shape, split)

        def multiply(layer: Any, *args: Any, **kwargs: Any) -> Array:
            weight = layer.weight.T if transposed else layer.weight
            bias = getattr(layer, "bias", None)
            return linear(_input(args, kwargs), weight, bias, split, inputs, name)

        def look_up(layer: Any, *args: Any, **kwargs: Any) -> Array:
            return products.embedding(layer, _input(args, kwargs), shape[0])

        if role.name == "embedding":
            return self.api.replacing(self.layers[path], look_up, as_linear=multiply)
        return self.api.replacing(self.layers[path], multiply)


def _input(args: Any, kwargs: Any) -> Array:
    return args[0] if args else next(iter(kwargs.values()))  # it is called `input` or `x`
