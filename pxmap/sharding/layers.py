"""Gathering one layer at a time: for the forward pass, and again for the backward pass."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, Backend, captures, dtypes, eager, generators
from pxmap.backends.modules import Binding, Override, Places, Weights
from pxmap.collectives.flat_tree import PLAIN_VALUES, FlatTree, Spec, placed
from pxmap.errors import UsageError
from pxmap.mesh import background, direct, scope
from pxmap.mesh.scope import Tape
from pxmap.sharding import precision
from pxmap.sharding.array import wrap
from pxmap.sharding.gathering import (
    INNER_BACKWARD,
    Started,
    gather_parts,
    gathered_arrays,
    gathering_of,
    has_accelerators,
    refuse_mlx_checkpoint,
)
from pxmap.sharding.origins import local
from pxmap.tree import Tree

Function: TypeAlias = Callable[..., Any]

#: `Scope.gather` under `shard(gather="step")`. With no `shard` around, it is "step".
SHARDED_STEP = "sharded step"
_REPEAT_TOLERANCE = 0.02  # a GPU may add in another order each time


def gathered(layer_fn: Function) -> Function:
    """`layer_fn(layer_params, *args)`, with its `Sharded` parameters whole only while it runs.

    Under `shard(gather="layer")` they are freed after the call, and gathered again for the
    backward pass. MLX then runs the layer a second time, so it must have no side effects.
    """

    @eager
    @direct.entry
    @functools.wraps(layer_fn)
    def call(layer_params: Tree, *args: Any, **kwargs: Any) -> Any:
        layer = Layer(FlatTree.of(layer_params), lambda _: contextlib.nullcontext())
        if layer.gathering.steps:
            _check_same_layer(layer)

        def run(wholes: Sequence[Array], *args: Any, **kwargs: Any) -> Any:
            params = layer.parts.unflatten(wrap(wholes, layer.gathering.layouts))
            return layer_fn(params, *args, **kwargs)

        return layer.call(run, args, kwargs)

    return call


def _check_same_layer(layer: "Layer") -> None:
    """Hand-written layers have the same names and shapes, so the gather cannot tell them apart."""
    here, first = scope.current(), layer.gathering.steps[0]
    trees = [here.tape.leaves if here.tape else (), *(here.call.compared if here.call else ())]
    known, part = list(map(id, itertools.chain(*trees))), id(first.pick(layer.parts.arrays)[0])
    name = f"array {known.index(part)}" if part in known else "a computed array"
    first.group.handshake("px.gathered", name, lambda: {"the layer's first weight": name}, None)


def plain(values: dict[str, Any], constants: Collection[str] = ()) -> dict[str, Array]:
    """What a module computes with: whole arrays, but for `tensor_parallel`'s parts."""
    here, flat = scope.current(), FlatTree.of(values)
    if here.tape and constants and flat.signature.sharded:
        with scope.entered(here._replace(tape=None)):
            values = values | plain({k: values[k] for k in values if k in constants})
        flat = FlatTree.of(values)
    values = gather_parts(flat, kept=here.roles.tensor, compute=precision.compute_dtype())
    return {name: local(x) for name, x in values.items()} if here.roles.tensor else values


def _constants(weights: Weights, values: dict[str, Any], given: Collection[str]) -> set[str]:
    """The frozen weights that are known to get no gradient. Only MLX needs to be told.

    It would compute and reduce one for each, unasked.
    """
    here = scope.current()
    if not (here.tape and here.tape.framework.is_lazy and weights.frozen):
        return set()
    outside = itertools.chain(
        tree.leaves(here.tape.constants), *here.call.compared if here.call else ()
    )
    known = {id(local(x)) for x in outside}
    return {
        k
        for k in weights.frozen
        if k in values and (k not in given or id(local(values[k])) in known)
    }


