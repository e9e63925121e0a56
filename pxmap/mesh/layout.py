"""How an array is divided among ranks. Nothing here communicates."""

import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from pxmap import backends
from pxmap.backends import Array
from pxmap.backends.types import Shape
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.group import Group, group_of
from pxmap.mesh.mesh import Mesh

_ORDER = ("stage", "dim", "flat")
_ELSEWHERE = (0,)  # the shape of an array on another stage


def take(x: Array, dim: int, start: int, stop: int) -> Array:
    """A run of `x` along `dim`, in any framework."""
    return x[(slice(None),) * dim + (slice(start, stop),)]


def resized(shape: Shape, dim: int, length: int) -> Shape:
    return (*shape[:dim], length, *shape[dim + 1 :])


def padded(x: Array, shape: Shape, fill: object, left: bool = False) -> Array:
    """`x`, grown to `shape` by its framework's own operations, which it can differentiate."""
    backend = backends.of(x)
    for dim, length in enumerate(shape):
        if missing := length - x.shape[dim]:
            values = np.full(resized(tuple(x.shape), dim, missing), fill, backend.dtype(x))
            block = backend.from_host(values, backend.device(x))
            x = backend.concatenate([block, x] if left else [x, block], dim)
    return x


class Split(NamedTuple):
    """One cut, along some mesh axes.

    - "stage": the rank at position `owner` holds all of it, and the others an empty array.
    - "dim": dimension `dim` is `blocks` equal blocks, and each rank holds a run of every block.
      A tuple gives unequal blocks, by their relative lengths.
    - "flat": each rank holds a run of the flattened array.

    Runs differ in length by at most one, longer runs first.
    """

    kind: Literal["stage", "dim", "flat"]
    axes: tuple[str, ...]
    dim: int = 0
    blocks: int | tuple[int, ...] = 1
    owner: int = 0
    #: For `px.linear`: the ranks' outputs are joined again.
    joined: bool = False

    def part_shape(self, shape: Shape, index: int, ranks: int) -> Shape:
        """The shape of what position `index` holds.

        >>> Split("dim", ("tp",), dim=1, blocks=3).part_shape((2, 9), 0, 2)
        (2, 6)
        """
        if self.kind == "stage":
            return shape if index == self.owner else _ELSEWHERE
        if shape == _ELSEWHERE:
            return shape
        length = math.prod(shape) if self.kind == "flat" else shape[self.dim]
        held = sum(stop - start for start, stop in self.spans(length, index, ranks))
        return (held,) if self.kind == "flat" else resized(shape, self.dim, held)

    @property
    def shares(self) -> tuple[int, ...]:
        """The blocks' lengths, up to a common factor."""
        return (1,) * self.blocks if isinstance(self.blocks, int) else self.blocks

    def spans(self, length: int, index: int, ranks: int, count: int = 1) -> list[tuple[int, int]]:
        """The run of each block that `count` positions hold, from `index` on.

        >>> Split("dim", ("tp",), blocks=(2, 1, 1)).spans(8, 1, 2)
        [(2, 4), (5, 6), (7, 8)]
        """
        found, offset, unit = [], 0, length // sum(self.shares)
        for share in self.shares:
            each, rest = divmod(share * unit, ranks)
            start, stop = (offset + i * each + min(i, rest) for i in (index, index + count))
            found.append((start, stop))
            offset += share * unit
        return found

    def cut(self, x: Array, index: int, ranks: int) -> Array:
        """The part of position `index`, in any framework. It may share memory with `x`."""
        shape = tuple(x.shape)
        if self.kind == "stage":
            return x if index == self.owner else x.flatten()[:0]
        if shape == _ELSEWHERE:
            return x
        if self.kind == "flat":
            x = x.reshape((math.prod(shape),))
        runs = [take(x, self.dim, *span) for span in self.spans(x.shape[self.dim], index, ranks)]
        return runs[0] if len(runs) == 1 else backends.of(x).concatenate(runs, self.dim)

    def join(self, parts: Sequence[Array], shape: Shape) -> Array:
        """The array of this shape whose parts these are."""
        if self.kind == "stage":
            return parts[self.owner]
        concatenate = backends.of(parts[0]).concatenate
        if self.kind == "flat" or shape == _ELSEWHERE:
            return concatenate(parts, 0).reshape(shape)
        runs = []
        for index, part in enumerate(parts):
            at = 0
            for start, stop in self.spans(shape[self.dim], index, len(parts)):
                runs.append((start, take(part, self.dim, at, at := at + stop - start)))
        return concatenate([run for _, run in sorted(runs, key=lambda x: x[0])], self.dim)


