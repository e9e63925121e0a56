"""Tensors, their host memory, and torch's generators."""

import ctypes
import functools
import operator
import types
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from pxmap.backends import dtypes
from pxmap.backends.protocol import Array, Output, Shape
from pxmap.backends.torch import private, resident

name = "torch"
copy = torch.clone
broadcast_to = torch.broadcast_to
concatenate = torch.cat
matcher = private.matcher
maximum = torch.maximum
minimum = torch.minimum
limit_threads = torch.set_num_threads

_describe = operator.attrgetter("shape", "dtype", "device")
_PLAIN = {torch.Tensor, torch.nn.Parameter}
_BITS = {1: torch.uint8, 2: torch.int16}


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return dtypes.by_name(str(dtype))


@functools.cache
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def signature(xs: Sequence[Array]) -> Hashable:
    return tuple(map(_describe, xs))


def dtype(x: Array) -> np.dtype:
    return _numpy_dtype(x.dtype)


def device(x: Array) -> str:
    return "cpu" if x.is_cpu else str(x.device)


def find_device(name: str) -> str:
    kind, _, index = name.partition(":")
    if kind == "cpu":
        return name
    count = gpu_count() if kind == "cuda" else int(torch.backends.mps.is_available())
    if int(index or 0) >= count:
        raise LookupError(f"torch {torch.__version__} finds {count} such devices")
    return f"{kind}:{index or (torch.cuda.current_device() if kind == 'cuda' else 0)}"


def gpu_count() -> int:
    return torch.cuda.device_count()


def select(device: str) -> None:
    if device.startswith("cuda"):
        torch.cuda.set_device(device)


def evaluate(xs: Sequence[Array]) -> None:
    """torch is not lazy."""


def host(x: Array) -> np.ndarray:
    wanted = _numpy_dtype(x.dtype)
    x = x.contiguous()
    if wanted.isbuiltin == 1:
        return x.numpy(force=True)
    # torch does not know numpy's bfloat16, so the bits travel as integers.
    return x.detach().view(_BITS[wanted.itemsize]).numpy(force=True).view(wanted)


def from_host(values: np.ndarray, device: str) -> Array:
    if not values.flags.writeable:
        values = values.copy()
    if values.dtype.isbuiltin == 2:
        x = torch.from_numpy(values.view(f"i{values.itemsize}")).view(_torch_dtype(values.dtype))
    else:
        x = torch.from_numpy(values)
    return x if device == "cpu" else x.to(device)


def output(shape: Shape, dtype: np.dtype, device: str) -> Output:
    # numpy asks for huge pages, so a large result costs far fewer page faults than torch.empty.
    values = np.empty(shape, dtype)
    return Output(values, lambda: from_host(values, device))


def pack(xs: Sequence[Array]) -> np.ndarray:
    if len(xs) == 1:  # flatten would return a view
        return host(xs[0]).flatten()
    return host(private.flatten(xs))


def bytes_of(xs: Sequence[Array]) -> Any:
    x = xs[0]
    if len(xs) > 1:
        x = torch.cat(xs) if x.dim() == 1 else private.flatten(xs)  # `cat` takes a third as long
    plain = type(x) is torch.Tensor and x.is_cpu and not (x.is_conj() or x.is_neg())
    if plain and x.is_contiguous() and (address := x.data_ptr()):
        return ctypes.string_at(address, x.nbytes)  # far quicker than a numpy view
    return host(x).tobytes()


@functools.cache
def _memory(itemsize: int) -> np.ndarray:
    """The process's memory: entry `n` is the item that starts at address `n + 1`."""
    layout = {"data": (1, True), "shape": (2**57,), "strides": (1,), "typestr": f"=u{itemsize}"}
    return np.asarray(types.SimpleNamespace(__array_interface__=layout | {"version": 3}))


def sample(xs: Sequence[Array], positions: np.ndarray) -> bytes:
    plain = _PLAIN.issuperset(map(type, xs)) and all(map(torch.Tensor.is_contiguous, xs))
    if plain and xs[0].is_cpu and (size := xs[0].itemsize) <= 8:
        # One lookup by address serves all the tensors. A torch call for each is far slower.
        addresses = list(map(torch.Tensor.data_ptr, xs))
        if all(addresses):
            return _memory(size)[positions * size + (np.array(addresses)[:, None] - 1)].tobytes()
    with torch.no_grad():
        return bytes_of(list(map(torch.take, xs, torch.from_numpy(positions))))


def unpack(flat: np.ndarray, like: Sequence[Array]) -> list[Array]:
    return resident.unpack(from_host(flat, device(like[0])), like)


def compact(x: Array) -> Array:
    return x.clone(memory_format=torch.contiguous_format)


def cast(x: Array, dtype: np.dtype) -> Array:
    wanted = _torch_dtype(dtype)
    return x if x.dtype is wanted else x.to(wanted)


def zeros(shape: Shape, like: Array) -> Array:
    return like.new_zeros(shape)


def sum_of_squares(xs: Sequence[Array]) -> Array:
    norms = [torch.linalg.vector_norm(x, dtype=_torch_dtype(dtypes.wide(dtype(x)))) for x in xs]
    return torch.stack([norm.to(xs[0].device) for norm in norms]).square().sum()


def all_finite(xs: Sequence[Array]) -> Array:
    return torch.stack([x.isfinite().all().to(xs[0].device) for x in xs]).all()


def detach(x: Array) -> Array:
    return x.detach()


def _generators() -> list[torch.Generator]:
    if torch.cuda.is_initialized():
        return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]
    return [torch.default_generator]


def random_state() -> Any:
    return [generator.get_state() for generator in _generators()]


def set_random_state(state: Any) -> None:
    for generator, saved in zip(_generators(), state, strict=False):
        generator.set_state(saved)


def random_bytes(state: Any) -> bytes:
    return b"".join([bytes_of([saved]) for saved in state])


def seed(seed: int) -> None:
    for generator in _generators():
        generator.manual_seed(seed)
