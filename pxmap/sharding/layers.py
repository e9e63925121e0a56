"""Gathering one layer at a time: for the forward pass, and again for the backward pass."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from pxmap.backends import Array, eager
from pxmap.backends.modules import Binding, Override, Places, Weights
from pxmap.collectives.flat_tree import FlatTree, Spec
from pxmap.errors import UsageError
from pxmap.mesh import background, direct, scope
from pxmap.mesh.scope import Tape
from pxmap.sharding.array import Sharded, wrap
from pxmap.sharding.gathering import gathering_of
from pxmap.sharding.recompute import recomputing
from pxmap.sharding.trees import (
    INNER_BACKWARD,
    gather_parts,
    gathered_arrays,
    refuse_mlx_checkpoint,
)
from pxmap.tree import Tree

Function: TypeAlias = Callable[..., Any]

#: `Scope.gather` under `shard(gather="step")`. With no `shard` around, it is "step".
SHARDED_STEP = "sharded step"


def gathered(layer_fn: Function) -> Function:
    """`layer_fn(layer_params, *args)`, with its `Sharded` parameters whole only while it runs.

    Under `shard(gather="layer")` they are freed after the call, and gathered again for the
    backward pass. MLX then runs the layer a second time, so it must have no side effects.
    """

    @eager
    @direct.entry
    @functools.wraps(layer_fn)
    def call(layer_params: Tree, *args: Any, **kwargs: Any) -> Any:
        layer = _Layer(FlatTree.of(layer_params), lambda _: contextlib.nullcontext())

        def run(wholes: Sequence[Array], *args: Any, **kwargs: Any) -> Any:
            return layer_fn(
                layer.parts.unflatten(wrap(wholes, layer.gathering.layouts)), *args, **kwargs
            )

        return layer.call(run, args, kwargs)

    return call


def _plain(values: dict[str, Any]) -> dict[str, Array]:
    """What a module computes with: whole arrays, but for `tensor_parallel`'s parts."""
    values = gather_parts(FlatTree.of(values), kept=scope.current().roles.tensor)
    return {name: x.local if type(x) is Sharded else x for name, x in values.items()}


def gathering_binding(
    weights: Weights, values: dict[str, Any], overrides: list[Override], watch: Function | None
) -> Binding:
    """A binding of `Sharded` values: gathered now, or under gather="layer" as each layer runs.

    `watch(places, forward)` makes each layer's call, while its weights are whole.
    """
    if scope.current().gather != "layer" or _inside_torch_func():
        return weights.bound(_plain(values), overrides)
    layers, rest = weights.layers
    binding = weights.bound(values, overrides)
    chain: list[_Layer] = []
    wrappers, now = [], [rest]
    with Binding({}, {}, binding.overrides):  # so that the wrappers go around the overrides
        for module, places in layers:
            parts = FlatTree.of({name: values[name] for name in places if name in values})
            layer = _Layer(parts, functools.partial(_bind, weights, places, parts.signature.specs))
            layer.watch = watch and functools.partial(watch, places)
            if not layer.gathering.steps:
                now.append(places)
                continue
            if chain:
                # Weak, or a cycle would keep this step's gradient until Python's collector ran.
                chain[-1].after, layer.before = weakref.ref(layer), chain[-1]
            chain.append(layer)
            wrappers.append(weights.around(module, layer.call_module))
    binding.overrides += wrappers
    whole = _plain({name: values[name] for places in now for name in places if name in values})
    whole = weights.dressed(whole)
    for places in now:
        binding.changes += [(*at, whole[n]) for n in places if n in whole for at in places[n]]
    return binding


def _bind(weights: Weights, places: Places, specs: list[Spec], wholes: Sequence[Array]) -> Binding:
    values = {s.path[0]: x for s, x in zip(specs, wholes, strict=True)}
    return Binding(places, weights.dressed(values), [])


def _inside_torch_func() -> bool:
    """torch.func allows none of the hooks that free a layer's weights, so they all stay whole."""
    tape = scope.current().tape
    return bool(tape and tape.framework.inside_function_transform())


