"""A pipeline stage's forward and backward passes, through torch's autograd, and their costs."""

import collections
import contextlib
import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from pxmap import backends, tree
from pxmap.backends.accumulator import Accumulator
from pxmap.backends.modules import Override
from pxmap.backends.stages import Backward, Forward, Gradients, Layer, Usage
from pxmap.backends.torch import modules, private
from pxmap.backends.torch.deferred import DeferredProducts
from pxmap.backends.types import Array, Shape
from pxmap.errors import UsageError


def constant(x: Array) -> Array:
    return x.detach().clone()  # a view would keep all of its base


def varying(xs: list[Array], constants: Any) -> list[bool]:
    return list(map(operator.attrgetter("requires_grad"), xs))


def leaves(ys: list[Array]) -> set[Hashable]:
    nodes: list[Any] = [get_gradient_edge(y).node for y in ys if y.requires_grad]
    seen = set(nodes)
    for node in nodes:  # it grows as we go
        fresh = {x for x, _ in node.next_functions if x is not None} - seen
        seen |= fresh
        nodes += fresh
    # A Parameter is a module's own, which px.value_and_grad never differentiates.
    return {x for node in nodes if type(x := getattr(node, "variable", None)) is torch.Tensor}


def isolated(xs: list[Array], constants: Any) -> list[Array]:
    return xs  # `Recorder` detaches what it differentiates


def _refuse_torch_func() -> None:
    if private.inside_torch_func():
        raise UsageError(
            "a pipeline cannot run inside a torch.func transform. Use px.value_and_grad."
        )


def unrecorded() -> torch.no_grad:
    _refuse_torch_func()
    return torch.no_grad()


recorded = torch.enable_grad


def intercepting(layer: Any, wrapper: Callable[..., Any]) -> Override:
    call = backends.dynamo.around if backends.dynamo else operator.call
    return (vars(layer), "forward"), functools.partial(call, wrapper, layer.forward)


def absent(like: Array, shape: Shape, reason: str) -> Array:
    return modules.absent(shape, like.dtype, like.device, reason)


@contextlib.contextmanager
def readable(*trees: Any) -> Iterator[Any]:
    def tracked(x: Any) -> Any:
        if not torch.is_tensor(x):
            return x
        x = x.clone() if x.is_inference() else x.detach()
        return x.requires_grad_().clone() if x.is_floating_point() else x

    with torch.inference_mode(False), torch.enable_grad():
        output, *others = trees
        kept = [tree.map(lambda x: x.clone() if _is_inference(x) else x, y) for y in others]
        yield tree.map(tracked, output), *kept


def _is_inference(x: Any) -> bool:
    return torch.is_tensor(x) and x.is_inference()


def _as_leaves(xs: list[Array]) -> list[Array]:
    return list(map(torch.Tensor.requires_grad_, map(torch.Tensor.detach, xs)))


