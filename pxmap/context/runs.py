"""Which positions each rank takes, and the way from an array to its parts and back.

Every rank differentiates the whole loss, and the gradients are averaged at the end. So a cut has
no communication in its backward pass, and a gather has a sum.
"""

import functools
import itertools
from collections.abc import Sequence

from pxmap import backends
from pxmap.backends import Array
from pxmap.backends.linears import Parts
from pxmap.collectives import ops
from pxmap.collectives.calls import differentiable
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.mesh.layout import resized, take
from pxmap.transport.base import even_bounds

Run = tuple[int, int]
OPERATION = "context_parallel"


def _taken(x: Array, dim: int, runs: Sequence[Run]) -> Array:
    return backends.of(x).concatenate([take(x, dim % x.ndim, *run) for run in runs], dim)


class Positions:
    """Some runs of a sequence of this `length`, in their order."""

    def __init__(self, length: int, runs: Sequence[Run]) -> None:
        self.length, self.runs, self.count = length, runs, sum(b - a for a, b in runs)

    def cut(self, x: Array, dim: int) -> Array:
        return _taken(x, dim, self.runs)

    def spread(self, x: Array, dim: int) -> Array:
        """A whole array that has the part `x` at these positions, and zeros elsewhere."""
        backend, shape, pieces, end, used = backends.of(x), tuple(x.shape), [], 0, 0
        for start, stop in *self.runs, (self.length, self.length):
            pieces.append(backend.zeros(resized(shape, dim, start - end), x))
            pieces.append(take(x, dim, used, used := used + stop - start))
            end = stop
        return backend.concatenate(pieces, dim)


class Share(Positions):
    """This rank's positions.

    With `zigzag` they are an early run and its mirror image, so that in causal attention every rank
    sees as many keys. Otherwise they are one run.
    """

    def __init__(self, group: Group, length: int, zigzag: bool = True) -> None:
        runs = list(itertools.pairwise(even_bounds(length, group.size * (1 + zigzag))))
        dealt = [[runs[r], runs[-1 - r]] if zigzag else [runs[r]] for r in range(group.size)]
        super().__init__(length, dealt[group.index])
        self.group, self.counts = group, [sum(b - a for a, b in each) for each in dealt]
        #: The runs in the order of the ranks, and where each lies once the parts are end to end.
        self.by_rank = list(itertools.chain(*dealt))
        ends = itertools.accumulate([b - a for a, b in self.by_rank], initial=0)
        self.by_position = [
            x for _, x in sorted(zip(self.by_rank, itertools.pairwise(ends), strict=True))
        ]

    def cut(self, x: Array, dim: int) -> Array:
        part = backends.of(x).linears.part(x, dim)
        return super().cut(x, dim) if part is None else part

    def join(self, xs: Sequence[Array], dim: int) -> list[Array]:
        """The whole arrays. Every rank calls it with its parts."""
        gather, scatter = (functools.partial(f, dim) for f in (self._gather, self._scatter))
        flat = FlatTree.of(list(xs))
        return differentiable(self.group, OPERATION, flat, gather, scatter, collective=None)

    def _gather(self, dim: int, flat: FlatTree) -> list[Array]:
        dims = {spec.path: dim % len(spec.shape) for spec in flat.signature.specs}
        joined, _ = ops.all_gather(self.group, OPERATION, flat, dims)
        return [_taken(x, dim, self.by_position) for x in joined]

    def _scatter(self, dim: int, flat: FlatTree) -> list[Array]:
        if not ((here := scope.current()).trial or (here.tape and here.tape.backward)):
            raise UsageError(
                "native autodiff cannot see through context_parallel, since each rank has only a "
                "share of the gradient. Use px.value_and_grad."
            )
        dims = {spec.path: dim % len(spec.shape) for spec in flat.signature.specs}
        flat = flat.replace([_taken(backends.detach(x), dim, self.by_rank) for x in flat.arrays])
        lengths: ops.Lengths = dict.fromkeys(dims, self.counts)
        return ops.reduce_scatter(self.group, f"{OPERATION}'s gradient", flat, dims, lengths)

    def stand_in(self, x: Array, dim: int, rows: int | None = None) -> Array:
        """The whole array, which torch gathers only once it is used.

        With `rows`, the first dimension holds the positions of that many rows, end to end.
        """

        def move(forward: bool, y: Array) -> Array:
            y, at = (y.reshape(rows, -1, *y.shape[1:]), 1) if rows else (y, dim)
            # A cross-entropy joins one number from each rank, in place of its classes.
            share = self if y.shape[at] > 1 else Share(self.group, self.group.size, zigzag=False)
            [y] = share.join([y], at) if forward else self._scatter(at, FlatTree.of([y]))
            return y.reshape(-1, *y.shape[2:]) if rows else y

        join, cut = functools.partial(move, True), functools.partial(move, False)
        parts = Parts(self.runs[0][0], self.length * (rows or 1), join, cut, dim)
        return backends.of(x).linears.stand_in(x, parts)
