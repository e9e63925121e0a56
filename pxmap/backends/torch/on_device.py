"""torch's buffers for a transport that takes tensors: they never leave their device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from pxmap.backends.torch import private
from pxmap.backends.types import Array, Output, Shape

T = TypeVar("T")
Queue: TypeAlias = Callable[[Callable[[], Any]], Callable[[], Any]]
_side_stream = functools.cache(torch.Stream)


def fork(device: str, side: torch.Stream | None = None) -> Queue:
    """A function with which any thread queues work on another stream, by default a new one.

    The work follows all that the current stream has been given by now. Queuing returns the function
    that gives its result, and makes the caller's stream wait for it. The host waits for nothing.
    """
    stream = torch.Stream(device) if side is None else side
    stream.wait_stream(torch.accelerator.current_stream(device))

    def queue(work: Callable[[], T]) -> Callable[[], T]:
        with stream:
            result = work()
        done = stream.record_event()

        def wait(_held: object = work) -> T:
            torch.accelerator.current_stream(device).wait_event(done)
            return result

        return wait

    return queue


def beside(device: str, work: Callable[[], T]) -> Callable[[], T]:
    """`fork`, and queue `work` at once on the one side stream.

    torch reuses freed memory at once, but only on the stream that took it. `work` is held until the
    wait, with the tensors that it reads, and what it allocates is reused only by later work here,
    which in turn follows every use of it. So no tensor needs to be `borrowed`.
    """
    return fork(device, _side_stream(device))(work)


def borrowed(xs: list[Array]) -> list[Array]:
    """Another stream's tensors. Their memory is not reused until the current one is done too."""
    for x in xs:
        x.record_stream(torch.accelerator.current_stream(x.device))
    return xs


def when_reached(xs: Sequence[Array], note: Callable[[], None]) -> None:
    """Call `note` whenever a backward pass has a gradient for one of these tensors."""
    for x in xs:
        if x.requires_grad:
            x.register_hook(lambda grad: None if grad is None else note())


def host(x: Array) -> Array:
    return x.detach().resolve_conj().resolve_neg().contiguous()


def output(shape: Shape, dtype: np.dtype, device: str) -> Output:
    values = torch.empty(shape, dtype=getattr(torch, dtype.name), device=device)
    return Output(values, lambda: values)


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
