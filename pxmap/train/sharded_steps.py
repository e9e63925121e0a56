"""An optimizer's step on parameters of which this rank holds only parts."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from pxmap import backends
from pxmap.backends import Array
from pxmap.backends.optimizers import Ages, Groups, Reach, Slots, Stepper
from pxmap.collectives.flat_tree import FlatTree, Layouts
from pxmap.mesh.layout import Layout
from pxmap.sharding.array import Sharded, wrap
from pxmap.sharding.trees import gather, relayout

Step = tuple[list[Array], list[Slots], dict[str, Any]]


def for_parts(
    make: Callable[[Groups, Sequence[int]], Stepper], groups: Groups, layouts: Layouts, reach: Reach
) -> Stepper:
    """A stepper that takes local arrays for parameters and gradients, and `Sharded` slots."""
    every = list(range(len(layouts)))
    if reach == "element":
        return _OnParts(make(_by_axes(groups, layouts), every), layouts)
    if reach == "tree":
        return _OnWholes([(every, make(groups, every))], layouts)
    options = {i: changes for positions, changes in groups for i in positions}
    return _OnWholes([([i], make([([0], options[i])], [i])) for i in every], layouts)


def _by_axes(groups: Groups, layouts: Layouts) -> Groups:
    """The groups, divided so that each one's parameters are split along the same axes.

    Small parameters of a group are updated as one array, and kernels round the end of an array
    differently. After a part whose length depends on the rank, replicas would drift apart.
    """
    divided = []
    for positions, changes in groups:
        alike: dict[Any, list[int]] = {}
        for i in positions:
            splits = layout.splits if (layout := layouts[i]) else ()
            alike.setdefault(tuple([split.axes for split in splits]), []).append(i)
        divided += [(members, changes) for members in alike.values()]
    return divided


def _local(x: Any, layout: Layout | None) -> Any:
    """This rank's part of `x` under `layout`, however it lies now. Scalars stay as they are."""
    if type(x) is not Sharded and not (layout and backends.is_array(x) and x.shape):
        return x
    return relayout(FlatTree.of(x), [layout])[0]


class _OnParts:
    """Each rank updates its own elements, with no communication."""

    def __init__(self, inner: Stepper, layouts: Layouts) -> None:
        self.inner, self.layouts = inner, layouts

    def init(self, params: list[Array]) -> list[Slots]:
        return list(map(self._wrapped, self.inner.init(params), self.layouts))

    def _wrapped(self, slot: Slots, layout: Layout | None) -> Slots:
        if layout is None:
            return slot
        shape = layout.local_shape
        return {k: Sharded(x, layout) if x.shape == shape else x for k, x in slot.items()}

    def step(
        self,
        params: list[Array],
        grads: list[Array],
        slots: list[Slots],
        extra: dict[str, Any],
        count: Array,
        donate: bool,
        ages: Ages,
    ) -> Step:
        own, alike = [], True
        for slot, layout in zip(slots, self.layouts, strict=True):
            local: Slots = {}
            own.append(local)
            for key, x in slot.items():
                if type(x) is Sharded and x._layout is layout:
                    local[key] = x.local
                else:
                    local[key] = _local(x, layout)
                    alike = alike and local[key] is x
        params, new, extra = self.inner.step(params, grads, own, extra, count, donate, ages)
        if alike and all(map(operator.is_, new, own)):  # updated in place
            return params, slots, extra
        return params, list(map(self._wrapped, new, self.layouts)), extra


class _OnWholes:
    """Gathers each set of parameters in turn. Every rank updates all of it, and keeps its part."""

    def __init__(self, sets: list[tuple[list[int], Stepper]], layouts: Layouts) -> None:
        self.sets, self.layouts = sets, layouts

    def _whole(self, arrays: list[Array], at: list[int]) -> list[Array]:
        return gather(list(wrap([arrays[i] for i in at], tuple(self.layouts[i] for i in at))))

    def _wrapped(self, slot: Slots, layout: Layout | None) -> Slots:
        # State of another shape, such as Adafactor's factors, is small, and stays whole.
        return {
            key: Sharded(_local(x, layout), layout)
            if layout and layout.shape and getattr(x, "shape", None) == layout.shape
            else x
            for key, x in slot.items()
        }

    def init(self, params: list[Array]) -> list[Slots]:
        return [
            self._wrapped(slot, self.layouts[i])
            for at, stepper in self.sets
            for i, slot in zip(at, stepper.init(self._whole(params, at)), strict=True)
        ]

    def step(
        self,
        params: list[Array],
        grads: list[Array],
        slots: list[Slots],
        extra: dict[str, Any],
        count: Array,
        donate: bool,
        ages: Ages,
    ) -> Step:
        params, slots = list(params), list(slots)
        for at, stepper in self.sets:
            wholes = self._whole(params, at), self._whole(grads, at), gather([slots[i] for i in at])
            own = {n: ages[i] for n, i in enumerate(at) if i in ages}
            new_params, new_slots, extra = stepper.step(*wholes, extra, count, donate, own)
            for i, p, slot in zip(at, new_params, new_slots, strict=True):
                params[i] = relayout(FlatTree.of(p), [self.layouts[i]])[0]
                slots[i] = self._wrapped(slot, self.layouts[i])
        return params, slots, extra
