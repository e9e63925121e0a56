"""`functional` and `assign`: a module as a function of its parameters."""

import difflib
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

from pxmap import backends
from pxmap.backends import Array, devices, dtypes, eager
from pxmap.backends.absent import is_absent
from pxmap.backends.modules import BatchStatistics, Binding, Weights
from pxmap.backends.types import Shape
from pxmap.collectives.flat_tree import FlatTree
from pxmap.collectives.reductions import psum
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.scope import Scope
from pxmap.runtime import runtime
from pxmap.sharding import origins
from pxmap.sharding.array import Sharded
from pxmap.sharding.layers import gathering_binding
from pxmap.sharding.trees import gather
from pxmap.train.effects import Microbatches, Writes
from pxmap.train.ownership import Ownership, local

_serial_numbers = itertools.count()
#: The calls of `apply` that are running. Inside one, modules may not show their own weights.
_running: list["Apply"] = []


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
    weights, values = apply.weights, apply.weights.read()
    weights.check()
    given_out = values if frozen else {name: values[name] for name in weights.trainable}
    apply.ownership = Ownership(apply, given_out)
    params = {name: values[name] for name in weights.trainable}
    if frozen:
        return apply, params, {name: values[name] for name in weights.frozen}
    return apply, params


def assign(module: Any, params: Mapping[str, Array]) -> None:
    """Write `params`, or some of them, into the module. Nothing is written unless all fit.

    `Sharded` values are gathered, so then every rank must call it.
    """
    weights = _weights(module, lambda path, x, axes: None)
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


def _weights(module: Any, statistics: BatchStatistics) -> Weights:
    framework = backends.owner_of(type(module))
    if framework is None or not hasattr(module, "named_modules"):
        raise UsageError(f"expected a torch.nn.Module or an mlx.nn.Module, not {module!r}")
    return framework.weights(module, statistics)


def _unknown(name: str, known: Any, module: Any) -> str:
    close = difflib.get_close_matches(str(name), list(known), 1)
    hint = f'Did you mean "{close[0]}"? ' if close else ""
    return f'{type(module).__name__} has no weight "{name}". {hint}A tied weight has one name.'


