"""`functional` and `assign`: a module as a function of its parameters."""

import dataclasses
import difflib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NoReturn, TypeAlias, cast

from pxmap import backends, tree
from pxmap.backends import Array, Backend, devices, dtypes, eager
from pxmap.backends.modules import (
    Absent,
    Binding,
    Lookup,
    Marks,
    Named,
    Places,
    Weights,
    is_absent,
    label,
)
from pxmap.backends.types import Shape
from pxmap.collectives.api import psum
from pxmap.collectives.flat_tree import FlatTree, Spec
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.group import group_of
from pxmap.mesh.layout import Split
from pxmap.mesh.scope import Scope
from pxmap.runtime import runtime
from pxmap.sharding import origins
from pxmap.sharding.array import Sharded
from pxmap.sharding.gathering import gather
from pxmap.sharding.layers import gathering_binding
from pxmap.sharding.origins import differ, has_values, local
from pxmap.sharding.precision import narrowed
from pxmap.train import balance
from pxmap.train.frozen import FrozenParts
from pxmap.transforms.microbatches import Leave

#: How to watch a forward pass: whether to compare its weights' values too, whether it sees one of
#: several microbatches, and whether its weights are copies of `params`.
_Watch: TypeAlias = tuple[bool, bool, bool]
_Forward: TypeAlias = functools.partial[Any]
_NO_STATE = FlatTree.of({})
_SAMPLED = 2**16
_AGAIN = (
    "Change a module before px.functional. After training, call px.assign(module, params), make "
    "the change, and call px.functional and opt.init again."
)


def functional(
    module: Any, *, method: str = "__call__", frozen: bool = False, sync_batchnorm: bool = True
) -> Any:
    """Split a `torch.nn.Module` or `mlx.nn.Module` into `(apply, params)`.

    `params` is a flat dict of the trainable arrays by dotted path, with tied weights once. They
    share the module's memory. `apply(params, *args, **kwargs)` calls the module with them and
    leaves its own weights as they were. Buffers stay in the module, and are updated in place.

    The module retires once `params` are updated or split, or a gradient is taken at other values.
    Any use of its own trainable weights is then an error, until `px.assign` gives it new ones.

    Args:
        module: the module.
        method: the name of the method that `apply` calls, such as "encode". `params` are the same
            for any, so one set serves several `apply` functions.
        frozen: also return the frozen weights, as a third result, for
            `apply({**params, **frozen}, ...)`. Otherwise they stay in the module.
        sync_batchnorm: BatchNorm uses the statistics of the whole batch. With False, each rank
            and microbatch uses its own, which is not what one device computes.

    **Retired weights** keep their shapes, and their memory is freed. `apply`, `eval()`, frozen
    weights and buffers work as before, and loading a state into the module revives it too. In a
    loss, read a weight as `params["logit_scale"]`, not from the module.

    **Changes to the module.** Load, freeze, prune and add adapters first. Later, `apply` follows a
    new buffer or a replaced layer with no trainable weights. Other changes are errors: call
    `px.assign`, make the change, and call `functional` and `opt.init` again.

    - A gradient hook on a weight is an error, since it would never run. Change `grads` instead.
    - Two `Parameter`s that share memory are an error. Tie them as one.
    - On torch, a forward pass may write to a weight in place, also under `pmap`. Any other write is
      an error, but is not looked for under `torch.compile`.

    **Buffers** must come out the same on every rank and microbatch. Each microbatch starts from the
    same ones, so a counter moves once for each batch, and a statistic of the rows is an error. On
    MLX, buffers are the frozen arrays and those whose names start with `_`.
    """
    apply = Apply(module, sync_batchnorm, method)
    weights = apply.weights
    weights.check()
    params, fixed = weights.read(weights.trainable), weights.read(weights.frozen if frozen else ())
    apply.ownership.give_out(weights, params | fixed)
    return (apply, params, fixed) if frozen else (apply, params)


