"""Gradients through torch's autograd."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from pxmap.backends.protocol import Array, Objective, Rule
from pxmap.backends.torch import private
from pxmap.errors import UsageError


def recording() -> bool:
    return torch.is_grad_enabled() or private.inside_torch_func()


def tracked(x: Array) -> bool | None:
    # Inside torch.func, only a custom function can reach a tensor's memory.
    if private.inside_torch_func():
        return None
    return x.requires_grad or forward_ad.unpack_dual(x).tangent is not None


@dataclasses.dataclass
class _Rules:
    forward: Rule
    backward: Rule
    linear: bool


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(rules: _Rules, *xs: Array) -> tuple[Array, ...]:
        # Detached, because autograd forbids in-place changes to views made in here.
        return tuple(y.detach() for y in rules.forward(list(xs)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.rules = inputs[0]
        ctx.specs = [(x.shape, x.dtype, x.device) for x in inputs[1:]]
        ctx.save_for_backward(torch.empty(0))

    @staticmethod
    def backward(ctx: Any, *cotangents: Array) -> tuple[Array, ...]:
        # Reading a saved tensor makes a checkpointed region recompute now, so that its forward
        # collectives come first on every rank, even on one whose loss was cut.
        _ = ctx.saved_tensors
        return None, *ctx.rules.backward(list(cotangents))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Array | None) -> tuple[Array | None, ...]:
        if not ctx.rules.linear:
            raise UsageError("this operation has no forward-mode derivative; use a backward pass")
        # Integers have no tangent, but the rule needs its whole tree.
        filled = [
            torch.zeros(shape, dtype=dtype, device=device) if x is None else x
            for x, (shape, dtype, device) in zip(tangents, ctx.specs, strict=True)
        ]
        pushed = _Custom.apply(ctx.rules, *filled)
        return tuple(None if x is None else y for x, y in zip(tangents, pushed, strict=True))

    @staticmethod
    def vmap(*_: Any) -> None:
        raise UsageError("a collective cannot run under vmap; call it on vmap's result instead")


def custom(forward: Rule, backward: Rule, xs: list[Array], linear: bool) -> list[Array]:
    return list(_Custom.apply(_Rules(forward, backward, linear), *xs))


def gradients(f: Objective, xs: list[Array], lent: bool = False) -> list[Array | None]:
    if torch.is_inference_mode_enabled() or private.inside_torch_func():
        raise UsageError(
            "px.value_and_grad cannot run inside torch.inference_mode or a torch.func transform. "
            "Call it outside, or use torch's own autodiff throughout."
        )
    leaves = list(map(torch.Tensor.requires_grad_, map(torch.Tensor.detach, xs)))
    with torch.enable_grad():
        roots = [(y, seed) for y, seed in f(leaves) if y.requires_grad]
    ys, seeds = [y for y, _ in roots], [_seed(y, seed) for y, seed in roots]
    backward = private.grad if lent and roots else _accumulated
    if private.any_autocast():
        with private.no_autocast():
            grads = backward(ys, seeds, leaves)
        torch.clear_autocast_cache()  # it would keep a copy of every step's weights
    else:
        grads = backward(ys, seeds, leaves)
    if any(map(getattr, grads, itertools.repeat("is_sparse"), itertools.repeat(False))):
        return [g.to_dense() if g is not None and g.is_sparse else g for g in grads]
    return grads


def _seed(y: Array, seed: Any) -> Array:
    return seed.to(y) if torch.is_tensor(seed) else torch.full_like(y, seed)


def _accumulated(ys: list[Array], seeds: list[Array], leaves: list[Array]) -> list[Array | None]:
    """Unlike autograd.grad, this gives gradients of their own, laid out as their leaves."""
    if ys:
        torch.autograd.backward(ys, seeds, inputs=leaves)
    return list(map(operator.attrgetter("grad"), leaves))


def watch(
    leaves: list[Array], arrived: Callable[[int, Array], None], learning: bool
) -> list[Array]:
    """Give each leaf's gradient to `arrived` once it is complete, instead of leaving it there."""

    def hook(k: int, leaf: Array) -> None:
        gradient, leaf.grad = leaf.grad, None
        if gradient is not None:
            arrived(k, gradient.to_dense() if gradient.is_sparse else gradient)

    for k, leaf in enumerate(leaves):
        leaf.register_post_accumulate_grad_hook(functools.partial(hook, k))
    return leaves


def writable(xs: Sequence[Array]) -> list[bool]:
    # Gradients of two views that were added together share their memory.
    owners = [x.untyped_storage().data_ptr() for x in xs]
    shared = len(set(owners)) < len(owners)
    return [
        x.is_contiguous() and not x.is_conj() and not (shared and owners.count(p) > 1)
        for x, p in zip(xs, owners, strict=True)
    ]


def unshared(xs: Sequence[Array]) -> list[Array]:
    return [x if own else x.clone() for x, own in zip(xs, writable(xs), strict=True)]


def add_scaled(total: Array | None, x: Array, scale: Any) -> Array:
    if torch.is_tensor(scale):  # a weight that stays on its device
        return x * scale.reshape((1,) * x.ndim) if total is None else total.addcmul_(x, scale)
    if total is not None:
        return total.add_(x, alpha=scale)
    return x.float().mul_(scale) if x.itemsize < 4 else x * scale
