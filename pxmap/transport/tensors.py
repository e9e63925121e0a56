"""Tensors that stay on their device, through a torch process group such as NCCL's or Gloo's.

A gradient is summed by the library. Everything else moves as bytes and is reduced by torch, in rank
order, so dtypes that the library lacks need no special case. On an accelerator, every call only
queues work on the current stream: nothing here waits for the device.
"""

import collections
import ctypes
import dataclasses
import functools
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from pxmap.errors import RankError, UsageError
from pxmap.runtime import runtime
from pxmap.transport import gloo
from pxmap.transport.base import Buffer, Buffers, Channel, Layered
from pxmap.transport.base_world import DEVICE_THREAD, BaseWorld, Worker
from pxmap.transport.reduction import Reduction

_ON_ERROR = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_LOOK_SECONDS, _REPORT_SECONDS = 0.05, 3


def process_group(store: dist.Store, index: int, size: int, device: str) -> dist.ProcessGroup:
    """A group of the kind that torch has registered for an accelerator, such as NCCL's."""
    name = dist.Backend.default_device_backend_map[torch.device(device).type].upper()
    create = getattr(dist, f"ProcessGroup{name}", None) or dist.Backend._plugins[name].creator_fn
    # torch's own watchdog would end the process with SIGABRT. Each group reads this as it is made.
    before, os.environ[_ON_ERROR] = os.environ.get(_ON_ERROR), "0"
    try:
        return create(store, index, size, gloo.NEVER)
    finally:
        os.environ.pop(_ON_ERROR) if before is None else os.environ.update({_ON_ERROR: before})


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


@dataclasses.dataclass
class _Queued:
    """A call on a device, between two events of its stream. It has no `end` while it is issued."""

    call: tuple[str, str, None]
    ranks: Sequence[int]
    timeout: float
    start: torch.Event
    end: torch.Event | None = None

    def late(self) -> Sequence[int]:
        if self.end and self.end.query():
            return ()
        time.sleep(_LOOK_SECONDS)  # looking often would take the GIL from the thread that computes
        return self.ranks


class _Watchdog:
    """Gives a group's queued calls their deadlines, since the host does not wait for them."""

    def __init__(self, world: BaseWorld, group: dist.ProcessGroup, device: torch.device) -> None:
        self.world, self.group, self.device = world, group, device
        self.queued = collections.deque[_Queued]()
        threading.Thread(target=self._watch, name=DEVICE_THREAD, daemon=True).start()
        world.before_exit.append(self._drain)
        # `shutdown` would wait for all ranks, and so hide a rank that left early.
        world.after_exit.append(group.abort)

    def _wait(self, call: _Queued) -> None:
        runtime.thread.call = call.call
        self.world.wait(call.late, call.timeout)

    def _drain(self) -> None:
        for call in [] if runtime.stall else self.queued.copy():
            self._wait(call)

    def _watch(self) -> None:
        torch.accelerator.set_device_index(self.device.index or 0)
        try:
            while threading.main_thread().is_alive():
                time.sleep(_LOOK_SECONDS)
                while self.queued and self.queued[0].start.query():  # no time counts before that
                    self._wait(self.queued[0])
                    self.queued.popleft()
        except RankError as error:
            if runtime.stall is not error.args[0]:  # an earlier one's report may end the job
                time.sleep(_REPORT_SECONDS)
            if threading.main_thread().is_alive():  # or else `_drain` has the same wait
                self._interrupt(error.with_traceback(None))

    def _interrupt(self, error: RankError) -> None:
        """Raise in the main thread before it can use the garbage that aborted calls leave."""
        raised, main = threading.Event(), ctypes.c_ulong(threading.main_thread().ident or 0)

        class Maker(RankError):
            """Python takes only a class, which it calls once the thread runs bytecode again."""

            def __new__(cls) -> Any:
                raised.set()
                return error

        ctypes.pythonapi.PyThreadState_SetAsyncExc(main, ctypes.py_object(Maker))
        Worker().submit(self.group.abort)
        if not raised.wait(_REPORT_SECONDS):  # nothing frees a host that is still connecting
            self.world.fail(RankError, error, None)