def assign(module: Any, params: Mapping[str, Array]) -> None:
    """Write `params`, or some of them, into the module. Nothing is written unless all fit.

    `Sharded` values are gathered, so then every rank must call it.
    """
    weights = _weights(module, False)
    own, given = weights.read(), dict(params)
    params = gather(given)
    for name, value in params.items():
        if name not in own:
            raise UsageError(f"assign: {_unknown(name, own, module)}")
        framework = backends.of(own[name])
        if not backends.is_array(value) or backends.of(value) is not framework:
            raise UsageError(
                f'assign: params["{name}"] is a {type(value).__name__}, '
                f"but the module needs a {framework.name} array"
            )
        if tuple(value.shape) != tuple(own[name].shape):
            raise UsageError(
                f'assign: params["{name}"] has shape {list(value.shape)}, '
                f"but the module's has {list(own[name].shape)}"
            )
        if is_absent(value):
            value.refuse()
    weights.write(dict(params))
    origins.forget_outdated()
    for name, value in given.items():
        origins.note(local(value), [weights.ref(name)])


class _Applies(weakref.WeakValueDictionary[int, "Apply"]):
    """The live `apply` functions, oldest first."""


def apply_of(module: Any) -> "Apply":
    """The module's newest `apply`, which has the parts of its frozen weights, or else a new one."""
    applies = runtime.state(_Applies).values()
    known = [x for x in applies if x.module is module and x.method == "__call__"]
    return known[-1] if known else Apply(module, True)


def modules_of(flat: FlatTree) -> list[tuple[tree.Path, "Apply"]]:
    """The dicts in a tree that are some module's `params`: the path to each, and its `apply`.

    Names and shapes decide, so weights from a checkpoint are recognised too. Modules that are
    built alike match the same dicts. The one that gave the arrays out comes first, then the newest.
    """
    dicts: dict[tree.Path, dict[Any, Any]] = {}
    for i in flat.signature.arrays:
        if path := flat.signature.paths[i]:
            dicts.setdefault(path[:-1], {})[path[-1]] = flat.leaves[i]
    applies, found = list(runtime.state(_Applies).values())[::-1], []
    for path, values in dicts.items():
        fitting = [apply for apply in applies if apply.takes(values)]
        fitting.sort(key=lambda apply: not apply.ownership.gave_out(values))
        found += [(path, apply) for apply in fitting]
    return found


def split_by_name(hook: scope.Hook, applies: Iterable["Apply"], spec: Spec) -> Split | None:
    """The hook's cut of a weight, or of what has its name and shape, as optimizer state does."""
    for key in reversed(spec.path):
        words = str(key).split(".")
        for name in (".".join(words[n:]) for n in range(len(words))):
            for apply in applies:
                if apply.weights.shapes.get(name) == spec.shape:
                    return hook.split(apply, name, spec.shape)
    return None


def _weights(module: Any, sync_batchnorm: bool) -> Weights:
    framework = backends.owner_of(type(module))
    if framework is None or not hasattr(module, "named_modules"):
        raise UsageError(f"expected a torch.nn.Module or an mlx.nn.Module, not {module!r}")
    weights = framework.weights(module, functools.partial(_statistics, sync_batchnorm))
    weights.overrides += balance.overrides(module)
    return weights


def _unknown(name: str, known: Iterable[str], module: Any) -> str:
    close = difflib.get_close_matches(str(name), list(known), 1)
    hint = f'Did you mean "{close[0]}"? ' if close else ""
    return f'{type(module).__name__} has no weight "{name}". {hint}A tied weight has one name.'


