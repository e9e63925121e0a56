"""The arithmetic of a reduction."""

import dataclasses
from collections.abc import Sequence

import numpy as np

_UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


@dataclasses.dataclass(frozen=True)
class Reduction:
    """Combines the ranks' parts in rank order, so every transport and every run gives one result.

    A sum is `sum(weight * part) / divisor`, in at least float32. A part of weight zero is never
    read, so it may hold anything.

    >>> out = np.empty(1)
    >>> Reduction("sum", (3, 1), 4)(out, [np.array([1.0]), np.array([5.0])])
    >>> out
    array([2.])
    """

    op: str = "sum"
    weights: Sequence[float] | None = None
    divisor: float = 1

    def __call__(self, out: np.ndarray, parts: Sequence[np.ndarray]) -> None:
        """`out` may be one of the parts."""
        narrow = out.itemsize < 4 and out.dtype.kind not in "biu"
        work = np.dtype(np.float32) if narrow else out.dtype
        with np.errstate(all="ignore"):  # inf and NaN are values like any other
            if self.weights is not None:
                parts = [
                    part if weight == 1 else np.multiply(part, weight, dtype=work)
                    for part, weight in zip(parts, self.weights, strict=True)
                    if weight
                ]
            ufunc, total = _UFUNCS[self.op], parts[0]
            for n, part in enumerate(parts[1:], 2):
                last = n == len(parts) and not narrow
                total = ufunc(total, part, out=out if last else None, dtype=work)
            if self.divisor != 1:
                np.divide(total, self.divisor, out=out, dtype=work, casting="unsafe")
            elif total is not out:
                np.copyto(out, total, casting="unsafe")