class Recorder:
    """Autograd adds up the gradients in place. Those of half types go to `sums`, in float32."""

    hurried = False

    def __init__(self, params: list[Array], sums: Accumulator, device: str) -> None:
        _refuse_torch_func()
        self.leaves, self.sums = _as_leaves(params), sums
        self.products = DeferredProducts(self.leaves)
        self.token = torch.zeros((), device=device, requires_grad=True)
        narrow = map((4).__gt__, map(torch.Tensor.element_size, params))
        self.narrow = list(itertools.compress(itertools.count(), narrow))

    def record(
        self, forward: Forward, used: list[int], xs: list[Array]
    ) -> tuple[list[bool], Backward]:
        params, inputs = list(map(self.leaves.__getitem__, used)), _as_leaves(xs)
        trace = forward(params, inputs, self.token)

        def backward(cotangents: Gradients, send: Callable[[Gradients], None]) -> None:
            if trace.seed is not None:
                cotangents = [torch.empty_like(y).fill_(trace.seed) for y in trace.outputs]
            pairs = zip(trace.outputs, cotangents, strict=True)
            roots = [(y, g) for y, g in pairs if g is not None and y.requires_grad]
            if roots or trace.awaited:
                if trace.token is not None:
                    roots.append((trace.token, torch.zeros_like(trace.token)))
                ys, seeds = zip(*roots, strict=True)
                wanted = *self.products.intercept(ys), *inputs, self.token
                with trace.replaying(), _no_autocast():
                    private.backward(ys, seeds, wanted)
            send([x.grad for x in inputs])
            self._add_up(last=False)

        return [y.requires_grad for y in trace.outputs], backward

    @contextlib.contextmanager
    def unless_zero(self, seed: Array) -> Iterator[None]:
        zero = seed == 0

        def masked(grad: Array) -> Array:
            if grad is not None and grad.is_sparse:
                grad._values().masked_fill_(zero, 0)
            return grad if grad is None or grad.is_sparse else grad.masked_fill(zero, 0)

        with contextlib.ExitStack() as hooks:
            for leaf in self.leaves:
                hooks.enter_context(leaf.register_hook(masked))
            yield

    def _add_up(self, last: bool) -> None:
        if self.products.held:
            with _no_autocast():
                due = last or (self.products.full() and not self.hurried)
                self.products.settle() if due else self.products.hold()
        for k in self.narrow:
            grad, self.leaves[k].grad = self.leaves[k].grad, None
            self.sums.add(k, grad)

    def gradients(self) -> Gradients:
        self._add_up(last=True)
        grads = list(map(operator.attrgetter("grad"), self.leaves))
        for k in self.narrow:
            grads[k] = self.sums.take(k)
        # A layer may have kept its weights, which must not keep their gradients alive.
        collections.deque(map(delattr, self.leaves, itertools.repeat("grad")), 0)
        if any(map(getattr, grads, itertools.repeat("is_sparse"), itertools.repeat(False))):
            return [g.to_dense() if g is not None and g.is_sparse else g for g in grads]
        return grads


def _no_autocast() -> contextlib.AbstractContextManager[Any]:
    return private.no_autocast() if private.any_autocast() else contextlib.nullcontext()


UPDATE_COPIES = GRADIENT_COPIES = 0

# torch has no formula for its CPU attention. For each: where the query is, and how many products.
_ATTENTION = {
    "_scaled_dot_product_flash_attention_for_cpu": (0, 2),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (1, 5),
}


def _tensors(value: Any) -> list[Array]:
    return [x for x in tree.leaves(value) if isinstance(x, torch.Tensor) and not x.is_sparse]


class _Meter(TorchDispatchMode):
    """Counts arithmetic, and lists each storage's birth and death as (number, bytes)."""

    def __init__(self) -> None:
        super().__init__()
        self.flops, self.changes, self.alive = 0, list[tuple[int, int]](), dict[int, int]()

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given = {id(x.untyped_storage()) for x in _tensors((args, kwargs))}
        for y in _tensors(result):
            storage = y.untyped_storage()
            if id(storage) not in given and id(storage) not in self.alive:
                self.alive[id(storage)] = len(self.changes)
                self.changes.append((len(self.changes), storage.nbytes()))
                weakref.finalize(storage, self._free, id(storage), storage.nbytes()).atexit = False
                self.flops += y.numel()
        if formula := flop_registry.get(op.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        elif found := _ATTENTION.get(op.overloadpacket.__name__):
            query, key = args[found[0] :][:2]
            self.flops += 2 * found[1] * math.prod(query.shape) * key.shape[-2]
        return result

    def _free(self, key: int, nbytes: int) -> None:
        self.changes.append((self.alive.pop(key), -nbytes))


def measure(layer: Layer, params: list[Array], xs: list[Array]) -> Usage:
    leaves, inputs = ([x.detach().requires_grad_() for x in each] for each in (params, xs))
    with torch.enable_grad():
        given = [x.clone() for x in inputs]
        with _Meter() as meter:
            ys = layer(leaves, given)
            held = sum(nbytes for _, nbytes in meter.changes)
            roots, grads = [y for y in ys if y.requires_grad], []
            if roots and leaves + inputs:
                seeds = [torch.ones_like(y) for y in roots]
                grads = torch.autograd.grad(roots, leaves + inputs, seeds, allow_unused=True)
    skipped = {meter.alive.get(id(g.untyped_storage())) for g in _tensors(grads[: len(leaves)])}
    live = peak = 0
    for number, nbytes in meter.changes:
        live += 0 if number in skipped else nbytes
        peak = max(peak, live)
    return Usage(held, peak - held, meter.flops)