class Apply:
    """`apply(params, *args, **kwargs)`: the module's result with these parameters."""

    def __init__(self, module: Any, sync_batchnorm: bool) -> None:
        self.module, self.sync = module, sync_batchnorm
        self.trained = list(self.weights.trainable)
        self.required = frozenset(self.trained)
        #: Arrays that a forward pass has left on an MLX module, which takes them for weights.
        self.left_behind: set[str] = set()
        self.allowed = self.required | frozenset(self.weights.frozen)
        self.serial = next(_serial_numbers)
        self.name = f"the {type(module).__name__} of px.functional call {self.serial + 1}, at "
        self.given: frozenset[str] = self.required
        self.device: str | None = None
        self.valueless = self._find_valueless()
        runtime.modules[self.serial] = module

    @functools.cached_property
    def weights(self) -> Weights:
        return _weights(self.module, functools.partial(_statistics, self.sync))

    @functools.cached_property
    def ownership(self) -> Ownership:
        return Ownership(self, {})

    @functools.cached_property
    def writes(self) -> Writes:
        return Writes(self.module, self.weights)

    @functools.cached_property
    def microbatches(self) -> Microbatches:
        return Microbatches(self.module, self.weights, self.sync)

    def __getstate__(self) -> dict[str, Any]:
        self._follow()
        return {name: value for name, value in vars(self).items() if not hasattr(Apply, name)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, device=None)
        runtime.modules[next(_serial_numbers)] = self.module

    @direct.entry
    def __call__(self, params: Mapping[str, Array], /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(params, Mapping):
            raise UsageError(f"apply takes the parameters first, not a {type(params).__name__}")
        values, here = dict(params), scope.current()
        # Neither a trace by torch.compile nor a checkpoint's second run has anything new to tell.
        watched = not (backends.compiling() or (here.tape is not None and here.tape.backward))
        outermost = watched and not _running and self._follow()
        if (
            here.trial is not None
            and here.trial.observation
            and not here.trial.observation.last_resort
        ):
            outermost = False  # nor has a trial of a gradient, if the real call is to follow
        if values.keys() != self.given:
            self._check(values)
        if self.valueless and not all(map(values.__contains__, self.valueless)):
            self._check_values(values)
        if outermost:
            self.ownership.check(self.weights, values, here)
        if here.mesh and (device := here.mesh.device) and device != self.device:
            self._move(device)
        if here.trial is not None:
            here.trial.enter(self)
        if here.call is not None:
            here.call.modules[self.serial] = self
        if not outermost:
            return self._run(values, here, None, args, kwargs)
        _running.append(self)
        try:
            if not (here.microbatch and here.microbatch.partial):
                return self._run(values, here, self.writes, args, kwargs)
            with self.microbatches.one_call(self.given):
                return self._run(values, here, self.writes, args, kwargs)
        finally:
            _running.pop()

    def _run(
        self, values: dict[str, Any], here: Scope, writes: Writes | None, args: Any, kwargs: Any
    ) -> Any:
        split = bool(here.hooks) or Sharded in map(type, values.values())
        watch = writes.watcher(self.given, here, split) if writes else None
        if split:
            binding = self._gathering(values, watch, args, kwargs)
        else:
            binding = self.weights.bound(values)
        # A teacher under no_grad has no backward pass, and must not take the student's place.
        if here.tape is not None and not here.tape.backward and here.tape.framework.recording():
            here.tape.modules[self.serial] = self, binding

        def forward() -> Any:
            if watch is None:
                return self.module(*args, **kwargs)
            with watch(None):
                return self.module(*args, **kwargs)

        result = self.weights.call(binding, forward)
        if watch is not None and self.weights.grew():
            self._follow(by_forward=True)
        return result

    def _follow(self, by_forward: bool = False) -> bool:
        """Take in any change to the module. False if it does not show its own weights now."""
        old = self.weights
        if not old.changed():
            return True
        if old.is_bound():
            return False
        new = _weights(self.module, functools.partial(_statistics, self.sync))
        self.ownership.follow(old, new, by_forward)
        new.continue_from(old)
        self.weights, self.allowed = new, frozenset(new.places) - self.left_behind
        self.given &= self.allowed
        self.valueless, self.device = self._find_valueless(), None
        self.writes.weights = self.microbatches.weights = new
        return True

    def _move(self, device: str) -> None:
        framework = backends.owner_of(type(self.module))
        if framework and framework.name != devices.library(device):
            raise UsageError(
                f"{type(self.module).__name__} is a module of {framework.name}, but this rank "
                f'computes on "{device}". Choose each rank\'s module with px.dispatch.'
            )
        self.weights.move(device, self.given)
        self.device = device

    @eager
    def _gathering(self, values: dict[str, Any], watch: Any, args: Any, kwargs: Any) -> Binding:
        overrides = []
        for hook in scope.current().hooks:
            values, more = hook.bind(self, values, args, kwargs)
            overrides += more
        return gathering_binding(self.weights, values, overrides, watch)

    def _check(self, values: dict[str, Array]) -> None:
        for name in values.keys() - self.allowed:
            raise UsageError(f"apply: {_unknown(name, self.allowed, self.module)}")
        for name in sorted(self.required - values.keys()):
            raise UsageError(
                f'apply: params lacks "{name}". Pass every trainable weight, or freeze it '
                "before px.functional."
            )
        self.given = frozenset(values)

    def _find_valueless(self) -> list[str]:
        arrays = self.weights.buffers(batchnorm=True) | self.weights.read()
        return [name for name, x in arrays.items() if name not in self.required and _is_meta(x)]

    def _check_values(self, values: dict[str, Array]) -> None:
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
        if kept := self.allowed - self.given:
            own = self.weights.read()
            state |= {name: own[name] for name in kept}
        return FlatTree.of(state)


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
    sums, count = psum((total(x), count), here.roles.data)
    if count < 2:
        raise UsageError(f'the BatchNorm layer "{path}" needs more than one value per channel')
    mean = sums / count
    # A second pass, because the mean of squares minus the squared mean cancels badly.
    return mean, psum(total((x - mean) ** 2), here.roles.data) / count, count
