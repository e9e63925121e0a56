"""Which elements of an array a rank or a file holds, and copying between two such sets."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import xxhash

from pxmap.backends.types import Shape
from pxmap.mesh.layout import Layout, Split

Span: TypeAlias = tuple[int, int]  # a start, and a stop that is left out
Spans: TypeAlias = tuple[Span, ...]
Grid: TypeAlias = tuple[Spans, ...]  # the indices to keep along each dimension
Cuts: TypeAlias = tuple[tuple[Split, int], ...]  # each with the number of parts that it makes

# A tree has many arrays, but few shapes.
_MOST_SHAPES = 256


class Region(NamedTuple):
    """Keep `grid` of an array, flatten that by rows, and keep `run` of the result."""

    grid: Grid
    run: Span

    @property
    def size(self) -> int:
        return self.run[1] - self.run[0]

    @property
    def shape(self) -> Shape:
        shape = grid_shape(self.grid)
        return shape if math.prod(shape) == self.size else (self.size,)

    def chunks(self, size: int) -> Iterator["Region"]:
        for start in range(*self.run, size):
            yield Region(self.grid, (start, min(start + size, self.run[1])))


def grid_shape(grid: Grid) -> Shape:
    return tuple([sum(stop - start for start, stop in spans) for spans in grid])


@functools.lru_cache(_MOST_SHAPES)
def whole(shape: Shape) -> Region:
    return Region(tuple([((0, length),) for length in shape]), (0, math.prod(shape)))


def own_region(layout: Layout) -> Region:
    """What this rank holds of an array with this layout."""
    region = whole(layout.shape)
    for split in layout.splits:
        group = layout.group(split.axes)
        region = cut(region, split, group.index, group.size)
    return region


@functools.lru_cache(_MOST_SHAPES)
def cut(region: Region, split: Split, index: int, ranks: int, count: int = 1) -> Region:
    """The elements that `split.cut` keeps at `count` positions, from `index` on.

    No cut by dimension ever follows a flat one.
    """
    if not region.size or (split.kind == "stage" and index != split.owner):
        return Region(region.grid, (0, 0))
    if split.kind == "stage":
        return region
    if split.kind == "flat":
        [(start, stop)] = split.spans(region.size, index, ranks, count)
        return Region(region.grid, (region.run[0] + start, region.run[0] + stop))
    grid = list(region.grid)
    spans = split.spans(grid_shape(region.grid)[split.dim], index, ranks, count)
    kept = [_select(grid[split.dim], *span) for span in spans]
    grid[split.dim] = tuple(itertools.chain(*kept))
    return Region(tuple(grid), (0, math.prod(grid_shape(tuple(grid)))))


def parts(region: Region, cuts: Cuts, wanted: Region, at: int = 0) -> Iterator[tuple[int, Region]]:
    """The parts of `region` that hold some of `wanted`, numbered with the last cut running fastest.

    They are found by bisection, so a rank that needs a few of many parts looks at only a few.

    >>> halves = ((Split("flat", ()), 2),)
    >>> [(n, x.run) for n, x in parts(whole((5,)), halves, Region((((0, 5),),), (4, 5)))]
    [(1, (3, 5))]
    """
    (split, ranks), *later = cuts or [(Split("flat", ()), 1)]
    runs = [(0, ranks)]
    while runs:
        first, count = runs.pop()
        part = cut(region, split, first, ranks, count)
        if not (part.size and any(overlaps(part, wanted))):
            continue
        if half := count // 2:
            runs += [(first + half, count - half), (first, half)]
        elif later:
            yield from parts(part, tuple(later), wanted, at * ranks + first)
        else:
            yield at * ranks + first, part


@functools.lru_cache(_MOST_SHAPES)
def parts_with(shape: Shape, cuts: Cuts, wanted: Region) -> tuple[tuple[int, Region], ...]:
    """The `parts` of a whole array."""
    return tuple(parts(whole(shape), cuts, wanted))


def _placed(spans: Spans) -> Iterator[tuple[int, int, int]]:
    """Each span, and what to subtract from its indices once the spans lie end to end."""
    position = 0
    for start, stop in spans:
        yield start, stop, start - position
        position += stop - start


def _select(spans: Spans, first: int, last: int) -> Spans:
    """The indices at some positions, once the spans lie end to end.

    >>> _select(((0, 2), (10, 14)), 1, 4)
    ((1, 2), (10, 12))
    """
    clipped = ((max(a, first + shift), min(b, last + shift)) for a, b, shift in _placed(spans))
    return tuple([(a, b) for a, b in clipped if a < b])


def _rectangles(grid: Grid, start: int, stop: int) -> Iterator[Grid]:
    """A run as smaller grids, in order: the end of a row, whole rows, the start of a row."""
    if not grid:
        yield from [()] * (stop - start)
        return
    row = math.prod(grid_shape(grid[1:]))
    while start < stop:
        i, column = divmod(start, row)
        if not column and (rows := (stop - start) // row):
            yield (_select(grid[0], i, i + rows), *grid[1:])
            start += rows * row
        else:
            end = min(stop, (i + 1) * row)
            for rest in _rectangles(grid[1:], column, end - i * row):
                yield (_select(grid[0], i, i + 1), *rest)
            start = end


def tile(regions: Sequence[Region], shape: Shape) -> bool:
    """Whether the regions hold each element of an array exactly once.

    Comparing all pairs would take quadratic time, and sizes add up even if one element is there
    twice and another never. So this adds up volumes with every coordinate replaced by its hash.
    That gives each element its own arbitrary volume, and no two mistakes cancel.

    >>> halves = [Region((((0, 4),),), run) for run in [(0, 2), (2, 4)]]
    >>> tile(halves, (4,)), tile(halves[:1] * 2, (4,))
    (True, False)
    """

    def length(dim: int, spans: Spans) -> int:
        ends = [xxhash.xxh3_64_intdigest(b"%d" % end, dim) for span in spans for end in span]
        return sum(ends[1::2]) - sum(ends[::2])

    def volume(grid: Grid) -> int:
        return math.prod(itertools.starmap(length, enumerate(grid)))

    # Runs that follow one another are joined first, which leaves little to measure.
    joined: list[Region] = []
    for grid, (start, stop) in sorted(regions):
        if joined and joined[-1].grid == grid and joined[-1].run[1] == start:
            start = joined.pop().run[0]
        joined.append(Region(grid, (start, stop)))
    if joined == [whole(shape)]:
        return True
    grids = (grid for region in joined for grid in _rectangles(region.grid, *region.run))
    return sum(map(volume, grids)) == volume(whole(shape).grid)


class View(NamedTuple):
    """Some elements of a region's flat values: `slices` of the array that starts at `offset`."""

    offset: int
    shape: Shape
    slices: tuple[slice, ...]

    def of(self, values: np.ndarray) -> np.ndarray:
        array = values[self.offset : self.offset + math.prod(self.shape)].reshape(self.shape)
        return array[self.slices] if self.slices else array

    def extent(self) -> Span:
        """The shortest run of the flat values that holds the view."""
        first = last = 0
        for length, part in zip(self.shape, self.slices, strict=True):
            first, last = first * length + part.start, last * length + part.stop - 1
        return self.offset + first, self.offset + last + 1


