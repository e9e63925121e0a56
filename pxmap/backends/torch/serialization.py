"""What must go with tensors, and with a call, when they move to another process."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pxmap.backends.torch.backend import backend
from pxmap.backends.types import Array

shares_host_memory = True

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps")
_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}


def describe(x: Array) -> Any:
    cls = type(x)
    if cls not in (torch.Tensor, torch.nn.Parameter) or x.dtype not in _DTYPES:
        return None
    if x.layout is not torch.strided or x.is_meta or x.is_nested:
        return None
    return cls is not torch.Tensor, x.requires_grad


def restore(values: np.ndarray, device: str, description: Any) -> Array:
    is_parameter, requires_grad = description
    x = backend.from_host(values, device)
    if is_parameter:
        return torch.nn.Parameter(x, requires_grad)
    return x.requires_grad_() if requires_grad else x


def attachments(x: Array) -> dict[str, Any]:
    if x.requires_grad and x.is_leaf and x.grad is not None:
        return {**vars(x), "grad": x.grad}
    return x.__dict__


def overwrite(x: Array, values: np.ndarray) -> np.ndarray | None:
    if x.is_cpu and x.is_contiguous() and not x.is_conj() and not x.is_neg():
        # torch's own copy would leave its threads spinning on the cores of the ranks.
        torch.autograd.graph.increment_version(x)
        return backend.host(x)
    x.detach().copy_(backend.from_host(values, "cpu"))
    return None


def set_buffer(module: torch.nn.Module, path: str, value: Array) -> None:
    owner, _, name = path.rpartition(".")
    layer = module.get_submodule(owner)
    old = getattr(layer, name, None)
    setattr(layer, name, value if old is None else value.to(old.device))


def reduce(obj: Any) -> Any:
    # A compiled function holds the compiler's state, so the plain one goes in its place.
    if getattr(obj, "__dict__", {}).get("_torchdynamo_wrapper_id") == id(obj):
        return next, (iter([obj._torchdynamo_orig_callable]),)
    return NotImplemented


def modes() -> Any:
    casts = [
        (device, torch.get_autocast_dtype(device))
        for device in _AUTOCAST_DEVICES
        if torch.is_autocast_enabled(device)
    ]
    settings = (
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    place = torch.get_default_device().type  # with no index, it means each rank's own GPU
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), casts, place, settings


@contextlib.contextmanager
def entered(wanted: Any) -> Iterator[None]:
    grad, inference, casts, place, settings = wanted
    if settings != modes()[-1]:
        torch.set_default_dtype(settings[0])
        torch.use_deterministic_algorithms(settings[1], warn_only=settings[2])
    with contextlib.ExitStack() as stack:
        if place != torch.get_default_device().type:
            stack.enter_context(torch.device(place))
        if inference:
            stack.enter_context(torch.inference_mode())
        stack.enter_context(torch.set_grad_enabled(grad))
        for device, dtype in casts:
            stack.enter_context(torch.autocast(device, dtype))
        yield


def stand_in(x: Array) -> Any:
    return _without_values, (tuple(x.shape), x.dtype, x.requires_grad)


def _without_values(shape: tuple[int, ...], dtype: torch.dtype, requires_grad: bool) -> Array:
    return torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad)
