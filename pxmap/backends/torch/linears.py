"""torch's layers, to be split. The names are described in `backends/linears.py`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from pxmap.backends.linears import READS, Anatomy, Call, Dims, Overrides, Parts, TrialLog
from pxmap.backends.torch import private, stand_ins, trials
from pxmap.backends.torch.backend import backend
from pxmap.backends.types import Array

linear = F.linear
no_grad = torch.no_grad
no_autocast = private.no_autocast
table = private.parameter_table
whole, part = stand_ins.whole, stand_ins.part

_LINEAR = {"weight": Dims(0, 1), "bias": Dims(0)}
_LORA = {
    "lora_A.*.weight": Dims(inputs=1),
    "lora_B.*.weight": Dims(0),
    "lora_B.*.bias": Dims(0),
    "lora_magnitude_vector.*.weight": Dims(0),
}
_COINS = (torch.bernoulli, torch.Tensor.bernoulli, torch.Tensor.bernoulli_)
_NOISES = (
    *(torch.rand, torch.rand_like, torch.randn, torch.randn_like, torch.normal),
    *(torch.Tensor.uniform_, torch.Tensor.normal_, torch.Tensor.exponential_, *_COINS),
)
_READS = tuple(getattr(torch.Tensor, name) for name in READS)


def walk(module: nn.Module) -> dict[str, Any]:
    return dict(module.named_modules(remove_duplicate=False))


def _origin(layer: nn.Module) -> str:
    """Where its forward pass is defined, so that no optional library has to be imported."""
    forward = type(layer).forward
    return f"{getattr(forward, '__module__', '')}.{getattr(forward, '__qualname__', '')}"


def anatomy(layer: nn.Module) -> Anatomy | None:
    origin = _origin(layer)
    if origin == "peft.tuners.lora.layer.Linear.forward":
        return _lora(layer)
    if "is_concatenated" in vars(layer):  # transformers describes all of its experts alike
        return _experts(layer)
    if (weight := table(layer).get("weight")) is None:  # a parametrization may compute it
        return None
    if type(layer).forward is nn.Linear.forward:
        return Anatomy("Linear", _LINEAR, *weight.shape)
    if isinstance(layer, nn.Embedding) and layer.max_norm is None and not layer.scale_grad_by_freq:
        return Anatomy("Embedding", {"weight": Dims(0)}, *weight.shape)
    if origin.startswith("transformers.") and origin.endswith(".Conv1D.forward"):
        return Anatomy("Conv1D", _LINEAR | {"weight": Dims(1, 0)}, *weight.shape[::-1])
    return None


def _lora(layer: Any) -> Anatomy | None:
    base = anatomy(layer.base_layer)
    variants = {type(x).__name__ for x in layer.lora_variant.values()}
    if not base or variants - {"DoraLinearVariant"}:
        return None
    weights = {f"base_layer.{key}": dims for key, dims in base.weights.items()} | _LORA
    # DoRA divides by a norm over all inputs.
    return base._replace(kind="Compound", weights=weights, unit=0 if variants else base.unit)


def _experts(layer: Any) -> Anatomy | None:
    up, own = "gate_up_proj" if layer.has_gate else "up_proj", table(layer)
    if layer.has_post_expert_norm or up not in own or "down_proj" not in own:
        return None
    outputs, inputs = (2, 1) if layer.is_transposed else (1, 2)
    blocks = 2 if layer.has_gate and layer.is_concatenated else 1
    weights = {up: Dims(outputs, None, blocks), f"{up}_bias": Dims(1, None, blocks)}
    weights |= {"down_proj": Dims(inputs=inputs), "down_proj_bias": Dims()}
    hidden = own["down_proj"].shape[inputs]
    interleaved = layer.has_gate and not layer.is_concatenated  # and pairs must stay together
    return Anatomy("Experts", weights, hidden, hidden, 2 if interleaved else 1)


def wrapped(layer: Any) -> list[str]:
    if _origin(layer) == "peft.tuners.lora.layer.Embedding.forward" and not layer.lora_variant:
        return ["base_layer"]
    if type(layer).__name__ == "ModulesToSaveWrapper":
        return ["original_module", *(f"modules_to_save.{name}" for name in layer.modules_to_save)]
    return []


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


def lookup(
    layer: nn.Embedding, forward: Call, start: int, count: int, add: Call, /, *args: Any, **kw: Any
) -> Array:
    with _LookupMode(layer.weight, start, count, add):
        return forward(*args, **kw)


class _LookupMode(torch.overrides.TorchFunctionMode):
    """Replaces only the lookup, so that a subclass may shift the ids or scale the rows."""

    def __init__(self, weight: Array, start: int, count: int, add: Call) -> None:
        super().__init__()
        self.weight, self.start, self.count, self.add = weight, start, count, add

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.embedding or args[1] is not self.weight:
            return func(*args, **(kwargs or {}))
        (ids, weight), padding, start = args, kwargs["padding_idx"], self.start
        F.embedding(ids, weight.new_empty(self.count, 1))  # every rank refuses an id out of range
        stop = start + len(weight)
        elsewhere = (ids < start) | (ids >= stop)
        padding = padding - start if padding is not None and start <= padding < stop else None
        rows = F.embedding((ids - start).masked_fill(elsewhere, 0), weight, padding)
        return self.add(rows.masked_fill(elsewhere.unsqueeze(-1), 0))


def stand_in(local: Array, parts: Parts) -> Array:
    if backend.inside_function_transform() or backend.watched_by_compiler():
        return parts.join(local)
    return stand_ins.stand_in(local, parts)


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
