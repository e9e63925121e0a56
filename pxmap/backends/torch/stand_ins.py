"""Tensors of which each rank holds a part, such as logits, and that pass for the whole."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

from pxmap import tree
from pxmap.backends import eager
from pxmap.backends.linears import Parts
from pxmap.backends.torch import private
from pxmap.backends.types import Array

_METADATA = frozenset(
    """__len__ _version device dim dtype element_size grad_fn is_cpu is_cuda is_floating_point
    is_meta layout ndim numel requires_grad shape size""".split()  # noqa: SIM905
)
# What models do to logits before their loss: cast them, scale them, or cap them with tanh.
_ELEMENTWISE = frozenset(
    """__mul__ __rmul__ __truediv__ contiguous div float mul tanh to""".split()  # noqa: SIM905
)
_PLAIN = (numbers.Real, torch.dtype, torch.device)
_ALL, _IGNORED = slice(None), -100


class StandIn(torch.Tensor):
    """Logits stay split through a cross-entropy. Any other use gathers it, once."""

    local: Array
    parts: Parts
    #: The whole, once it has been used. From then on `local` may be out of date.
    gathered: Array | None = None
    #: For a view: its base, and the operation that made it.
    base: "tuple[StandIn, Callable[[Array], Array]] | None" = None

    def whole(self) -> Array:
        if self.gathered is None:
            with torch.enable_grad():  # a later use may want a gradient, even if this one does not
                self.gathered = (
                    self.base[1](self.base[0].whole()) if self.base else _Read.apply(self)
                )
        return self.gathered

    def _is_split(self) -> bool:
        return self.gathered is None and (not self.base or self.base[0]._is_split())

    @classmethod
    @eager
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if (func.__self__.__name__ if name == "__get__" else name) in _METADATA:
            with private.no_subclasses():
                return func(*args, **kwargs)
        if args and type(x := args[0]) is cls and x.parts.dim == -1 and x._is_split():
            if func is F.cross_entropy and (loss := _cross_entropy(*args, **kwargs)) is not None:
                return loss
            if not kwargs and (local := _on_part(x, func, name, args[1:])) is not None:
                return x._derived(local, lambda whole: func(whole, *args[1:]))
        return _on_wholes(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Constructors such as `torch.tensor(x)` skip `__torch_function__`, and arrive here."""
        return _on_wholes(func, args, kwargs or {})

    def _derived(self, local: Array, operation: Callable[[Array], Array]) -> Array:
        if local is self.local:
            return self
        result = stand_in(local, self.parts)
        if local.untyped_storage().data_ptr() == self.local.untyped_storage().data_ptr():
            result.base = self, operation
        return result


def stand_in(local: Array, parts: Parts) -> Array:
    result = _Stand.apply(local, parts)
    result.local, result.parts = local, parts
    return result


def whole(x: Any) -> Any:
    return x.whole() if type(x) is StandIn else x


def part(x: Array, dim: int) -> Array | None:
    return x.local if type(x) is StandIn and x.parts.dim == dim and x._is_split() else None


def _on_wholes(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree.map(whole, (args, kwargs))
    return func(*args, **kwargs)


def _on_part(x: StandIn, func: Any, name: str, rest: tuple[Any, ...]) -> Array | None:
    """An operation that leaves the classes as they are, on this rank's part. None for any other."""
    local = x.local
    if name in _ELEMENTWISE and all(isinstance(y, _PLAIN) for y in rest):
        return func(local, *rest)
    if name in ("view", "reshape") and len(rest) > 1 and rest[-1] == x.parts.count:
        return local.reshape(*rest[:-1], local.shape[-1])
    if name == "flatten" and len(rest) == 2 and rest[1] not in (-1, local.ndim - 1):
        return func(local, *rest)
    if name == "__getitem__":
        index = rest[0] if type(rest[0]) is tuple else rest
        if index and all(type(i) is slice or i is ... for i in index):
            return local[index] if index[-1] == _ALL or _leading(index, local.ndim) else None
    return None


def _leading(index: tuple[Any, ...], ndim: int) -> bool:
    return len(index) < ndim and ... not in index


def _cross_entropy(
    x: StandIn,
    target: Array,
    ignore_index: int = _IGNORED,
    reduction: str = "mean",
    **others: Any,
) -> Array | None:
    """Two numbers a row travel, in place of the row. None for options that need all classes."""
    local, parts = x.local, x.parts
    usual = not others.pop("label_smoothing", 0) and all(y is None for y in others.values())
    if not usual or local.ndim != 2 or target.dtype != torch.int64 or target.shape != x.shape[:1]:
        return None
    ignored = target == ignore_index
    target = target.masked_fill(ignored, 0)
    F.embedding(target, local.new_empty(parts.count, 1))  # refuses a class out of range
    own = (target - parts.start)[:, None]
    inside = own.clamp(0, local.shape[1] - 1)
    wide = local.to(torch.promote_types(local.dtype, torch.float32))
    picked = wide.gather(1, inside).masked_fill(own != inside, 0)
    sums, picked = parts.join(torch.stack([wide.logsumexp(1, keepdim=True), picked]))
    likelihood = picked.sum(1, keepdim=True) - sums.logsumexp(1, keepdim=True)
    if not torch.is_autocast_enabled(local.device.type):
        likelihood = likelihood.to(local.dtype)
    # It ends as torch's own does, so that the count of tokens can be read from the graph.
    return F.nll_loss(likelihood, ignored * _IGNORED, reduction=reduction)


class _Stand(torch.autograd.Function):
    """The stand-in is in the graph, for a custom function that takes it as it is."""

    @staticmethod
    def forward(ctx: Any, local: Array, parts: Parts) -> Array:
        ctx.cut, shape = parts.cut, list(local.shape)
        shape[parts.dim] = parts.count
        return private.without_storage(StandIn, shape, local.dtype, local.device, False)

    @staticmethod
    def backward(ctx: Any, grad: Array) -> tuple[Array, None]:
        return ctx.cut(grad), None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: StandIn) -> Array:
        return x.parts.join(x.local.detach()).detach()

    @staticmethod
    def backward(ctx: Any, grad: Array) -> Array:
        return grad
