"""torch's buffers for a transport that takes tensors: they never leave their device."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch

from pxmap.backends.torch import private
from pxmap.backends.types import Array, Output, Shape

T = TypeVar("T")
_side_stream = functools.cache(torch.Stream)


def beside(device: str, work: Callable[[], T]) -> Callable[[], T]:
    """Queue `work` on the side stream, after all that the accelerator has been given so far.

    The function that is returned gives the result, and makes the current stream wait for it. The
    host waits for nothing. torch reuses freed memory at once, but only on the stream that took it.
    So `work` is held until the wait, with the tensors that it reads, and what it allocates is
    reused only by later work here, which in turn follows every use of it.
    """
    side = _side_stream(device)
    side.wait_stream(torch.accelerator.current_stream(device))
    with side:
        result = work()
    done = side.record_event()

    def wait(_held: object = work) -> T:
        torch.accelerator.current_stream(device).wait_event(done)
        return result

    return wait


def host(x: Array) -> Array:
    return x.detach().resolve_conj().resolve_neg().contiguous()


def output(shape: Shape, dtype: np.dtype, device: str) -> Output:
    values = torch.empty(shape, dtype=getattr(torch, dtype.name), device=device)
    return Output(values, lambda: values)


def fork(xs: Sequence[Array]) -> tuple[list[Array], torch.Stream]:
    """Copies, and a new stream that may use them while the current one goes on."""
    copies, stream = [x.detach().clone() for x in xs], torch.Stream(xs[0].device)
    return _hand_over(copies, torch.accelerator.current_stream(stream.device), stream), stream


def join(stream: torch.Stream, xs: list[Array]) -> list[Array]:
    """The results of that stream, for the current one."""
    return _hand_over(xs, stream, torch.accelerator.current_stream(stream.device))


def _hand_over(xs: list[Array], source: torch.Stream, target: torch.Stream) -> list[Array]:
    target.wait_stream(source)
    for x in xs:
        x.record_stream(target)  # or the allocator could reuse its memory too soon
    return xs


def pack(xs: Sequence[Array]) -> Array:
    if len(xs) == 1:  # flatten would return a view
        return host(xs[0]).flatten().clone()
    return host(private.flatten(xs))


def unpack(flat: Array, like: Sequence[Array]) -> list[Array]:
    parts = private.unflatten(flat, like)
    if all(map(torch.numel, like)):
        return parts
    pairs = zip(parts, like, strict=True)
    return [part.reshape(x.shape) for part, x in pairs]  # empty ones came back 1-D


def joined(xs: Sequence[Array], byte_offsets: list[int], size: int) -> Array | None:
    """One vector over the memory of `xs`, if they lie at these offsets in one allocation."""
    first = xs[0]
    end = (first.storage_offset() + size) * first.itemsize
    places = map(first.data_ptr().__rsub__, map(torch.Tensor.data_ptr, xs))
    if (
        end <= first.untyped_storage().nbytes()
        and not (first.requires_grad or first.is_complex())  # `conj` keeps the address
        and list(places) == byte_offsets
        and all(map(torch.Tensor.is_contiguous, xs))
    ):
        return first.as_strided((size,), (1,))
    return None
