"""A user's tree as a list of nodes, with its modules opened, and the way back."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, dtypes, unread
from pxmap.backends.modules import Weights
from pxmap.checkpoint import regions
from pxmap.checkpoint.index import CONTAINERS, LOCAL, VALUES, Entry
from pxmap.checkpoint.regions import Region
from pxmap.errors import UsageError
from pxmap.mesh.layout import Layout
from pxmap.sharding.array import Sharded
from pxmap.transforms.marks import Local, Resumable
from pxmap.tree import Path, Tree


class Node(NamedTuple):
    entry: Entry
    value: Any
    #: For an array of a module, all the paths under which the module has it.
    names: tuple[Path, ...] = ()
    #: Whether it has a shape and a dtype but no values, as on the meta device.
    is_absent: bool = False

    @property
    def local(self) -> Array:
        return self.value.local if isinstance(self.value, Sharded) else self.value

    @property
    def layout(self) -> Layout | None:
        return self.value._layout if isinstance(self.value, Sharded) else None

    @property
    def region(self) -> Region:
        layout = self.layout
        return regions.own_region(layout) if layout else regions.whole(self.entry.shape)

    def host(self) -> np.ndarray:
        try:
            x = unread.values(self.local) if unread.is_unread(self.local) else self.local
            return backends.of(x).host(x).reshape(-1)
        except (RuntimeError, TypeError) as error:  # such as a sparse tensor
            where = tree.show(self.entry.path, "tree")
            raise UsageError(f"save: {where} cannot be read as a dense array: {error}") from error


def _weights(value: Any) -> Weights | None:
    """For a module, what reads and writes its arrays."""
    framework = backends.owner_of(type(value))
    if framework is None or not hasattr(value, "named_modules"):
        return None
    return framework.weights(value, lambda path, x, axes: None)


def _open(value: Any) -> tuple[str, dict[Any, Any], tree.TreeDef] | None:
    """A container's kind, its children in the order that `unflatten` takes, and its structure."""
    level = None if value is None else tree.flatten(value)[1].one_level()
    if level is None:
        return None
    named = isinstance(value, tuple) and hasattr(value, "_fields")
    keys = value._fields if named else level.entries()
    children = dict(zip(keys, level.flatten_up_to(value), strict=True))
    if named or isinstance(value, Mapping) or dataclasses.is_dataclass(value):
        return "dict", children, level
    return "tuple" if isinstance(value, tuple) else "list", children, level


def walk(value: Tree, operation: str, root: str, path: Path = ()) -> Iterator[Node]:
    """Every node, each container before what it holds. No array is read or computed.

    A save gets one node for a `px.local`, whose contents differ between ranks.
    """
    if isinstance(value, Sharded) or backends.is_array(value):
        yield _array(value, operation, root, path)
    elif isinstance(value, Local) and operation == "save":
        yield Node(Entry(path, LOCAL), value)
    elif isinstance(value, Local):
        yield from walk(value.tree, operation, root, path)
    elif weights := _weights(value):
        yield Node(Entry(path, "module"), value)
        arrays, absent = weights.saved(), set(weights.absent())
        if operation == "load" and (left := absent.difference(*(names for names, _ in arrays))):
            raise UsageError(  # torch would compute with uninitialised memory in its place
                f"load: {tree.show((*path, min(left)), root)} is on the meta device, and would "
                "stay there, since it is not persistent. Build its layer on a real device first."
            )
        for names, x in arrays:
            node = _array(x, operation, root, (*path, names[0]))
            paths = tuple([(*path, name) for name in names])
            yield node._replace(names=paths, is_absent=names[0] in absent)
    elif opened := _open(value):
        kind, children, _ = opened
        yield Node(Entry(path, kind), value)
        for key in value if isinstance(value, Mapping) else children:  # in the user's order
            if isinstance(key, bool) or not isinstance(key, str | int):
                raise UsageError(
                    f"{operation}: {tree.show(path, root)} has the key {key!r}, but the keys of a "
                    "checkpoint are strings and integers"
                )
            plain = str.__str__(key) if isinstance(key, str) else int(key)
            yield from walk(children[key], operation, root, (*path, plain))
    elif found := next((k for k, (cls, *_) in VALUES.items() if isinstance(value, cls)), None):
        yield Node(Entry(path, found, value), value)
    else:
        state_dict = " Use its state_dict()." if hasattr(value, "state_dict") else ""
        raise UsageError(
            f"{operation}: {tree.show(path, root)} is a {type(value).__name__}, but a checkpoint "
            f"holds only arrays, modules, numbers, strings, bytes and None.{state_dict}"
        )