def gathering_binding(
    weights: Weights,
    values: dict[str, Any],
    overrides: list[Override],
    watch: Function | None,
    given: Collection[str],
) -> Binding:
    """A binding of `Sharded` values: gathered now, or under gather="layer" as each layer runs.

    `watch(places, forward)` makes each layer's call, while its weights are whole. `given` names
    the values that the caller has passed.
    """
    here, constants = scope.current(), _constants(weights, values, given)
    layered = here.gather == "layer" and not _inside_torch_func()
    remat = bool((compute := here.hook(precision.Compute)) and compute.remat and here.tape)
    overrides = [*weights.overrides, *overrides]
    if not (layered and weights.layers[0]) and not remat:
        return Binding(
            weights.places, precision.prepared(weights, plain(values, constants)), overrides
        )
    layers, rest, tiny = weights.layers
    traced = bool(here.tape and here.tape.framework.is_lazy)

    def layer_of(places: Places, values: dict[str, Any]) -> Layer:
        return Layer.of(
            weights, places, values, constants, watch and functools.partial(watch, places)
        )

    def wrap_calls(calls: list[tuple[Any, Function]]) -> None:
        with Binding({}, {}, overrides):  # so that the wrappers go around the overrides
            found = list(itertools.starmap(weights.around, calls))
        overrides.extend(found)

    if remat and here.tape and not traced:
        recomputed = here.tape.framework.saving.recomputed
        wrap_calls([(x, functools.partial(recomputed, x)) for x, _ in (*layers, *tiny)])
    chain: list[Layer] = []
    calls, now, unchained = [], [rest], list(tiny)
    for module, places in layers:
        if not layered or not (layer := layer_of(places, values)).gathering.steps:
            now.append(places)
            unchained.append((module, places))
            continue
        if chain:
            # Weak, or a cycle would keep this step's gradient until Python's collector ran.
            chain[-1].after, layer.before = weakref.ref(layer), chain[-1]
        chain.append(layer)
        calls.append((module, layer.call_module))
    whole = plain({k: values[k] for places in now for k in places if k in values}, constants)
    for module, places in unchained if remat and traced else ():  # the others run again anyway
        (layer := layer_of(places, whole)).remat = True
        calls.append((module, layer.call_module))
    wrap_calls(calls)
    return Binding(weights.places, values | precision.prepared(weights, whole), overrides)


def _bind(weights: Weights, places: Places, specs: list[Spec], wholes: Sequence[Array]) -> Binding:
    values = {s.path[0]: x for s, x in zip(specs, wholes, strict=True)}
    return Binding(places, precision.prepared(weights, values), [])


def _inside_torch_func() -> bool:
    """torch.func allows none of the hooks that free a layer's weights, so they all stay whole."""
    tape = scope.current().tape
    return bool(tape and tape.framework.inside_function_transform())


class Layer:
    """One layer's parts. `bind(wholes)` is a context in which the layer finds its weights."""

    #: Whether MLX runs it again for its gradient even if it has nothing to gather.
    remat = False

    def __init__(
        self,
        parts: FlatTree,
        bind: Function,
        constants: Collection[str] = (),
        watch: Function | None = None,
    ) -> None:
        self.parts, self.bind, self.constants, self.watch = parts, bind, constants, watch
        kept, compute = scope.current().roles.tensor, precision.compute_dtype()
        self.gathering = gathering_of(parts, kept=kept, compute=compute)
        self.before: Layer | None = None
        self.after: Callable[[], Layer | None] = lambda: None
        #: A gather that has begun, and the arrays while the backward pass is in this layer.
        self.started: Started | None = None
        self.wholes: list[Array] | None = None
        #: Where the next call may leave the reduction of its gradient, to be waited for later.
        self.deferred: list[Started] | None = None

    @classmethod
    def of(cls, weights: Weights, places: Places, values: dict[str, Any], *options: Any) -> "Layer":
        """The layer of a module whose weights are at `places`."""
        parts = FlatTree.of({name: values[name] for name in places if name in values})
        return cls(
            parts, functools.partial(_bind, weights, places, parts.signature.specs), *options
        )

    def prefetch(self) -> None:
        group = self.gathering.steps[0].group
        # Through a shared window a gather is a copy, which a second thread would only slow.
        slow = has_accelerators(group) or (group.size > 1 and group.transport.name != "shm")
        if slow and group.config.overlap and background.available() and not self.started:
            self.started = self.gathering.start(self.parts.arrays)

    def defer_reduction(self, tape: Tape) -> None:
        """Have autograd wait for this layer's reduction only once it is back at this point."""
        if self.gathering.is_async and self.gathering.steps[0].group.config.overlap:
            parts, deferred = self.parts.arrays, list[Started]()

            def reduced() -> list[Array]:
                return deferred.pop()() if deferred else [None] * len(parts)  # it may not have run

            tape.token = tape.framework.saving.Collect.apply(reduced, tape.token, *parts)
            self.deferred = deferred

    def fetch(self, then: "Layer | None") -> list[Array]:
        started, self.started = self.started, None
        wholes = started() if started else self.gathering.gather(self.parts.arrays, recycle=True)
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
        if not self.gathering.steps and not self.remat:
            return run(self.parts.arrays, *args, **kwargs)
        if tape and tape.framework.is_lazy:
            refuse_mlx_checkpoint(tape)
            return _recomputing(self, run, (args, kwargs))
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
                with saving.enable_grad():  # for checkpoints inside the layer
                    stack.enter_context(self.bind(self.wholes))
            return self.wholes

        def enter() -> None:
            again()

        def leave() -> None:
            lost = any(x.grad is not None for x in self.wholes or ())
            stack.close()
            if lost:
                raise UsageError(INNER_BACKWARD)

        tape.token = saving.signal(tape.token, leave)
        deferred, self.deferred = self.deferred, None
        wholes = gathered_arrays(
            self.parts, self.gathering, lambda: self.fetch(self.after()), deferred
        )
        if after := self.after():
            after.defer_reduction(tape)
        tracked = [x.requires_grad for x in wholes]
        with saving.unsaved(wholes, again):
            result = run(wholes, *args, **kwargs)
        if any(tracked) or any(getattr(x, "requires_grad", 0) for x in FlatTree.of(result).arrays):
            tape.token = saving.signal(tape.token, enter)
        return result


