"""Trees that hold `Sharded` leaves, seen as this rank's arrays and their layouts."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

from pxmap import tree
from pxmap.backends import Array
from pxmap.collectives.consistency import Cuts, Replicated
from pxmap.collectives.flat_tree import FlatTree, Signature, Spec, Structure, merger, picker, placed
from pxmap.errors import UsageError
from pxmap.mesh.group import Group
from pxmap.mesh.layout import Layout
from pxmap.sharding.array import Sharded
from pxmap.sharding.transfer import Transfer
from pxmap.tree import Tree

Layouts: TypeAlias = tuple[Layout | None, ...]  # None for a plain array

_FEW_KEYS = 8

_local, _layout = operator.attrgetter("local"), operator.attrgetter("_layout")


@functools.lru_cache(maxsize=256)
def _finders(types: tuple[type, ...]) -> tuple[Any, Any] | None:
    at = [i for i, cls in enumerate(types) if cls is Sharded]
    return (picker(at), merger(at, len(types))) if at else None


class Parts(NamedTuple):
    """`flat` holds each `Sharded` leaf's local array; `layouts` follows `flat.arrays`."""

    flat: FlatTree
    layouts: Layouts

    @classmethod
    def of(cls, value: Tree) -> "Parts":
        if type(value) is dict and len(value) > _FEW_KEYS:  # most often, px.functional's params
            return _dict_reader(tuple(value))(value)
        return cls.of_leaves(*tree.flatten(value))

    @staticmethod
    def of_leaves(leaves: list[Any], treedef: tree.TreeDef) -> "Parts":
        return _unwrapped(leaves, treedef, _finders(tuple(map(type, leaves))), None)

    def rebuild(self, arrays: Sequence[Array], layouts: Layouts | None = None) -> Tree:
        """The tree with other arrays, which are parts wherever they have a layout."""
        return self.flat.rebuild(wrap(arrays, self.layouts if layouts is None else layouts))

    def without(self, positions: Sequence[int]) -> "Parts":
        """The same, less the leaves at these positions."""
        flat = self.flat.without(positions)
        layouts = dict(zip(self.flat.structure.arrays, self.layouts, strict=True))
        return Parts(flat, tuple(layouts[i] for i in flat.structure.arrays))

    def claim(self, name: str, group: Group, remedy: str, compared: bool = False) -> Replicated:
        """That the group's ranks hold the same tree, each with its own part of what they split."""
        cuts = self.flat.plan.memo(_cuts, self.layouts, group.axes) if any(self.layouts) else None
        return Replicated(name, self.flat, remedy, compared, cuts=cuts)

    def gathering(self, *, only_flat: bool = False, kept: tuple[str, ...] = ()) -> "Gathering":
        """How to undo the cuts: all of them or only the flat ones, but none along `kept` axes."""
        return self.flat.plan.memo(_gathering, self.layouts, only_flat, kept)


def _unwrapped(leaves: list[Any], treedef: Any, finders: Any, known: Structure | None) -> Parts:
    if not finders:
        flat = FlatTree(leaves, treedef, known)
        return Parts(flat, (None,) * len(flat.arrays))
    pick, merge = finders
    sharded = pick(leaves)
    flat = FlatTree(merge([*leaves, *map(_local, sharded)]), treedef, known)
    layouts = merge([*[None] * len(leaves), *map(_layout, sharded)])
    return Parts(flat, tuple(flat.structure.pick(layouts)))


class Reader:
    """`Parts.of`, several times quicker while the structure repeats.

    The structure may be an earlier tree's, whose dicts had another order. So rebuild only with
    `one_level`, which reads no deeper tree that way, and leaves the top's order to the caller.
    """

    def __init__(self, one_level: bool = False) -> None:
        self.one_level, self.steady = one_level, True
        self.last: tuple[Any, ...] | None = None

    def __call__(self, value: Tree) -> Parts:
        if self.last:
            treedef, types, finders, structure = self.last
            try:
                leaves = treedef.flatten_up_to(value)
            except (ValueError, RuntimeError):
                self.last, self.steady = None, False  # optree's error prints the whole tree
            else:
                if tuple(map(type, leaves)) == types:
                    return _unwrapped(leaves, treedef, finders, structure)
        leaves, treedef = tree.flatten(value)
        parts, types = Parts.of_leaves(leaves, treedef), tuple(map(type, leaves))
        if self.steady and (treedef.is_one_level() or not self.one_level):
            self.last = treedef, types, _finders(types), parts.flat.structure
        return parts