def _array(value: Any, operation: str, root: str, path: Path) -> Node:
    local = value.local if isinstance(value, Sharded) else value
    backend = backends.of(local)
    try:
        dtype = dtypes.name_of(backend.dtype(local))
    except TypeError:  # such as a quantized tensor's
        raise UsageError(
            f"{operation}: {tree.show(path, root)} is {local.dtype}, which a checkpoint cannot hold"
        ) from None
    entry = Entry(path, "array", None, dtype, tuple(value.shape), backend.name)
    return Node(entry, value, is_absent=backend.device(local) == "meta")


def arrays_outside_modules(nodes: Sequence[Node]) -> collections.Counter[tuple[Any, ...]]:
    """The last key and the shape of each array outside modules: the `params` beside a module."""
    arrays = (node.entry for node in nodes if node.entry.kind == "array" and not node.names)
    return collections.Counter((*entry.path[-1:], entry.shape) for entry in arrays)


def replace_resumables(value: Tree, replace: Callable[[Resumable], Tree]) -> Tree:
    """The tree without them, so that a direct call does not send their datasets to the ranks."""

    def replaced(x: Any) -> Any:
        if isinstance(x, Local):
            return Local(replace_resumables(x.tree, replace))
        return replace(x) if isinstance(x, Resumable) else x

    kinds = set(map(type, tree.leaves(value)))
    has_any = any(issubclass(cls, Local | Resumable) for cls in kinds)
    return tree.map(replaced, value) if has_any else value


def own_entries(
    entries: Sequence[Entry], like: Sequence[Node], rank: int, ranks: int, partial: bool
) -> Sequence[Entry]:
    """The entries as one rank loads them: its own value stands in the place of each `px.local`."""
    counts = {entry.path: 0 for entry in entries if entry.kind == LOCAL}
    if not counts:
        return entries
    depths, own = set(map(len, counts)), []
    for entry in entries:
        path = entry.path
        depth = next((n for n in depths if n < len(path) and path[:n] in counts), None)
        if depth is None:
            own.append(entry)
            continue
        counts[path[:depth]] += len(path) == depth + 1
        if path[depth] == rank:
            own.append(entry._replace(path=path[:depth] + path[depth + 1 :]))
    paths = {node.entry.path for node in like}
    leaves = paths - {path[:-1] for path in paths if path}
    for path, count in counts.items():
        wanted = path in paths or any(path[:n] in leaves for n in range(len(path)))
        if (wanted or not partial) and count != ranks:
            raise UsageError(
                f"load: {tree.show(path, 'tree')} was saved as px.local by {count} rank(s), so it "
                f"cannot be loaded on {ranks}. Load it on {count}, or leave it out of `like` and "
                "pass partial=True."
            )
    return [entry for entry in own if entry.kind != LOCAL]


def fill(like: Tree, values: Mapping[Path, Any], path: Path = ()) -> Tree:
    """`like` with other values at these paths. Its modules are written in place."""
    if isinstance(like, Local):
        return fill(like.tree, values, path)
    if isinstance(like, Resumable):
        if path not in values:
            raise UsageError(
                f"load: {tree.show(path, 'like')} is a px.batches, but no position was saved "
                "there. To start it afresh, leave it out of `like`."
            )
        like.load_state_dict(values[path])
        return like
    if path in values:
        return values[path]
    if weights := _weights(like):
        names = [names[0] for names, _ in weights.saved()]
        weights.load({name: values[*path, name] for name in names if (*path, name) in values})
        return like
    if opened := _open(like):
        _, children, level = opened
        return level.unflatten([fill(x, values, (*path, key)) for key, x in children.items()])
    return like


def build(entries: Sequence[Entry], arrays: Mapping[Path, Array]) -> Tree:
    """The tree whose root is the first entry, made of dicts, lists and tuples."""
    held: dict[Path, list[tuple[Any, Any]]] = {}
    for entry in reversed(entries):  # what a container holds is then ready before it
        value = arrays.get(entry.path, entry.value)
        if entry.kind in CONTAINERS:
            items = dict(reversed(held.pop(entry.path, [])))
            sequence = {"list": list, "tuple": tuple}.get(entry.kind)
            value = sequence(items.values()) if sequence else items
        if entry is not entries[0]:
            held.setdefault(entry.path[:-1], []).append((entry.path[-1], value))
    return value
