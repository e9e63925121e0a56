"""Finding a module's repeated blocks, and dealing them to the stages. No weight is read."""

import collections
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pxmap.backends.modules import Weights
from pxmap.pipeline.cuts import best_cut, sums
from pxmap.pipeline.layers import Layers

# A list with less than this share of the largest one's weights is a detail, such as a small head.
_MINOR = 0.1


class Piece(NamedTuple):
    """A submodule that runs on one stage: a block, or a layer outside them, such as the head."""

    path: str
    module: Any
    #: The names of its weights.
    names: list[str]
    #: Its number among the blocks, or else that of the block that it is taken to go with.
    block: int
    is_block: bool


class _Tree:
    """A module's submodules and containers, by path."""

    def __init__(self, weights: Weights) -> None:
        self.weights, self.own = weights, collections.defaultdict(list)
        for name, places in weights.places.items():
            for table, _ in places:
                self.own[id(table)].append(name)

    def children(self, path: str, node: Any) -> Iterator[tuple[str, Any]]:
        if hasattr(type(node), "named_children"):
            keys = {id(x): key for key, x in node.named_children()}
        else:
            items = dict.items(node) if isinstance(node, dict) else enumerate(node)
            keys = {id(x): key for key, x in items}
        for child in self.weights._children(node):
            if self.names(child):
                yield f"{path}.{keys[id(child)]}".removeprefix("."), child

    def names(self, node: Any) -> list[str]:
        below = map(self.names, self.weights._children(node))
        return list(dict.fromkeys(itertools.chain(self.own[id(self.weights._table(node))], *below)))

    def size(self, names: list[str]) -> int:
        return sum(math.prod(self.weights.shapes[name]) for name in names)

    def is_list(self, node: Any) -> bool:
        return self.weights._is_list(node) or type(node).__name__ == "Sequential"

    def lists(self, path: str, node: Any) -> Iterator[list[Any]]:
        """The members of each outermost list. A sole member, or a huge one, is opened too."""
        members, half = list[Any](), self.size(list(self.weights.shapes)) / 2
        children = list(self.children(path, node))
        repeats = len(children) > 1 == len({type(x).__name__ for _, x in children})
        for name, child in children:
            listed = self.is_list(node) and self.weights._is_callable(child)
            small = len(children) > 1 and self.size(self.names(child)) <= half
            inner = [] if listed and (repeats or small) else list(self.lists(name, child))
            if not self.is_list(node):
                yield from inner
            else:
                members += itertools.chain(*inner) if inner else [child] * listed
        if len(members) > 1:
            yield members


def find_pieces(weights: Weights) -> list[Piece]:
    """The blocks, and the largest submodules with weights around them, in the module's order.

    A weight that is in no piece, as when the model itself holds it, is on every stage.
    """
    found = _Tree(weights)
    lists = list(found.lists("", weights.module))
    sizes = [sum(found.size(found.names(x)) for x in members) for members in lists]
    major = (x for x, size in zip(lists, sizes, strict=True) if size >= _MINOR * max(sizes))
    blocks, pieces, seen = set(map(id, itertools.chain(*major))), list[Piece](), set()

    def has_blocks(node: Any) -> bool:
        return id(node) in blocks or any(map(has_blocks, weights._children(node)))

    def visit(path: str, node: Any) -> None:
        if id(node) in seen:
            return
        seen.add(id(node))
        before, is_block = sum(x.is_block for x in pieces), id(node) in blocks
        if is_block or (weights._is_callable(node) and not has_blocks(node)):
            number = before if is_block else max(before - 1, 0)
            pieces.append(Piece(path, node, found.names(node), number, is_block))
        else:
            for child in found.children(path, node):
                visit(*child)

    if blocks:
        visit("", weights.module)
    return pieces


def as_layers(where: str, pieces: list[Piece], loss: Any = None) -> Layers:
    """The blocks, for the checks and the names that they share with a list of layers."""
    return Layers(where, [(x.path, print) for x in pieces if x.is_block], loss)


class Deal:
    """Which stage runs each piece of one module, and which one holds each weight.

    By default the stages get equal shares of the weights, with those outside the blocks counted.
    """

    def __init__(
        self,
        where: str,
        weights: Weights,
        stages: int,
        split: tuple[int, ...] | None,
        interleaved: bool,
    ) -> None:
        self.weights, self.options = weights, (stages, split, interleaved)
        self.pieces = find_pieces(weights)
        self.blocks = sum(x.is_block for x in self.pieces)
        if self.blocks < stages:  # such as a small network in the loss, which runs where it is met
            self.pieces = []
        size, runs = _Tree(weights).size, []
        if self.pieces:
            loads, layers = [0] * self.blocks, as_layers(where, self.pieces)
            for piece in self.pieces:
                loads[piece.block] += size(piece.names)
            counts = tuple(map(len, best_cut(stages, lambda _: sums(loads) ** 2, np.add)[1]))
            runs = layers.runs(stages, layers.check_split(split) or counts, interleaved)
        of_block = [r % stages for r, run in enumerate(runs) for _ in run]
        #: By name, the stage of the first piece that has it.
        self.owners: dict[str, int] = {}
        for piece in self.pieces:
            self.owners = dict.fromkeys(piece.names, of_block[piece.block]) | self.owners
        #: By path. Outside the blocks, it is where the piece would have to borrow the least.
        self.stages = {
            x.path: of_block[x.block]
            if x.is_block
            else self.owners[max(x.names, key=lambda name: size([name]))]
            for x in self.pieces
        }
        # A weight that also stands outside the pieces is on every stage.
        nodes = (x for piece in self.pieces for x in _below(weights, piece.module))
        inside = set(map(id, map(weights._table, nodes)))
        for name, places in weights.places.items():
            if not inside.issuperset(id(table) for table, _ in places):
                self.owners.pop(name, None)
        #: What is worked out from the deal, or read for it, and goes when it does.
        self.kept: dict[Any, Any] = {}


def why_not(deals: list[Deal]) -> str:
    """The error for modules of which none could be dealt."""
    if not deals:
        return (
            "the function calls no module of px.functional, so it has no blocks to deal to the "
            "stages. Call apply(params, ...) in it, or give px.pipeline a list of layers."
        )
    deal = max(deals, key=lambda deal: deal.blocks)
    name = type(module := deal.weights.module).__name__
    if deal.blocks:
        return f"{name} has {deal.blocks} blocks for {deal.options[0]} stages. Use fewer stages."
    layers = [path for path, _ in _Tree(deal.weights).children("", module)]
    return (
        f"{name} has no list of repeated blocks to deal to the stages, only {layers}. Keep its "
        "blocks in a list, such as a ModuleList, or give px.pipeline a list of layers."
    )


def _below(weights: Weights, node: Any) -> Iterator[Any]:
    yield node
    for child in weights._children(node):
        yield from _below(weights, child)
