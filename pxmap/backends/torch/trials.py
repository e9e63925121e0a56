"""What a trial run changes in torch. See `transforms/trials.py`."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional as F

from pxmap.backends.torch import private
from pxmap.backends.types import Array

unwatched = private.no_torch_function

_DROPOUTS = {
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout),
    *(F.feature_alpha_dropout, torch.dropout),
}
# The position of `dropout_p` among the arguments.
_ATTENTIONS = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "div", "mod", "pow", "and", "or", "xor")
_WRITES = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}


# The storages whose writes are undone. Writes to others stay: they may fill a cache that the
# function now takes to be filled.
_guarded: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _storage(x: Any) -> Any:
    plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return x.untyped_storage() if plain and not private.inside_torch_func() else None


def guarded(x: Array) -> Array:
    """An array that a trial may write to, while the caller keeps the values of `x`."""
    if (storage := _storage(x)) is not None:
        _guarded.add(storage)
    return x


@functools.cache
def _writes_first_argument(name: str) -> bool:
    in_place = name.endswith("_") and not name.endswith("__")
    return name in _WRITES or (in_place and name not in ("requires_grad_", "detach_"))


class _Guard(torch.overrides.TorchFunctionMode):
    """Copies a guarded tensor's memory before the first write, so that only written ones cost."""

    def __init__(self, repeatable: bool) -> None:
        super().__init__()
        self.repeatable = repeatable
        self.originals: dict[Any, Any] = {}

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":  # most calls only read an attribute
            return func(*args)
        if args and (_writes_first_argument(name) or kwargs.get("inplace")):
            self._keep(args[0])
        if "out" in kwargs:
            self._keep(kwargs["out"])
        if self.repeatable:
            if func in _DROPOUTS:
                return args[0] if args else kwargs["input"]
            if (at := _ATTENTIONS.get(func)) is not None:
                if len(args) > at:
                    args = (*args[:at], 0.0, *args[at + 1 :])
                else:
                    kwargs = kwargs | {"dropout_p": 0.0}
            if "generator" in kwargs:  # the global one is seeded, watched and put back
                kwargs = kwargs | {"generator": None}
        return func(*args, **kwargs)

    def _keep(self, written: Any) -> None:
        for x in written if isinstance(written, list | tuple) else [written]:
            storage = _storage(x)
            if storage is not None and storage in _guarded and storage not in self.originals:
                self.originals[storage] = storage.clone()

    def undo(self) -> None:
        for storage, original in self.originals.items():
            if storage.nbytes() == original.nbytes():
                storage.copy_(original)


@contextlib.contextmanager
def trial(repeatable: bool) -> Iterator[None]:
    guard = _Guard(repeatable)
    with contextlib.ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # or each trial's shapes would be compiled
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(guard.undo)
        stack.enter_context(guard)
        yield
