"""Choosing the rows on which the swap check runs."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pxmap import backends
from pxmap.backends import Array, dtypes
from pxmap.transforms import trials


class Column(NamedTuple):
    """An array of the batch, and the dimension that holds its rows."""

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

    def repeated_row(self) -> bytes | None:
        """The row that all rows equal, if they do."""
        values = self.host()
        return values[:1].tobytes() if (values == values[:1]).all() else None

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
        if self.first and all(_repeats(column.host(), self.first) for column in columns):
            masks = [column.is_full_mask() for column in columns]
            flagged = zip(columns, masks, strict=True)
            return [
                x if mask and not all(masks) else x.changed(self.first, _vary)
                for x, mask in flagged
            ]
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
    order = np.lexsort((-total, -filled))
    count = min(max(rows // group_size, 2), groups)
    chosen = np.concatenate([order[: count // 2], order[groups - (count - count // 2) :]])
    picked = chosen[:, None] * group_size + np.arange(group_size)
    return Sample(picked.reshape(-1), count // 2 * group_size)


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