def _floats(flat: FlatTree, framework: Backend) -> list[int]:
    specs = flat.signature.specs
    return [k for k, s in enumerate(specs) if s.backend is framework and dtypes.is_inexact(s.dtype)]


def _check_transparent(flat: FlatTree, what: str) -> None:
    for i in flat.signature.others + flat.signature.sharded:
        x = flat.leaves[i]
        if not isinstance(x, PLAIN_VALUES) and not callable(x) and type(x).__name__ != "Dtype":
            raise UsageError(
                f"a layer's {tree.show(flat.signature.paths[i], what)} is a {type(x).__name__}, "
                'through which gather="layer" cannot follow gradients on MLX. Pass arrays, or '
                'use gather="step".'
            )


def _held_arrays(mlx: Backend, run: Function) -> dict[int, Array]:
    """The MLX arrays in the layer's attributes, and in what it captures."""
    found = captures.reachable(run, lambda cls: backends.of_type(cls) is mlx, _is_outside)
    return {id(x): x for x in found}


def _is_outside(x: Any) -> bool:
    """pxmap's own records lead to every other layer, and hold nothing that this one could write."""
    return str(type(x).__module__).startswith("pxmap.")


def _forbid_gradient(framework: Backend, x: Array, token: Array) -> None:
    """Make it an error for the loss to depend on an array that a layer has left behind."""

    def refuse(_: list[Array]) -> list[Array]:
        raise UsageError(
            f"the loss uses an array of shape {list(x.shape)} that a layer stored in a list, a "
            'dict or an object. Under gather="layer" on MLX it would get no gradient. Return it '
            'from the layer, or use gather="step".'
        )

    x[...] = framework.custom(lambda xs: xs[:1], refuse, [framework.copy(x), token], False)[0]


def _check_repeated(framework: Backend, first: Array, second: Array) -> None:
    a, b = (
        np.nan_to_num(np.abs(framework.host(x)).astype(float), posinf=0) for x in (first, second)
    )
    if a.shape != b.shape or np.linalg.norm(a - b) > _REPEAT_TOLERANCE * np.linalg.norm(a):
        raise UsageError(
            'under gather="layer" MLX runs each layer again for its gradient, and one gave another '
            "result the second time. If it draws from a generator object of its own, use a global "
            'generator, or pass that one to the step. If it has other state, use gather="step".'
        )


