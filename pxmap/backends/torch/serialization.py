"""What must go with tensors, and with a call, when they move to another process."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from pxmap.backends import Array
from pxmap.backends.serialization import Serializer
from pxmap.backends.torch import modules
from pxmap.backends.torch.backend import backend

_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}


def _flag(owner: object, name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


_CUDNN, _MKLDNN, _MATMUL = torch.backends.cudnn, torch.backends.mkldnn, torch.backends.cuda.matmul
#: How to read and to write each setting of a process that changes results or their speed. The older
#: switches for precision come before `fp32_precision`, because writing them overwrites it.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], None]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (
        torch.get_deterministic_debug_mode,
        lambda mode: torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1),
    ),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    *(_flag(_CUDNN, name) for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *(_flag(x, "fp32_precision") for x in (_MATMUL, _CUDNN.conv, _CUDNN.rnn, _MKLDNN.matmul)),
]


def _read(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except RuntimeError:  # an older switch cannot be read once `fp32_precision` contradicts it
        return None


@functools.cache
def _autocast_devices() -> list[str]:
    return [
        kind
        for kind in ("cpu", backend.accelerator())
        if kind and torch.amp.is_autocast_available(kind)
    ]


class TorchSerializer(Serializer):
    def describe(self, x: Array) -> Any:
        cls = type(x)
        if cls not in (torch.Tensor, torch.nn.Parameter) or x.dtype not in _DTYPES:
            return None
        if x.layout is not torch.strided or x.is_meta or x.is_nested:
            return None
        return cls is not torch.Tensor, x.requires_grad

    def restore(self, values: np.ndarray, device: str, description: Any) -> Array:
        is_parameter, requires_grad = description
        x = backend.from_host(values, device)
        if is_parameter:
            return torch.nn.Parameter(x, requires_grad)
        return x.requires_grad_() if requires_grad else x

    def attachments(self, x: Array) -> dict[str, Any]:
        if x.requires_grad and x.is_leaf and x.grad is not None:
            return {**vars(x), "grad": x.grad}
        return x.__dict__

    def overwrite(self, x: Array, values: np.ndarray) -> np.ndarray | None:
        if x.is_cpu and x.is_contiguous() and not x.is_conj() and not x.is_neg():
            # torch's own copy would leave its threads spinning on the cores of the ranks.
            torch.autograd.graph.increment_version(x)
            return backend.host(x)
        x.detach().copy_(backend.from_host(values, "cpu"))
        return None

    def set_buffer(self, module: torch.nn.Module, path: str, value: Array) -> None:
        owner, _, name = path.rpartition(".")
        layer = module.get_submodule(owner)
        old = getattr(layer, name, None)
        setattr(layer, name, value if old is None else value.to(old.device))

    def reduce(self, obj: Any) -> Any:
        # A compiled function holds the compiler's state, so the plain one goes in its place.
        if getattr(obj, "__dict__", {}).get("_torchdynamo_wrapper_id") == id(obj):
            return next, (iter([obj._torchdynamo_orig_callable]),)
        return NotImplemented

    def prepare_generators(self, state: Any) -> None:
        """A state holds a GPU's generator only if the process that it came from had started one."""
        if (kind := backend.accelerator()) is None:
            return
        if len(state) > 1:
            torch.get_device_module(kind).get_rng_state()  # this starts the GPU here too
        else:  # its GPU would start from the last seed, which the CPU's state records
            torch.manual_seed(torch.Generator().set_state(state[0]).initial_seed())

    def modes(self) -> Any:
        kinds = filter(torch.is_autocast_enabled, _autocast_devices())
        casts = [(kind, torch.get_autocast_dtype(kind)) for kind in kinds]
        place = torch.get_default_device().type  # with no index, it means each rank's own GPU
        settings = [_read(get) for get, _ in _SETTINGS]
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), casts, place, settings

    @contextlib.contextmanager
    def entered(self, modes: Any) -> Iterator[None]:
        grad, inference, casts, place, settings = modes
        for (get, put), value in zip(_SETTINGS, settings, strict=True):
            if value is not None and value != _read(get):
                put(value)
        with contextlib.ExitStack() as stack:
            if place != torch.get_default_device().type:
                stack.enter_context(torch.device(place))
            if inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(grad))
            for kind, dtype in casts:
                stack.enter_context(torch.autocast(kind, dtype))
            yield

    def reduce_without_values(self, weight: Array) -> Any:
        return _without_values, (tuple(weight.shape), weight.dtype, weight.requires_grad)

    def mark_donated(self, x: Array, reason: str) -> None:
        modules.forbid(x, reason)


def _without_values(shape: tuple[int, ...], dtype: torch.dtype, requires_grad: bool) -> Array:
    return torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad)


SERIALIZER = TorchSerializer()