class Apply:
    """`apply(params, *args, **kwargs)`: the module's result with these parameters.

    A steady call finds the module as `weights` describes it, puts `params` in its tables, runs it,
    and finds that it wrote to none of them. `Ownership` and `Effects` deal with any other case.
    The cached properties are not pickled.
    """

    def __init__(self, module: Any, sync_batchnorm: bool, method: str = "__call__") -> None:
        self.module, self.sync, self.method = module, sync_batchnorm, method
        self.trained = list(self.weights.trainable)
        if method != "__call__" and not callable(getattr(module, str(method), None)):
            raise UsageError(f"functional: {type(module).__name__} has no method {method!r}")
        self.framework = cast(Backend, backends.owner_of(type(module)))
        self.required = frozenset(self.trained)
        #: Arrays that a forward pass has left on an MLX module, which takes them for weights.
        self.left_behind: set[str] = set()
        self.allowed = self.required | frozenset(self.weights.frozen)
        self.serial = runtime.serial("functional")
        self.name = f"the {type(module).__name__} of px.functional call {self.serial + 1}, at "
        #: The names in the latest call's `params`, and the weights that it left in the module.
        self.given, self.kept = self.required, self.allowed - self.required
        self.device: str | None = None
        #: Buffers and frozen weights on the meta device, which `params` must replace.
        self.valueless = self._find_valueless()
        runtime.modules[self.serial], runtime.state(_Applies)[self.serial] = module, self

    @functools.cached_property
    def weights(self) -> Weights:
        return _weights(self.module, self.sync)

    @functools.cached_property
    def ownership(self) -> "Ownership":
        return Ownership(self.weights, self.trained, self.left_behind)

    @functools.cached_property
    def effects(self) -> "Effects":
        return Effects(self.weights, self.sync)

    @functools.cached_property
    def frozen(self) -> FrozenParts:
        return FrozenParts()

    @property
    def original(self) -> "Apply":
        """What this is a copy of, or else itself. Each rank frees a copy in its own time."""
        first = runtime.state(_Applies).get(self.serial, self)
        return first if first.serial == self.serial else self

    def __getstate__(self) -> dict[str, Any]:
        self._follow()
        return {name: value for name, value in vars(self).items() if not hasattr(Apply, name)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, device=None)
        serial = runtime.serial("functional")
        runtime.modules[serial], runtime.state(_Applies)[serial] = self.module, self
        if "ownership" in vars(self):  # the pool has sent it again
            self.ownership.settled = None

    @direct.entry
    def __call__(self, params: Mapping[str, Array], /, *args: Any, **kwargs: Any) -> Any:
        if type(params) is not dict and not isinstance(params, Mapping):
            raise UsageError(f"apply takes the parameters first, not a {type(params).__name__}")
        target = self.module if self.method == "__call__" else getattr(self.module, self.method)
        values, here = dict(params), scope.current()
        split = bool(here.hooks) or Sharded in map(type, values.values())
        call = self._communicating if split and backends.compiling() else self._call
        return call(target, values, split, here, args, kwargs)

    @eager
    def _communicating(self, target: Callable[..., Any], *call: Any) -> Any:
        """Of a call that gathers or splits weights, only the module's own code is compiled."""
        return self._call(backends.resumed(target), *call)

    def _call(
        self, target: Any, values: Named, split: bool, here: Scope, args: Any, kwargs: Any
    ) -> Any:
        """`split` says that a feature's hook or a `Sharded` value has a part in the call."""
        trial, tape = here.trial, here.tape
        # A compiler's trace, a checkpoint's second run and an inner call have nothing to tell.
        watched = not (backends.compiling() or (tape and tape.backward) or runtime.applying)
        if watched and self.weights.changed():
            watched = self._follow()
        if self.weights.came_unread and self.weights.frozen:
            if not (runtime.applying or (tape and tape.backward)):
                self.frozen.update(self, values, here)
            values = self.frozen.values | values
            split = split or Sharded in map(type, values.values())
        if trial and trial.skips_checks:
            watched = False  # nor has a trial of a gradient, if the real call is to follow
        if values.keys() != self.given:
            self._check(values)
        if self.valueless and not all(map(values.__contains__, self.valueless)):
            self._check_values(values)
        if watched and list(map(type, self.weights.own())) != self.ownership.settled:
            self.ownership.check(self.weights, values, here)
        if here.mesh and (device := here.mesh.device) and device != self.device:
            self._move(device)
        if trial:
            trial.enter(self)
        if here.call:
            here.call.modules[self.serial] = self
        if watched and not split and target is self.module and self.weights.only_reads():
            with Binding(self.weights.places, values, []):  # there is nothing to watch for
                return target(*args, **kwargs)
        forward = functools.partial(target, *args, **kwargs)
        if not watched:
            return self._run(values, split, here, None, forward)
        in_parts = bool(here.microbatch and here.microbatch.partial)
        mode = self.module.training, in_parts, split or here.gather != "step"
        full_check = mode not in self.effects.modes
        if trial is None:
            self.effects.modes.add(mode)
        runtime.applying = True
        try:
            batch = in_parts and self.effects.enter_microbatch(here, self.given)
            try:
                result = self._run(values, split, here, (full_check, *mode[1:]), forward)
            except Leave:  # a hook needs only the first part of the forward pass
                if batch:
                    self.effects.leave_microbatch(batch)
                raise
            if self.weights.grew():
                self._follow(by_forward=True)
            if batch:
                self.effects.leave_microbatch(batch)
            return result
        finally:
            runtime.applying = False

    def _run(
        self, values: Named, split: bool, here: Scope, watch: _Watch | None, forward: _Forward
    ) -> Any:
        weights, tape, traced = self.weights, here.tape, not watch and backends.compiling()
        if split:
            binding = self._gathering(values, watch, forward)
            forward = narrowed(forward, self.framework.has_autocast) if here.hooks else forward
        else:
            binding = weights.bound(values)
        for hook in reversed(here.hooks):
            forward = functools.partial(hook.call, self, forward)
        # A teacher under no_grad has no backward pass, and must not take the student's place.
        recording = self.framework.recording()
        if tape and recording and not tape.backward:
            tape.modules[self.serial] = self, _Traced(self, values, binding) if traced else binding
        with binding:
            result = self._watching(watch, weights.places, forward) if watch else forward()
        if recording and not traced:
            weights.bind_in_backward(binding, result)
        return result

    def _watching(self, watch: _Watch, places: Places, forward: _Forward) -> Any:
        """`forward()`, unless it writes to a weight at `places` and the change would be lost."""
        weights, (full_check, in_parts, on_copies) = self.weights, watch
        own = weights.own if places is weights.places else Lookup(at[0] for at in places.values())
        marks = weights.marks(before := own())
        sums = list(map(checksum, before)) if full_check else None
        result = forward()
        if weights.marks(after := own()) != marks or full_check:
            named = dict(zip(places, after, strict=True))
            self.effects.check_writes(named, marks, sums, self.given, in_parts, on_copies)
        return result

    def _follow(self, by_forward: bool = False) -> bool:
        """Take in any change to the module. False if it does not show its own weights now."""
        old = self.weights
        if not old.changed():
            return True
        if old.is_bound():
            return False
        new = _weights(self.module, self.sync)
        self.ownership.follow(old, new, by_forward)
        new.continue_from(old)
        self.weights, self.allowed = new, frozenset(new.places) - self.left_behind
        self.given, self.kept = self.given & self.allowed, self.allowed - self.given
        self.valueless, self.device = self._find_valueless(), None
        self.effects.weights = new
        return True

    def _move(self, device: str) -> None:
        if self.framework.name != devices.library(device):
            raise UsageError(
                f"{type(self.module).__name__} is a module of {self.framework.name}, but this rank "
                f'computes on "{device}". Choose each rank\'s module with px.dispatch.'
            )
        self.weights.move(device, self.given)
        self.device = device

    @eager
    def _gathering(self, values: Named, watch: _Watch | None, forward: _Forward) -> Binding:
        overrides = []
        for hook in scope.current().hooks:
            values, more = hook.bind(self, values, forward.args, forward.keywords)
            overrides += more
        for hook in scope.current().hooks:
            if wrappers := hook.wrappers(self):
                with Binding({}, {}, overrides):
                    wrapped = list(itertools.starmap(self.framework.linears.wrapping, wrappers))
                overrides += itertools.chain(*wrapped)
        # A layer's weights are whole only in its own call, which is watched on first calls alone.
        watching = functools.partial(self._watching, watch) if watch and watch[0] else None
        given = self.given.difference(self.frozen.values)
        return gathering_binding(self.weights, values, overrides, watching, given)

    def _check(self, values: Named) -> None:
        for name in values.keys() - self.allowed:
            raise UsageError(f"apply: {_unknown(name, self.allowed, self.module)}")
        for name in sorted(self.required - values.keys()):
            raise UsageError(
                f'apply: params lacks "{name}". Pass every trainable weight, or freeze it '
                "before px.functional."
            )
        self.given, self.kept = frozenset(values), self.allowed.difference(values)

    def _find_valueless(self) -> list[str]:
        arrays = self.weights.buffers(batchnorm=True) | self.weights.by_name()
        return [name for name, x in arrays.items() if name not in self.required and _is_meta(x)]

    def _check_values(self, values: Named) -> None:
        """Given a meta array beside real ones, torch often returns uninitialised memory."""
        self.valueless = self._find_valueless()
        for name in self.valueless:
            if name not in values and not any(map(_is_meta, values.values())):
                raise UsageError(
                    f'apply: "{name}" of {type(self.module).__name__} is on the meta device, and '
                    "has no values. Build the module with real buffers, and pass frozen weights "
                    "to apply with px.functional(module, frozen=True)."
                )

    def prepare(self, values: Named) -> None:
        """Check all of a call's weights, for a caller that is to bind them by itself."""
        self._follow()
        self._check(values)
        self._check_values(values)
        if (mesh := scope.current().mesh) and mesh.device and mesh.device != self.device:
            self._move(mesh.device)

    def is_plain(self, names: Collection[str], here: Scope) -> bool:
        """Whether a call with whole arrays of these names would only put them in place."""
        weights = self.weights
        return (
            (self.method, names) == ("__call__", self.given)
            and not (
                self.valueless or (weights.came_unread and weights.frozen) or weights.changed()
            )
            and (here.mesh and here.mesh.device) in (None, self.device)
            and list(map(type, weights.own())) == self.ownership.settled
            and weights.only_reads()
        )

    def takes(self, values: Named) -> bool:
        """Whether these are all of the module's trainable weights, or else only frozen ones."""
        names = values.keys()
        if not names <= self.allowed or not (self.required <= names or not self.required & names):
            return False
        return all(
            backends.of(local(x)) is self.framework and tuple(x.shape) == self.weights.shapes[name]
            for name, x in values.items()
        )

    def snapshot(self) -> Callable[[], None]:
        """Copy what a forward pass may change, and return the function that puts it back."""
        return self.weights.snapshot(batchnorm=True)

    def state(self) -> FlatTree:
        """The arrays that stay in the module, which every rank must hold alike."""
        state = self.weights.buffers(batchnorm=self.sync)
        if self.kept:
            state |= self.weights.read(self.kept)
        return FlatTree.of(state) if state else _NO_STATE

    def watch_buffers(self, full_check: bool) -> Callable[[], Named]:
        """A function that gives the buffers which have changed since, BatchNorm's included."""
        return self.effects.watch(lambda: self.weights.buffers(True), full_check, copy=full_check)