def _recomputing(layer: Layer, run: Function, arguments: tuple[Any, Any]) -> Any:
    """`run(wholes, *args, **kwargs)` under MLX, which keeps all that a traced value has touched.

    So the layer runs on untraced copies, and runs again when its gradient is due.
    """
    parts, gathering, here = layer.parts, layer.gathering, scope.current()
    assert here.tape is not None
    tape, framework = here.tape, here.tape.framework
    inputs = FlatTree.of(arguments)
    _check_transparent(inputs, "(args, kwargs)")
    at, own = _floats(inputs, framework), _floats(parts, framework)
    if layer.constants:
        own = [k for k in own if parts.signature.specs[k].path[0] not in layer.constants]
    draws = generators.Snapshot()

    def forward(wholes: list[Array], xs: Sequence[Array]) -> FlatTree:
        args, kwargs = inputs.rebuild(placed(inputs.arrays, at, xs))
        return FlatTree.of(run(wholes, *args, **kwargs))

    def untraced(wholes: list[Array]) -> list[Array]:
        same = [k for k in own if wholes[k] is parts.arrays[k]]
        return placed(wholes, same, [framework.compact(wholes[k]) for k in same])

    # What the layer does besides returning arrays is looked into only in full checks.
    full_check = bool(here.call and here.call.full_check)
    held = _held_arrays(framework, run) if full_check else {}
    copies = untraced(layer.fetch(layer.after())), [framework.compact(inputs.arrays[k]) for k in at]
    with scope.entered(here._replace(tape=None)):
        outputs = forward(*copies)
    modules = here.call.modules.values() if here.call and full_check else ()
    buffers = {id(x) for each in modules for x in each.weights.buffers(batchnorm=True).values()}
    stored = [
        x
        for i, x in (_held_arrays(framework, run) if full_check else {}).items()
        if i not in held and i not in buffers and framework.tracked(x) is not False
        if cast(Any, framework).is_computed_from(x, [*copies[0], *copies[1]])
    ]
    del copies, held
    outputs.evaluate()
    _check_transparent(outputs, "result")
    out = _floats(outputs, framework)
    firsts = [framework.copy(outputs.arrays[k]) for k in out] if full_check else []

    def backward(cotangents: list[Array]) -> list[Array]:
        if not tape.backward:  # its result would be a constant to the enclosing gradient
            raise UsageError(
                "MLX's own autodiff, as in a gradient penalty, reached a layer under "
                'gather="layer", where a gradient has no gradient. Use gather="step".'
            )
        given, inner, again = cotangents[:-1], Tape(framework), list[Array]()
        if tape.cut and not any(bool((x != 0).any()) for x in given):
            given = []  # a loss of weight 0 may have passed through NaN

        def objective(leaves: list[Array]) -> list[tuple[Array, float]]:
            inner.token = leaves[-1]
            ys = forward(placed(wholes, own, leaves), leaves[len(own) : -1]).arrays
            inner.backward = True
            again[:] = [ys[k] for k in out] if full_check and given else []
            terms = [(ys[k] * c.conj()).real.sum() for k, c in zip(out, given, strict=False)]
            return [*((term, 1.0) for term in terms), (inner.token, 0.0)]

        wholes, given = untraced(layer.fetch(layer.before)), list(map(framework.compact, given))
        xs = [wholes[k] for k in own] + [framework.compact(inputs.arrays[k]) for k in at]
        with contextlib.ExitStack() as stack:
            stack.enter_context(scope.entered(here._replace(tape=inner)))
            stack.enter_context(draws.replayed())
            for module in here.call.modules.values() if here.call else ():
                stack.enter_context(cast(Any, module.weights).keeping_buffers())
            grads = framework.gradients(objective, [*xs, framework.compact(cotangents[-1])])
        framework.evaluate([*grads, *again])
        for first, second in zip(firsts, again, strict=False):
            _check_repeated(framework, first, second)
        gathering.complete(placed([None] * len(wholes), own, grads), here.roles.data)
        some = gathering.of_some(tuple(own))
        summed = some.scatter_gradient(grads[: len(own)], here.roles.data, in_step=True)
        passed = list(map(framework.compact, grads[len(own) : -1]))
        return [*cotangents[:-1], *summed, *passed, cotangents[-1]]

    # The outputs go in too: what the layer captured gets its gradient through them.
    traced = [outputs.arrays[k] for k in out] + [parts.arrays[k] for k in own]
    traced += [*(inputs.arrays[k] for k in at), tape.token]
    *ys, token = framework.custom(lambda xs: [*xs[: len(out)], xs[-1]], backward, traced, False)
    tape.token = token
    for x in stored:
        _forbid_gradient(framework, x, token)
    return outputs.rebuild(placed(outputs.arrays, out, ys))
