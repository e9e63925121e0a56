"""Tensors that stay on their device, through a torch process group such as NCCL's or Gloo's.

A gradient is summed by the library. Everything else moves as bytes and is reduced by torch, in rank
order, so dtypes that the library lacks need no special case. On an accelerator, every call only
queues work on the current stream: nothing here waits for the device.
"""

import datetime
import functools
import os

import torch
import torch.distributed as dist

from pxmap.transport import gloo
from pxmap.transport.base import Buffer, Buffers, Channel, Layered
from pxmap.transport.base_world import BaseWorld
from pxmap.transport.reduction import Reduction


def process_group(
    store: dist.Store, index: int, size: int, device: str, timeout: float
) -> dist.ProcessGroup:
    """A group of the kind that torch has registered for an accelerator, such as NCCL's."""
    name = dist.Backend.default_device_backend_map[torch.device(device).type].upper()
    built_in = getattr(dist, f"ProcessGroup{name}", None)
    create = built_in or dist.Backend._plugins[name].creator_fn
    return create(store, index, size, datetime.timedelta(seconds=min(timeout, 365 * 86400)))


def identity(device: str) -> bytes:
    """What two ranks have in common exactly when they share a GPU; empty for the CPU."""
    if device == "cpu":
        return b""
    card = torch.get_device_module(device).get_device_properties(device).uuid
    return f"{card}{os.environ.get('NCCL_HOSTID', '')}".encode()  # NCCL compares the hosts too


def _bytes(x: torch.Tensor) -> torch.Tensor:
    # A tensor of one element counts as contiguous whatever its stride, but `view` wants 1.
    return x.as_strided(x.shape, (1,)).view(torch.uint8)


def _joined(runs: Buffers) -> torch.Tensor | None:
    """One tensor over runs of equal length, if they lie end to end in one allocation."""
    first, memory = runs[0], runs[0].untyped_storage().data_ptr()
    if all(
        len(run) == len(first)
        and run.untyped_storage().data_ptr() == memory
        and run.storage_offset() == first.storage_offset() + r * len(first)
        for r, run in enumerate(runs)
    ):
        return first.as_strided((len(first) * len(runs),), (1,))
    return None


class TensorTransport(Layered):
    on_device = True
    xp = torch

    def __init__(
        self, world: BaseWorld, messages: Channel, purpose: str, device: str, one_host: bool
    ) -> None:
        super().__init__(messages)
        self.world, self.device = world, torch.device(device)
        store = gloo.open_store(world, messages, purpose, one_host)
        if self.device.type != "cpu":
            self.name, self.piece_bytes = "nccl", 2**28 // self.size // 4096 * 4096
            self.group = process_group(store, self.index, self.size, device, self.timeout)
            self.is_async = True
            world.before_exit.append(self.group.shutdown)
        else:
            self.name, self.piece_bytes = "gloo", 2**22
            connect = functools.partial(gloo.gloo_group, store, self.index, self.size, one_host)
            self.group = world.with_deadline(connect, messages.ranks, self.timeout)
            self._waiter = gloo.Waiter()

    def _wait(self, *works: dist.Work) -> None:
        if self.is_async:
            for work in works:
                work.wait()  # the current stream waits for the library's; the host goes on
        else:
            peers = [self.messages.ranks[r] for r in self.messages.peers]
            gloo.wait(self.world, self._waiter.submit(works), peers, self.timeout)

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

    def transfer(self, peer: int, buffers: Buffers, sending: bool) -> None:
        call = self.group.send if sending else self.group.recv
        self._wait(*[call([_bytes(x)], peer, 0) for x in buffers if len(x)])

    def all_gather(self, own: Buffer, recvs: Buffers) -> None:
        if len(set(map(len, recvs))) > 1:  # each part is broadcast straight into its place
            recvs[self.index].copy_(own)
            parts = [(root, _bytes(x)) for root, x in enumerate(recvs) if len(x)]
            self._wait(*[self.group.broadcast(x, root) for root, x in parts])
        elif len(own):
            # Given a list, the library would gather into a buffer of its own, and then copy.
            joined = _joined(recvs)
            gathered = own.new_empty(len(own) * self.size) if joined is None else joined
            self._wait(self.group._allgather_base(_bytes(gathered), _bytes(own)))
            if joined is None:
                for target, values in zip(recvs, gathered.split(len(own)), strict=True):
                    target.copy_(values)

    def _term(self, source: Buffer, reduction: Reduction) -> Buffer:
        """This rank's term of a sum. Libraries would round a sum of half types at every step."""
        term = source.float() if source.itemsize < 4 else source
        weight = reduction.weights[self.index] if reduction.weights else 1
        return term if weight == 1 else term * weight if weight else torch.zeros_like(term)

    def all_reduce(self, source: Buffer, out: Buffer, reduction: Reduction) -> None:
        if not (reduction.any_order and source.is_floating_point() and len(source)):
            return super().all_reduce(source, out, reduction)
        total = self._term(source, reduction)
        if total is source and out is not source:
            total = out.copy_(source)
        self._wait(self.group.allreduce([total]))
        _conclude(total, out, reduction)

    def reduce_scatter(self, sends: Buffers, out: Buffer, reduction: Reduction) -> None:
        longest = max(map(len, sends))
        # Gloo's own is an all-reduce, which moves twice the bytes.
        if not (self.is_async and reduction.any_order and out.is_floating_point() and longest):
            return super().reduce_scatter(sends, out, reduction)
        source = _joined(sends)
        if source is None:  # the library needs runs of one length
            source = out.new_zeros(self.size, longest)
            for row, run in zip(source, sends, strict=True):
                row[: len(run)] = run
        source = self._term(source.view(-1), reduction)
        fits = source.dtype == out.dtype and len(out) == longest
        total = out if fits else source.new_empty(longest)
        self._wait(self.group._reduce_scatter_base(total, source))
        _conclude(total if fits else total[: len(out)], out, reduction)


def _conclude(total: Buffer, out: Buffer, reduction: Reduction) -> None:
    if reduction.divisor != 1:
        total.div_(reduction.divisor)
    if total is not out:
        out.copy_(total)
