"""The batch as the swap check sees it, and samples of its rows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pxmap import backends
from pxmap.backends import Array, dtypes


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
