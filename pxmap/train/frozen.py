"""A module's frozen weights that came unread, of which `apply` reads only this rank's parts.

Nothing passes them to a transform, so `apply` asks the scope how they are to lie. The module's own
stay unread, and can still be used.
"""

from typing import Any

from pxmap import backends
from pxmap.backends import Array, devices, eager, unread
from pxmap.backends.modules import Named, Weights, is_absent
from pxmap.collectives.flat_tree import FlatTree
from pxmap.mesh.layout import Layout, Split, with_split
from pxmap.mesh.scope import Scope
from pxmap.sharding.array import Sharded
from pxmap.sharding.gathering import relayout


class FrozenParts:
    def __init__(self) -> None:
        #: What the latest call of `apply` used, and what decided that.
        self.values: Named = {}
        self.key: tuple[Any, ...] = ()
        #: By name: what each value was made from, so that a new `key` reads only what has changed.
        self.made_from: dict[str, tuple[Any, ...]] = {}

    def as_they_lie(self, weights: Weights) -> Named:
        """The latest values, less those of weights that the module has since read or converted."""
        own = weights.by_name() if self.values else {}
        return {
            name: x
            for name, x in self.values.items()
            if unread.source_of(own.get(name)) and own[name].dtype == x.dtype
        }

    @eager
    def update(self, apply: Any, given: Named, here: Scope) -> None:
        weights: Weights = apply.weights
        own = weights.by_name()
        skipped = given.keys() | weights.trainable
        names = [k for k in weights.came_unread if k not in skipped and not is_absent(own[k])]
        marks = weights.marks([own[name] for name in names])
        device = here.mesh.device if here.mesh else None
        key = names, marks, device, here.hooks, here.sharded, here.mesh
        # Outside a transform, split params show that all ranks are calling, so the parts will do.
        as_they_lie = not (here.hooks or here.sharded) and Sharded in map(type, given.values())
        if key == self.key or (as_they_lie and key[:2] == self.key[:2]):
            return
        old, self.values, self.key = self.values, {}, ()
        for name, *mark in zip(names, *marks, strict=True):
            layout = _layout(apply, name, here)
            value, made_from = old.pop(name, None), (mark, device, layout)
            if value is None or self.made_from[name] != made_from:
                value, self.made_from[name] = None, made_from  # free it first
                value = _part(own[name], layout, device)
            self.values[name] = value
        self.key = key


def _layout(apply: Any, name: str, here: Scope) -> Layout | None:
    shape, layout = apply.weights.shapes[name], None
    splits = [hook.split(apply, name, shape) for hook in here.hooks]
    if here.sharded and shape:
        splits.append(Split("flat", here.sharded))
    for split in filter(None, splits):
        layout = with_split(layout, here.mesh, shape, split)
    return layout


def _part(weight: Array, layout: Layout | None, device: str | None) -> Any:
    [x] = relayout(FlatTree.of(weight), [layout])
    if device and not devices.holds(device, backend := backends.of(x), backend.device(x)):
        x = devices.move(x, device)
    unread.load([x])
    return Sharded(x, layout) if layout else x
