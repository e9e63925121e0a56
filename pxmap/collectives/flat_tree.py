"""What can be known about a tree from its structure, shapes and dtypes, worked out once."""

import collections
import functools
import math
import numbers
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import xxhash

from pxmap import backends, tree
from pxmap.backends import Array, Backend
from pxmap.backends.numpy import MASK_LOST, is_masked
from pxmap.backends.protocol import Shape
from pxmap.errors import UsageError
from pxmap.mesh.mesh import Mesh
from pxmap.tree import Path, Tree, TreeDef

T = TypeVar("T")

#: Leaves that are not arrays, but whose values can be compared between ranks.
PLAIN_VALUES = (numbers.Number, str, bytes)

_PLANS_PER_STRUCTURE = 32  # batch shapes may change forever
_MANY_LEAVES = 8
_MISSING: Any = object()


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], list[Any]]:
    """A function that takes these items of a list, with no Python loop.

    >>> picker([2, 0])("abc"), picker([1])("abc")
    (['c', 'a'], ['b'])
    """
    start = positions[0] if positions else 0
    in_a_row = list(positions) == list(range(start, start + len(positions)))
    get = operator.itemgetter(*[slice(start, start + len(positions))] if in_a_row else positions)
    return lambda items: list(get(items))


def merger(positions: Sequence[int], count: int) -> Callable[[Sequence[Any]], list[Any]]:
    """The reverse: of `count` items followed by new ones, those with the new at `positions`.

    >>> merger([2, 0], 3)("abcXY")
    ['Y', 'b', 'X']
    """
    new = {i: count + n for n, i in enumerate(positions)}
    return picker([new.get(i, i) for i in range(count)])


def placed(items: Sequence[Any], positions: Sequence[int], new: Iterable[Any]) -> list[Any]:
    """`items`, with the first of `new` at these positions.

    >>> placed("abc", [2, 0], "XYZ")
    ['Y', 'b', 'X']
    """
    result = list(items)
    collections.deque(map(result.__setitem__, positions, new), 0)  # no Python loop
    return result


class Spec(NamedTuple):
    """One array of a tree."""

    path: Path
    shape: Shape
    dtype: np.dtype
    backend: Backend
    device: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Structure:
    """A tree's paths and leaf types.

    `arrays` and `others` hold leaf positions, sorted by path: ranks may have built their
    mappings in different orders.
    """

    def __init__(self, treedef: TreeDef, types: tuple[type, ...]) -> None:
        self.paths, self.types, self.kinds = treedef.paths(), types, set(types)
        self.names = [tree.show(path) for path in self.paths]
        self.arrays: list[int] = []
        self.others: list[int] = []
        self.by_backend: dict[Backend, list[int]] = {}
        for i in sorted(range(len(types)), key=self.names.__getitem__):
            if is_masked(types[i]):
                raise UsageError(f"tree{self.names[i]} {MASK_LOST}.")
            if backend := backends.of_type(types[i]):
                self.arrays.append(i)
                self.by_backend.setdefault(backend, []).append(i)
            elif types[i] is not type(None):
                self.others.append(i)
        self.values = [i for i in self.others if issubclass(types[i], PLAIN_VALUES)]
        self.pick, self.merge = picker(self.arrays), merger(self.arrays, len(types))
        self.pickers = {backend: picker(at) for backend, at in self.by_backend.items()}
        self.lazy = [backend for backend in self.by_backend if backend.name == "mlx"]
        self.plans: dict[Hashable, Signature] = {}
        self.recent: list[tuple[Callable[..., bool], Signature]] = []

    def recent_plan(self, leaves: list[Any]) -> "Signature | None":
        """A quick guess, which also checks the leaves' types."""
        for match, plan in self.recent:
            if match(*leaves):
                return plan
        return None

    def plan(self, leaves: list[Any]) -> "Signature":
        key = tuple([backend.signature(pick(leaves)) for backend, pick in self.pickers.items()])
        plan = self.plans.get(key)
        if plan is None:
            if len(self.plans) >= _PLANS_PER_STRUCTURE:
                self.plans.clear()
            plan = self.plans[key] = Signature(self, leaves)
        elif len(self.kinds) == len(self.by_backend) == 1 and len(leaves) >= _MANY_LEAVES:
            matcher = plan.specs[0].backend.matcher(leaves)
            self.recent = [(matcher, plan), *self.recent[:2]] if matcher else self.recent
        return plan


