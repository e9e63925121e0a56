"""Undoing the cuts of a tree's `Sharded` leaves, and the transpose of that for their gradients."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import cast

from pxmap import tree
from pxmap.backends import Array
from pxmap.collectives.buckets import BucketPlan, Pools, SplitBucket
from pxmap.collectives.flat_tree import FlatTree, Layouts, Signature, Spec, merger, picker
from pxmap.collectives.reducer import GradReducer
from pxmap.errors import UsageError
from pxmap.mesh import background
from pxmap.mesh.group import Group
from pxmap.mesh.layout import Layout
from pxmap.runtime import runtime
from pxmap.transport.base import Transport
from pxmap.transport.reduction import Reduction


class Transfer:
    """Undoes the last cut of those of a tree's arrays that are at `positions`.

    They have one backend, device and dtype, and their last cuts are along the same axes. Each
    method takes all of the tree's arrays, and returns them with these replaced.
    """

    def __init__(self, specs: list[Spec], positions: list[int], layouts: Sequence[Layout]) -> None:
        self.pick, self.merge = picker(positions), merger(positions, len(specs))
        self.layouts, self.axes = layouts, layouts[0].splits[-1].axes
        pairs = zip(self.pick(specs), layouts, strict=True)
        self.plan = BucketPlan([spec._replace(shape=x.parent_shape) for spec, x in pairs], layouts)
        self.backend = self.plan.specs[0].backend

    @property
    def group(self) -> Group:
        return self.layouts[0].group(self.axes)

    def gather(
        self, arrays: list[Array], ahead: bool = False, recycle: bool = False
    ) -> Callable[[], list[Array]]:
        """Gather, or with `ahead` only start to. Call the result to get the arrays.

        With `recycle`, their memory is kept for the next step once they have been dropped.
        """
        group, parts = self.group, self.pick(arrays)
        self.backend.evaluate(parts)
        ahead = ahead and not self.plan.is_async  # there, the host only queues the work
        transport = None if ahead else self._meet(group, self.plan.device)
        buckets = self.plan.buckets(group.bucket_bytes, transport)
        pool = runtime.state(Pools).weights if recycle and group.size > 1 else None
        loads = [(x, x.load_parts(parts, pool)) for x in cast("list[SplitBucket]", buckets)]

        def move() -> None:
            link = self._meet(group, None) if ahead else transport
            for bucket, (own, gathered, _) in loads:
                if link is None:
                    gathered[:] = own
                else:
                    call = functools.partial(link.all_gather, own, bucket.split(gathered))
                    group.run("gather", own.nbytes, call)

        future = background.submit(move) if ahead else None
        if not ahead:
            move()

        def finish() -> list[Array]:
            if future:
                future.result()
            for bucket, load in loads:
                bucket.unload([load], parts)
            return self.merge([*arrays, *parts])

        return finish

    def _meet(self, group: Group, device: str | None) -> Transport | None:
        """The transport, once the ranks have compared their arrays; None for a rank alone."""
        shared = group.handshake("gather", self.plan.digest, self.plan.describe, device)
        return group.ready(shared) if group.size > 1 else None

    def reduce_scatter(
        self, arrays: list[Array], divisor: float, owner: Hashable, in_step: bool
    ) -> list[Array]:
        """This rank's parts of the sums over ranks. Gradients of half types may be float32."""
        group, wholes = self.group, self.pick(arrays)
        wide = self.backend.dtype(wholes[0]) != self.plan.specs[0].dtype
        if group.size > 1:
            reducer = GradReducer(group, self.plan, owner, False, wide=wide, in_step=in_step)
            return self.merge([*arrays, *reducer.finish(wholes, divisor)])
        self.backend.evaluate(wholes)
        plan = self.plan.wide if wide else self.plan
        for bucket in plan.buckets(group.bucket_bytes, None):
            [(source, out, _)] = loads = bucket.load(wholes, None)
            Reduction(divisor=divisor)(out, [source])
            bucket.unload(loads, wholes)
        return self.merge([*arrays, *wholes])

    def cut(self, arrays: list[Array]) -> list[Array]:
        """This rank's parts of arrays that every rank holds alike."""
        pairs = zip(self.layouts, self.pick(arrays), strict=True)
        parts = [self.backend.compact(layout.cut(x, len(layout.splits) - 1)) for layout, x in pairs]
        return self.merge([*arrays, *parts])


