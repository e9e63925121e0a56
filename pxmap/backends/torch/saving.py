"""Keeping a layer's gathered weights out of what autograd saves for the backward pass."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from pxmap.backends.torch import private
from pxmap.backends.types import Array


def signal(token: Array, callback: Callable[[], None]) -> Array:
    """A successor of `token`. Autograd undoes operations latest first, so `callback` runs after
    the backward of all that follows this call, and before that of all that precedes it."""
    token = token.clone()
    token.register_hook(lambda _: callback())
    return token


class Collect(torch.autograd.Function):
    """A `signal` whose callback gives a gradient, or None, for each array after the token."""

    @staticmethod
    def forward(ctx: Any, gradients: Callable[[], list[Array]], token: Array, *_: Array) -> Array:
        ctx.gradients = gradients  # no tensor is saved, so a checkpoint's second run may omit this
        return token.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Array) -> tuple[Array, ...]:
        return None, cotangent, *ctx.gradients()


@contextlib.contextmanager
def unsaved(weights: Sequence[Array], fetch: Callable[[], Sequence[Array]]) -> Iterator[None]:
    """A context in which autograd saves none of `weights`, but calls `fetch` to have them again."""
    if private.has_saved_tensor_hooks():  # a checkpoint or an offload, which keeps no tensor
        yield
        return
    by_id = {id(x): k for k, x in enumerate(weights)}
    by_edge = {(id(x.grad_fn), x.output_nr): k for k, x in enumerate(weights) if x.grad_fn}
    nodes = [x.grad_fn for x in weights]  # alive, so that their ids stay theirs

    def pack(x: Array) -> Callable[[], Array]:
        base = private.base(x)
        k = by_id.get(id(base))
        if k is None and base.grad_fn is not None and base.grad_fn.name() == "ToCopyBackward0":
            node, number = base.grad_fn.next_functions[0]  # autocast's copy of a weight
            k = by_edge.get((id(node), number)) if base.is_contiguous() else None
        if k is None or x.dtype != base.dtype or x.is_conj():
            return _kept(x.detach())
        size, stride, start = x.shape, x.stride(), x.storage_offset() - base.storage_offset()
        dtype, device = base.dtype, base.device

        def again() -> Array:
            whole = fetch()[k].detach().to(device, dtype)
            return whole.as_strided(size, stride, whole.storage_offset() + start)

        return again

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda get: get()):
        yield
    nodes.clear()


def _kept(x: Array) -> Callable[[], Array]:
    version = private.version(x)

    def get() -> Array:
        if private.version(x) != version:  # autograd skips its own check when hooks are set
            raise RuntimeError(
                f"a {list(x.shape)} tensor that is needed for the gradient has been modified by "
                "an in-place operation"
            )
        return x

    return get
