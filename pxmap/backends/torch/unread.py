"""Unread tensors: they have no storage, and get it in place at their first use."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from pxmap import tree
from pxmap.backends import dtypes, unread
from pxmap.backends.torch import private
from pxmap.backends.types import Array, Shape
from pxmap.backends.unread import Source, is_unread

#: What may be asked of a tensor with no values, beside the names that start with "is_".
NEEDS_NO_VALUES = frozenset(
    """__len__ _backward_hooks _post_accumulate_grad_hooks device dim dtype element_size grad
    grad_fn itemsize layout nbytes ndim ndimension nelement numel requires_grad requires_grad_ shape
    size stride""".split()  # noqa: SIM905
)
_ASKED = NEEDS_NO_VALUES | {"_has_compatible_shallow_copy_type", "_use_count", "_version"}
# These give the same values in new memory, or their argument itself.
_COPIES = frozenset("bfloat16 clone contiguous cpu double float half to".split())  # noqa: SIM905


def operation(func: Any) -> str:
    """The name of a function, or of the property that it reads or writes."""
    return func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__


def blank(x: Array) -> Array:
    return torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape)


class _Unread:
    """Mixed into a tensor's class."""

    __slots__ = ()

    _unread = True
    #: The tensor's class once it has been read.
    usual: type

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operation(func)
        x = args[0] if args and is_unread(args[0]) else None
        if x is None:
            pass
        elif func.__name__ == "__set__" and name == "data":
            if _take_over(x, args[1]):
                return None
        elif name.startswith("new_") or name.endswith("_like"):
            return func(blank(x), *args[1:], **kwargs)
        elif name in _ASKED or name.startswith("is_"):
            with private.no_subclasses():
                return func(*args, **kwargs)
        elif name in ("data", "detach") and unread.source_of(x):
            return unread.alias(x)
        elif name in _COPIES and (found := _copied(func, x, args[1:], kwargs)) is not None:
            return found
        unread.load(tree.leaves((list(args), kwargs)))
        with private.no_subclasses():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For callers that skip `__torch_function__`. A tensor cannot be swapped in here."""
        args, kwargs = tree.map(_kept_values, (list(args), kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self: Any, **_: Any) -> str:
        return f"Unread({str(self.dtype).rpartition('.')[2]}{list(self.shape)})"

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Array:
        if not unread.source_of(self):
            return _filled_like(self, unread.values(self).clone())
        other = as_class(unread.copy(self), self.usual, self.requires_grad)
        other.__dict__.update(copy.deepcopy(vars(self), memo))
        return other

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _filled_like(self, unread.values(self)).__reduce_ex__(protocol)


def _filled_like(x: Array, values: Array) -> Array:
    cls = nn.Parameter if issubclass(x.usual, nn.Parameter) else torch.Tensor.requires_grad_
    return cls(values.detach(), x.requires_grad)


def _kept_values(x: Any) -> Any:
    return unread.keep(x) if is_unread(x) else x


def _copied(func: Any, x: Array, args: Any, kwargs: dict[str, Any]) -> Array | None:
    """The result of a conversion as an unread tensor, if that is possible."""
    if not unread.source_of(x) or (x.requires_grad and torch.is_grad_enabled()):
        return None
    probe = torch.empty((0,) * max(x.ndim, 1), dtype=x.dtype, device=x.device)
    result = func(probe, *args, **kwargs)
    if result is probe:
        return x
    if result.is_meta or "memory_format" in kwargs:
        return None
    return unread.copy(x, dtype=dtypes.by_name(str(result.dtype)), device=str(result.device))


def _take_over(x: Array, other: Array) -> bool:
    """`x.data = other`, as `Module.to` does it, without reading either."""
    if other is x:
        return True
    source, record, theirs = unread.source_of(other), unread.record(x), unread.record(other)
    if not (source and record and theirs):
        return False
    if not private.swap(x, unread.alias(other).requires_grad_(x.requires_grad)):
        return False
    unread.set_record(x, unread.Record(source, theirs.layout))
    return True


@functools.lru_cache(maxsize=8)
def _class_for(usual: type) -> Any:
    return type("Unread", (_Unread, usual), {"usual": usual, "__hash__": usual.__hash__})


def as_class(x: Array, usual: type, requires_grad: bool) -> Array:
    """Make a new unread tensor one of this class, such as `nn.Parameter`."""
    x.__class__ = _class_for(usual)
    return x.requires_grad_(requires_grad)


def reduced(x: Array) -> tuple[Any, ...]:
    return _restored, (unread.reduced(x)[1], x.usual, x.requires_grad, vars(x))


def _restored(parts: Any, usual: type, requires_grad: bool, attributes: dict[str, Any]) -> Array:
    x = as_class(unread.new(*parts), usual, requires_grad)
    x.__dict__.update(attributes)
    return x


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """The values outlive whichever modes their first use is in."""
    with private.no_torch_function(), torch.inference_mode(False), torch.no_grad():
        yield


def _dtype(source: Source) -> torch.dtype:
    return getattr(torch, source.dtype.name)


def zeros(source: Source, shape: Shape) -> Array:
    return torch.zeros(shape, dtype=_dtype(source), device=source.device)


def new(source: Source, layout: Any, shape: Shape) -> Array:
    with reading():
        cls = _class_for(torch.Tensor)
        return private.without_storage(cls, shape, _dtype(source), source.device, False)


def fill(x: Array, values: Array) -> None:
    record = unread.record(x)
    assert record is not None
    with reading():
        swapped = private.swap(x, values.detach().requires_grad_(x.requires_grad))
    record.address = values.data_ptr()
    if swapped:  # unless a graph holds on to it, and it stays a wrapper
        # `nn.Parameter(x)` leaves a subclass its class, and sets this flag.
        x.__class__ = nn.Parameter if x.__dict__.pop("_is_param", False) else x.usual
        record.source = None
