"""Choosing the rows on which the swap check runs."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, dtypes
from pxmap.transforms import trials


class Column(NamedTuple):
    """An array of the batch, and the dimension that holds its rows.

    A per-row list is a numpy array of objects.
    """

    values: Array
    dim: int

    def pick(self, rows: np.ndarray) -> Array:
        x = self.values
        return x[(slice(None),) * self.dim + (backends.like(x, rows.astype(np.int64)),)]

    def host(self) -> np.ndarray:
        """The values, with the rows first."""
        x = backends.detach(self.values)
        return np.moveaxis(backends.of(x).host(x), self.dim, 0)

    def changed(self, start: int, change: Callable[[np.ndarray], np.ndarray]) -> "Column":
        """With other values from this row on."""
        values = self.host().copy()
        values[start:] = change(values[start:])
        x = backends.like(self.values, np.ascontiguousarray(np.moveaxis(values, 0, self.dim)))
        if getattr(self.values, "requires_grad", False):
            x.requires_grad_()
        return Column(x, self.dim)

    def write(self, start: int, values: Array) -> None:
        """Overwrite the rows from this one on, in the array itself."""
        x, stop = self.values, start + values.shape[self.dim]
        values = backends.like(x, backends.of(values).host(backends.detach(values)).copy())
        x = x.detach() if getattr(x, "requires_grad", False) else x
        x[(slice(None),) * self.dim + (slice(start, stop),)] = values

    def repeated_row(self) -> bytes | None:
        """The row that all rows equal, if they do."""
        values = self.host()
        return values[:1].tobytes() if (values == values[:1]).all() else None

    def is_list(self) -> bool:
        return isinstance(self.values, np.ndarray) and self.values.dtype.hasobject

    def is_full_mask(self) -> bool:
        values = self.host()
        return dtypes.is_number(values.dtype) and bool(values.size) and bool((values == 1).all())


class Sample(NamedTuple):
    """The rows of A and then those of B."""

    rows: np.ndarray
    #: How many are A's.
    first: int
    #: Whether B is to get padding in the masks that have none.
    padded: bool = False

    def of(self, batch: Sequence[Column]) -> list[Column]:
        columns = [Column(column.pick(self.rows), column.dim) for column in batch]
        if self.padded:
            pairs = zip(columns, batch, strict=True)
            return [x.changed(self.first, _pad) if y.is_full_mask() else x for x, y in pairs]
        # Rows that are all alike would pass any test, and any other values will do as well.
        arrays = {k: x for k, x in enumerate(columns) if not x.is_list()}
        if self.first and all(_repeats(x.host(), self.first) for x in arrays.values()):
            masks = {k for k, x in arrays.items() if x.is_full_mask()}
            for k in arrays.keys() - masks or masks:
                columns[k] = columns[k].changed(self.first, _vary)
        return columns


def _repeats(values: np.ndarray, n: int) -> bool:
    return np.array_equal(values[:n], values[n : 2 * n])


def _pad(mask: np.ndarray) -> np.ndarray:
    mask = mask.copy()
    mask[..., (mask.shape[-1] + 1) // 2 :] = 0
    return mask


def _vary(values: np.ndarray) -> np.ndarray:
    """Other values that a loss is likely to accept: those from 0 to 1 stay in that range."""
    if dtypes.is_inexact(values.dtype):
        return np.where(values == 0, 0, values.astype(dtypes.wide(values.dtype)) * 0.6)
    return np.roll(values, 1, -1) if values.ndim > 1 else values


def contrasting(batch: Sequence[Column], visible: int, rows: int, group_size: int) -> Sample:
    """About `rows` rows, of which A has the least padding and B the most.

    A wrong weight shows only between rows that differ, and those may lie in different parts.
    """
    groups = visible // group_size
    if groups < 2:
        return halves(range(visible), group_size)
    filled, total = np.zeros((2, groups))
    for column in batch:
        values = column.host()[: groups * group_size]
        if dtypes.is_number(values.dtype) and values.size:
            values = values.reshape(groups, -1)
            exact = values.dtype.kind in "biu"  # ignored labels are negative
            filled += (values > 0 if exact else values != 0).sum(1)
            total += values.sum(1) if exact else 0
        elif column.is_list():
            filled += np.reshape(list(map(_size, values)), (groups, -1)).sum(1)
    order = np.lexsort((-total, -filled))
    count = min(max(rows // group_size, 2), groups)
    chosen = np.concatenate([order[: count // 2], order[groups - (count - count // 2) :]])
    picked = chosen[:, None] * group_size + np.arange(group_size)
    return Sample(picked.reshape(-1), count // 2 * group_size)


def _size(entry: Any) -> int:
    """How much one entry of a per-row list holds, in characters or numbers."""
    return sum(
        len(x) if isinstance(x, str) else math.prod(getattr(x, "shape", ()))
        for x in tree.leaves(entry)
    )


def halves(part: range, group_size: int) -> Sample:
    """A part, cut in the middle. One that cannot be cut is taken twice."""
    half = len(part) // group_size // 2 * group_size
    return Sample(np.array(part, int), half) if half else neighbours(part, part)


def neighbours(a: range, b: range) -> Sample:
    return Sample(np.array([*a, *b], int), len(a))


def parts(sizes: Sequence[Sequence[int]], index: int) -> list[tuple[range, range]]:
    """Each part of the rank at `index`, with the next part that has rows, or else the first."""
    bounds = itertools.accumulate(itertools.chain(*sizes), initial=0)
    runs = list(itertools.starmap(range, itertools.pairwise(bounds)))
    start = sum(map(len, sizes[:index]))
    return [
        (runs[n], next(filter(None, runs[n + 1 :] + runs)) if runs[n] else runs[n])
        for n in range(start, start + len(sizes[index]))
    ]


@contextlib.contextmanager
def in_place_of(columns: Sequence[Column], arrays: Sequence[Array]) -> Iterator[None]:
    """Inside, the columns' own array objects hold these values. No memory is written to."""
    with contextlib.ExitStack() as stack:
        for (x, _), values in zip(columns, arrays, strict=True):
            rebind = trials.of(backends.of(x)).rebind
            stack.callback(rebind, x, rebind(x, values))
        yield
