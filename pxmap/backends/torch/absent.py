"""Tensors with no values. A tensor turns into one in place, so that every holder of it notices."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from pxmap.backends.modules import Absent
from pxmap.backends.torch import private
from pxmap.backends.types import Array, Shape

# What may be asked of one, beside the names that start with "is_" or "new_" or end with "_like".
_NEEDS_NO_VALUES = frozenset(
    """__len__ _backward_hooks _post_accumulate_grad_hooks data_ptr device dim dtype element_size
    grad grad_fn itemsize layout nbytes ndim ndimension nelement numel requires_grad requires_grad_
    shape size stride""".split()  # noqa: SIM905
)


class _AbsentTensor(Absent):
    """Mixed into a tensor's class. That alone leaves the tensor its memory."""

    __slots__ = ()

    library = "torch"
    #: The tensor's class while it has values.
    usual: type

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        writes = name == "copy_" or (name == "__set__" and func.__self__.__name__ == "data")
        if name in ("__get__", "__set__"):
            name = func.__self__.__name__
        if writes and isinstance(args[0], Absent) and not isinstance(args[1], Absent):
            # This is how load_state_dict and other loaders give a weight its values.
            x, values = args[0], args[1].detach()
            return revive(x, _new_for(x, values) if name == "copy_" else values)
        if name.startswith("new_") or name.endswith("_like"):
            return func(_blank(args[0]), *args[1:], **kwargs)
        if name in _NEEDS_NO_VALUES or name.startswith("is_") or private.inside_compiler():
            with private.no_subclasses():
                return func(*args, **kwargs)
        return _refuse(args, kwargs)

    def reduced(self) -> tuple[Any, ...]:
        x: Any = self
        options = self.absent_reason, self.usual, x.requires_grad
        return absent, (x.shape, x.dtype, str(x.device), *options)


class _WithoutStorage(_AbsentTensor):
    __slots__ = ()

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Constructors such as `torch.tensor(x)` skip `__torch_function__`, and arrive here."""
        return _refuse(args, kwargs or {})

    # With the rest, torch.compile accepts a module that holds one, and can trace `apply` over it.
    absent_contents = torch.empty(0, device="cpu")

    def __tensor_flatten__(self: Any) -> tuple[list[str], Any]:
        return ["absent_contents"], (self.dtype, self.device, self.usual)

    @staticmethod
    def __tensor_unflatten__(inner: Any, about: Any, shape: Shape, _: Any) -> Array:
        dtype, device, usual = about
        reason = "a compiled function uses a module's own weight. Call px.assign(module, params)."
        x = absent(shape, dtype, device, reason, usual)
        x.absent_contents = inner["absent_contents"]
        return x


def _refuse(args: Any, kwargs: dict[str, Any]) -> None:
    operands = [*args, *kwargs.values()]
    for x in operands:
        if isinstance(x, Absent):
            x.refuse()
        operands += x if isinstance(x, list | tuple) else ()


@functools.lru_cache(maxsize=64)
def _absent_class(kind: type, usual: type) -> Any:
    return type("Absent", (kind, usual), {"usual": usual, "__hash__": usual.__hash__})


def _blank(x: Array) -> Array:
    return torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape)


def _new_for(x: Array, values: Array) -> Array:
    device = values.device if x.is_meta else x.device
    return torch.empty(x.shape, dtype=x.dtype, device=device).copy_(values)


def absent(
    shape: Shape,
    dtype: Any,
    device: str,
    reason: str,
    usual: type = torch.Tensor,
    requires_grad: bool = False,
) -> Array:
    cls = _absent_class(_WithoutStorage, usual)
    x = private.without_storage(cls, shape, dtype, device, requires_grad)
    x.absent_reason = reason
    return x


def alike(x: Array) -> Array:
    """A plain tensor that is absent for the same reason as `x`."""
    return absent(x.shape, x.dtype, x.device, x.absent_reason)


def forbid(x: Array, reason: str, kind: type = _AbsentTensor) -> None:
    """Make `x` absent, but leave it its memory."""
    usual: type = type(x)
    x.__class__, x.absent_reason = _absent_class(kind, usual), reason


def withhold(x: Array, reason: str) -> Callable[[], None]:
    """Make `x` absent. The returned function has its memory, and gives it back."""
    holder = absent(x.shape, x.dtype, x.device, reason, requires_grad=x.requires_grad)
    taken = private.swap(x, holder)  # unless a view or an autograd graph holds on to it
    forbid(x, reason, _WithoutStorage if taken else _AbsentTensor)

    def give_back() -> None:
        if isinstance(x, Absent):
            _usable(x)
            if taken:
                private.swap(x, holder)

    return give_back


def retire(x: Array, reason: str) -> None:
    if not isinstance(x, Absent):
        withhold(x, reason)


def _usable(x: Array) -> None:
    if isinstance(x, _AbsentTensor):
        del x.absent_reason
        x.__class__ = x.usual


def revive(x: Array, values: Array) -> Array:
    """Give an absent or meta tensor the memory of `values`. It stays the same Python object."""
    _usable(x)
    if not private.swap(x, values.detach().requires_grad_(x.requires_grad)):
        x.data = values
    return x


def fill(x: Array, values: Array) -> None:
    """Give any tensor a copy of `values`, in new memory."""
    if isinstance(x, Absent) or x.is_meta:
        revive(x, _new_for(x, values.detach()))
    else:
        x.data = torch.empty_like(x).copy_(values.detach())