class TensorTransport(Layered):
    on_device = True
    xp = torch

    def __init__(
        self, world: BaseWorld, messages: Channel, purpose: str, device: str, one_host: bool
    ) -> None:
        super().__init__(messages)
        self.world, self.device = world, torch.device(device)
        store, address = gloo.open_store(world, messages, purpose, one_host)
        if self.device.type != "cpu":
            self.name, self.piece_bytes = "nccl", 2**28 // self.size // 4096 * 4096
            self.group = process_group(store, self.index, self.size, device)
            self.is_async, self._watchdog = True, _Watchdog(world, self.group, self.device)
        else:
            self.name, self.piece_bytes = "gloo", 2**22
            connect = functools.partial(gloo.gloo_group, store, self.index, self.size, address)
            self.group = world.with_deadline(connect, messages.ranks, self.timeout)
            self._worker = Worker()

    def _call(self, method: str, *args: object, peers: Sequence[int] = ()) -> None:
        """One call of the process group, which needs `peers`, or else all ranks."""
        start = functools.partial(getattr(self.group, method), *args)
        ranks = [self.messages.ranks[r] for r in peers or self.messages.peers]
        if not self.is_async:
            return gloo.wait(self.world, self._worker.submit(start().wait), ranks, self.timeout)
        call = _Queued((*runtime.thread.call[:2], None), ranks, self.timeout, self._event())
        self._watchdog.queued.append(call)
        try:
            start().wait()  # the current stream waits for the library's; the host goes on
        except RuntimeError as error:
            if "invalid device ordinal" not in str(error):
                raise
            raise UsageError(
                "NCCL cannot reach the GPU of another rank on this host. Slurm's --gpus-per-task "
                "hides each task's GPU from the others: use --gpus-per-node, or --gpu-bind=none."
            ) from error
        finally:
            call.end = self._event()

    def _event(self) -> torch.Event:
        event = torch.Event(self.device)
        event.record(torch.accelerator.current_stream(self.device))
        return event

    def _all_to_all(self, sends: Buffers, sizes: list[int]) -> list[torch.Tensor]:
        """The bytes from each rank, of which there are `sizes`. This rank's own do not travel."""
        parts = [_bytes(x[:0] if r == self.index else x) for r, x in enumerate(sends)]
        sizes[self.index] = 0
        outgoing = parts[1 - self.index] if self.size == 2 else torch.cat(parts)
        incoming = outgoing.new_empty(sum(sizes))
        self._call("alltoall_base", incoming, outgoing, sizes, list(map(len, parts)))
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
        for x in filter(len, buffers):
            self._call("send" if sending else "recv", [_bytes(x)], peer, 0, peers=[peer])

    def all_gather(self, own: Buffer, recvs: Buffers) -> None:
        if len(set(map(len, recvs))) > 1:  # each part is broadcast straight into its place
            recvs[self.index].copy_(own)
            for root, x in enumerate(recvs):
                if len(x):
                    self._call("broadcast", _bytes(x), root)
        elif len(own):
            # Given a list, the library would gather into a buffer of its own, and then copy.
            joined = _joined(recvs)
            gathered = own.new_empty(len(own) * self.size) if joined is None else joined
            self._call("_allgather_base", _bytes(gathered), _bytes(own))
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
        self._call("allreduce", [total])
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
        self._call("_reduce_scatter_base", total, source)
        _conclude(total if fits else total[: len(out)], out, reduction)


def _conclude(total: Buffer, out: Buffer, reduction: Reduction) -> None:
    if reduction.divisor != 1:
        total.div_(reduction.divisor)
    if total is not out:
        out.copy_(total)
