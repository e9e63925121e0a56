"""Gathering without a copy: on one host, a step reads its peers' parts where they lie.

Large parts that stay the same tensors from step to step, as they do under `donate=True`, move into
common memory, each to its own run of its whole array.
"""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from pxmap import backends
from pxmap.backends import Array
from pxmap.backends.optimizers import FUSED_BELOW_BYTES
from pxmap.collectives.flat_tree import FlatTree, Layouts, Signature, picker, placed
from pxmap.errors import UsageError
from pxmap.mesh.group import Group
from pxmap.mesh.layout import Layout
from pxmap.sharding.gathering import gathering_of
from pxmap.transport.common import Common, trim_heap

_ALIGNMENT = 64
_MOST_HOMES = 16  # each holds two descriptors
_READY = b"ready"
_CHANGED = (
    "shard: a parameter was changed in place while other ranks were reading it, in the loss or "
    "between the microbatches of accumulate. Change it before the step, or after the gradient."
)


def _qualifies(layout: Layout, itemsize: int, data_axes: tuple[str, ...]) -> bool:
    cut = layout.splits[-1]
    smallest = math.prod(layout.parent_shape) // layout.group(cut.axes).size
    # Summing the gradient is what keeps a peer from updating while this rank reads.
    summed = cut.kind == "flat" and set(cut.axes) <= set(data_axes)
    return summed and smallest * itemsize >= FUSED_BELOW_BYTES


class Borrower:
    """Gathers trees of one plan for `value_and_grad`, which must `give_back` before it reduces."""

    def __init__(self, plan: Signature, layouts: Layouts, data_axes: tuple[str, ...]) -> None:
        self.specs = plan.specs
        # Weak, because a loss that raises gives nothing back, and plans outlive their models.
        self.lent = weakref.WeakSet[Common]()
        #: The parts of the running gradient, and their versions when they were gathered.
        self.watched: list[weakref.ref[Array]] = []
        self.versions: list[int] = []
        self.wholes = {
            k: layout
            for k, (spec, layout) in enumerate(zip(plan.specs, layouts, strict=True))
            if layout and _qualifies(layout, spec.dtype.itemsize, data_axes)
        }
        if len({layout.splits[-1].axes for layout in self.wholes.values()}) > 1:
            self.wholes = {}
        self.pick = picker(list(self.wholes))
        self.others = tuple(k for k in range(len(layouts)) if k not in self.wholes)
        self.movable = all(self.specs[k].device == "cpu" for k in self.wholes)
        self.runs, end = {}, 0
        for k, layout in self.wholes.items():
            start = end + -end % _ALIGNMENT
            end = start + math.prod(layout.parent_shape) * self.specs[k].dtype.itemsize
            self.runs[k] = slice(start, end)
        self.nbytes = end
        self.homes: weakref.WeakValueDictionary[Any, Common] = weakref.WeakValueDictionary()
        #: How often each live first part has been gathered, by id, and how often is enough.
        self.visits: dict[int, int] = {}
        self.patience: float = 2

    def gather(self, parts: FlatTree) -> list[Array]:
        gathering, arrays = gathering_of(parts, only_flat=True), parts.arrays
        own = self.pick(arrays)
        self._recall()
        common = self._home(own) if own else None
        self.versions = _torch().versions(own) if own and self.movable else []
        self.watched = list(map(weakref.ref, own)) if self.versions else []
        if common is None:
            return gathering.gather(arrays)
        rest = gathering.of_some(self.others).gather([arrays[k] for k in self.others])
        self.patience = max(self.patience - 0.5, 2)  # each loan repays some of a move
        self.lent.add(common)
        memory = common.lend()
        wholes = [
            backends.like(x, self._whole(memory, k)) for k, x in zip(self.wholes, own, strict=True)
        ]
        return placed(arrays, (*self.others, *self.wholes), rest + wholes)

    def give_back(self) -> None:
        own, lent = [x for part in self.watched if (x := part()) is not None], bool(self.lent)
        self._recall()
        if own and _torch().versions(own) != self.versions:
            self.movable = False  # a step that always does this is found out before any loan
            if lent:
                raise UsageError(_CHANGED)

    def _recall(self) -> None:
        while self.lent:
            self.lent.pop().recall()

    def _whole(self, memory: np.ndarray, k: int) -> np.ndarray:
        return memory[self.runs[k]].view(self.specs[k].dtype).reshape(self.wholes[k].parent_shape)

    def _home(self, own: Sequence[Array]) -> Common | None:
        """The memory in which every rank's parts lie, once all have finished writing to them."""
        layout = next(iter(self.wholes.values()))
        group = layout.group(layout.splits[-1].axes)
        if group.size == 1 or group.transport.name != "shm":
            return None
        common = self.homes.get(_torch().places(own)) if self.movable else None
        state = common.name if common else _READY if self._stay_put(own) else None
        if len(set(group.handshake("gather", self.nbytes, dict, state))) > 1 or state is None:
            return None
        return common or self._move_in(group, own)

    def _stay_put(self, own: Sequence[Array]) -> bool:
        if not self.movable or len(self.homes) >= _MOST_HOMES:
            return False
        first = id(own[0])
        if first not in self.visits:
            weakref.finalize(own[0], self.visits.pop, first).atexit = False
        self.visits[first] = self.visits.get(first, 0) + 1
        return self.visits[first] >= self.patience and _torch().can_move(own)

    def _move_in(self, group: Group, own: Sequence[Array]) -> Common | None:
        common = group.run("gather", 0, functools.partial(Common.open, group.ready(), self.nbytes))
        # A move costs several gathers, so parts that are soon replaced must not keep moving.
        self.patience *= 2 if common else math.inf
        if common:
            for k, x in zip(self.wholes, own, strict=True):
                whole = self._whole(np.frombuffer(common, np.uint8), k)
                _torch().move(x, self.wholes[k].splits[-1].cut(whole, group.index, group.size))
            self.homes[_torch().places(own)] = common
            trim_heap()  # it still holds the earlier gathers' room, which nothing needs now
            group.all_gather_object("gather", None)  # all have written
        return common


def _torch() -> Any:
    return backends.named("torch").moving
