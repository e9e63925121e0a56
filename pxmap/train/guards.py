"""What `apply` looks out for: a module that no longer fits its `params`, and writes to it."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn, cast

from pxmap import backends, tree
from pxmap.backends import Array, Backend
from pxmap.backends.modules import Absent, Lookup, Marks, Named, Weights, is_absent, label
from pxmap.errors import UsageError
from pxmap.mesh.scope import Scope
from pxmap.runtime import runtime
from pxmap.sharding import origins
from pxmap.sharding.origins import differ, has_values, local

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


_SAMPLED = 2**16


def checksum(x: Any) -> str | None:
    """Two sums over a sample of a float array's values. None where they cannot be read."""
    if not has_values(x) or "float" not in str(x.dtype):
        return None
    backend = backends.of(x)
    try:
        x = backend.detach(x).reshape(-1)
        x = x[:: len(x) // _SAMPLED | 1]  # an odd step, so that it meets every column
        return repr([backends.number(y) for y in (x.sum(), backend.sum_of_squares([x]))])
    except (UsageError, RuntimeError, TypeError):  # under mx.compile or vmap, or quantized
        return None


class Effects:
    """Judges what the calls of one `apply` do to the module."""

    def __init__(self, weights: Weights, sync_batchnorm: bool) -> None:
        self.weights, self.sync = weights, sync_batchnorm
        #: The kinds of call, and of microbatch, in which all values have been compared once.
        self.modes: set[tuple[bool, ...]] = set()
        #: Weights that get other memory but keep their values, as in cuDNN's recurrent layers.
        self.moving: set[str] = set()
        #: Buffers that have changed with no sign but their values, as under MLX's `+=`.
        self.restless: set[str] = set()
        #: The running batch of microbatches, if any. It goes when its `Microbatches` does.
        self.running: list[_Batch] = []

    def check_writes(
        self,
        weights: Named,
        marks: Marks,
        sums: list[str | None] | None,
        given: Collection[str],
        in_parts: bool,
        on_copies: bool,
    ) -> None:
        """Refuse a write to a weight that would be lost, or be made for each microbatch.

        `marks` and `sums` are from before the forward pass. A write through `.data`, or any in
        place on MLX, shows only in the checksums, which the first call of each kind takes.
        """
        now = self.weights.marks(list(weights.values()))
        for k, (name, x) in enumerate(weights.items()):
            moved, counted = (old[k] != new[k] for old, new in zip(marks, now, strict=True))
            changed = bool(sums and sums[k] and checksum(x) not in (sums[k], None))
            if moved and sums and not changed:
                self.moving.add(name)
            if not changed and (name in self.moving or not (moved or counted)):
                continue
            if name in given:
                lost = in_parts or on_copies or moved or not backends.of(x).updates_in_place
            else:  # it stays in the module, and only microbatches can go wrong
                frozen = name in self.weights.frozen
                lost = in_parts and frozen and name not in self.weights.in_snapshot
            if lost:
                raise UsageError(
                    f"apply: the forward pass writes to {label(name, self.weights.module)}, and "
                    "the change would be lost, or made once for each part of the batch. If it sets "
                    "the weight up from data, call the module once before px.functional. If it "
                    "is a constraint, apply it to params after opt.update, or use it as in "
                    "`self.weight * mask`."
                )

    def watch(self, read: Callable[[], Named], full_check: bool, copy: bool) -> Callable[[], Named]:
        """A function that tells which of the buffers that `read` gives have changed since now.

        With `full_check` all are suspects, and else those whose layer shows a write: torch's
        BatchNorm changes its statistics unseen, but not the counter beside them. With `copy` a
        suspect's values decide, which the host must wait for.
        """
        marks = self._marks(old := read())
        copies = {k: backends.of(x).copy(x) for k, x in old.items() if copy and has_values(x)}

        def changes(_held: Named = old) -> Named:  # or a new array could get an old one's address
            if not (new := read()):
                return new
            written = {name for name, mark in self._marks(new).items() if mark != marks.get(name)}
            layers, found = set(map(_layer, written)), {}
            for name, x in new.items():
                suspect = full_check or name in self.restless or _layer(name) in layers
                if suspect and has_values(x) and (name not in copies or differ(x, copies[name])):
                    found[name] = backends.detach(x)
            self.restless |= (found.keys() & copies.keys()) - written
            return found

        return changes

    def _marks(self, buffers: Named) -> dict[str, tuple[int | None, ...]]:
        marks = self.weights.marks(list(buffers.values()))
        return dict(zip(buffers, zip(*marks, strict=True), strict=True))

    def _state(self, given: Collection[str]) -> Named:
        state, weights = self.weights.buffers(self.sync), self.weights
        if kept := set(weights.in_snapshot).difference(given):
            state |= {name: x for name, x in weights.by_name().items() if name in kept}
        return state

    def enter_microbatch(self, here: Scope, given: Collection[str]) -> "_Batch":
        """Every microbatch starts from the buffers that the first one found, as every rank does."""
        assert here.microbatch is not None
        microbatch, running = here.microbatch.started, self.running
        if not running or running[0].owner() is not here.microbatch:
            mode = (self.weights.module.training,)
            full_check, read = mode not in self.modes, functools.partial(self._state, given)
            if here.trial is None:
                self.modes.add(mode)
            # With sync_batchnorm=False, the statistics are meant to move in each microbatch.
            restore = self.weights.snapshot(self.sync) if full_check or read() else lambda: None
            owner = weakref.ref(here.microbatch, lambda _: running.clear())
            running[:] = [_Batch(owner, restore, self.watch(read, full_check, True), microbatch)]
        batch = running[0]
        if microbatch != batch.microbatch:
            batch.microbatch, batch.first, batch.calls = microbatch, False, 0
            if any(batch.expected):
                batch.restore()
        return batch

    def leave_microbatch(self, batch: "_Batch") -> None:
        """It must leave the buffers as the first one did, as every rank must.

        So a counter or a cached table is right, and a statistic of the rows is refused.
        """
        changes = batch.changes()
        if batch.first:
            batch.expected.append({name: backends.of(x).copy(x) for name, x in changes.items()})
            return
        expected = batch.expected[min(batch.calls, len(batch.expected) - 1)]
        batch.calls += 1
        for name in sorted(changes.keys() | expected.keys()):
            if name not in changes or name not in expected or differ(changes[name], expected[name]):
                raise UsageError(
                    f"apply: the buffer {label(name, self.weights.module)} is updated from the "
                    "rows of a microbatch, so it would not get the whole batch's value. Put its "
                    "layer in eval mode, or update it in a call of apply outside the microbatches."
                )


@dataclasses.dataclass
class _Batch:
    """The microbatches of one step, as one module sees them."""

    owner: "weakref.ref[Any]"
    #: These put the buffers back as they were at its start, and tell which have changed since.
    restore: Callable[[], None]
    changes: Callable[[], Named]
    #: Tells the running microbatch from the others.
    microbatch: int
    first: bool = True
    calls: int = 0
    #: Copies of the buffers that had changed after each call of the first microbatch.
    expected: list[Named] = dataclasses.field(default_factory=list)


def _layer(path: str) -> str:
    return path.rpartition(".")[0]
