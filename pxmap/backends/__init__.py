"""numpy, torch and MLX behind one base class. A framework is imported only once the user has."""

import functools
import importlib
import sys
from typing import Any, cast

from numpy import ndarray

from pxmap.backends.base import Backend, named
from pxmap.backends.imports import when_imported
from pxmap.backends.modules import Absent
from pxmap.backends.types import Array, F, cache_by_class
from pxmap.errors import UsageError
from pxmap.runtime import runtime

__all__ = ["Array", "Backend", "named"]

# For each backend: the module that defines its array classes, and their names.
_ARRAYS = {
    "numpy": ("numpy", ("ndarray", "generic")),
    "torch": ("torch", ("Tensor",)),
    "mlx": ("mlx.core", ("array",)),
}
_FRAMEWORKS = ("torch", "mlx")


@cache_by_class
def of_type(cls: type) -> Backend | None:
    """The backend whose arrays have this type, if any."""
    if issubclass(cls, Absent):
        return named(cls.library)
    for name, (module, classes) in _ARRAYS.items():
        if sys.modules.get(module) and not issubclass(cls, str):
            bases = tuple(getattr(sys.modules[module], c) for c in classes)
            if issubclass(cls, bases):
                return named(name)
    return None


def is_array(x: Any) -> bool:
    return of_type(type(x)) is not None


def of(x: Array) -> Backend:
    """The backend of an array."""
    if (backend := of_type(type(x))) is None:
        raise UsageError(f"expected a torch, MLX or numpy array, but got {type(x).__name__}")
    return backend


def like(x: Array, values: ndarray) -> Array:
    """Host values as an array of the same framework and device as `x`."""
    backend = of(x)
    return backend.from_host(values, backend.device(x))


def number(x: Any) -> Any:
    """A scalar array as a Python number. Anything else stays as it is."""
    if (backend := of_type(type(x))) is None:
        return x
    if backend.is_lazy:
        backend.evaluate([x])  # explains an array that cannot be computed
    return x.item()


def detach(x: Any) -> Any:
    """An array cut off from autodiff. Anything else stays as it is."""
    return backend.detach(x) if (backend := of_type(type(x))) else x


def framework_of(x: Any) -> Backend | None:
    """The backend of a torch or MLX array."""
    backend = of_type(type(x))
    return backend if backend and backend.has_autodiff else None


def loaded() -> list[Backend]:
    """The frameworks that this process has imported."""
    return [named(n) for n in _FRAMEWORKS if sys.modules.get(_ARRAYS[n][0])]


def owner_of(cls: type) -> Backend | None:
    """The framework from which a module class or an optimizer class derives."""
    roots = {base.__module__.partition(".")[0] for base in cls.__mro__}
    return next((named(n) for n in _FRAMEWORKS if n in roots), None)


#: `torch/compiling.py`, once the program has imported torch's compiler.
dynamo: Any = None


def compiling() -> bool:
    """Whether torch.compile is tracing the caller."""
    return dynamo is not None and sys.modules["torch"].compiler.is_compiling()


def eager(fn: F) -> F:
    """Keep torch.compile out of `fn`: it would trace numpy calls on shared memory too."""

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if dynamo is not None and (dynamo.tracing() or dynamo.callback() is not None):
            return dynamo.paused(fn, args, kwargs)
        return fn(*args, **kwargs)

    return cast(F, wrapper)


def resumed(fn: F) -> F:
    """Inside an `eager` function: `fn`, compiled if that function was called from compiled code."""
    compiler = runtime.thread.compiler
    return fn if compiler is None or runtime.scopes[-1].trial else dynamo.resumed(fn, compiler)


def _meet_dynamo(_: object) -> None:
    global dynamo
    module = importlib.import_module("pxmap.backends.torch.compiling")
    module.skip_code(eager(eager).__code__)
    dynamo = module


def callback(fn: F) -> F:
    """`eager`, and a function that went through `mx.compile` calls `fn` again on each of its calls.

    `fn` takes trees and returns one. It has no other way to the function's arrays.
    """

    @eager
    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if run := runtime.thread.compiled:
            return run.call(fn, args, kwargs)
        return fn(*args, **kwargs)

    return cast(F, wrapper)


when_imported("torch._dynamo", _meet_dynamo)
