"""The batch as the swap check sees it, and samples of its rows."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, dtypes
from pxmap.transforms.marks import on_device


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
        x = self.values
        values = backends.like(x, backends.of(values).host(backends.detach(values)).copy())
        x = x.detach() if getattr(x, "requires_grad", False) else x
        run = (slice(start, start + values.shape[self.dim]),) if values.ndim else ()
        x[(slice(None),) * self.dim + run] = values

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
    """About `rows` rows, chosen so that a fault has the best chance to show.

    Rows that interact are often neighbours, so A and B each take one of a pair of neighbours. A
    wrong weight shows only between rows with unequal padding, so A takes the fuller one.
    """
    groups = visible // group_size
    if groups < 2:
        return halves(range(visible), group_size)
    filled = _filled(batch, groups, group_size)
    count = min(max(rows // group_size, 2), groups)
    pairs = np.arange(groups - groups % 2).reshape(-1, 2)
    gaps = filled[pairs[:, 0]] - filled[pairs[:, 1]]
    pairs[gaps < 0] = pairs[gaps < 0, ::-1]
    pairs = pairs[np.sort(np.argsort(-np.abs(gaps), kind="stable")[: count // 2])]
    if np.ptp(filled) and not gaps.any():  # as in a batch that is sorted by length
        pairs[-1] = filled.argmax(), filled.argmin()
    odd = np.setdiff1d(np.arange(groups), pairs)[: count % 2]
    chosen = np.concatenate([pairs[:, 0], pairs[:, 1], odd])
    return _of_groups(chosen, len(pairs), group_size)


def extremes(batch: Sequence[Column], visible: int, group_size: int) -> tuple[Sample, bool]:
    """The fullest row and the emptiest, and whether they differ in that."""
    groups = visible // group_size
    if groups < 2:
        return halves(range(visible), group_size), False
    filled = _filled(batch, groups, group_size)
    order = np.argsort(-filled, kind="stable")
    return _of_groups(order[[0, -1]], 1, group_size), bool(np.ptp(filled))


def _filled(batch: Sequence[Column], groups: int, group_size: int) -> np.ndarray:
    """For each group of rows, how many of its entries do not look like padding."""
    filled = np.zeros(groups)
    for column in batch:
        values = column.host()[: groups * group_size]
        if dtypes.is_number(values.dtype) and values.size:
            # An ignored label is negative. Masks, token ids and features are padded with 0.
            present = values != 0
            if values.dtype.kind == "i":
                present = values >= 0 if values.ndim == 1 or values.min() < 0 else present
            filled += present.reshape(groups, -1).sum(1)
            if values.dtype.kind == "i" and values.ndim > 1:  # another id pads by repeating
                filled += (values[..., 1:] != values[..., :-1]).reshape(groups, -1).sum(1)
            if values.dtype.kind == "i" and values[0].size <= 2:  # it may be a length
                most = 2 * group_size * np.abs(values).max() + 1
                filled += values.reshape(groups, -1).sum(1) / most
        elif column.is_list():
            filled += np.reshape(list(map(_size, values)), (groups, -1)).sum(1)
    return filled


def _size(entry: Any) -> int:
    """How much one entry of a per-row list holds, in characters or numbers."""
    leaves = tree.leaves(entry)
    return sum(len(x) if isinstance(x, str) else math.prod(getattr(x, "shape", ())) for x in leaves)


def signs_of_padding(column: Column) -> list[str]:
    """What an array of integers on the host shows that one with no padding would not."""
    x = column.values
    if not backends.is_array(x) or on_device(x) or backends.of(x).dtype(x).kind not in "biu":
        return []
    values = column.host()
    signs = {"negative": values < 0, "zero": values == 0, "unequal": values != values[:1]}
    if values.ndim > 1 and values.shape[-1] > 2:
        signs["repeated"] = values[..., -1] == values[..., -2]
    return [sign for sign, found in signs.items() if found.any()]


def _of_groups(groups: np.ndarray, first: int, group_size: int) -> Sample:
    rows = groups[:, None] * group_size + np.arange(group_size)
    return Sample(rows.reshape(-1), first * group_size)


def halves(part: range, group_size: int) -> Sample:
    """A part, cut in the middle. One that cannot be cut is taken twice."""
    half = len(part) // group_size // 2 * group_size
    return Sample(np.array(part, int), half) if half else neighbours(part, part)


def neighbours(a: range, b: range) -> Sample:
    return Sample(np.array([*a, *b], int), len(a))


def parts(sizes: Sequence[Sequence[int]], position: int) -> list[tuple[range, Sample]]:
    """Each part of the rank at `position`, and that part with the next, or else the one before."""
    bounds = itertools.accumulate(itertools.chain(*sizes), initial=0)
    runs = list(itertools.starmap(range, itertools.pairwise(bounds)))
    start, found = sum(map(len, sizes[:position])), []
    for n, run in list(enumerate(runs))[start : start + len(sizes[position])]:
        if run and (after := next(filter(None, runs[n + 1 :]), None)):
            found.append((run, neighbours(run, after)))
        else:
            before = next(filter(None, runs[:n][::-1]), run) if run else run
            found.append((run, neighbours(before, run)))
    return found
