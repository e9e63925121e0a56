"""Less for autograd to save: no gathered weights, no activations of a layer, or narrower ones."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint

from pxmap.backends import generators
from pxmap.backends.torch import private
from pxmap.backends.types import Array
from pxmap.errors import UsageError

enable_grad = torch.enable_grad
# Larger buffers of integers or flags are masks or quantized weights, which no layer writes to.
_LARGEST_COUNTER = 2**16


def autocast(device: str, dtype: np.dtype) -> contextlib.AbstractContextManager[Any]:
    # Its cache would keep a narrow copy of each weight that it casts until the loss has ended.
    return torch.autocast(device, getattr(torch, dtype.name), cache_enabled=False)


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


def recomputed(
    layer: torch.nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`forward(*args, **kwargs)`, which saves only its inputs and runs again for its gradient.

    The second run has copies of what the first one found, and may have changed: the generators,
    the layer's buffers and attributes, and the objects among the arguments, such as a KV cache.
    """
    if not torch.is_grad_enabled() or private.inside_torch_func():
        return forward(*args, **kwargs)
    seen: dict[int, Any] = {}
    before, draws = _copied((args, kwargs), seen), generators.Snapshot()
    inputs = [x for x in seen.values() if isinstance(x, torch.Tensor)]
    versions = list(map(private.version, inputs))
    tables = [t for x in layer.modules() for t in (vars(x), private.buffer_table(x))]
    state, first = list(map(_with_copied_buffers, tables)), [(args, kwargs)]
    del seen, args, kwargs  # a cache leads to later layers' graphs, and so back to this closure

    def run(*_: Array) -> Any:
        if first:
            args, kwargs = first.pop()
            return forward(*args, **kwargs)
        args, kwargs = _copied(before, {})
        now = list(map(dict, tables))
        try:
            _fill(tables, list(map(_with_copied_buffers, state)))
            with draws.replayed():
                return forward(*args, **kwargs)
        finally:
            _fill(tables, now)

    result = torch.utils.checkpoint.checkpoint(
        run, *inputs, use_reentrant=False, preserve_rng_state=False
    )
    if versions != list(map(private.version, inputs)):
        raise UsageError(
            f"{type(layer).__name__} changes one of its inputs in place, so remat=True cannot run "
            "it again. Turn off its inplace=True or its static cache, or leave remat out."
        )
    return result


def _copied(x: Any, seen: dict[int, Any]) -> Any:
    """New containers around the same tensors. `seen` gets each copy and each tensor, by id."""
    if id(x) in seen:
        return seen[id(x)]
    if isinstance(x, torch.Tensor):
        return seen.setdefault(id(x), x)
    if type(x) in (list, tuple):
        return type(x)([_copied(item, seen) for item in x])
    if type(x) is dict:
        return {key: _copied(item, seen) for key, item in x.items()}
    if callable(x) or not getattr(x, "__dict__", None) or generators.is_generator(type(x)):
        return x
    try:
        other = seen[id(x)] = copy.copy(x)
    except TypeError:  # such as an open file
        return x
    if other is not x:
        vars(other).update(_copied(vars(x), seen))
    return other


def _with_copied_buffers(table: dict[str, Any]) -> dict[str, Any]:
    table = dict(table)
    for key, x in table.items():
        is_buffer = type(x) is torch.Tensor and not x.requires_grad
        if is_buffer and (x.is_floating_point() or x.numel() <= _LARGEST_COUNTER):
            table[key] = x.clone()
    return table


def _fill(tables: list[dict[str, Any]], contents: list[dict[str, Any]]) -> None:
    for table, content in zip(tables, contents, strict=True):
        table.clear()
        table.update(content)
