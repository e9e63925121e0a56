"""How many of the batch's rows a value stands for, when the batch is split along several axes.

A rank's own value stands for its own rows. After a collective along one data axis it stands for
the rows of all the ranks along that axis, so `pmean(pmean(x, "a"), "b")` needs other weights
than `pmean(x, "b")`. Ranks get the same bits from a collective, and from any arithmetic that
follows, so the two cases can be told apart by comparing values.
"""

import numpy as np

from pxmap.collectives.consistency import fingerprint
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.mesh.group import Group, group_of
from pxmap.mesh.scope import Scope


def rows(
    operation: str, here: Scope, group: Group, flat: FlatTree, earlier: set[str]
) -> int | None:
    """This rank's weight in `group`, after collectives along the data axes `earlier`."""
    others = [d for d, axis in enumerate(here.roles.data) if axis in earlier - set(group.axes)]
    if not others or len(set(here.counts)) == 1 or here.mesh is None or not flat.arrays:
        return here.rows
    shape = [here.mesh.shape[axis] for axis in here.roles.data]
    counts = np.reshape(here.counts, shape)
    if counts.all() and all(_is_proportional(counts, d) for d in others):
        return here.rows
    everyone = group_of(here.mesh, here.roles.data)
    own = [fingerprint(FlatTree.of(x), True) for x in flat.arrays]
    shared = everyone.handshake(operation, len(own), flat.signature.describe, own)
    covered = {
        tuple(d for d in others if (hashes == hashes.take([0], d)).all())
        for hashes in np.array(shared, np.uint64).T.reshape(-1, *shape)
        if len(np.unique(hashes)) > 1  # a constant comes out the same under any weights
    }
    if len(covered) > 1:
        raise UsageError(
            f'{operation} along "{group.name}": the ranks hold {list(here.counts)} rows, and only '
            "some of these arrays have been reduced along another data axis, so they need "
            "different weights. Reduce them in separate calls, or name all the axes at once."
        )
    totals = counts.sum(covered.pop() if covered else tuple(others), keepdims=True)
    return int(np.broadcast_to(totals, shape).flat[everyone.index])


def _is_proportional(counts: np.ndarray, dim: int) -> bool:
    """Whether summing along `dim` leaves the proportions along the other dimensions as they are."""
    table = np.moveaxis(counts, dim, 0).reshape(counts.shape[dim], -1)
    return bool((np.outer(table.sum(1), table.sum(0)) == table * table.sum()).all())