def _laid_out(region: Region) -> Iterator[tuple[int, Shape, Grid]]:
    offset = 0
    for grid in _rectangles(region.grid, *region.run):
        yield offset, grid_shape(grid), grid
        offset += math.prod(grid_shape(grid))


def _common(ours: Spans, theirs: Spans) -> Iterator[tuple[slice, slice]]:
    for (a, b, ours_by), (c, d, theirs_by) in itertools.product(_placed(ours), _placed(theirs)):
        start, stop = max(a, c), min(b, d)
        if start < stop:
            yield slice(start - ours_by, stop - ours_by), slice(start - theirs_by, stop - theirs_by)


def overlaps(source: Region, target: Region) -> Iterator[tuple[View, View]]:
    """The elements that two regions of one array share, as views of each one's flat values."""
    if source.grid == target.grid:
        start = max(source.run[0], target.run[0])
        if (size := min(source.run[1], target.run[1]) - start) > 0:
            ours, theirs = (
                View(start - x.run[0], (size,), (slice(0, size),)) for x in (source, target)
            )
            yield ours, theirs
        return
    for a, b in itertools.product(_laid_out(source), _laid_out(target)):
        for pairs in itertools.product(*map(_common, a[2], b[2])):
            slices = [tuple([pair[side] for pair in pairs]) for side in (0, 1)]
            yield View(a[0], a[1], slices[0]), View(b[0], b[1], slices[1])


def runs(source: Region, target: Region) -> list[tuple[int, int, int]] | None:
    """The `overlaps` as a start in each region and a size, unless one of them has gaps.

    >>> runs(whole((4, 3)), Region((((2, 4),), ((0, 3),)), (0, 6)))
    [(6, 0, 6)]
    """
    found = []
    for ours, theirs in overlaps(source, target):
        size = math.prod(part.stop - part.start for part in ours.slices)
        (start, stop), (to, end) = ours.extent(), theirs.extent()
        if not size == stop - start == end - to:
            return None
        found.append((start, to, size))
    return found