class _Layer:
    """One layer's parts. `bind(wholes)` is a context in which the layer finds its weights."""

    def __init__(self, parts: FlatTree, bind: Function) -> None:
        self.parts, self.bind = parts, bind
        self.gathering = gathering_of(parts, kept=scope.current().roles.tensor)
        self.watch: Function | None = None
        self.before: _Layer | None = None
        self.after: Callable[[], _Layer | None] = lambda: None
        #: A gather that has begun, and the arrays while the backward pass is in this layer.
        self.started: Callable[[], list[Array]] | None = None
        self.wholes: list[Array] | None = None

    def prefetch(self) -> None:
        group = self.gathering.steps[0].group
        # Through a shared window a gather is a copy, which a second thread would only slow.
        slow = group.size > 1 and group.config.overlap and group.transport.name != "shm"
        if slow and background.available() and not self.started:
            self.started = self.gathering.start(self.parts.arrays)

    def fetch(self, then: "_Layer | None") -> list[Array]:
        started, self.started = self.started, None
        wholes = started() if started else self.gathering.gather(self.parts.arrays)
        if then:
            then.prefetch()
        return wholes

    def call_module(self, forward: Function, *args: Any, **kwargs: Any) -> Any:
        def run(wholes: Sequence[Array], *args: Any, **kwargs: Any) -> Any:
            tape = scope.current().tape
            with self.bind(wholes):
                if self.watch and not (tape and tape.backward):
                    return self.watch(functools.partial(forward, *args, **kwargs))
                return forward(*args, **kwargs)

        return self.call(run, args, kwargs)

    def call(self, run: Function, args: Any, kwargs: Any) -> Any:
        """`run(wholes, *args, **kwargs)`."""
        tape: Tape | None = scope.current().tape
        if not self.gathering.steps:
            return run(self.parts.arrays, *args, **kwargs)
        if tape and tape.framework.is_lazy:
            refuse_mlx_checkpoint(tape)
            fetches = functools.partial(self.fetch, self.after()), lambda: self.fetch(self.before)
            return recomputing(self.parts, self.gathering, fetches, run, (args, kwargs))
        if tape and not tape.backward and tape.framework.recording() and not _inside_torch_func():
            return self._recording(tape, run, args, kwargs)
        # With no gradient, or in a checkpoint's second run, which can use the backward's arrays.
        then = None if tape and tape.backward else self.after()
        wholes = gathered_arrays(
            self.parts, self.gathering, lambda: self.wholes or self.fetch(then)
        )
        result = run(wholes, *args, **kwargs)
        FlatTree.of(result).evaluate()  # or a lazy result would keep every layer's weights
        return result

    def _recording(self, tape: Tape, run: Function, args: Any, kwargs: Any) -> Any:
        """Every rank gathers again at the same point, whether or not its own loss needs to."""
        saving = tape.framework.saving
        stack = contextlib.ExitStack()

        def again() -> list[Array]:
            if self.wholes is None:
                pairs = zip(self.fetch(self.before), tracked, strict=True)
                self.wholes = [x.detach().requires_grad_(flag) for x, flag in pairs]
                stack.callback(setattr, self, "wholes", None)
                stack.enter_context(self.bind(self.wholes))  # for checkpoints inside the layer
            return self.wholes

        def enter() -> None:
            again()

        def leave() -> None:
            lost = any(x.grad is not None for x in self.wholes or ())
            stack.close()
            if lost:
                raise UsageError(INNER_BACKWARD)

        tape.token = saving.signal(tape.token, leave)
        wholes = gathered_arrays(self.parts, self.gathering, lambda: self.fetch(self.after()))
        tracked = [x.requires_grad for x in wholes]
        with saving.unsaved(wholes, again):
            result = run(wholes, *args, **kwargs)
        if any(tracked) or any(getattr(x, "requires_grad", 0) for x in FlatTree.of(result).arrays):
            tape.token = saving.signal(tape.token, enter)
        return result
