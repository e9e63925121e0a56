"""A process group for the simulated device that treats the host as NCCL's does.

A call is only queued, and Gloo then moves the values. A group's first call and its `shutdown` hold
the host until all of its ranks have come. All groups share one queue, so ranks that issue their
collectives in different orders deadlock, as they may on GPUs.
"""

import concurrent.futures
import functools
import os

import simulated_device
import torch
import torch.distributed as dist
from torch.utils import _pytree

from pxmap.transport.base_world import Worker
from pxmap.transport.process_groups import LOOPBACK, gloo_group

#: This rank's calls in all groups, as (the group's number, the method, the bytes of its input).
calls = []
_groups = []


class Work:
    def __init__(self, future):
        self.is_completed = future.done

    def wait(self, timeout=None):
        """Only the stream waits, and the device already keeps each tensor's uses in order."""
        return True


def _queued(name, source):
    """c10d's method `name`, whose argument number `source` is what this rank sends."""

    def method(self, *args):
        if not self.used:
            self.used = True
            self._meet("first call")
        tensors = [x for x in _pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
        if not all(x.device.type == "sim" and x.is_contiguous() for x in tensors):
            raise ValueError(f"{name}: tensors must be contiguous, and on the device")
        calls.append((self.number, name, sum(x.nbytes for x in _pytree.tree_leaves(args[source]))))
        on_cpu = _pytree.tree_map_only(torch.Tensor, simulated_device.values, args)
        run = getattr(self, f"_with_gloo_{name}", None) or functools.partial(self._gloo_call, name)
        return Work(simulated_device.enqueue(lambda: run(*on_cpu), tensors))

    return method


def _between_two(name):
    """A pair has a communicator of its own, and its first call holds the host until both are in it.

    Gloo's send ends only once the receive has begun, and so holds up the rest of the queue.
    """

    def method(self, tensors, peer, tag):
        [x], pair = tensors, sorted([self.index, peer])
        if x.device.type != "sim" or not x.is_contiguous():
            raise ValueError(f"{name}: the tensor must be contiguous, and on the device")
        if peer not in self.pairs:
            store = dist.PrefixStore(str(pair), self.store)
            self.pairs[peer] = gloo_group(store, pair.index(self.index), 2, LOOPBACK)
        calls.append((self.number, f"{name} {pair}", x.nbytes))
        call, cpu = getattr(self.pairs[peer], name), simulated_device.values(x)
        return Work(simulated_device.enqueue(lambda: call([cpu], pair.index(peer), 0).wait(), [x]))

    return method


class ProcessGroup:
    def __init__(self, store, rank, size, timeout):
        self.store, self.index, self.count, self.used = store, rank, size, False
        self.number, self.pairs = len(_groups), {}
        self.timeout, self.on_error = timeout, os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING")
        self._worker, self._aborted = Worker(), concurrent.futures.Future()
        _groups.append(self)

    allreduce = _queued("allreduce", 0)
    broadcast = _queued("broadcast", 0)
    allgather = _queued("allgather", 1)
    _allgather_base = _queued("_allgather_base", 1)
    reduce_scatter = _queued("reduce_scatter", 1)
    _reduce_scatter_base = _queued("_reduce_scatter_base", 1)
    alltoall_base = _queued("alltoall_base", 1)
    send = _between_two("send")
    recv = _between_two("recv")

    def shutdown(self):
        if self.used:
            self._meet("shutdown")

    def abort(self):
        """Queued calls end at once, and leave their tensors as they are."""
        self.used = False
        if not self._aborted.done():
            self._aborted.set_result(None)

    def _meet(self, occasion):
        self.store.set(f"{occasion} {self.index}", "")
        self.store.wait([f"{occasion} {rank}" for rank in range(self.count)])

    @functools.cached_property
    def _gloo(self):
        return gloo_group(self.store, self.index, self.count, LOOPBACK)

    def _gloo_call(self, name, *args):
        if not self._aborted.done():
            done = self._worker.submit(getattr(self._gloo, name)(*args).wait)
            concurrent.futures.wait([done, self._aborted], return_when="FIRST_COMPLETED")
            self._aborted.done() or done.result()

    # Gloo's own reduce-scatter is missing from some releases of torch.

    def _with_gloo_reduce_scatter(self, outputs, inputs, options=None):
        total = torch.cat([x.reshape(-1) for x in inputs[0]])
        self._gloo_call("allreduce", [total], options.reduceOp if options else dist.ReduceOp.SUM)
        own = total.split([x.numel() for x in inputs[0]])[self.index]
        outputs[0].copy_(own.view_as(outputs[0]))

    def _with_gloo__reduce_scatter_base(self, output, source, options=None):
        parts = source.view(self.count, output.numel()).unbind()
        self._with_gloo_reduce_scatter([output], [parts], options)


dist.Backend.register_backend("simulated_nccl", ProcessGroup, devices=["sim"])
