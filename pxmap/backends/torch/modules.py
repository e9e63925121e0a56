"""Calling a `torch.nn.Module` with weights from outside."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.nn import functional as F

from pxmap import tree
from pxmap.backends import eager
from pxmap.backends.layers import Anatomy, Places, find_layers
from pxmap.backends.modules import Binding, Place
from pxmap.backends.protocol import Array, BatchStatistics
from pxmap.backends.torch import private
from pxmap.errors import UsageError

_ANATOMY = Anatomy(
    children=torch.nn.Module.children,
    table=private.parameter_table,
    is_list=lambda x: isinstance(
        x, torch.nn.ModuleList | torch.nn.ModuleDict | torch.nn.Sequential
    ),
    is_callable=lambda x: type(x).forward is not torch.nn.Module.forward,
)


class Weights:
    def __init__(self, module: torch.nn.Module, statistics: BatchStatistics) -> None:
        self.module = module
        self.places: dict[str, list[Place]] = {}
        self.overrides: list[tuple[Place, Any]] = []
        self.buffer_places: list[tuple[str, torch.nn.Module, str]] = []
        self.rebound: list[Binding] = []
        self.unguarded: dict[int, torch.nn.Module] = {}  # by the id of their table
        names: dict[int, str] = {}
        for prefix, layer in module.named_modules():
            dot = prefix + "." if prefix else ""
            table = private.parameter_table(layer)
            self.unguarded[id(table)] = layer
            for key, weight in table.items():
                if torch.nn.parameter.is_lazy(weight):
                    raise UsageError(f"{dot + key} has no shape yet; call the module once first")
                if weight is not None:
                    name = names.setdefault(id(weight), dot + key)
                    self.places.setdefault(name, []).append((table, key))
            for key, _ in layer.named_buffers(recurse=False):
                self.buffer_places.append((dot + key, layer, key))
            if isinstance(layer, private.BatchNorm):
                forward = functools.partial(_with_statistics, layer, prefix, statistics)
                self.overrides.append(((vars(layer), "forward"), forward))
        own = self._own()
        self.first = {name: weight.data_ptr() for name, weight in own.items()}
        self.trainable = [name for name, weight in own.items() if weight.requires_grad]
        self.frozen = [name for name, weight in own.items() if not weight.requires_grad]

    def _own(self) -> dict[str, Array]:
        return {name: places[0][0][places[0][1]] for name, places in self.places.items()}

    def read(self) -> dict[str, Array]:
        return {name: weight.detach() for name, weight in self._own().items()}

    def buffers(self, batchnorm: bool) -> dict[str, Array]:
        return {
            name: getattr(layer, key)
            for name, layer, key in self.buffer_places
            if batchnorm or not isinstance(layer, private.BatchNorm)
        }

    def snapshot(self) -> Callable[[], None]:
        # Plain attributes too: a cached table and the length that it is good for go together.
        tables = [
            (table, {key: x for key, x in table.items() if key != "forward"})
            for layer in self.module.modules()
            for table in (vars(layer), private.buffer_table(layer))
        ]
        copies = [
            (x, x.detach().clone())
            for _, saved in tables
            for x in saved.values()
            if isinstance(x, torch.Tensor)
        ]

        def restore() -> None:
            for table, saved in tables:
                for key in table.keys() - saved.keys() - {"forward"}:
                    del table[key]
                table.update(saved)
            for x, copy in copies:
                if (x.shape, x.dtype, x.device) != (copy.shape, copy.dtype, copy.device):
                    x.data = copy.clone()
                elif x.layout is torch.strided and 0 not in x.stride() and not x.is_inference():
                    x.data.copy_(copy)

        return restore

    def write(self, values: dict[str, Array]) -> None:
        own = self._own()
        for name, value in values.items():
            if own[name].is_meta:
                self._replace(name, value.detach().clone())
            else:
                # New memory, because the `params` from px.functional may share the old.
                own[name].data = torch.empty_like(own[name]).copy_(value.detach())

    def release(self, name: str) -> None:
        table, key = self.places[name][0]
        weight = table[key]
        if isinstance(weight, torch.nn.Parameter) and weight.data_ptr() == self.first[name]:
            self._replace(name, torch.empty_like(weight, device="meta"))
            for table, _ in self.places[name]:
                if (layer := self.unguarded.pop(id(table), None)) is not None:
                    layer.register_forward_pre_hook(_require_weights)

    def move(self, device: str, given: Collection[str]) -> None:
        for name, weight in self._own().items():
            if name not in given and not weight.is_meta:
                weight.data = weight.data.to(device)
        for _, layer, key in self.buffer_places:
            setattr(layer, key, getattr(layer, key).to(device))

    def absent(self) -> list[str]:
        return [name for name, weight in self._own().items() if weight.is_meta]

    def _replace(self, name: str, value: Array) -> None:
        table, key = self.places[name][0]
        weight = torch.nn.Parameter(value, table[key].requires_grad)
        for table, key in self.places[name]:
            table[key] = weight

    @functools.cached_property
    def layers(self) -> tuple[list[tuple[Any, Places]], Places]:
        return find_layers(self.module, self.places, _ANATOMY)

    def around(self, layer: torch.nn.Module, wrapper: Callable[..., Any]) -> tuple[Place, Any]:
        return (vars(layer), "forward"), functools.partial(wrapper, layer.forward)

    def bound(self, values: dict[str, Array], overrides: Sequence[Any] = ()) -> Binding:
        return Binding(self.places, values, [*self.overrides, *overrides])

    def call(self, binding: Binding, args: Any, kwargs: Any) -> Any:
        with binding:
            result = self.module(*args, **kwargs)
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            # A checkpointed layer runs again during the backward pass, and must see these
            # weights then. Autograd undoes calls in reverse order, so the latest hook is right.
            hook = functools.partial(self._rebind, binding)
            for y in [result] if type(result) is torch.Tensor else tree.leaves(result):
                if isinstance(y, torch.Tensor) and y.grad_fn is not None:
                    y.register_hook(hook)
        return result

    def _rebind(self, binding: Binding, _grad: Array) -> None:
        if self.rebound or not binding.entries:
            private.after_backward(_Rebinding(binding, self.rebound).undo)


def _require_weights(layer: torch.nn.Module, args: Any) -> None:
    """Given a meta weight, convolutions and products return uninitialised memory."""
    for key, weight in private.parameter_table(layer).items():
        absent = type(weight) is torch.nn.Parameter and weight.is_meta
        if absent and not any(getattr(x, "is_meta", False) for x in args):
            raise UsageError(
                f"{type(layer).__name__}.{key} has no values, because it was split over the "
                "ranks. Pass it to apply, or call px.assign(module, params) first."
            )


class _Rebinding:
    """A binding that lasts until the backward pass ends, even if it ends with an error."""

    def __init__(self, binding: Binding, stack: list[Binding]) -> None:
        binding.__enter__()
        self.stack, self.depth = stack, len(stack)
        stack.append(binding)

    def undo(self) -> None:
        while len(self.stack) > self.depth:
            self.stack.pop().__exit__()
        self.stack = []

    __del__ = undo  # a failed backward pass drops its callbacks without running them


@eager
def _with_statistics(
    layer: torch.nn.Module, path: str, statistics: BatchStatistics, *args: Any, **kwargs: Any
) -> Any:
    with _BatchNormMode(path, statistics):
        return type(layer).forward(layer, *args, **kwargs)


class _BatchNormMode(torch.overrides.TorchFunctionMode):
    """Replaces only the arithmetic, so that subclasses keep their own `forward`."""

    def __init__(self, path: str, statistics: BatchStatistics) -> None:
        super().__init__()
        self.path, self.statistics = path, statistics

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def batch_norm(
        self,
        x: Array,
        running_mean: Array,
        running_var: Array,
        weight: Array,
        bias: Array,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Array:
        found = self.statistics(self.path, x, (0, *range(2, x.ndim))) if training else None
        if found is None:
            return F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
        mean, var, count = found
        if running_mean is not None and count:
            with torch.no_grad():
                running_mean.lerp_(mean.flatten().to(running_mean), momentum)
                running_var.lerp_(var.flatten().to(running_var) * (count / (count - 1)), momentum)
        y = (x - mean) * torch.rsqrt(var + eps)
        if weight is not None:
            y = y * weight.view_as(mean)
        if bias is not None:
            y = y + bias.view_as(mean)
        return y.to(x.dtype)
