"""A pipeline's layers: which parameters each one gets, and which stage runs it."""

import contextlib
import difflib
import functools
import itertools
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from pxmap import backends, tree
from pxmap.backends import Array
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.options import is_integer
from pxmap.pipeline.schedules import ranges
from pxmap.sharding.array import Sharded
from pxmap.transforms.base import Function
from pxmap.transport.base import even_bounds
from pxmap.tree import Tree, TreeDef


class Selection(NamedTuple):
    """One layer's parameters: their structure, and their positions among all the leaves."""

    treedef: TreeDef
    positions: list[int]

    def of(self, leaves: Sequence[Any]) -> Tree:
        return self.treedef.unflatten([leaves[i] for i in self.positions])


class Layers:
    """The user's layers and loss. `where` names the caller in errors."""

    def __init__(self, where: str, layers: Sequence[Any], loss: Function | None) -> None:
        self.where, self.loss = where, loss
        if loss is not None and not callable(loss):
            self.refuse(f"loss must be a function loss(output, target), not {loss!r}")
        if not isinstance(layers, list | tuple) or not layers:
            self.refuse(
                f"layers must be a list of fn(layer_params, x), or of (key, fn), not {layers!r}"
            )
        self.keyed = not callable(layers[0])
        pairs = list(layers if self.keyed else enumerate(layers))
        for i, pair in enumerate(pairs):
            if not isinstance(pair, tuple | list) or len(pair) != 2 or not callable(pair[1]):
                self.refuse(
                    f"layers[{i}] is {layers[i]!r}. Either every layer is a function "
                    "fn(layer_params, x), or every layer is a pair (key, fn)."
                )
            if hasattr(pair[1], "named_modules"):
                self.refuse(
                    f"layers[{i}] is a {type(pair[1]).__name__} module, but a layer is called as "
                    "fn(layer_params, x). Use the `apply` of px.functional(module)."
                )
        self.keys = [key for key, _ in pairs]
        self.functions: list[Function] = [fn for _, fn in pairs]

    def __len__(self) -> int:
        return len(self.keys)

    def refuse(self, problem: str) -> NoReturn:
        raise UsageError(f"{self.where}: {problem}")

    def call(self, i: int | str, *args: Tree) -> Tree:
        """Layer `i`, or the "loss"."""
        fn: Any = self.functions[i] if isinstance(i, int) else self.loss
        return scope.current().run(fn, args, {}, label=i)

    def name(self, i: int) -> str:
        key = self.keys[i]
        return f"layer {i} ({key!r})" if self.keyed and key is not None else f"layer {i}"

    def select(self, treedef: TreeDef) -> list[Selection]:
        """Each layer's part of parameters that have this structure."""
        numbered = treedef.unflatten(range(treedef.num_leaves))
        parts = self._by_key(numbered) if self.keyed else self._by_position(numbered)
        return [Selection(*tree.flatten(x)[::-1]) for x in parts]

    def _by_position(self, params: Tree) -> Sequence[Tree]:
        if not isinstance(params, list | tuple):
            self.refuse(
                "with layers that have no keys, params must be a list with one entry for each. "
                "For a dict, give each layer as (key, fn)."
            )
        if len(params) != len(self):
            self.refuse(f"there are {len(self)} layers, but params has {len(params)} entries")
        return params

    def _by_key(self, params: Tree) -> Sequence[Tree]:
        if not isinstance(params, Mapping):
            self.refuse("with layers given as (key, fn), params must be a dict")
        below: dict[str, dict[str, Tree]] = {}
        for name, entry in params.items():
            words = name.split(".") if isinstance(name, str) else []
            for n in range(1, len(words)):
                below.setdefault(".".join(words[:n]), {})[".".join(words[n:])] = entry
        entries = below | dict(params)
        return [self._entry(i, key, entries) for i, key in enumerate(self.keys)]

    def _entry(self, i: int, key: Any, entries: dict[Any, Tree]) -> Tree:
        if key is None:
            return {}
        if isinstance(key, tuple | list):
            return tuple(self._entry(i, each, entries) for each in key)
        if not isinstance(key, str | int) or key not in entries:
            close = difflib.get_close_matches(str(key), list(map(str, entries)), 1)
            hint = f'Did you mean "{close[0]}"? ' if close else ""
            self.refuse(
                f"layer {i} has the key {key!r}, but no entry of params has that name or prefix. "
                f"{hint}A layer without parameters has the key None, and a tied weight has one "
                "name."
            )
        return entries[key]

    def check_count(self, option: str, value: Any) -> int:
        if not is_integer(value) or value < 1:
            self.refuse(f"{option} must be a positive integer, not {value!r}")
        return int(value)

    def check_split(self, split: Sequence[int] | None) -> tuple[int, ...] | None:
        if split is None:
            return None
        if not isinstance(split, list | tuple) or not all(is_integer(n) and n > 0 for n in split):
            self.refuse(f"split lists each stage's number of layers, all above 0, not {split!r}")
        if sum(split) != len(self):
            self.refuse(f"split={split} adds up to {sum(split)}, but there are {len(self)} layers")
        return tuple(map(int, split))

    def runs(self, stages: int, split: tuple[int, ...] | None, interleaved: bool) -> list[range]:
        """The runs of layers. Run `r` is on stage `r % stages`."""
        if stages == 1:
            return [range(len(self))]
        if stages > len(self):
            self.refuse(
                f"there are {stages} stages but only {len(self)} layer(s). Use fewer stages, or "
                "cut the model into more layers."
            )
        if split and (len(split) % stages if interleaved else len(split) != stages):
            more = ', or with "interleaved" the same number for each' if interleaved else ""
            self.refuse(
                f"split={list(split)} has {len(split)} entries, but there are {stages} stages. "
                f"Give one for each stage{more}."
            )
        counts = split or list(map(len, ranges(even_bounds(len(self), stages))))
        if interleaved and len(counts) == stages and min(counts) > 1:
            counts = [n - n // 2 for n in counts] + [n // 2 for n in counts]
        return ranges(itertools.accumulate(counts, initial=0))


def captured(held: Tree, seen: set[int]) -> list[Array]:
    """The arrays in a tree, and in its functions' closures, defaults and bound arguments."""
    found = []
    for x in tree.leaves(held):
        if isinstance(x, Sharded) or backends.is_array(x):
            found.append(x.local if isinstance(x, Sharded) else x)
        elif id(x) not in seen:
            seen.add(id(x))
            found += captured(_held_by(x), seen)
    return found


def _held_by(fn: Any) -> list[Any]:
    if isinstance(fn, functools.partial):
        return [fn.func, fn.args, fn.keywords]
    if not isinstance(fn, types.FunctionType):
        return []
    held = [fn.__defaults__, fn.__kwdefaults__]
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that is not set yet
            held.append(cell.cell_contents)
    return held
