"""`FlatTree`, a flattened tree, and `Signature`, all that is known about it but for its values."""

import collections
import functools
import itertools
import math
import numbers
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import xxhash

from pxmap import backends, tree
from pxmap.backends import Array, Backend
from pxmap.backends.flat_layout import memory
from pxmap.backends.numpy import MASK_LOST, is_masked
from pxmap.backends.types import Shape
from pxmap.backends.unread import is_unread, load
from pxmap.errors import UsageError
from pxmap.mesh.layout import Layout, Part
from pxmap.tree import Path, Tree, TreeDef

T = TypeVar("T")
Layouts: TypeAlias = tuple[Layout | None, ...]  # None for a plain array

#: Leaves that are not arrays, but whose values can be compared between ranks.
PLAIN_VALUES = (numbers.Number, str, bytes)
# Batch shapes may change forever, so old signatures are forgotten.
_MOST_SIGNATURES = 32
# For fewer arrays, reading their shapes is as quick as a framework's own check of them.
_MANY_ARRAYS = 8
_local, _layout = operator.attrgetter("local"), operator.attrgetter("_layout")
_shape_and_dtype = operator.attrgetter("shape", "dtype")
_LEAF = tree.flatten(0)[1]


def picker(positions: Sequence[int]) -> Callable[[list[T]], list[T]]:
    """A function that takes these items of a list, with no Python loop.

    >>> picker([2, 0])(list("abc")), picker([1])(list("abc"))
    (['c', 'a'], ['b'])
    """
    start = positions[0] if positions else 0
    if list(positions) == list(range(start, start + len(positions))):
        return operator.itemgetter(slice(start, start + len(positions)))
    get = operator.itemgetter(*positions)
    return lambda items: list(get(items))


