"""A pipeline stage's forward and backward passes, through MLX's transforms, and their costs.

MLX has no pullback to keep: it builds the backward graph at once, from cotangents that another
stage has yet to compute. But the graph is lazy, so it is built on blank arrays, which are filled
in before it is evaluated. Where that would be unsound, because a backward rule reads its
cotangent as the graph is built, the forward pass runs a second time instead.
"""

import concurrent.futures
import contextlib
import functools
import gc
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import mlx.core as mx

from pxmap import tree
from pxmap.backends import generators
from pxmap.backends.accumulator import Accumulator
from pxmap.backends.mlx.backend import backend
from pxmap.backends.mlx.modules import AbsentArray
from pxmap.backends.modules import Override
from pxmap.backends.stages import Backward, Forward, Gradients, Layer, Trace, Usage
from pxmap.backends.types import Array, Shape
from pxmap.tree import Tree

unrecorded = recorded = contextlib.nullcontext


def intercepting(layer: Any, wrapper: Callable[..., Any]) -> Override:
    return (_Interceptor(layer), None), (type(layer), wrapper)


class _Interceptor:
    """A one-entry table for a `Binding`. It changes the class, where Python finds `__call__`."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def get(self, _: None) -> tuple[type, Any]:
        return type(self.layer), None

    def __setitem__(self, _: None, entry: tuple[type, Any]) -> None:
        cls, wrapper = entry
        if wrapper:
            vars(self.layer)["_pxmap_stage"], cls = wrapper, _intercepted(cls)
        else:
            del vars(self.layer)["_pxmap_stage"]
        object.__setattr__(self.layer, "__class__", cls)


@functools.lru_cache(maxsize=1024)
def _intercepted(cls: type) -> type:
    def method(name: str) -> Callable[..., Any]:
        def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            forward = functools.partial(getattr(cls, name), layer)
            return vars(layer)["_pxmap_stage"](forward, *args, **kwargs)

        return call

    # The second is how MLX's embeddings serve as a tied head.
    names = [name for name in ("__call__", "as_linear") if hasattr(cls, name)]
    return type(cls.__name__, (cls,), {name: method(name) for name in names})


def absent(like: Array, shape: Shape, reason: str) -> Array:
    return AbsentArray(shape, like.dtype, reason)


def readable(*trees: Tree) -> contextlib.AbstractContextManager[Tree]:
    return contextlib.nullcontext(trees)


def constant(x: Array) -> Array:
    # A copy, because stop_gradient keeps the graph.
    return backend.from_host(backend.host(x), "mlx")


def varying(xs: list[Array], constants: Tree) -> list[bool]:
    # MLX does not tell, but an argument that is not differentiated is constant, unless `+=` or
    # an assignment has put a traced array behind the same handle.
    known = set(map(id, tree.leaves(constants)))
    return [isinstance(x, mx.array) and (id(x) not in known or _traced(x)) for x in xs]


def _traced(x: Array) -> bool:
    try:
        mx.async_eval(mx.stop_gradient(x))
    except ValueError:  # it refuses traced arrays
        return True
    return False


def leaves(ys: list[Array]) -> set[Hashable]:
    return set(filter(None, map(_traced, ys)))  # MLX tells only whether there is any


def isolated(xs: list[Array], constants: Tree) -> list[Array]:
    return [constant(x) if flag else x for x, flag in zip(xs, varying(xs, constants), strict=True)]


@functools.cache
def _other_thread() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(1, "pxmap-mlx")


def _release(xs: list[Array]) -> None:
    """Let MLX free the graph behind these arrays as it evaluates them.

    Inside the enclosing gradient it would keep every intermediate array, for a second derivative.
    A gradient that is nested in no other clears those marks from all that it reaches, and nesting
    is counted by thread. Nothing depends on this one's argument, so it computes nothing.
    """
    if xs:
        root = mx.depends(mx.zeros(()), xs)
        _other_thread().submit(lambda: mx.grad(lambda _: root)(mx.array(0.0)) is None).result()


def _root(y: Array, cotangent: Callable[[], Array]) -> Array:
    """A scalar whose gradient with respect to `y` is `cotangent()`, if `y` has one at all."""
    function = mx.custom_function(lambda _: mx.zeros(()))
    function.vjp(lambda *_: cotangent())
    return function(y)


class _Blanks:
    """Cotangents to be filled in later, and a seal that shows whether any was read too soon."""

    def __init__(self) -> None:
        self.arrays: dict[int, Array] = {}
        self.switch = mx.zeros((2,))
        mx.eval(self.switch)
        self.seal = mx.sum(self.switch)  # lazy, so it takes the value that is there by then

    def root(self, k: int, y: Array) -> Array:
        shape, dtype = y.shape, y.dtype

        def cotangent() -> Array:
            self.arrays[k] = mx.zeros(shape, dtype)
            return self.arrays[k] * self.seal.astype(dtype)

        return _root(y, cotangent)

    def unread(self) -> bool:
        # This also fails if MLX's zeros ever stop being plain memory that numpy can write to.
        backend.host(self.switch)[0] = 1
        return self.seal.item() == 1

    def fill(self, cotangents: Gradients) -> None:
        for k, blank in self.arrays.items():
            if cotangents[k] is not None and blank.size:
                backend.host(blank)[...] = backend.host(cotangents[k])
        self.arrays.clear()


class Recorder:
    hurried = False

    def __init__(self, params: list[Array], sums: Accumulator, device: str) -> None:
        self.params, self.accumulator = params, sums

    def record(
        self, forward: Forward, used: list[int], xs: list[Array]
    ) -> tuple[list[bool], Backward]:
        blanks, draws = _Blanks(), generators.Snapshot()

        def first_roots(trace: Trace) -> list[Array] | None:
            if trace.seed is not None:
                return [y.reshape(()) * trace.seed for y in trace.outputs]
            if trace.token is not None:  # a collective's backward would send the blanks
                return None
            return [blanks.root(k, y) for k, y in enumerate(trace.outputs)]

        trace, grads = self._differentiate(forward, used, xs, first_roots)
        mx.eval(trace.outputs)
        is_loss, count, awaited = trace.seed is not None, len(trace.outputs), trace.awaited
        if is_loss or (trace.token is None and blanks.unread()):
            cut = is_loss and not count and not awaited

            def finish(cotangents: Gradients, send: Callable[[Gradients], None]) -> None:
                if cut or (not is_loss and all(g is None for g in cotangents)):
                    return send([None] * (len(grads) - len(used)))
                blanks.fill(cotangents)
                self._add(used, grads, send)

            return [k in blanks.arrays for k in range(count)], finish

        def recompute(cotangents: Gradients, send: Callable[[Gradients], None]) -> None:
            if all(g is None for g in cotangents) and not awaited:
                return send([None] * len(xs))

            def roots(trace: Trace) -> list[Array]:
                pairs = zip(trace.outputs, cotangents, strict=True)
                return [_root(y, lambda g=g: g) for y, g in pairs if g is not None]  # type: ignore[misc]

            with draws.replayed():
                again = self._differentiate(forward, used, xs, roots)[1]
            self._add(used, again, send)

        return [True] * count, recompute

    def _differentiate(
        self,
        forward: Forward,
        used: list[int],
        xs: list[Array],
        roots: Callable[[Trace], list[Array] | None],
    ) -> tuple[Trace, list[Array]]:
        """The lazy gradients of the parameters and then the inputs, unless `roots` gives None."""
        traces = []

        def objective(leaves: list[Array]) -> Array:
            trace = forward(leaves[: len(used)], leaves[len(used) : -1], leaves[-1])
            traces.append(trace)
            terms = roots(trace)
            if terms is not None and trace.token is not None and (terms or trace.awaited):
                terms.append(trace.token * 0)
            cleanup.enter_context(trace.replaying())
            return sum(terms or (), mx.zeros(()))

        with contextlib.ExitStack() as cleanup:
            grads = mx.grad(objective)([*(self.params[k] for k in used), *xs, mx.zeros(())])
        _release([*grads, *traces[0].outputs])
        return traces.pop(), grads[:-1]

    def _add(self, used: list[int], grads: list[Array], send: Callable[[Gradients], None]) -> None:
        # The previous stage waits for the inputs' gradients, so they are computed first.
        send(grads[len(used) :])
        for n, k in enumerate(used):
            self.accumulator.add(k, grads[n])
        grads.clear()
        mx.eval([self.accumulator.sums[k] for k in used])

    def gradients(self) -> Gradients:
        return list(map(self.accumulator.take, range(len(self.params))))


# MLX never writes to an array that the caller still holds.
UPDATE_COPIES = GRADIENT_COPIES = 1

_VIEWS = {"Broadcast", "ExpandDims", "Reshape", "Slice", "Split", "Squeeze", "Transpose"}


def _flops(node: dict[str, Any]) -> int:
    name, shapes = node["name"], [shape for _, shape, _ in node["inputs"]]
    made = sum(math.prod(shape) for _, shape, _ in node["outputs"])
    if "Matmul" in name or name.endswith("MM"):
        return 2 * made * shapes[0][-1]
    if name == "Convolution":
        return 2 * made * math.prod(shapes[1][1:])
    if name == "ScaledDotProductAttention":
        return 4 * made * shapes[1][-2]
    return 0 if name in _VIEWS else made


def _forward_flops(layer: Layer, params: list[Array], xs: list[Array], ys: list[Array]) -> int:
    nodes: list[dict[str, Any]] = []
    try:
        mx.export_function(
            nodes.append,
            lambda _, *given: layer(list(given[: len(params)]), list(given[len(params) :])),
            mx.zeros(()),
            *params,
            *xs,
        )
    except (ValueError, RuntimeError):  # it reads its arrays: take each weight as one product's
        positions = max([math.prod(y.shape[:-1]) for y in ys], default=1)
        return 2 * positions * sum(p.size for p in params) + sum(y.size for y in ys)
    return sum(_flops(node) for node in nodes if node["type"] == "primitive")


@contextlib.contextmanager
def _exact_counts() -> Iterator[None]:
    """No larger buffer is reused, and no unrelated garbage is freed."""
    limit, collecting = mx.set_cache_limit(0), gc.isenabled()
    mx.clear_cache()
    gc.disable()
    try:
        yield
    finally:
        mx.set_cache_limit(limit)
        if collecting:
            gc.enable()


def _in_use() -> int:
    mx.synchronize()
    return mx.get_active_memory()


def measure(layer: Layer, params: list[Array], xs: list[Array]) -> Usage:
    ys: list[Array] = []

    def objective(leaves: list[Array]) -> Array:
        ys.extend(layer(leaves[: len(params)], leaves[len(params) : -1]))
        return sum([y.sum().real.astype(mx.float32) for y in ys], leaves[-1])

    mx.eval(params, xs)
    with _exact_counts():
        before = _in_use()
        grads = mx.grad(objective)([*params, *xs, mx.zeros(())])  # lazy: holds what it will need
        mx.eval(ys)
        held = _in_use() - before
    del grads
    # MLX runs ahead of its worker thread, so the true peak varies from run to run.
    return Usage(held, held, 3 * _forward_flops(layer, params, xs, ys))