class _Traced:
    """The binding of a call that torch.compile traced, and that could check nothing.

    A gradient enters it for its backward pass, which is not traced, so the checks are made then.
    """

    def __init__(self, apply: Apply, values: Named, binding: Binding) -> None:
        self.apply, self.values, self.binding = apply, values, binding

    def __enter__(self) -> None:
        apply, here = self.apply, scope.current()
        if not here.trial and apply._follow():
            apply.ownership.check(apply.weights, self.values, here)
        self.binding.__enter__()

    def __exit__(self, *_: object) -> None:
        self.binding.__exit__()


def _is_meta(x: Any) -> bool:
    return getattr(local(x), "is_meta", False)


def _statistics(sync: bool, path: str, x: Array, axes: Shape) -> tuple[Array, Array, float] | None:
    here, backend = scope.current(), backends.of(x)
    shape = tuple(1 if dim in axes else length for dim, length in enumerate(x.shape))
    if here.trial is not None and here.trial.freezes_statistics:
        # Fixed statistics keep the rows apart, and a count of 0 keeps the running ones still.
        mean = backend.zeros(shape, x)
        return mean, mean + 1, 0
    if sync and here.microbatch and here.microbatch.partial:
        raise UsageError(
            f'the BatchNorm layer "{path}" is training inside a microbatch, so it would see only '
            "part of the batch. Pass sync_batchnorm=False to px.functional to accept that, or put "
            "the layer in eval mode."
        )
    shared = sync and len(here.counts) > 1
    if not shared and not here.placeholder:
        return None
    x = backend.cast(x, dtypes.wide(backend.dtype(x)))

    def total(y: Array) -> Array:
        return y.sum(axes).reshape(shape)

    count = math.prod(x.shape[dim] for dim in axes)
    if not shared:  # a placeholder row: any finite result will do, and no statistic may move
        mean = total(x) / count
        return mean, total((x - mean) ** 2) / count, 0
    # The counts come from shapes, so they stay on the host while the sums stay on their device.
    group = group_of(here.mesh, here.roles.data)
    count = sum(group.handshake("BatchNorm", None, dict, 0 if here.placeholder else count))
    if count < 2:
        raise UsageError(f'the BatchNorm layer "{path}" needs more than one value per channel')
    mean = psum(total(x), here.roles.data) / count
    # A second pass, because the mean of squares minus the squared mean cancels badly.
    return mean, psum(total((x - mean) ** 2), here.roles.data) / count, count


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

    def gave_out(self, values: Named) -> bool:
        return any(self.given_out[k]() is values[k] for k in values.keys() & self.given_out.keys())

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
            # A write that leaves a frozen weight as it was, such as a parametrization's, is none.
            if sums and not changed and (moved or (counted and name in self.weights.frozen)):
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