@functools.lru_cache(maxsize=256)
def _dict_reader(keys: tuple[Hashable, ...]) -> Reader:
    return Reader(one_level=True)


def _gathering(plan: Signature, *options: Any) -> "Gathering":
    return Gathering(plan.specs, *options)


def _cuts(plan: Signature, layouts: Layouts, axes: tuple[str, ...]) -> Cuts:
    found = {k: layout for k, layout in enumerate(layouts) if layout}
    wholes = {k: f"{plan.specs[k].dtype}{list(x.shape)}, split {x}," for k, x in found.items()}
    hidden = frozenset(k for k, x in found.items() if not set(axes).isdisjoint(x.axes))
    # One object for all meshes, since the plan remembers things by it long after a mesh is gone.
    return plan.memo(_new_cuts, tuple(wholes.items()), hidden)


def _new_cuts(plan: Signature, wholes: tuple[tuple[int, str], ...], hidden: frozenset[int]) -> Cuts:
    return Cuts(plan, dict(wholes), set(hidden))


def wrap(arrays: Sequence[Array], layouts: Layouts) -> Sequence[Any]:
    if not any(layouts):
        return arrays
    if all(layouts):
        return list(map(Sharded, arrays, cast(Any, layouts)))
    return [Sharded(x, layout) if layout else x for x, layout in zip(arrays, layouts, strict=True)]


class Gathering:
    """The transfers that undo some cuts of a tree's arrays. `layouts` is what then remains."""

    def __init__(
        self, specs: Sequence[Spec], layouts: Layouts, only_flat: bool, kept: tuple[str, ...]
    ) -> None:
        #: The same for the arrays at some positions.
        self.of_some = functools.cache(
            lambda at: Gathering(
                [specs[k] for k in at], tuple(layouts[k] for k in at), only_flat, kept
            )
        )
        self.steps: list[tuple[list[int], Transfer]] = []
        for spec, layout in zip(specs, layouts, strict=True):
            if layout and spec.shape != layout.local_shape:
                raise UsageError(
                    f"{tree.show(spec.path, 'tree')}.local has shape {list(spec.shape)}, but this "
                    f"rank's part of {list(layout.shape)} has shape {list(layout.local_shape)}"
                )
        left = list(layouts)
        while True:
            members: dict[Any, list[tuple[int, Layout]]] = {}
            for k, (spec, layout) in enumerate(zip(specs, left, strict=True)):
                if layout is None:
                    continue
                split = layout.splits[-1]
                if (split.kind == "flat" or not only_flat) and set(kept).isdisjoint(split.axes):
                    key = layout.mesh, split.axes, spec.backend, spec.device, spec.dtype
                    members.setdefault(key, []).append((k, layout))
                    left[k] = layout.parent
            if not members:
                break
            for found in members.values():
                positions = [k for k, _ in found]
                transfer = Transfer([specs[k] for k in positions], [x for _, x in found])
                self.steps.append((positions, transfer))
        self.layouts: Layouts = tuple(left)
        #: Whether every array is gathered, and so every gradient copied.
        self.covers_all = all(map(operator.is_not, layouts, left))

    def gather(self, parts: Sequence[Array]) -> list[Array]:
        return self.start(parts, ahead=False)()

    def start(self, parts: Sequence[Array], ahead: bool) -> Callable[[], list[Array]]:
        """Start the first transfer, in the background if `ahead`. Call the result to finish."""
        if not self.steps:
            return lambda: list(parts)
        first = self.steps[0][1].gather([parts[k] for k in self.steps[0][0]], ahead)

        def finish() -> list[Array]:
            arrays = list(parts)
            for n, (positions, transfer) in enumerate(self.steps):
                done = transfer.gather([arrays[k] for k in positions]) if n else first
                arrays = placed(arrays, positions, done())
            return arrays

        return finish

    def scatter_gradient(
        self,
        grads: Sequence[Array],
        data_axes: tuple[str, ...],
        divisor: float = 1,
        owner: Hashable = None,
    ) -> list[Array]:
        """The transpose of `gather`: a sum along data axes, where each rank has its own loss.

        What is summed is also divided by `divisor`. `owner` keys compression's error feedback.
        """
        for positions, transfer in reversed(self.steps):
            wholes = [grads[k] for k in positions]
            if set(transfer.axes).isdisjoint(data_axes):
                parts = transfer.cut(wholes)
            else:
                parts = transfer.reduce_scatter(wholes, divisor, owner)
            grads = placed(grads, positions, parts)
        return list(grads)
