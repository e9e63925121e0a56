"""The hook through which `apply` runs only this rank's experts."""

import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from pxmap import backends
from pxmap.backends import Array, eager
from pxmap.backends.linears import Overrides
from pxmap.backends.modules import Binding, Named, Weights
from pxmap.backends.types import Shape
from pxmap.errors import UsageError
from pxmap.experts import mixtures
from pxmap.experts.mixtures import Experts
from pxmap.experts.routing import routed
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.mesh.layout import Split, check_mesh, layout_of
from pxmap.sharding.array import Sharded
from pxmap.sharding.gathering import gather
from pxmap.train.functional import Apply
from pxmap.transforms import trials
from pxmap.transforms.base import Function


class Planned(NamedTuple):
    """A row of `px.explain`."""

    layers: str
    experts: int
    on_this_rank: int


class ExpertHook(scope.Hook):
    """It lasts from call to call, so that `apply` keeps the frozen weights that it has read."""

    def __init__(self, where: str, group: Group) -> None:
        self.where, self.group, self.cut = where, group, Split("dim", group.axes)
        self.known = weakref.WeakKeyDictionary[Apply, tuple[Weights, list[Experts]]]()
        #: Whether any module with experts has run.
        self.used = False

    def experts(self, apply: Apply) -> list[Experts]:
        if (known := self.known.get(apply)) is None or known[0] is not apply.weights:
            known = self.known[apply] = apply.weights, mixtures.find(apply.framework, apply.weights)
        return known[1]

    def split(self, apply: Apply, name: str, shape: Shape) -> Split | None:
        return self.cut if any(name in x.names for x in self.experts(apply)) else None

    def _held(self, experts: Experts) -> int:
        return self.cut.part_shape((experts.count,), self.group.index, self.group.size)[0]

    def bind(self, apply: Apply, given: Named, *_: Any) -> tuple[Named, Overrides]:
        """To all that follows, this rank's experts are all that there are."""
        values, own = dict(given), apply.weights.by_name()
        for experts in self.experts(apply):
            self.used = True
            for name in experts.names:
                values[name] = self._part(given.get(name, own[name]), experts.count)
        return values, []

    def _part(self, x: Any, count: int) -> Any:
        place = self.group.index, self.group.size
        if isinstance(x, Sharded) and self.cut in (layout := x._layout).splits:
            check_mesh(layout, self.group.mesh)
            rest = tuple(split for split in layout.splits if split != self.cut)
            shape = self.cut.part_shape(layout.shape, *place)
            return Sharded(x.local, layout_of(layout.mesh, shape, rest)) if rest else x.local
        if isinstance(x, Sharded):
            x = gather(x)
        # A checkpoint's second run finds the part bound already.
        return self.cut.cut(x, *place) if x.shape[0] == count else x

    def wrappers(self, apply: Apply) -> list[tuple[Any, Function]]:
        return [(x.layer, functools.partial(self._call, x)) for x in self.experts(apply)]

    @eager
    def _call(self, experts: Experts, forward: Function, /, *args: Any, **kwargs: Any) -> Array:
        """transformers passes the router's weights too. mlx-lm applies them itself."""
        x, ids, *weights = *args, *kwargs.values()
        backend, held = backends.of(x), self._held(experts)

        def own(y: Array, chosen: Array) -> Array:
            if not weights:
                return forward(y, chosen).squeeze(-2)
            with Binding({}, {}, [((vars(experts.layer), "num_experts"), held)]):
                ones = backend.zeros(tuple(chosen.shape), weights[0]) + 1
                return backends.resumed(forward)(y, chosen, ones)

        tokens, choices = x.reshape(-1, x.shape[-1]), ids.reshape(-1, ids.shape[-1])
        if trials.only_looks(scope.current()):  # any of this rank's experts will do
            y = own(tokens, choices[:, :1] % held) if held else tokens
            y = backend.broadcast_to(y[:, None], (*choices.shape, y.shape[-1]))
        else:
            y = routed(self.group, f'"{experts.path}"', experts.count, tokens, choices, own)
        y = y.reshape(*ids.shape, -1)
        return backend.cast((y * weights[0][..., None]).sum(-2), backend.dtype(x)) if weights else y

    def run(self, fn: Function, args: Any, kwargs: Any, label: Hashable = None) -> Any:
        result = fn(*args, **kwargs)
        if label is None:  # a loss ends before any weight is updated
            self.require_experts()
        return result

    def require_experts(self) -> None:
        if not self.used and not scope.current().trial:
            raise UsageError(
                f"{self.where} found no experts to split. It knows the stacked experts of "
                "transformers, unless an adapter of PEFT wraps them, and mlx-lm's SwitchGLU and "
                "SwitchMLP, in a px.functional module. For any other kind, use px.shard instead."
            )

    def tables(self) -> dict[str, Sequence[Any]]:
        found = (x for _, each in self.known.values() for x in each)
        table = [Planned(x.path, x.count, self._held(x)) for x in found]
        return {f'Experts along "{self.group.name}"': table} if table else {}
