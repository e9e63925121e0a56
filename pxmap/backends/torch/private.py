"""Every use of torch's private API. `tests/test_private_api.py` pins each one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# One C++ call each, where the public ways cost a Python call per tensor.
flatten = torch._C._nn.flatten_dense_tensors
unflatten = torch._C._nn.unflatten_dense_tensors

# The one base of BatchNorm1d to 3d, their lazy forms and SyncBatchNorm.
BatchNorm = torch.nn.modules.batchnorm._BatchNorm

inside_torch_func = torch._C._are_functorch_transforms_active
any_autocast = torch._C._is_any_autocast_enabled
no_autocast = torch._C._DisableAutocast


def matcher(xs: Sequence[torch.Tensor]) -> Callable[..., bool] | None:
    """torch.compile's check of shapes, dtypes and devices, in one C++ call. It keeps no tensor."""
    if inside_torch_func() or any(type(x) is not torch.Tensor or x.is_sparse for x in xs):
        return None
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*xs, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """The dict behind a module's own parameters: `setattr` refuses plain tensors."""
    return module._parameters


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def base(x: torch.Tensor) -> torch.Tensor:
    """The tensor of which `x` is a view, or `x`."""
    return x if x._base is None else x._base


def owns_its_memory(x: torch.Tensor) -> bool:
    """Whether no view, numpy array or DLPack export of `x` is alive."""

    def users(y: torch.Tensor) -> tuple[int, int]:
        return y._use_count(), torch._C._storage_Use_Count(y.untyped_storage()._cdata)

    return users(x) == users(torch.empty(1, device="cpu"))


def version(x: torch.Tensor) -> int:
    """A count of the in-place changes to `x`."""
    return x._version


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the backward pass that is now running ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
