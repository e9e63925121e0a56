"""Trees: dicts, lists, tuples, named tuples, dataclasses, other mappings and None."""

import builtins
import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import optree

from pxmap.errors import UsageError

__all__ = ["leaves", "map"]

Tree: TypeAlias = Any
Path: TypeAlias = tuple[Any, ...]
TreeDef: TypeAlias = optree.PyTreeSpec

_NAMESPACE = "pxmap"
_seen_types: set[type] = set()


def leaves(tree: Tree) -> list[Any]:
    """The leaves of `tree`, with dicts in the order of their sorted keys.

    >>> leaves({"b": [2, None], "a": 1})
    [1, 2]
    """
    return flatten(tree)[0]


def map(fn: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """A tree like `tree` that holds `fn(leaf, *matching leaves of rest)`.

    >>> map(lambda p, g: p - g, {"w": 3}, {"w": 1})
    {'w': 2}
    """
    found, treedef = flatten(tree)
    try:
        others = [treedef.flatten_up_to(other) for other in rest]
    except ValueError as error:
        raise UsageError(f"tree.map needs trees of one structure: {error}") from None
    return treedef.unflatten(builtins.map(fn, found, *others))


def flatten(tree: Tree) -> tuple[list[Any], TreeDef]:
    """The leaves, and a structure whose `unflatten` rebuilds the tree."""
    while True:
        found, treedef = optree.tree_flatten(tree, namespace=_NAMESPACE)
        if _seen_types.issuperset(builtins.map(type, found)):
            return found, treedef
        # Containers are taught to optree on first sight, so later calls stay in C++.
        for cls in set(builtins.map(type, found)) - _seen_types:
            _register(cls)
            _seen_types.add(cls)


def flatten_until(tree: Tree, stop: Callable[[Any], bool]) -> tuple[list[Path], list[Any], TreeDef]:
    """Paths, leaves and structure, where every node at which `stop` is true counts as a leaf."""
    while True:
        paths, found, treedef = optree.tree_flatten_with_path(tree, stop, namespace=_NAMESPACE)
        new = set(builtins.map(type, found)) - _seen_types - {list, tuple}
        if not new:
            return paths, found, treedef
        for cls in new:
            _register(cls)
            _seen_types.add(cls)


def _register(cls: type) -> None:
    if any(base.__module__.startswith("mlx.nn") for base in cls.__mro__):
        return  # an MLX module is a dict, but cannot be rebuilt from its items
    if issubclass(cls, Mapping):
        rules: tuple[Any, Any] = _open_mapping, lambda keys, xs: _mapping(cls, keys, xs)
    elif dataclasses.is_dataclass(cls):
        rules = _open_dataclass, lambda keys, xs: _dataclass(cls, keys, xs)
    elif issubclass(cls, list | tuple):
        rules = lambda xs: (list(xs), None), lambda _, xs: cls(xs)
    else:
        return
    optree.register_pytree_node(cls, *rules, namespace=_NAMESPACE)  # type: ignore[arg-type]


def _open_mapping(node: Mapping[Any, Any]) -> tuple[list[Any], Path, Path]:
    keys = tuple(node)
    return [node[key] for key in keys], keys, keys


def _mapping(cls: type, keys: Path, values: Iterable[Any]) -> Any:
    items = dict(zip(keys, values, strict=True))
    if dataclasses.is_dataclass(cls) and issubclass(cls, dict):
        # The constructor of a transformers ModelOutput drops a key whose value is None.
        node: Any = cls.__new__(cls)
        for key, value in items.items():
            node[key] = value
            object.__setattr__(node, key, value)
        return node
    try:
        return cls(**items) if dataclasses.is_dataclass(cls) else cls(items)
    except TypeError:
        return items


def _open_dataclass(node: Any) -> tuple[list[Any], Path, Path]:
    fields = {
        f.name: getattr(node, f.name) for f in dataclasses.fields(node) if hasattr(node, f.name)
    }
    return _open_mapping(fields | getattr(node, "__dict__", {}))


def _dataclass(cls: type, keys: Path, values: Iterable[Any]) -> Any:
    # Skips __post_init__, whose checks need not hold for a gradient or a part of a batch.
    node: Any = object.__new__(cls)
    for key, value in zip(keys, values, strict=True):
        object.__setattr__(node, key, value)
    return node


def show(path: Path, root: str = "") -> str:
    """A path as a user would type it.

    >>> show(("blocks", 0), "params")
    'params["blocks"][0]'
    """
    keys = (json.dumps(k, ensure_ascii=False) if isinstance(k, str) else repr(k) for k in path)
    return root + "".join(f"[{key}]" for key in keys)


def dotted(path: Path) -> str:
    """A path as patterns see it, such as `blocks.0.weight`."""
    return ".".join(str(key) for key in path)


def matches(pattern: str, name: str) -> bool:
    """Whether a dotted name fits a pattern: `*` stays within a component, `**` is any number.

    >>> matches("**.bias", "bias"), matches("*.bias", "a.b.bias")
    (True, False)
    """
    pieces = (
        r"(?:[^.]*\.)*" if part == "**" else re.escape(part).replace(r"\*", "[^.]*") + r"\."
        for part in pattern.split(".")
    )
    return re.fullmatch("".join(pieces), name + ".") is not None


def spread(prefix: Tree, paths: Sequence[Path], option: str, root: str) -> list[Any]:
    """For each path, the entry of `prefix` above it. None is an entry like any other.

    >>> spread((None, 0), [(0, "w"), (1,)], "in_axes", "args")
    [None, 0]
    """
    table, result = entries(prefix), []
    for path in paths:
        if (found := entry(table, path, ...)) is ...:
            raise UsageError(
                f"{option} has no entry for {show(path, root)}: {prefix!r} does not fit. "
                f"Give one entry for all of {root}, or a tree that is a prefix of it."
            )
        result.append(found)
    return result


def entries(prefix: Tree) -> dict[Path, Any]:
    """The entries of a tree prefix, such as `in_axes`, by path."""
    if prefix is None or isinstance(prefix, int | str):
        return {(): prefix}
    flatten(prefix)  # registers its containers
    paths, found, _ = optree.tree_flatten_with_path(prefix, none_is_leaf=True, namespace=_NAMESPACE)
    return dict(zip(paths, found, strict=True))


def entry(table: Mapping[Path, Any], path: Path, default: Any = None) -> Any:
    """The one of `entries` that lies at or above `path`."""
    for n in range(len(path) + 1):
        if path[:n] in table:
            return table[path[:n]]
    return default


def replaced(tree: Tree, new: Mapping[Path, Any]) -> Tree:
    """The tree with other values at these paths, each of which leads to a leaf, list or tuple.

    >>> replaced({"a": ([1, 2], 3)}, {("a", 0): None})
    {'a': (None, 3)}
    """
    if not new or () in new:
        return new.get((), tree)
    paths, found, treedef = flatten_until(
        tree, lambda x: x is not tree and type(x) in (list, tuple)
    )
    return treedef.unflatten(
        replaced(x, {p[len(path) :]: y for p, y in new.items() if p[: len(path)] == path})
        for path, x in zip(paths, found, strict=True)
    )
