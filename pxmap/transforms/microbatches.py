"""The gradient that builds up over the microbatches of one `accumulate` call."""

from collections.abc import Callable
from typing import Any

from pxmap import backends
from pxmap.backends import Array, Backend, dtypes
from pxmap.backends.accumulator import Accumulator
from pxmap.collectives import consistency
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.scope import Scope
from pxmap.transforms import lists, results
from pxmap.transforms.marks import Mark, Weight
from pxmap.transforms.weighing import Note


class Leave(BaseException):
    """Leaves a step at its gradient: in a trial, and for all microbatches but the last."""


class Microbatches(scope.Microbatching):
    """The state of one call of `accumulate` or of a pipeline, which nested ones share."""

    def __init__(self, where: str, outer: Scope, rows: int = 0) -> None:
        """`rows` counts the whole batch, over all ranks."""
        self.where, self.outer, self.rows, self.depth = where, outer, rows, len(scope.stack)
        #: The loss has turned out to need its `totals`, so the step must start again.
        self.must_count = False
        #: Whether the running microbatch is the last, and how many have reached the gradient.
        self.last, self.gradients = True, 0
        #: Whether the step has had its one gradient, so that another is an error.
        self.spent: bool = outer.microbatch is not None
        #: The total weight of each counted term of the loss, if a pass has counted them.
        self.totals: list[Weight] | None = None
        self.accumulator: Accumulator | None = None
        #: The whole weights, which `shard` gathers once for all microbatches.
        self.gathered: list[Array] = []
        #: Each microbatch's loss and aux with its row count, and how it was weighed.
        self.reports: list[tuple[FlatTree, int]] = []
        self.notes: list[Note] = []
        #: What to call when the gradient is complete, the outermost `accumulate`'s first.
        self.at_close: list[Callable[[], None]] = []

    def check(self, name: str, params: FlatTree) -> None:
        """Call before each microbatch's gradient."""
        if self.spent:
            raise UsageError(
                f"{self.where}: the step takes a second gradient, which would see only the last "
                "microbatch. Accumulate each gradient by itself: accumulate(value_and_grad(f), n)."
            )
        self.gradients += 1
        if self.gradients == 1:
            self.params = params
            return
        first = self.params
        if list(map(id, params.arrays)) != list(map(id, first.arrays)) and (
            consistency.fingerprint(params, False) != consistency.fingerprint(first, False)
        ):
            raise UsageError(
                f"{self.where}: the differentiated argument {name} changes between microbatches. "
                "For a gradient with respect to the batch, use the framework's own autodiff."
            )

    def accumulator_on(self, framework: Backend) -> Accumulator:
        if self.accumulator is None:
            self.accumulator = Accumulator(framework)
        return self.accumulator

    def close(self) -> FlatTree:
        """The loss and aux of all microbatches. The rest of the step has the whole batch's."""
        self.open, self.partial, self.spent = False, False, True
        whole = self.outer._replace(microbatch=self)
        scope.stack[self.depth :] = [whole] * (len(scope.stack) - self.depth)
        report = _with_lists_joined(self.where, self.reports)
        while self.at_close:
            self.at_close.pop(0)()
        self.accumulator, self.reports, self.gathered = None, [], []
        return report


def microbatches_in(here: Scope) -> Microbatches | None:
    return here.microbatch if isinstance(here.microbatch, Microbatches) else None


def _with_lists_joined(where: str, parts: list[tuple[FlatTree, int]]) -> FlatTree:
    """`combine` for the loss and aux, which may hold a list with an entry for each row."""
    if any(flat.signature.values for flat, _ in parts):
        pulled = [lists.Pulled(flat.treedef.unflatten(flat.leaves), 0) for flat, _ in parts]
        rows = [count for _, count in parts]
        pairs = list(zip(pulled, rows, strict=True))
        if pulled[0].lists and all(len(x) == n for p, n in pairs if n for x in p.lists.values()):
            flat = combine(where, "(loss, aux)", [(FlatTree.of(p.rest), n) for p, n in pairs])
            rest = flat.treedef.unflatten(flat.leaves)
            return FlatTree.of(pulled[0].restored(where, rest, [p.lists for p in pulled], rows))
    return combine(where, "(loss, aux)", parts)


def combine(where: str, root: str, parts: list[tuple[FlatTree, int]]) -> FlatTree:
    """One result from each microbatch's and its rows: marks are merged, and rows are joined."""
    real = [(flat, rows) for flat, rows in parts if rows] or [(parts[0][0], 1)]
    flats, rows = zip(*real, strict=True)
    rules = {}
    for i in range(len(flats[0].leaves) if len({len(f.leaves) for f in flats}) == 1 else 0):
        name = f"{where}: {root}{flats[0].signature.names[i]}"
        rule = _rule([flat.leaves[i] for flat in flats], rows, name)
        if rule is not None:
            rules[i] = rule
    return FlatTree(results.across_microbatches(where, root, flats, rows, rules), flats[0].treedef)


def _rule(values: list[Any], rows: tuple[int, ...], name: str) -> Any:
    x = values[0]
    if isinstance(x, Mark):
        return results.MARKED
    if not all(map(backends.is_array, values)):
        return None
    if results.is_scalar(x) and not dtypes.is_inexact(backends.of(x).dtype(x)):
        raise UsageError(
            f"{name} is an integer, so pxmap cannot tell how the microbatches add up. "
            "Return it as px.Sum or px.Mean."
        )
    lengths = list(zip(*(y.shape for y in values), strict=False))  # by dimension
    if rows not in lengths:
        return None
    dim = lengths.index(rows)
    for earlier in lengths[:dim] if len(rows) > 1 else ():
        if earlier == tuple(earlier[0] // rows[0] * count for count in rows):
            raise UsageError(
                f"{name} has shape {list(x.shape)} in a microbatch of {rows[0]} rows, so pxmap "
                "cannot tell which dimension holds the rows. Make them its first, one for each."
            )
    return dim
