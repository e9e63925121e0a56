"""Making an unmodified module compute with parts of its weights."""

import functools
from collections.abc import Callable
from typing import Any

from pxmap.backends import Array, linears
from pxmap.backends.linears import Overrides
from pxmap.transforms.tensor.blueprint import Blueprint, Outline
from pxmap.transforms.tensor.products import Products


class Model:
    """A module's layers, and the overrides that have been made for them."""

    def __init__(self, module: Any) -> None:
        self.outline = Outline(module)
        self.api = linears.of(self.outline.framework)
        self.layers = self.api.walk(module)
        self.fits: dict[Any, Any] = {}

    def evaluating(self) -> Overrides:
        return [x for path in self.outline.layers for x in self.api.evaluating(self.layers[path])]

    def overrides(
        self,
        blueprint: Blueprint,
        products: Products,
        around: Callable[[Callable[..., Array]], Callable[..., Array]] = lambda call: call,
    ) -> Overrides:
        """What makes the layers compute by `products`. They read their weights when called."""
        found = [x for path in self.outline.layers for x in self.api.unfused(self.layers[path])]
        for path, role in blueprint.roles.items():
            layer = self.outline.layers[path]
            shape, transposed = self.outline.shapes[layer.weights["weight"]], layer.kind == "Conv1D"
            call: Callable[..., Array]
            if role.name == "embedding":
                call = functools.partial(_embedding, products, shape[0])
            elif role.name == "row":
                call = functools.partial(
                    _row, products, transposed, shape[not transposed], role.blocks
                )
            else:
                call = functools.partial(
                    _column, products, transposed, role.blocks, role.name != "column"
                )
            head = functools.partial(_column, products, False, 1, True)
            found += self.api.replacing(
                self.layers[path], around(call), head if role.name == "embedding" else None
            )
        for (path, key), value in blueprint.quotients(products.group.size).items():
            if not products.wide:
                found.append(((vars(self.layers[path]), key), value))
        return found


def operands(layer: Any, transposed: bool) -> tuple[Array, Array | None]:
    return layer.weight.T if transposed else layer.weight, getattr(layer, "bias", None)


def _input(args: Any, kwargs: Any) -> Array:
    return args[0] if args else next(iter(kwargs.values()))  # it is called `input` or `x`


def _column(
    products: Products,
    transposed: bool,
    blocks: int,
    joined: bool,
    layer: Any,
    *args: Any,
    **kwargs: Any,
) -> Array:
    return products.column(_input(args, kwargs), *operands(layer, transposed), blocks, joined)


def _row(
    products: Products,
    transposed: bool,
    inputs: int,
    blocks: int,
    layer: Any,
    *args: Any,
    **kwargs: Any,
) -> Array:
    return products.row(_input(args, kwargs), *operands(layer, transposed), inputs, blocks)


def _embedding(products: Products, rows: int, layer: Any, *args: Any, **kwargs: Any) -> Array:
    return products.embedding(layer, _input(args, kwargs), rows)
