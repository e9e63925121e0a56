"""What must go with MLX's arrays and functions when they move to another process."""

import contextlib
import pkgutil
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_unflatten

from pxmap.backends import Array
from pxmap.backends.mlx.backend import backend
from pxmap.backends.serialization import Serializer
from pxmap.errors import UsageError

_Transformed = type(mx.grad(lambda: None))
_NATIVE_FUNCTIONS = (type(mx.exp), type(mx.array.sum))


class MlxSerializer(Serializer):
    shares_host_memory = False
    native_modules = ("mlx.core", "nanobind")

    def describe(self, x: Array) -> Any:
        return () if type(x) is mx.array else None

    def restore(self, values: np.ndarray, device: str, description: Any) -> Array:
        return backend.from_host(values, device)

    def overwrite(self, x: Array, values: np.ndarray) -> None:
        x[...] = backend.from_host(values, "mlx")

    def set_buffer(self, module: Any, path: str, value: Array) -> None:
        module.update(tree_unflatten([(path, value)]))

    def reduce(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is mx.Dtype:
            name = "bool_" if obj == mx.bool_ else str(obj).rpartition(".")[2]
            return pkgutil.resolve_name, (f"mlx.core:{name}",)
        if cls is mx.Device:
            return mx.Device, (obj.type,)
        if cls is mx.Stream:
            return mx.default_stream, (obj.device,)
        if cls in _NATIVE_FUNCTIONS:
            path = f"{obj.__module__}.{obj.__qualname__}".removeprefix("mlx.core.")
            if obj.__module__.startswith("mlx.core"):
                return pkgutil.resolve_name, (f"mlx.core:{path}",)
        elif cls in (_Transformed, mx.custom_function):
            return self.reduce_transformed(obj)
        return NotImplemented

    def reduce_transformed(self, fn: Any) -> Any:
        name = f"{getattr(fn, '__module__', '')}:{getattr(fn, '__qualname__', '')}"
        with contextlib.suppress(ValueError, AttributeError, ImportError):
            if fn.__module__ != "__main__" and pkgutil.resolve_name(name) is fn:
                return pkgutil.resolve_name, (name,)
        # It has the name of the function inside, so pickle would quietly send f for mx.grad(f).
        raise UsageError(
            f"{getattr(fn, '__name__', 'a function')} went through mx.compile, mx.grad or "
            "another of MLX's transforms, which cannot be sent to another process. Apply that "
            "transform inside the function that runs on the ranks, or in a module that they "
            "can import."
        )

    def modes(self) -> Any:
        return mx.default_device().type

    def entered(self, modes: Any) -> contextlib.AbstractContextManager[Any]:
        return mx.stream(modes)

    def reduce_without_values(self, weight: Array) -> Any:
        return _without_values, (weight.shape, weight.dtype)


def _without_values(shape: tuple[int, ...], dtype: mx.Dtype) -> Array:
    return mx.broadcast_to(mx.array(mx.nan).astype(dtype), shape)


SERIALIZER = MlxSerializer()
