"""Pairing the leaves of `like` with what was saved, and making each array as its leaf is."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, devices, dtypes
from pxmap.checkpoint import nodes, regions
from pxmap.checkpoint.index import CONTAINERS, ELSEWHERE, Entry
from pxmap.checkpoint.nodes import Node
from pxmap.checkpoint.regions import Region
from pxmap.checkpoint.tensorfile import checksum
from pxmap.errors import UsageError
from pxmap.sharding.array import Sharded
from pxmap.tree import Path, Tree

_NUMBERS = {"bool", "int", "float", "complex"}
_WIDER = {
    "float16": ("float32", "float64"),
    "bfloat16": ("float32", "float64"),
    "float32": ("float64",),
}
_HOSTS = {"torch": "cpu", "mlx": "mlx", "numpy": "numpy"}


class Want(NamedTuple):
    """An array to load. With no `like`, it is whole and of the framework that saved it."""

    entry: Entry
    like: Node | None

    @property
    def region(self) -> Region:
        return self.like.region if self.like else regions.whole(self.entry.shape)

    def array(self, values: np.ndarray, device: str | None) -> Any:
        """`device` is the mesh's, for arrays to which `like` gives none."""
        if self.like is None:
            values = values.reshape(self.entry.shape)
            return (
                devices.move(values, device) if device else _as_saved(values, self.entry.framework)
            )
        old, local = self.like.value, self.like.local
        backend = backends.of(local)
        values = values.astype(dtypes.by_name(self.like.entry.dtype), copy=False)
        if (place := backend.device(local)) == "meta":
            place = device if device and devices.library(device) == "torch" else "cpu"
        new = backend.from_host(values.reshape(tuple(local.shape)), place)
        if isinstance(old, Sharded):
            return Sharded(new, old._layout)
        return new[()] if isinstance(old, np.generic) else new


def _as_saved(values: np.ndarray, framework: str) -> Array:
    try:
        backend = backends.named(framework if framework in _HOSTS else "numpy")
    except ImportError:
        return values
    return backend.from_host(values, _HOSTS[backend.name])


def _bits(x: Array) -> str:
    return checksum(backends.of(x).host(x).reshape(-1).view(np.uint8).data)


class Match:
    """What to read for `like`. Plain files have dotted names in place of paths."""

    def __init__(
        self, entries: Sequence[Entry], like: Tree, where: str, *, plain: bool, partial: bool
    ) -> None:
        self.where, self.plain = where, plain
        self.saved = {entry.path: entry for entry in entries}
        #: The arrays to read, by their saved paths.
        self.wants: dict[Path, Want] = {}
        self.values: dict[Path, Any] = {}
        self.subtrees: dict[Path, list[Entry]] = {}
        self.unused = {e.path: e for e in entries if e.kind not in (*CONTAINERS, "none")}
        found = list(nodes.walk(like, "load", "like"))
        self.beside = nodes.stand_ins(found)
        parents = {node.entry.path[:-1] for node in found[1:]}
        for node in found:
            if node.entry.kind not in (*CONTAINERS, "none"):
                self._leaf(node)
            elif node.entry.kind != "module" and node.entry.path not in parents:
                self._open_place(node.entry.path)
        self._fill_open_places(entries)
        if self.unused and not partial:
            first, more = next(iter(self.unused)), len(self.unused) - 1
            raise UsageError(
                f"load: {where} holds {self._show(first)}{f' and {more} more' if more else ''}, "
                "which `like` lacks. To load only what `like` has, pass partial=True."
            )

    def _show(self, path: Path) -> str:
        return repr(path[0]) if self.plain else tree.show(path, "tree")

    def _open_place(self, path: Path) -> None:
        """None or an empty container stands for whatever was saved there, if anything was."""
        if path in self.saved and not (self.plain and path):
            self.subtrees[path] = []

    def _fill_open_places(self, entries: Sequence[Entry]) -> None:
        depths = {len(path) for path in self.subtrees}
        for entry in entries:
            above = next((p for p in (entry.path[:n] for n in depths) if p in self.subtrees), None)
            if above is None:
                continue
            self.unused.pop(entry.path, None)
            if entry.kind != ELSEWHERE or entry.path == above:
                self.subtrees[above].append(entry)
            if entry.kind == "array":
                self.wants[entry.path] = Want(entry, None)

    def _leaf(self, node: Node) -> None:
        own = node.entry
        paths = [(tree.dotted(p),) if self.plain else p for p in node.names or (own.path,)]
        found = [self.saved[path] for path in paths if path in self.saved]
        if not found:
            known = [self._show(path) for path in self.unused]
            close = difflib.get_close_matches(self._show(paths[0]), known, 1)
            hint = f" The closest is {close[0]}." if close else ""
            self._refuse(own, f"has no {self._show(paths[0])}.{hint}")
        for entry in found:  # a tied weight may be there under several names
            self.unused.pop(entry.path, None)
            self._pair(node, entry)

    def _pair(self, node: Node, entry: Entry) -> None:
        own = node.entry
        if entry.kind == ELSEWHERE and node.names:
            if (own.path[-1], own.shape) not in self.beside:
                self._refuse(own, "has it only among the params beside the module. Load those too.")
        elif own.kind == entry.kind == "array":
            widened = self.plain and own.dtype in _WIDER.get(entry.dtype, ())
            if own.shape != entry.shape or (own.dtype != entry.dtype and not widened):
                self._refuse(own, f"has {entry}.")
            if entry.path in self.wants:
                self._refuse(
                    own, f"has one {self._show(entry.path)}, which another leaf names too."
                )
            self.wants[entry.path] = Want(entry, node)
        elif own.kind == entry.kind or {own.kind, entry.kind} <= _NUMBERS:
            self.values[own.path] = entry.value
        elif own.kind in _NUMBERS and entry.kind == "array" and not (entry.shape or self.plain):
            self._open_place(own.path)  # such as a best loss, which starts as float("inf")
        elif node.names or self.plain:
            self._refuse(own, f"has {entry}.")
        else:
            self._refuse(own, f"has {entry}. None in `like` takes whatever was saved.")

    def _refuse(self, own: Entry, problem: str) -> NoReturn:
        raise UsageError(
            f"load: {tree.show(own.path, 'like')} is {own}, but {self.where} {problem}"
        )

    def result(self, arrays: Mapping[Path, Any]) -> dict[Path, Any]:
        """What is to stand at each of `like`'s paths, given each wanted array."""
        values = dict(self.values)
        for path, want in self.wants.items():
            if want.like:
                own, new = want.like.entry, arrays[path]
                first = values.setdefault(own.path, new)
                if first is not new and _bits(first) != _bits(new):
                    self._refuse(
                        own,
                        f"has other values for {self._show(path)}, to which it is tied. Untie "
                        "them, or load without `like` and choose one.",
                    )
        for path, entries in self.subtrees.items():
            values[path] = nodes.built(entries, arrays)
        return values
