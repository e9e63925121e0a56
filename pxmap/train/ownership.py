"""A module and its `params` go on living apart. This notices when they no longer fit."""

import weakref
from collections.abc import Iterable
from typing import NoReturn, cast

from pxmap import backends, tree
from pxmap.backends import Array, Backend
from pxmap.backends.absent import Absent, is_absent
from pxmap.backends.modules import Lookup, Named, Weights, label
from pxmap.errors import UsageError
from pxmap.mesh.scope import Scope
from pxmap.runtime import runtime
from pxmap.sharding import origins
from pxmap.sharding.origins import differ, local

_AGAIN = (
    "Change a module before px.functional. After training, call px.assign(module, params), make "
    "the change, and call px.functional and opt.init again."
)


class Ownership:
    """What one `apply` knows about the weights that px.functional gave out."""

    def __init__(self, weights: Weights, trained: list[str], left_behind: set[str]) -> None:
        self.module, self.trained, self.left_behind = weights.module, trained, left_behind
        self.framework = cast(Backend, backends.owner_of(type(self.module)))
        #: Whether a gradient has been taken since the module retired.
        self.in_training = False
        self._describe(weights)
        self.give_out(weights, {})

    def give_out(self, weights: Weights, arrays: Named) -> None:
        self.given_out = {name: weakref.ref(x) for name, x in arrays.items()}
        self.addresses = weights.marks(weights.own())[0]
        for name, x in arrays.items():
            if not is_absent(x):
                origins.note(x, [weights.ref(name)])

    def _refuse(self, name: str, problem: str, remedy: str = _AGAIN) -> NoReturn:
        raise UsageError(f"apply: {label(name, self.module)} {problem}. {remedy}")

    def follow(self, old: Weights, new: Weights, by_forward: bool) -> None:
        """The module has changed. Raise if `params` no longer stand for its trainable weights."""
        for name in self.trained:
            if name not in new.places:
                self._refuse(name, "has been removed, renamed, tied or pruned since px.functional")
            before, now = ({id(table) for table, _ in x.places[name]} for x in (old, new))
            if before - now:
                self._refuse(name, "is in a layer that was replaced or untied after px.functional")
        if by_forward:
            self.left_behind |= new.places.keys() - old.places.keys()
        self._describe(new)

    def _describe(self, weights: Weights) -> None:
        trainable = set(weights.trainable)
        self.frozen_since = sorted(set(self.trained) - trainable)
        self.trainable_since = sorted(trainable - set(self.trained) - self.left_behind)
        self.trained_weights = Lookup(weights.places[name][0] for name in self.trained)
        #: The classes of the module's weights, if `check` has nothing to do while they stay so.
        self.settled: list[type] | None = None

    def check(self, weights: Weights, values: Named, here: Scope) -> None:
        """Before each call. The module retires if a gradient is being taken at other values."""
        self.settled = None
        if suspect := self.frozen_since or self.trainable_since or weights.hooks:
            self._check_gradient(weights, values, here)
        if runtime.differentiated_copies is not None:
            if here.trial is None and self._differentiated(self.trained, values, here):
                runtime.differentiated_copies.add(id(self.module))
            return
        if all(issubclass(cls, Absent) for cls in set(map(type, self.trained_weights()))):
            if not self.in_training and not runtime.withheld:
                self.given_out, self.in_training = {}, bool(self._moved_on(values, here))
                if self.in_training:
                    origins.forget(self.trained_weights())
            if self.in_training and not suspect:
                self.settled = list(map(type, weights.own()))
            return
        self.in_training = False
        if self.given_out and (addresses := weights.marks(weights.own())[0]) != self.addresses:
            self._check_replaced(weights, values)
            self.addresses = addresses
        if here.trial is None and (names := self._moved_on(values, here)):
            own = weights.by_name()
            if any(differ(values[k], own[k]) for k in names if not is_absent(own[k])):
                self.retire(weights)

    def retire(self, weights: Weights) -> None:
        origins.retire(map(weights.ref, self.trained), origins.MOVED_ON)
        origins.forget(self.trained_weights())

    def differentiated_on_pool(self, weights: Weights, sent: Iterable[Array]) -> None:
        """The ranks took a gradient. It was at other values unless the module's own were sent."""
        holders, ids = origins.holders(), set(map(id, sent))
        own = [x for x in self.trained_weights() if not is_absent(x)]
        if own and all(ids.isdisjoint(holders.get(id(x), ())) for x in own):
            self.retire(weights)

    def _moved_on(self, values: Named, here: Scope) -> list[str]:
        """The weights whose gradient is being taken, unless all values are some module's own."""
        shared = all(map(runtime.origins.__contains__, map(id, values.values())))
        return [] if shared else self._differentiated(self.trained, values, here)

    def _differentiated(self, names: Iterable[str], values: Named, here: Scope) -> list[str]:
        if not self.framework.recording() or not (here.tape or self.framework.records_graph):
            return []
        arrays = {k: local(values[k]) for k in names if backends.is_array(local(values.get(k)))}
        if self.framework.records_graph or not here.tape:
            return [k for k, x in arrays.items() if getattr(x, "requires_grad", False)]
        # MLX does not tell, so leave out only what is known to be constant.
        constants = {id(local(x)) for x in tree.leaves(here.tape.constants)}
        return [k for k, x in arrays.items() if id(x) not in constants and not origins.is_shared(x)]

    def _check_gradient(self, weights: Weights, values: Named, here: Scope) -> None:
        for name in self._differentiated(self.frozen_since, values, here):
            self._refuse(name, "was frozen after px.functional, but its gradient is being taken")
        hooked = [name for name, tables in weights.hooks.items() if any(tables)]
        for name in self._differentiated(hooked, values, here):
            self._refuse(
                name,
                "has a gradient hook, which would never run: the gradient is that of params",
                f'Remove the hook, and apply it to grads["{name}"] after px.value_and_grad.',
            )
        missing = [name for name in self.trainable_since if name not in values]
        if missing and self._differentiated(self.trained, values, here):
            problem = "was added or unfrozen after px.functional, so it would never be trained"
            self._refuse(missing[0], problem)

    def _check_replaced(self, weights: Weights, values: Named) -> None:
        """The module has other arrays than it gave out. They must have the same values."""
        own = weights.by_name()
        for name, reference in self.given_out.items():
            if (x := reference()) is None or name not in own or is_absent(own[name]):
                continue
            if all(weight.is_current() for weight in origins.weights_of(x)):
                continue
            if not differ(x, own[name]):
                origins.note(x, [weights.ref(name)])
            elif name in values and not differ(values[name], x):
                self._refuse(
                    name,
                    "was given other values after px.functional, which params do not have",
                    "Load weights before px.functional, or call px.functional again.",
                )
