"""Tensors that stay on their device, through a torch process group: NCCL on CUDA, Gloo on CPU.

Data moves as bytes and is reduced by torch, so dtypes that NCCL lacks need no special case. On
CUDA, every call only queues work on the current stream: nothing here waits for the device.
"""

import contextlib
import datetime
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from pxmap.transport import gloo
from pxmap.transport.base import Buffer, Buffers, Channel, Transport
from pxmap.transport.base_world import BaseWorld
from pxmap.transport.reduction import Reduction


def identity(device: str) -> bytes:
    """What two ranks have in common exactly when they share a GPU; empty for the CPU."""
    if device == "cpu":
        return b""
    return str(torch.get_device_module(device).get_device_properties(device).uuid).encode()


def process_group(store: dist.Store, index: int, size: int, device: str, timeout: float) -> Any:
    """A group of the kind that torch has registered for an accelerator, such as NCCL's."""
    name = dist.Backend.default_device_backend_map[torch.device(device).type].upper()
    built_in = getattr(dist, f"ProcessGroup{name}", None)
    create = built_in or dist.Backend._plugins[name].creator_fn
    return create(store, index, size, datetime.timedelta(seconds=min(timeout, 365 * 86400)))


def _bytes(x: torch.Tensor) -> torch.Tensor:
    # A tensor of one element counts as contiguous whatever its stride, but `view` wants 1.
    return x.as_strided(x.shape, (1,)).view(torch.uint8)


class TensorTransport(Transport):
    on_device = True
    xp = torch

    def __init__(
        self, world: BaseWorld, messages: Channel, purpose: str, device: str, one_host: bool
    ) -> None:
        self.world, self.messages, self.device = world, messages, torch.device(device)
        self.index, self.size, self.timeout = messages.index, messages.size, messages.timeout
        store = gloo.open_store(world, messages, purpose, one_host)
        self.is_async = self.device.type != "cpu"
        if self.is_async:
            self.name, self.piece_bytes = "nccl", 2**28 // self.size // 4096 * 4096
            self.group = process_group(store, self.index, self.size, device, self.timeout)
            world.before_exit.append(self.group.shutdown)
        else:
            self.name, self.piece_bytes = "gloo", 2**22
            connect = functools.partial(gloo.gloo_group, store, self.index, self.size, one_host)
            self.group = world.with_deadline(connect, messages.ranks, self.timeout)
            self._waiter = gloo.Waiter()
        self._side = torch.Stream(self.device) if self.is_async else None

    def _wait(self, work: Any) -> None:
        if self.is_async:
            work.wait()  # the current stream waits for NCCL's; the host goes on
        else:
            peers = [self.messages.ranks[r] for r in self.messages.peers]
            gloo.wait(self.world, self._waiter.submit([work]), peers, self.timeout)

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        if self._side:
            self._side.wait_stream(torch.accelerator.current_stream(self.device))
        with self._side or contextlib.nullcontext():
            yield

    def wait_stream(self) -> None:
        if self._side:
            torch.accelerator.current_stream(self.device).wait_stream(self._side)

    def share(self, note: bytes) -> list[bytes]:
        return self.messages.share(note)

    def _all_to_all(self, sends: Buffers, sizes: list[int]) -> list[torch.Tensor]:
        """The bytes from each rank, of which there are `sizes`. This rank's own do not travel."""
        parts = [_bytes(x[:0] if r == self.index else x) for r, x in enumerate(sends)]
        sizes[self.index] = 0
        outgoing = parts[1 - self.index] if self.size == 2 else torch.cat(parts)
        incoming = outgoing.new_empty(sum(sizes))
        self._wait(self.group.alltoall_base(incoming, outgoing, sizes, list(map(len, parts))))
        return list(incoming.split(sizes))

    def swap(self, sends: Buffers) -> list[Buffer]:
        own = sends[self.index]
        arrived = self._all_to_all(sends, [own.nbytes] * self.size)
        return [own if r == self.index else x.view(own.dtype) for r, x in enumerate(arrived)]

    def exchange(self, sends: Buffers, recvs: Buffers) -> None:
        arrived = self._all_to_all(sends, [x.nbytes for x in recvs])
        arrived[self.index] = _bytes(sends[self.index])
        for target, values in zip(recvs, arrived, strict=True):
            _bytes(target).copy_(values)

    def all_gather(self, own: Buffer, recvs: Buffers) -> None:
        if len(set(map(len, recvs))) > 1:
            self.exchange([own] * self.size, recvs)
        elif len(own):
            self._wait(self.group.allgather([list(map(_bytes, recvs))], [_bytes(own)]))

    def in_any_order(self, source: Buffer, out: Buffer, reduction: Reduction) -> None:
        # The libraries would round a sum of halves at every step.
        if source.dtype not in (torch.float32, torch.float64) or not len(source):
            return self.all_reduce(source, out, reduction)
        weight = reduction.weights[self.index] if reduction.weights else 1
        if not weight:
            out.zero_()
        elif weight != 1 or out is not source:
            torch.mul(source, weight, out=out)
        self._wait(self.group.allreduce([out]))
        if reduction.divisor != 1:
            out.div_(reduction.divisor)
