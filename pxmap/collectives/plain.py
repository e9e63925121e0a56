"""The parts of a tree that hold no array. `all_gather` and `broadcast` send them in a handshake."""

import datetime
import enum
import itertools
import numbers
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np
import optree

from pxmap.backends import is_array
from pxmap.collectives.calls import Call, Handle
from pxmap.collectives.flat_tree import PLAIN_VALUES, placed
from pxmap.tree import Tree, flatten, leaves, show

# A closed list, since any other object may hide an array, whose gradient would be lost.
_VALUES = (
    *(*PLAIN_VALUES, set, frozenset, range, pathlib.PurePath, enum.Enum),
    *(datetime.date, datetime.time, datetime.timedelta),
)


def _is_plain(x: Tree) -> bool:
    return not is_array(x) and all(isinstance(y, _VALUES) and not is_array(y) for y in leaves(x))


def _is_numeric(x: Tree) -> bool:
    """Whether all its leaves can travel as arrays, which needs no handshake of their own."""
    return all(isinstance(y, numbers.Number) and np.asarray(y).dtype != object for y in leaves(x))


class Plain:
    """The nodes of `tree` that are `wanted`, and the `rest`, which has None in their places."""

    def __init__(self, tree: Tree, wanted: Callable[[Any], bool]) -> None:
        self.rest, self.found = tree, dict[int, Any]()
        if is_array(tree):
            return
        nodes, self.treedef = optree.tree_flatten(
            tree, wanted, namespace=flatten(tree)[1].namespace
        )
        self.found = {i: x for i, x in enumerate(nodes) if wanted(x)}
        if self.found:
            self.paths = self.treedef.paths()
            self.rest = self.treedef.unflatten(placed(nodes, [*self.found], [None] * len(nodes)))

    def shared(self, call: Call, kind: Callable[[Any], str], gives: bool) -> list[list[Any]]:
        """For each node, the values of the ranks that give theirs."""
        if not self.found:
            return []
        own = {show(self.paths[i], "tree"): x for i, x in self.found.items()}
        kinds = {name: kind(x) for name, x in own.items()}
        told = call.group.handshake(call.operation, kinds, kinds.copy, own if gives else None)
        return [[each[name] for each in told if each] for name in own]

    def restored(self, result: Any, values: list[Any], wait: bool) -> Any:
        """The result for `rest`, or its handle, with these values for the nodes."""
        if not self.found:
            return result
        if not wait:
            return Handle(result.done, lambda: self.restored(result.wait(), values, True))
        nodes = self.treedef.flatten_up_to(result)
        return self.treedef.unflatten(placed(nodes, [*self.found], values))


def to_broadcast(tree: Tree, wait: bool) -> Plain:
    """A handshake waits, so in the background numbers go with the arrays."""
    return Plain(tree, lambda x: _is_plain(x) and (wait or not _is_numeric(x)))


def to_gather(tree: Tree, tiled: bool, wait: bool) -> Plain:
    # With no array to wait for, one rank may have a number where another has None or a string.
    numbers_too = wait and not tiled and _is_plain(tree)

    def wanted(x: Any) -> bool:
        if type(x) is list:
            return _is_plain(x) and (tiled or not x or not _is_numeric(x))
        if type(x) is tuple:  # any other is a record
            kinds = PLAIN_VALUES if tiled else (str, bytes)
            return all(isinstance(y, kinds) for y in x)
        is_value = x is None or (isinstance(x, _VALUES) and not is_array(x))
        return is_value and (numbers_too or not _is_numeric(x))

    return Plain(tree, wanted)


def gathered(plain: Plain, call: Call, tiled: bool) -> list[Any]:
    def kind(x: Any) -> str:
        return "a list" if tiled and type(x) in (list, tuple) else "a plain value"

    def joined(i: int, parts: list[Any]) -> Any:
        own = plain.found[i]
        if all(type(x) in (list, tuple) for x in (own, *parts)) and (tiled or not any(parts)):
            return type(own)(itertools.chain(*parts))
        if tiled and any(x != parts[0] for x in parts):
            call.refuse(
                plain.paths[i],
                f"is a {type(own).__name__} that differs between ranks, and has no rows to join. "
                "Put it in a list, or leave out tiled=True.",
            )
        if tiled or all(x is None for x in parts):
            return own
        is_numbers = all(isinstance(x, numbers.Number) for x in parts) and _is_numeric(parts)
        return np.array(parts) if is_numbers else parts

    return list(map(joined, plain.found, plain.shared(call, kind, not call.absent)))
