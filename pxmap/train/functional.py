"""`functional` and `assign`: a module as a function of its parameters."""

import difflib
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, cast

from pxmap import backends
from pxmap.backends import Array, Backend, devices, dtypes, eager
from pxmap.backends.modules import Binding, Lookup, Named, Places, Weights, is_absent
from pxmap.backends.types import Shape
from pxmap.collectives.api import psum
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.group import group_of
from pxmap.mesh.scope import Scope
from pxmap.runtime import runtime
from pxmap.sharding import origins
from pxmap.sharding.array import Sharded
from pxmap.sharding.gathering import gather
from pxmap.sharding.layers import gathering_binding
from pxmap.sharding.origins import local
from pxmap.train.guards import Effects, Ownership, checksum

#: How to watch a forward pass: whether to compare its weights' values too, whether it sees one of
#: several microbatches, and whether its weights are copies of `params`.
_Watch: TypeAlias = tuple[bool, bool, bool]
_Forward: TypeAlias = functools.partial[Any]
_NO_STATE = FlatTree.of({})


def functional(module: Any, *, frozen: bool = False, sync_batchnorm: bool = True) -> Any:
    """Split a `torch.nn.Module` or `mlx.nn.Module` into `(apply, params)`.

    `params` is a flat dict of the trainable arrays by dotted path, with tied weights once. They
    share the module's memory. `apply(params, *args, **kwargs)` calls the module with them and
    leaves its own weights as they were. Buffers stay in the module, and are updated in place.

    The module retires once `params` are updated or split, or a gradient is taken at other values.
    Any use of its own trainable weights is then an error, until `px.assign` gives it new ones.

    Args:
        module: the module.
        frozen: also return the frozen weights, as a third result, for
            `apply({**params, **frozen}, ...)`. Otherwise they stay in the module.
        sync_batchnorm: BatchNorm uses the statistics of the whole batch. With False, each rank
            and microbatch uses its own, which is not what one device computes.
    """
    apply = Apply(module, sync_batchnorm)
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


def _weights(module: Any, sync_batchnorm: bool) -> Weights:
    framework = backends.owner_of(type(module))
    if framework is None or not hasattr(module, "named_modules"):
        raise UsageError(f"expected a torch.nn.Module or an mlx.nn.Module, not {module!r}")
    return framework.weights(module, functools.partial(_statistics, sync_batchnorm))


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

    def __init__(self, module: Any, sync_batchnorm: bool) -> None:
        self.module, self.sync = module, sync_batchnorm
        self.trained = list(self.weights.trainable)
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
        runtime.modules[self.serial] = module

    @functools.cached_property
    def weights(self) -> Weights:
        return _weights(self.module, self.sync)

    @functools.cached_property
    def ownership(self) -> Ownership:
        return Ownership(self.weights, self.trained, self.left_behind)

    @functools.cached_property
    def effects(self) -> Effects:
        return Effects(self.weights, self.sync)

    def __getstate__(self) -> dict[str, Any]:
        self._follow()
        return {name: value for name, value in vars(self).items() if not hasattr(Apply, name)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, device=None)
        runtime.modules[runtime.serial("functional")] = self.module
        if "ownership" in vars(self):  # the pool has sent it again
            self.ownership.settled = None

    @direct.entry
    def __call__(self, params: Mapping[str, Array], /, *args: Any, **kwargs: Any) -> Any:
        if type(params) is not dict and not isinstance(params, Mapping):
            raise UsageError(f"apply takes the parameters first, not a {type(params).__name__}")
        values, here = dict(params), scope.current()
        trial, tape = here.trial, here.tape
        # A compiler's trace, a checkpoint's second run and an inner call have nothing to tell.
        watched = not (backends.compiling() or (tape and tape.backward) or runtime.applying)
        if watched and self.weights.changed():
            watched = self._follow()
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
        forward = functools.partial(self.module, *args, **kwargs)
        if not watched:
            return self._run(values, here, None, forward)
        in_parts = bool(here.microbatch and here.microbatch.partial)
        split = bool(here.hooks) or Sharded in map(type, values.values())
        mode = self.module.training, in_parts, split or here.gather != "step"
        full_check = mode not in self.effects.modes
        if trial is None:
            self.effects.modes.add(mode)
        runtime.applying = True
        try:
            batch = in_parts and self.effects.enter_microbatch(here, self.given)
            result = self._run(values, here, (full_check, *mode[1:]), forward)
            if self.weights.grew():
                self._follow(by_forward=True)
            if batch:
                self.effects.leave_microbatch(batch)
            return result
        finally:
            runtime.applying = False

    def _run(self, values: Named, here: Scope, watch: _Watch | None, forward: _Forward) -> Any:
        weights, tape, traced = self.weights, here.tape, not watch and backends.compiling()
        if here.hooks or Sharded in map(type, values.values()):
            binding = self._gathering(values, watch, forward)
        else:
            binding = weights.bound(values)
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
        # A layer's weights are whole only in its own call, which is watched on first calls alone.
        watching = functools.partial(self._watching, watch) if watch and watch[0] else None
        return gathering_binding(self.weights, values, overrides, watching)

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
    here = scope.current()
    if here.trial is not None and here.trial.freezes_statistics:
        # Fixed statistics keep the rows apart, and a count of 0 keeps the running ones still.
        shape = tuple(1 if dim in axes else length for dim, length in enumerate(x.shape))
        mean = backends.of(x).zeros(shape, x)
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
    backend = backends.of(x)
    x = backend.cast(x, dtypes.wide(backend.dtype(x)))

    def total(y: Array) -> Array:
        shape = [1 if dim in axes else length for dim, length in enumerate(y.shape)]
        return y.sum(axes).reshape(shape)

    count = math.prod(x.shape[dim] for dim in axes)
    if not shared:  # a placeholder row: any finite result will do, and no statistic may move
        mean = total(x) / count
        return mean, total((x - mean) ** 2) / count, 0
    # The counts come from shapes, so they stay on the host while the sums stay on their device.
    group, tape = group_of(here.mesh, here.roles.data), here.tape
    count = sum(group.handshake("BatchNorm", None, dict, 0 if here.placeholder else count))
    if count < 2:
        raise UsageError(f'the BatchNorm layer "{path}" needs more than one value per channel')
    recorded = backend.recording() and not backend.inside_function_transform()
    if tape and tape.catch_up and recorded and not tape.backward:
        tape.token = backend.saving.signal(tape.token, tape.catch_up)
    mean = psum(total(x), here.roles.data) / count
    # A second pass, because the mean of squares minus the squared mean cancels badly.
    return mean, psum(total((x - mean) ** 2), here.roles.data) / count, count
