"""MLX's layers, to be split. The names are described in `backends/linears.py`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from pxmap.backends.linears import READS, Anatomy, Call, Dims, Overrides, Parts, TrialLog
from pxmap.backends.mlx.backend import backend
from pxmap.backends.mlx.modules import _ClassOf
from pxmap.backends.types import Array

no_grad = no_autocast = outside_checkpoints = contextlib.nullcontext

# Counted from the end, because a mixture stacks its experts' weights.
_LINEAR = dict.fromkeys(("weight", "scales", "biases"), Dims(-2, -1)) | {"bias": Dims(-1)}
_LORA = {"lora_a": Dims(inputs=0), "lora_b": Dims(1)}
_ADAPTERS = {
    "LoRALinear": _LORA,
    "DoRALinear": _LORA | {"m": Dims(0)},
    "LoRASwitchLinear": _LORA | {"lora_a": Dims(inputs=2)},
}


def walk(module: nn.Module) -> dict[str, Any]:
    return dict(sorted(module.named_modules(), key=lambda pair: pair[0]))


def table(layer: nn.Module) -> dict[str, Any]:
    return layer


def _mlx_lm_class(layer: nn.Module) -> str:
    """The class of mlx-lm whose call the layer has, if any."""
    call = method(layer)
    inside = getattr(call, "__module__", "").startswith("mlx_lm.")
    return getattr(call, "__qualname__", "").partition(".")[0] if inside else ""


def anatomy(layer: Any) -> Anatomy | None:
    call, name = method(layer), _mlx_lm_class(layer)
    if name in _ADAPTERS and (base := anatomy(layer["linear"])):
        weights = {f"linear.{key}": dims for key, dims in base.weights.items()} | _ADAPTERS[name]
        # DoRA divides by a norm over all inputs.
        return base._replace(
            kind="Compound", weights=weights, unit=0 if "m" in layer else base.unit
        )
    if call is nn.Linear.__call__:
        return Anatomy("Linear", _LINEAR, *layer["weight"].shape)
    embeds = call in (nn.Embedding.__call__, nn.QuantizedEmbedding.__call__)
    if embeds or call is nn.QuantizedLinear.__call__ or name.endswith("SwitchLinear"):
        unit = layer.group_size if "scales" in layer else 1
        outputs, groups = layer.get("scales", layer["weight"]).shape[-2:]
        return Anatomy("Embedding" if embeds else "Compound", _LINEAR, outputs, groups * unit, unit)
    return None


def wrapped(layer: nn.Module) -> list[str]:
    return ["embedding"] if _mlx_lm_class(layer) == "LoRAEmbedding" else []


def method(layer: nn.Module) -> Callable[..., Any] | None:
    return type(layer).__call__ if callable(layer) else None


def replacing(
    layer: nn.Module, call: Callable[..., Any], as_linear: Callable[..., Any] | None = None
) -> Overrides:
    methods = {"__call__": _as_method(call)}
    if as_linear:
        methods["as_linear"] = _as_method(as_linear)
    return [((_ClassOf(layer), None), type(type(layer).__name__, (type(layer),), methods))]


def wrapping(layer: nn.Module, wrapper: Callable[..., Any]) -> Overrides:
    forward = functools.partial(type(layer).__call__, layer)
    return replacing(layer, lambda _, /, *args, **kwargs: wrapper(forward, *args, **kwargs))


def _as_method(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: fn(*args, **kwargs)


def unfused(layer: nn.Module) -> Overrides:
    return []


def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    return x @ weight.T if bias is None else mx.addmm(bias, x, weight.T)


def lookup(layer: nn.Module, forward: Call, start: int, count: int, add: Call, /, x: Any) -> Array:
    ids = mx.stop_gradient(mx.array(x).astype(mx.int32))
    ids = mx.where(ids < 0, ids + count, ids) - start
    here = (ids >= 0) & (ids < len(layer["weight"]))
    return add(mx.where(here[..., None], forward(mx.where(here, ids, 0)), 0))


def stand_in(local: Array, parts: Parts) -> Array:
    return parts.join(local)  # MLX's functions take nothing in place of an array


def part(x: Array, dim: int) -> None:
    return None


def whole(x: Any) -> Any:
    return x


def stamp(x: Array) -> Any:
    # `x += 1` keeps the Python object, but never the memory.
    backend.evaluate([x])
    return np.asarray(x.view(mx.uint16) if x.dtype == mx.bfloat16 else x).ctypes.data


def replica(x: Array) -> Array:
    # A gradient inside another one walks through `stop_gradient`, and unmarks the outer one's
    # arrays on its way. Those would then be cut from the graph, and get a gradient of zero.
    return backend.from_host(np.array(backend.host(x)), backend.device(x))


@contextlib.contextmanager
def observing(seen: TrialLog) -> Iterator[None]:
    def dropout(real: Callable[..., Array], layer: nn.Module, x: Array) -> Array:
        if layer._p_1 != 1:  # the share that is kept; nothing public has it
            seen.drew(x.shape, layer.training)
        return real(layer, x)

    def noise(real: Callable[..., Array], *args: Any, **kwargs: Any) -> Array:
        state, seen.noise = backend.random_state(), True
        x = real(*args, **kwargs)
        backend.set_random_state(state)  # a check tells other draws by the generator's moving
        if kwargs.get("key") is None:
            seen.drew(x.shape)
        return mx.full(x.shape, round(seen.level) if x.dtype == mx.bool_ else seen.level, x.dtype)

    def read(real: Callable[..., Any], x: Array) -> Any:
        seen.read()
        return real(x)

    stand_ins: list[tuple[Any, str, Callable[..., Any]]] = [
        *((cls, "__call__", dropout) for cls in (nn.Dropout, nn.Dropout2d, nn.Dropout3d)),
        *((mx.random, name, noise) for name in ("uniform", "normal", "bernoulli")),
        *((mx.array, name, read) for name in READS),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in stand_ins:
            real = getattr(owner, name)
            stack.callback(setattr, owner, name, real)
            setattr(owner, name, _as_method(functools.partial(stand_in, real)))
        yield


def evaluating(layer: nn.Module) -> Overrides:
    return [((vars(layer), "_training"), False)]


def tolerance(x: Array) -> float:
    return 1e-3 if mx.default_device() == mx.cpu else 0.02  # GPUs may use TF32