class Gathering:
    """The transfers that undo some cuts of a tree's arrays. `layouts` is what then remains."""

    def __init__(
        self, specs: list[Spec], layouts: Layouts, only_flat: bool, kept: tuple[str, ...]
    ) -> None:
        #: The same for the arrays at some positions.
        self.of_some = functools.cache(
            lambda at: Gathering(
                [specs[k] for k in at], tuple(layouts[k] for k in at), only_flat, kept
            )
        )
        for spec, layout in zip(specs, layouts, strict=True):
            if layout and spec.shape != layout.local_shape:
                raise UsageError(
                    f"{tree.show(spec.path, 'tree')}.local has shape {list(spec.shape)}, but this "
                    f"rank's part of {list(layout.shape)} has shape {list(layout.local_shape)}"
                )
        self.steps: list[Transfer] = []
        left = list(layouts)
        while True:  # each turn undoes the last cut that remains
            alike: dict[Hashable, dict[int, Layout]] = {}
            for k, (spec, layout) in enumerate(zip(specs, left, strict=True)):
                if layout is None:
                    continue
                split = layout.splits[-1]
                if (split.kind == "flat" or not only_flat) and set(kept).isdisjoint(split.axes):
                    key = layout.mesh, split.axes, spec.backend, spec.device, spec.dtype
                    alike.setdefault(key, {})[k] = layout
                    left[k] = layout.parent
            if not alike:
                break
            self.steps += [Transfer(specs, list(x), list(x.values())) for x in alike.values()]
        self.layouts: Layouts = tuple(left)
        #: Whether every array is gathered, and so every gradient copied.
        self.covers_all = all(map(operator.is_not, layouts, left))

    def gather(self, parts: Sequence[Array], recycle: bool = False, done: int = 0) -> list[Array]:
        """The gathered arrays. The first `done` transfers have been made already."""
        arrays = list(parts)
        for transfer in self.steps[done:]:
            arrays = transfer.gather(arrays, recycle=recycle)()
        return arrays

    def start(self, parts: Sequence[Array]) -> Callable[[], list[Array]]:
        """Start the first transfer in the background. Call the result to finish all of them."""
        first = self.steps[0].gather(list(parts), ahead=True)
        return lambda: self.gather(first(), done=1)

    def scatter_gradient(
        self,
        grads: Sequence[Array],
        data_axes: tuple[str, ...],
        divisor: float = 1,
        owner: Hashable = None,
        in_step: bool = False,
    ) -> list[Array]:
        """The transpose of `gather`: a sum along data axes, where each rank has its own loss.

        What is summed is also divided by `divisor`. The last two are as for a `GradReducer`.
        """
        grads = list(grads)
        for transfer in reversed(self.steps):
            if set(transfer.axes).isdisjoint(data_axes):
                grads = transfer.cut(grads)
            else:
                grads = transfer.reduce_scatter(grads, divisor, owner, in_step)
        return grads


def gathering_of(
    flat: FlatTree, *, only_flat: bool = False, kept: tuple[str, ...] = ()
) -> Gathering:
    """How to undo the cuts: all of them or only the flat ones, but none along `kept` axes."""
    return flat.signature.derived(_gathering, only_flat, kept)


def _gathering(signature: Signature, only_flat: bool, kept: tuple[str, ...]) -> Gathering:
    return Gathering(signature.specs, signature.layouts, only_flat, kept)