def merger(positions: Sequence[int], count: int) -> Callable[[list[T]], list[T]]:
    """A function that takes `count` items followed by new ones, and puts the new at `positions`.

    >>> merger([2, 0], 3)(list("abcXY"))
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

    def zeros(self, on_device: bool) -> Array:
        """With `on_device` they are made where they are to lie, and else on the host."""
        output = memory(self.backend, on_device).output(self.shape, self.dtype, self.device)
        output.host[...] = 0
        return output.finish()

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class _Structure:
    """What follows from a tree's containers and the types of its leaves.

    The lists hold leaf positions, sorted by path, since ranks may have built their mappings in
    different orders.
    """

    def __init__(self, treedef: TreeDef, types: tuple[type, ...]) -> None:
        self.paths, self.types, self.kinds = treedef.paths(), types, set(types)
        self.names = [tree.show(path) for path in self.paths]
        #: The arrays, `px.Sharded` ones included; and the leaves that are neither arrays nor None.
        self.arrays, self.others = list[int](), list[int]()
        for i in sorted(range(len(types)), key=self.names.__getitem__):
            if is_masked(types[i]):
                raise UsageError(f"tree{self.names[i]} {MASK_LOST}.")
            if backends.of_type(types[i]) or issubclass(types[i], Part):
                self.arrays.append(i)
            elif types[i] is not type(None):
                self.others.append(i)
        #: Of `others`, the numbers and strings. Of `arrays`, the `px.Sharded` ones.
        self.values = [i for i in self.others if issubclass(types[i], PLAIN_VALUES)]
        self.sharded = [i for i in self.arrays if issubclass(types[i], Part)]
        self.pick, self.merge = picker(self.arrays), merger(self.arrays, len(types))
        parts = [k for k, i in enumerate(self.arrays) if issubclass(types[i], Part)]
        self.pick_parts, self.merge_parts = picker(parts), merger(parts, len(self.arrays))


class Signature(_Structure):
    """A tree's structure, with the shape, dtype, device and layout of each array.

    Like trees get one and the same object, so it compares and hashes by identity, and work that
    depends on nothing else can be done once.
    """

    def __init__(self, structure: _Structure, arrays: list[Array], split: list[Layout]) -> None:
        vars(self).update(vars(structure))
        #: A `px.Sharded` has the spec of this rank's part.
        self.specs = [
            Spec(self.paths[i], tuple(x.shape), backend.dtype(x), backend, backend.device(x))
            for i, x, backend in zip(self.arrays, arrays, map(backends.of, arrays), strict=True)
        ]
        self.layouts: Layouts = tuple(self.merge_parts([*[None] * len(arrays), *split]))
        #: One layout for each mesh that the tree is split over.
        self.on_meshes = list({id(layout.mesh): layout for layout in split}.values())
        self.nbytes = sum(spec.nbytes for spec in self.specs)
        #: Positions among the arrays.
        self.by_backend: dict[Backend, list[int]] = {}
        for k, spec in enumerate(self.specs):
            self.by_backend.setdefault(spec.backend, []).append(k)
        self.unread = frozenset(k for k, x in enumerate(arrays) if is_unread(x))
        self.lazy = {
            backend: picker([k for k in at if k not in self.unread])
            for backend, at in self.by_backend.items()
            if backend.is_lazy
        }
        #: A hash of `describe()`, for ranks to compare.
        self.digest = xxhash.xxh3_64_intdigest(repr(self.describe()).encode())
        self._derived: dict[Hashable, Any] = {}

    def describe(self, root: str = "tree") -> dict[str, str]:
        """What each leaf is, by name. It is the same on ranks that hold parts of one array."""
        arrays = {
            root + self.names[i]: f"{spec.dtype}{list(x.shape)}, split {x}," if x else str(spec)
            for i, spec, x in zip(self.arrays, self.specs, self.layouts, strict=True)
        }
        return arrays | {root + self.names[i]: f"a {self.types[i].__name__}" for i in self.others}

    def derived(self, compute: Callable[..., T], *args: Hashable) -> T:
        """`compute(self, *args)`, worked out once.

        A signature of plain arrays outlives meshes, so neither `args` nor the result may refer to
        one. Nor may the result refer to the signature, which only the collector could then free.
        """
        try:
            return self._derived[compute, args]
        except KeyError:
            pass
        return self._derived.setdefault((compute, args), compute(self, *args))


class _Signatures:
    """The signatures that the trees of one structure have had."""

    def __init__(self, treedef: TreeDef, types: tuple[type, ...]) -> None:
        self.structure = _Structure(treedef, types)
        self.kept: collections.deque[object] = collections.deque()
        # Weak, since a signature with layouts would keep their mesh alive. The mesh holds such a
        # signature, and `kept` holds the others.
        self.known: dict[Hashable, weakref.ref[Signature]] = {}
        #: For the latest signatures: the backend's quick `matcher`, and the ids of the layouts.
        self.guards: list[tuple[Callable[..., bool], list[int], weakref.ref[Signature]]] = []

    def find(self, arrays: list[Array], split: list[Layout]) -> Signature:
        ids = list(map(id, split))
        for fits, their_ids, reference in self.guards:
            if ids == their_ids and fits(*arrays) and (found := reference()):
                return found
        devices = map(getattr, arrays, itertools.repeat("device"), itertools.repeat(None))
        key = *map(type, arrays), *map(_shape_and_dtype, arrays), *devices, *ids
        if not (signature := key in self.known and self.known[key]()):
            if len(self.known) > 2 * _MOST_SIGNATURES:
                self.known = {key: x for key, x in self.known.items() if x()}
            signature = Signature(self.structure, arrays, split)
            self.known[key] = weakref.ref(signature)
            mesh = split[0].mesh if split else None
            kept = mesh._signatures.setdefault(self, collections.deque()) if mesh else self.kept
            kept.append(signature)
            if len(kept) > _MOST_SIGNATURES:
                kept.popleft()
        elif len(arrays) >= _MANY_ARRAYS and len(signature.by_backend) == 1:
            guard = signature.specs[0].backend.matcher(arrays)
            if guard:
                self.guards = [(guard, ids, weakref.ref(signature)), *self.guards[:2]]
        return signature


_signatures = functools.lru_cache(maxsize=256)(_Signatures)


class FlatTree:
    """A flattened tree.

    `arrays` follows `signature.specs` and `layouts`. For a `px.Sharded` leaf it holds this rank's
    part, while `leaves` holds the leaf itself.
    """

    __slots__ = ("arrays", "layouts", "leaves", "signature", "treedef")

    def __init__(
        self, leaves: list[Any], treedef: TreeDef, signatures: _Signatures | None = None
    ) -> None:
        signatures = signatures or _signatures(treedef, tuple(map(type, leaves)))
        structure = signatures.structure
        arrays, split = structure.pick(leaves), []
        if structure.sharded:
            parts = structure.pick_parts(arrays)
            arrays = structure.merge_parts([*arrays, *map(_local, parts)])
            split = list(map(_layout, parts))
        self.leaves, self.treedef, self.arrays = leaves, treedef, arrays
        self.signature = signatures.find(arrays, split)
        self.layouts = self.signature.layouts

    @staticmethod
    def of(value: Tree) -> "FlatTree":
        if type(value) is dict:  # such as a batch, or the params of px.functional
            return _dict_reader(tuple(value)).read(value)
        if backends.of_type(type(value)):
            return FlatTree([value], _LEAF)
        return FlatTree(*tree.flatten(value))

    def unflatten(self, values: Sequence[Any]) -> Tree:
        """The tree, with these values in place of its arrays."""
        assert len(values) == len(self.arrays)
        return self.treedef.unflatten(self.signature.merge([*self.leaves, *values]))

    def rebuild(self, arrays: Sequence[Array]) -> Tree:
        """The tree with other arrays, which become `px.Sharded` wherever the tree has one."""
        signature = self.signature
        if signature.sharded:
            sharded, pick = signature.types[signature.sharded[0]], signature.pick_parts
            arrays = signature.merge_parts(
                [*arrays, *map(sharded, pick([*arrays]), pick([*self.layouts]))]
            )
        return self.unflatten(arrays)

    def replace(self, arrays: Sequence[Array | None]) -> "FlatTree":
        """The same paths with other, plain arrays. None leaves one out."""
        assert len(arrays) == len(self.arrays)
        return FlatTree(self.signature.merge([*self.leaves, *arrays]), self.treedef)

    def without(self, positions: Sequence[int]) -> "FlatTree":
        """The same, less the leaves at these positions."""
        return FlatTree(placed(self.leaves, positions, [None] * len(positions)), self.treedef)

    def loaded(self) -> "FlatTree":
        """The same tree, with its unread arrays read."""
        if not self.signature.unread:
            return self
        load(self.arrays)
        return FlatTree(self.leaves, self.treedef)

    def evaluate(self) -> None:
        """Compute the lazy arrays, but for those that are unread."""
        for backend, pick in self.signature.lazy.items():
            backend.evaluate(pick(self.arrays))


class TreeReader:
    """`FlatTree.of`, ten times as quick for as long as the structure stays the same.

    The result's `treedef` may be that of an earlier tree, whose dicts had another order. So it is
    for trees that are only read, or with `one_level` for dicts that have their keys in one order.
    """

    def __init__(self, one_level: bool = False) -> None:
        self.one_level, self.steady = one_level, True
        self.last: tuple[TreeDef, _Signatures] | None = None

    def read(self, value: Tree) -> FlatTree:
        if self.last:
            treedef, signatures = self.last
            try:
                leaves = treedef.flatten_up_to(value)
            except (ValueError, RuntimeError):
                # That was slow, since optree's message prints the whole tree.
                self.last, self.steady = None, False
            else:
                if tuple(map(type, leaves)) == signatures.structure.types:
                    return FlatTree(leaves, treedef, signatures)
        leaves, treedef = tree.flatten(value)
        signatures = _signatures(treedef, tuple(map(type, leaves)))
        if self.steady and (treedef.is_one_level() or not self.one_level):
            self.last = treedef, signatures
        return FlatTree(leaves, treedef, signatures)


@functools.lru_cache(maxsize=256)
def _dict_reader(keys: tuple[Hashable, ...]) -> TreeReader:
    return TreeReader(one_level=True)