_structure = functools.lru_cache(maxsize=256)(Structure)
_lone_arrays: dict[type, Structure] = {}
_LEAF = tree.flatten(0)[1]


class Signature:
    """A structure with its arrays' shapes, dtypes and devices."""

    def __init__(self, structure: Structure, leaves: list[Any]) -> None:
        self.structure = structure
        self.specs = []
        for i in structure.arrays:
            x, backend = leaves[i], backends.of(leaves[i])
            shape, dtype, device = tuple(x.shape), backend.dtype(x), backend.device(x)
            self.specs.append(Spec(structure.paths[i], shape, dtype, backend, device))
        self.digest = xxhash.xxh3_64_intdigest(repr(self.describe()).encode())
        self._memos: dict[Hashable, Any] = {}

    def describe(self, root: str = "tree") -> dict[str, str]:
        """What each leaf is, by name."""
        s = self.structure
        arrays = {
            root + s.names[i]: str(spec) for i, spec in zip(s.arrays, self.specs, strict=True)
        }
        return arrays | {root + s.names[i]: f"a {s.types[i].__name__}" for i in s.others}

    def memo(self, compute: Callable[..., T], *args: Hashable) -> T:
        """`compute(self, *args)`, once. The result must not refer to this plan.

        Plans outlive meshes. So where `args` has a mesh, or layouts on one, the mesh keeps the
        result, which then goes with whichever of the two goes first.
        """
        key = compute, args
        if (found := self._memos.get(key, _MISSING)) is _MISSING:
            memos = _memos_on(mesh, self) if (mesh := _mesh_in(args)) else self._memos
            if (found := memos.get(key, _MISSING)) is _MISSING:
                found = memos.setdefault(key, compute(self, *args))
        return found


def _mesh_in(args: tuple[Any, ...]) -> Mesh | None:
    for x in reversed(args):
        if type(x) is tuple:
            x = getattr(next(filter(None, x), None), "mesh", None)
        if isinstance(x, Mesh):
            return x
    return None


def _memos_on(mesh: Mesh, plan: Signature) -> dict[Hashable, Any]:
    try:
        return vars(mesh)["_memos"][plan]
    except KeyError:
        return vars(mesh).setdefault("_memos", weakref.WeakKeyDictionary()).setdefault(plan, {})


class FlatTree:
    """A flattened tree. `arrays` are its array leaves, in the order of `plan.specs`."""

    __slots__ = ("arrays", "leaves", "plan", "structure", "treedef")

    def __init__(self, leaves: list[Any], treedef: TreeDef, known: Structure | None = None) -> None:
        """`known` is a structure that `treedef` had before, which spares the search for one."""
        plan = known and known.recent_plan(leaves)
        if not plan:
            types = tuple(map(type, leaves))
            if known and known.types == types:
                plan = known.plan(leaves)
            else:
                structure = _structure(treedef, types)
                plan = structure.recent_plan(leaves) or structure.plan(leaves)
        self.leaves, self.treedef, self.plan = leaves, treedef, plan
        self.structure, self.arrays = plan.structure, plan.structure.pick(leaves)

    @classmethod
    def of(cls, value: Tree) -> Self:
        if known := _lone_arrays.get(type(value)):
            return cls([value], _LEAF, known)
        flat = cls(*tree.flatten(value))
        if flat.treedef.is_leaf() and flat.arrays:
            _lone_arrays[type(value)] = flat.structure
        return flat

    def _with(self, arrays: Sequence[Any]) -> list[Any]:
        assert len(arrays) == len(self.arrays)
        return self.structure.merge([*self.leaves, *arrays])

    def rebuild(self, arrays: Sequence[Any]) -> Tree:
        """The tree, with other values in place of its arrays."""
        return self.treedef.unflatten(self._with(arrays))

    def replace(self, arrays: Sequence[Array | None]) -> "FlatTree":
        """The same paths with other arrays. None leaves one out."""
        return FlatTree(self._with(arrays), self.treedef, self.structure)

    def without(self, positions: Sequence[int]) -> "FlatTree":
        """The same, less the leaves at these positions."""
        return FlatTree(placed(self.leaves, positions, [None] * len(positions)), self.treedef)

    def evaluate(self) -> None:
        for backend in self.structure.lazy:
            backend.evaluate(self.structure.pickers[backend](self.leaves))
