"""torch's private API, as the core uses it. `tests/backends/test_private_api.py` pins it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

# The one base of BatchNorm1d to 3d, their lazy forms and SyncBatchNorm.
BatchNorm = torch.nn.modules.batchnorm._BatchNorm

inside_torch_func = torch._C._are_functorch_transforms_active
#: The node that autograd is running, which tells a nested backward pass from the outermost one.
running_node = torch._C._current_autograd_node
any_autocast = torch._C._is_any_autocast_enabled
no_autocast = torch._C._DisableAutocast
no_torch_function = torch._C.DisableTorchFunction
no_subclasses = torch._C.DisableTorchFunctionSubclass
#: A tensor's `requires_grad`, and its gradient hooks of both kinds: None, or a dict of them.
gradient_settings = operator.attrgetter(
    "requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks"
)
#: A count of the in-place changes to a tensor.
version = operator.attrgetter("_version")
_address = operator.attrgetter("_cdata")


def flatten(xs: Sequence[torch.Tensor]) -> torch.Tensor:
    """The tensors end to end. The public ways cost a Python call for each."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return torch._C._nn.flatten_dense_tensors(xs)


def unflatten(flat: torch.Tensor, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Runs of `flat`. Autograd does not take them for views, so each has its own version."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return list(torch._C._nn.unflatten_dense_tensors(flat, like))


def inside_forward_mode() -> bool:
    """Whether a tensor may have a tangent, as in `forward_ad.dual_level` or `torch.func.jvp`."""
    return torch.autograd.forward_ad._current_level >= 0


def watching_frames() -> bool:
    """Whether torch.compile would look at a function that is called now."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def matcher(xs: Sequence[torch.Tensor]) -> Callable[..., bool] | None:
    """torch.compile's check of shapes, dtypes and devices, in one C++ call. It keeps no tensor."""
    if inside_torch_func() or any(type(x) is not torch.Tensor or x.is_sparse for x in xs):
        return None
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*xs, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """The dict behind a module's own parameters: `setattr` refuses plain tensors."""
    return module._parameters


def mark_as_parameter(x: torch.Tensor) -> None:
    """Make `isinstance(x, nn.Parameter)` true, and leave it its class and its graph."""
    x._is_param = True


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def child_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def cache_names(module: torch.nn.Module) -> set[str]:
    """The buffers that `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def is_built_module(x: Any) -> bool:
    """Whether `x` is a module that has these tables, which a failed constructor leaves out."""
    return issubclass(type(x), torch.nn.Module) and "_modules" in vars(x)


def hook_tables(module: torch.nn.Module) -> list[dict[Any, Any]]:
    """The dicts that hold a module's forward hooks."""
    return [module._forward_hooks, module._forward_pre_hooks]


def all_hook_tables(modules: Sequence[torch.nn.Module]) -> list[dict[Any, Any]]:
    """The dicts of every hook that a call of these modules, or its backward pass, would run."""
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    everywhere = [getattr(torch.nn.modules.module, f"_global{kind}") for kind in kinds]
    return everywhere + [getattr(module, kind) for module in modules for kind in kinds]


def saved_tensor_hooks() -> object:
    """The innermost hooks, or None. They also tell which checkpointed region is running."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def has_saved_tensor_hooks() -> bool:
    return saved_tensor_hooks() is not None


def base(x: torch.Tensor) -> torch.Tensor:
    """The tensor of which `x` is a view, or `x`."""
    return x if x._base is None else x._base


def most_memory_users(xs: Sequence[torch.Tensor]) -> int:
    """The most tensors that use the memory of one of `xs`. A numpy array of it holds one too."""
    storages = list(map(torch.Tensor.untyped_storage, xs))  # each of these is a user as well
    return max(map(torch._C._storage_Use_Count, map(_address, storages))) - 1


def owns_its_memory(x: torch.Tensor) -> bool:
    """Whether no view, numpy array or DLPack export of `x` is alive."""
    return (
        x._use_count() == torch.empty(0, device="cpu")._use_count() and most_memory_users([x]) == 1
    )


def without_storage(cls: type, shape: Any, dtype: Any, device: Any, requires_grad: bool) -> Any:
    """A tensor of a class whose `__torch_dispatch__` gets every operation on it."""
    make: Any = torch.Tensor._make_wrapper_subclass
    return make(cls, shape, dtype=dtype, device=device, requires_grad=requires_grad)


def swap(x: Any, other: Any) -> bool:
    """Exchange what two Python objects stand for, unless a view or a graph refers to the first.

    Unlike `torch.utils.swap_tensors`, it leaves `x` its class, attributes, hooks and weak
    references.
    """
    if x._use_count() > 1:
        return False
    _, before, after = gradient_settings(x)
    try:
        torch._C._swap_tensor_impl(x, other)
    except RuntimeError:  # torch holds a weak reference, as autocast's cache does
        return False
    if before is not None:
        x._backward_hooks = before
    if after is not None:
        x._post_accumulate_grad_hooks = after
    return True


def grad(ys: list[Any], seeds: list[Any], leaves: list[Any]) -> list[torch.Tensor | None]:
    """`torch.autograd.grad` with `allow_unused`, less its Python for each leaf."""
    run = torch.autograd.Variable._execution_engine.run_backward
    grads = list(run(tuple(ys), tuple(seeds), False, False, tuple(leaves), True, False))
    # A backward pass inside this one, as in a reversible block, leaves its share in `.grad`.
    inner = list(map(operator.attrgetter("grad"), leaves))
    if set(map(type, inner)) <= {type(None)}:
        return grads
    return [
        b if a is None else a if b is None else a + b for a, b in zip(grads, inner, strict=True)
    ]


def backward(ys: tuple[Any, ...], seeds: tuple[Any, ...], inputs: tuple[Any, ...]) -> None:
    """`torch.autograd.backward`, less its Python for each leaf.

    That would also turn off a trial's `TorchFunctionMode` for the layers that are recomputed.
    """
    torch.autograd.Variable._execution_engine.run_backward(
        ys, seeds, False, False, inputs, True, True
    )


def fused_adam(
    grads: list[Any], written: list[list[Any]], step: torch.Tensor, group: dict[str, Any]
) -> None:
    """Step number `step` of Adam or AdamW with `fused=True` on the CPU: the kernel alone.

    `written` has the parameters, the two moments and, with amsgrad, the second one's maximum.
    """
    params, *moments = written if group["amsgrad"] else [*written, []]
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    kernel(
        params,
        grads,
        *moments,
        [step] * len(params),
        lr=group["lr"],
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
    )


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the backward pass that is now running ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def inside_compiler() -> bool:
    """Whether torch.compile's own code is running, which looks at every tensor that it meets."""
    return torch._guards.TracingContext.try_get() is not None


def when_started(device_module: Any, callback: Callable[[], None]) -> None:
    """Run `callback` when a module such as `torch.cuda` starts, or now if it has no lazy start."""
    getattr(device_module, "_lazy_call", operator.call)(callback)
