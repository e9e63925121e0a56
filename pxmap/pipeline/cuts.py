"""The best way to cut a row of items into runs, by dynamic programming."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from pxmap.pipeline.schedules import ranges

#: Entry [i, j] is about the run of the items from i up to, but not including, j.
Table: TypeAlias = np.ndarray


def sums(values: Sequence[float]) -> Table:
    ends = np.concatenate([[0.0], np.cumsum(values, dtype=float)])
    return ends[None, :] - ends[:, None]


def maxima(values: Sequence[float]) -> Table:
    spread = np.broadcast_to(np.array([0.0, *values]), (len(values) + 1,) * 2)
    return np.maximum.accumulate(np.triu(spread, 1), axis=1)


def best_cut(
    stages: int, cost: Callable[[int], Table], combine: np.ufunc
) -> tuple[float, list[range]]:
    """One run for each stage, none empty, with the least combined cost, and that cost.

    >>> best_cut(2, lambda stage: sums([4, 2, 1, 4]), np.maximum)
    (6.0, [range(0, 2), range(2, 4)])
    """
    starts, best = [], np.zeros(0)
    for stage in range(stages):
        table = cost(stage)
        table = np.where(np.tri(len(table), dtype=bool), np.inf, table)  # no run is empty
        # Transposed, so that the search runs along contiguous memory.
        totals = combine(table.T, best, order="C") if stage else table[:1].T
        starts.append(totals.argmin(axis=1))
        best = totals[np.arange(len(totals)), starts[-1]]
    bounds = [len(best) - 1]
    for start in reversed(starts):
        bounds.append(int(start[bounds[-1]]))
    return float(best[-1]), ranges(reversed(bounds))