class Layout:
    """A whole shape, and the cuts made in it, in order: by stage, by dimension, then flat.

    Get one from `layout_of`, so that equal layouts are one object and compare quickly.
    """

    def __init__(self, mesh: Mesh | None, shape: Shape, splits: tuple[Split, ...]) -> None:
        self.mesh, self.shape, self.splits = mesh, shape, splits
        self.axes = tuple(name for split in splits for name in split.axes)
        #: The layout before the last cut, unless that is the whole array.
        self.parent = layout_of(mesh, shape, splits[:-1]) if len(splits) > 1 else None
        self.parent_shape: Shape = self.parent.local_shape if self.parent else shape
        group = self.group(splits[-1].axes)
        self.local_shape: Shape = splits[-1].part_shape(self.parent_shape, group.index, group.size)

    def group(self, axes: tuple[str, ...]) -> Group:
        # An equal mesh has the same ranks. The entered one is preferred, so that its stats count.
        here = scope.current().mesh
        return group_of(here if here is self.mesh or here == self.mesh else self.mesh, axes)

    def cut(self, x: Array, done: int = 0) -> Array:
        """This rank's part of `x`, in which the first `done` cuts are already made."""
        for split in self.splits[done:]:
            group = self.group(split.axes)
            x = split.cut(x, group.index, group.size)
        return x

    def __reduce__(self) -> tuple[object, ...]:
        return layout_of, (self.mesh, self.shape, self.splits)

    def __repr__(self) -> str:
        return " then ".join(f'{s.kind} along "{",".join(s.axes)}"' for s in self.splits)


class Part:
    """This rank's part of an array, and how that array lies. `px.Sharded` adds the arithmetic."""

    __slots__ = ("_layout", "local")

    def __init__(self, local: Array, layout: Layout) -> None:
        self.local, self._layout = local, layout


# Interns layouts, for as long as anything uses them.
_living: weakref.WeakValueDictionary[Hashable, Layout] = weakref.WeakValueDictionary()


def layout_of(mesh: Mesh | None, shape: Shape, splits: tuple[Split, ...]) -> Layout:
    key = mesh and mesh._key(), shape, splits  # the mesh itself would be kept alive by the key
    return _living.get(key) or _living.setdefault(key, Layout(mesh, shape, splits))


def with_split(layout: Layout | None, mesh: Mesh | None, shape: Shape, split: Split) -> Layout:
    """`layout`, or a whole array, with one more cut. It replaces a cut along the same axes."""
    if layout is None:
        return layout_of(mesh, shape, (split,))
    check_mesh(layout, mesh)
    kept = [s for s in layout.splits if s.axes != split.axes]
    if any(set(s.axes) & set(split.axes) or s.kind == split.kind == "flat" for s in kept):
        raise UsageError(
            f"an array that is split {layout} cannot also be split along {split.axes}. "
            "Use px.gather first. To shard along several axes, give them as one tuple."
        )
    splits = sorted([*kept, split], key=lambda s: _ORDER.index(s.kind))
    return layout_of(layout.mesh, shape, tuple(splits))


def check_mesh(layout: Layout, mesh: Mesh | None) -> None:
    """Parts mean the same on another mesh only if its ranks lie the same way."""
    if layout.mesh is not mesh:
        shapes = [m.shape if m else {} for m in (layout.mesh, mesh)]
        a, b = ([(name, n) for name, n in shape.items() if n > 1] for shape in shapes)
        if a != b:
            raise UsageError(
                f"an array that is sharded over {layout.mesh or 'no mesh'} was used on "
                f"{mesh or 'no mesh'}. Use px.gather first."
            )
