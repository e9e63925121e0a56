"""torch's layers, for tensor parallelism. The names are described in `backends/linears.py`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from pxmap.backends.linears import READS, Kind, Overrides, TrialLog
from pxmap.backends.torch import private, trials
from pxmap.backends.torch.backend import backend
from pxmap.backends.types import Array

linear = F.linear
no_grad = torch.no_grad
no_autocast = private.no_autocast
table = private.parameter_table

_COINS = (torch.bernoulli, torch.Tensor.bernoulli, torch.Tensor.bernoulli_)
_NOISES = (
    *(torch.rand, torch.rand_like, torch.randn, torch.randn_like, torch.normal),
    *(torch.Tensor.uniform_, torch.Tensor.normal_, torch.Tensor.exponential_, *_COINS),
)
_READS = tuple(getattr(torch.Tensor, name) for name in READS)


def walk(module: nn.Module) -> dict[str, Any]:
    return dict(module.named_modules(remove_duplicate=False))


def kind(layer: nn.Module) -> Kind | None:
    forward = type(layer).forward
    if table(layer).get("weight") is None:  # a parametrization computes it
        return None
    if forward is nn.Linear.forward:
        return "Linear"
    if forward is nn.Embedding.forward:
        return None if layer.max_norm is not None or layer.scale_grad_by_freq else "Embedding"
    origin = getattr(forward, "__module__", "").partition(".")[0], forward.__qualname__
    return "Conv1D" if origin == ("transformers", "Conv1D.forward") else None


def method(layer: nn.Module) -> Callable[..., Any] | None:
    return None if type(layer).forward is nn.Module.forward else type(layer).forward


def replacing(
    layer: nn.Module, call: Callable[..., Any], as_linear: Callable[..., Any] | None = None
) -> Overrides:
    return [((vars(layer), "forward"), functools.partial(call, layer))]


def wrapping(layer: nn.Module, wrapper: Callable[..., Any]) -> Overrides:
    return [((vars(layer), "forward"), functools.partial(wrapper, layer.forward))]


def unfused(layer: nn.Module) -> Overrides:
    # In inference this class would hand the weights of its Linear layers to one fused kernel.
    fused = isinstance(layer, nn.TransformerEncoderLayer)
    return [((vars(layer), "activation_relu_or_gelu"), 0)] if fused else []


def lookup(layer: nn.Embedding, ids: Array, start: int, total: int) -> Array:
    weight, padding = layer.weight, layer.padding_idx
    F.embedding(ids, weight.new_empty(total, 1))  # refuses an id out of range, on every rank
    stop = start + len(weight)
    elsewhere = (ids < start) | (ids >= stop)
    padding = padding - start if padding is not None and start <= padding < stop else None
    rows = F.embedding((ids - start).masked_fill(elsewhere, 0), weight, padding)
    return rows.masked_fill(elsewhere.unsqueeze(-1), 0)


def stamp(x: Array) -> Any:
    # A checkpointed region must record the same operations when it runs again by itself.
    return x.grad_fn, x.requires_grad, private.saved_tensor_hooks()


def replica(x: Array) -> Array:
    if not x.is_leaf:  # and so it may be changed in place
        return x.detach().requires_grad_().clone()
    return x.detach().clone().requires_grad_(x.requires_grad)


class observing(torch.overrides.TorchFunctionMode):
    def __init__(self, seen: TrialLog) -> None:
        super().__init__()
        self.seen = seen

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in trials._DROPOUTS:
            given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
            if given.get("p", 0.5):
                self.seen.drew(given["input"].shape, given.get("training", True))
        elif func is F.scaled_dot_product_attention:
            if args[4] if len(args) > 4 else kwargs.get("dropout_p"):
                self.seen.drew((args[0] if args else kwargs["query"]).shape)
        elif func in _NOISES:
            return self._constant(func, args, kwargs)
        elif func in _READS:
            self.seen.read()
        return func(*args, **kwargs)

    def _constant(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Array:
        state, self.seen.noise = backend.random_state(), True
        result = func(*args, **kwargs)
        backend.set_random_state(state)  # a check tells other draws by the generator's moving
        if kwargs.get("generator") is None:
            self.seen.drew(result.shape)
        result.detach().fill_(round(self.seen.level) if func in _COINS else self.seen.level)
        return result


def outside_checkpoints() -> contextlib.AbstractContextManager[Any]:
    return torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: x)


def evaluating(layer: nn.Module) -> Overrides:
    return [((vars(layer), "training"), False)]


def tolerance(x: Array) -> float:
    if torch.is_autocast_enabled(x.device.type):
        return 0.08
    return 1e-3 if x.is_cpu else 0.02  # GPUs may use TF32
