"""Which parts of a module count as its layers, for gathering one at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from pxmap.backends.modules import Place

Places: TypeAlias = dict[str, list[Place]]

# A tiny layer's own collectives cost more than the layer, and free next to nothing. In elements:
TINY_LAYER, TINY_LAYERS_IN_ALL = 2**15, 2**20


class Anatomy(NamedTuple):
    """How to walk a framework's modules."""

    children: Callable[[Any], Iterable[Any]]
    #: The container of a node's own weights.
    table: Callable[[Any], Any]
    is_list: Callable[[Any], bool]
    is_callable: Callable[[Any], bool]


def find_layers(
    root: Any, places: Places, anatomy: Anatomy
) -> tuple[list[tuple[Any, Places]], Places]:
    """Each layer with the places of its weights, and the places that are in no layer.

    A layer is a module in an outermost list. One that holds most of the model is opened too.
    """
    own: dict[int, list[tuple[str, Place]]] = {}
    for name, at in places.items():
        for place in at:
            own.setdefault(id(place[0]), []).append((name, place))

    def below(node: Any) -> Iterator[Any]:
        yield node
        for child in anatomy.children(node):
            yield from below(child)

    def held(nodes: Iterable[Any]) -> Places:
        found: Places = {}
        for table in {id(anatomy.table(node)): None for node in nodes}:
            for name, place in own.get(table, ()):
                found.setdefault(name, []).append(place)
        return found

    def size(found: Places) -> int:
        return sum(math.prod(at[0][0][at[0][1]].shape) for at in found.values())

    layers: dict[int, tuple[Any, Places]] = {}
    rest, half = [], size(places) / 2

    def visit(node: Any, listed: bool) -> None:
        if listed and anatomy.is_callable(node):
            found = held(below(node))
            if size(found) <= half or not any(map(anatomy.is_list, below(node))):
                layers[id(node)] = node, found
                return
        rest.append(node)
        for child in anatomy.children(node):
            visit(child, anatomy.is_list(node))

    visit(root, False)
    apart, room = [], TINY_LAYERS_IN_ALL
    for node, found in layers.values():
        if size(found) <= min(TINY_LAYER, room):
            room -= size(found)
            rest.extend(below(node))
        else:
            apart.append((node, found))
    return apart, held(rest)
