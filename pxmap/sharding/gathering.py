"""Undoing the cuts of a tree's `Sharded` leaves, and the transpose of that for their gradients."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from pxmap import tree
from pxmap.backends import Array
from pxmap.collectives.flat_tree import FlatTree, Layouts, Signature, Spec, placed
from pxmap.errors import UsageError
from pxmap.mesh.layout import Layout
from pxmap.sharding.transfer import Transfer


def gathering_of(
    flat: FlatTree, *, only_flat: bool = False, kept: tuple[str, ...] = ()
) -> "Gathering":
    """How to undo the cuts: all of them or only the flat ones, but none along `kept` axes."""
    return flat.signature.derived(_gathering, only_flat, kept)


def _gathering(signature: Signature, only_flat: bool, kept: tuple[str, ...]) -> "Gathering":
    return Gathering(signature.specs, signature.layouts, only_flat, kept)


class Gathering:
    """The transfers that undo some cuts of a tree's arrays. `layouts` is what then remains."""

    def __init__(
        self, specs: Sequence[Spec], layouts: Layouts, only_flat: bool, kept: tuple[str, ...]
    ) -> None:
        #: The same for the arrays at some positions.
        self.of_some = functools.cache(
            lambda at: Gathering(
                [specs[k] for k in at], tuple(layouts[k] for k in at), only_flat, kept
            )
        )
        self.steps: list[tuple[list[int], Transfer]] = []
        for spec, layout in zip(specs, layouts, strict=True):
            if layout and spec.shape != layout.local_shape:
                raise UsageError(
                    f"{tree.show(spec.path, 'tree')}.local has shape {list(spec.shape)}, but this "
                    f"rank's part of {list(layout.shape)} has shape {list(layout.local_shape)}"
                )
        left = list(layouts)
        while True:
            members: dict[Any, list[tuple[int, Layout]]] = {}
            for k, (spec, layout) in enumerate(zip(specs, left, strict=True)):
                if layout is None:
                    continue
                split = layout.splits[-1]
                if (split.kind == "flat" or not only_flat) and set(kept).isdisjoint(split.axes):
                    key = layout.mesh, split.axes, spec.backend, spec.device, spec.dtype
                    members.setdefault(key, []).append((k, layout))
                    left[k] = layout.parent
            if not members:
                break
            for found in members.values():
                positions = [k for k, _ in found]
                transfer = Transfer([specs[k] for k in positions], [x for _, x in found])
                self.steps.append((positions, transfer))
        self.layouts: Layouts = tuple(left)
        #: Whether every array is gathered, and so every gradient copied.
        self.covers_all = all(map(operator.is_not, layouts, left))

    def gather(self, parts: Sequence[Array]) -> list[Array]:
        return self.start(parts, ahead=False)()

    def start(self, parts: Sequence[Array], ahead: bool) -> Callable[[], list[Array]]:
        """Start the first transfer, in the background if `ahead`. Call the result to finish."""
        if not self.steps:
            return lambda: list(parts)
        first = self.steps[0][1].gather([parts[k] for k in self.steps[0][0]], ahead)

        def finish() -> list[Array]:
            arrays = list(parts)
            for n, (positions, transfer) in enumerate(self.steps):
                done = transfer.gather([arrays[k] for k in positions]) if n else first
                arrays = placed(arrays, positions, done())
            return arrays

        return finish

    def scatter_gradient(
        self,
        grads: Sequence[Array],
        data_axes: tuple[str, ...],
        divisor: float = 1,
        owner: Hashable = None,
    ) -> list[Array]:
        """The transpose of `gather`: a sum along data axes, where each rank has its own loss.

        What is summed is also divided by `divisor`. `owner` keys compression's error feedback.
        """
        for positions, transfer in reversed(self.steps):
            wholes = [grads[k] for k in positions]
            if set(transfer.axes).isdisjoint(data_axes):
                parts = transfer.cut(wholes)
            else:
                parts = transfer.reduce_scatter(wholes, divisor, owner)
            grads = placed(grads, positions, parts)
        return list(grads)
