"""The least that two ranks of one host can add to the plain loop: no checks, and no spare copy.

The weights are taken as one vector, of which each rank owns half. A rank copies its gradient of the
other half into shared memory, and adds its gradient of its own half to what it finds there.
"""

import itertools

import numpy as np
import torch

from benchmarks import world
from benchmarks.torch_models import cross_entropy
from benchmarks.workloads import RANKS, part


def replicated_step(model, adamw):
    """Each rank updates its own copy of all the weights, from the summed gradient."""
    halves, barrier = Halves(model), world.comm().Barrier
    for weight, total in zip(halves.weights, halves.views(halves.total), strict=True):
        weight.grad = total
    optimizer = adamw(halves.weights)

    def step(batch):
        loss, grads = halves.gradient(batch)
        barrier()  # the other rank's last update has read the sum
        halves.add_up(grads)
        barrier()
        optimizer.step()
        return loss

    return step


def sharded_step(model, adamw):
    """The weights lie once in shared memory, so nothing is gathered. Each rank updates its half."""
    halves, barrier = Halves(model), world.comm().Barrier
    flat = shared_vector(len(halves.total))
    for weight, view in zip(halves.weights, halves.views(flat), strict=True):
        weight.data = view.copy_(weight.data)  # both ranks write the same values
    own = flat.split(halves.middle)[halves.rank]
    own.grad = halves.total.split(halves.middle)[halves.rank]
    optimizer = adamw([own])

    def step(batch):
        loss, grads = halves.gradient(batch)
        halves.add_up(grads)
        optimizer.step()
        barrier()
        return loss

    return step


def shared_vector(size):
    from mpi4py import MPI

    window = MPI.Win.Allocate_shared(4 * size * (world.rank() == 0), 4, comm=world.comm())
    return torch.from_numpy(np.frombuffer(window.Shared_query(0)[0], np.float32, size))


class Halves:
    """A model's gradient, summed in shared memory."""

    def __init__(self, model):
        self.model, self.weights, self.rank = model, list(model.parameters()), world.rank()
        self.sizes = [weight.numel() for weight in self.weights]
        starts = [0, *itertools.accumulate(self.sizes)]
        self.total, self.middle = shared_vector(starts[-1]), (starts[-1] + 1) // 2
        # The weight in which the middle falls, and how much of it is in the first half.
        self.straddling = max(k for k, start in enumerate(starts) if start <= self.middle)
        self.cut = self.middle - starts[self.straddling]
        self.targets = self.split(self.views(self.total))
        self.share, self.barrier = torch.tensor(1 / RANKS), world.comm().Barrier

    def views(self, flat):
        runs = flat.split(self.sizes)
        return [run.view_as(weight) for run, weight in zip(runs, self.weights, strict=True)]

    def split(self, xs):
        k, flat = self.straddling, xs[self.straddling].reshape(-1)
        return [*xs[:k], flat[: self.cut]], [flat[self.cut :], *xs[k + 1 :]]

    def gradient(self, batch):
        batch = part(batch, self.rank)
        loss = cross_entropy(self.model(batch["x"]), batch["y"])
        return loss.detach(), torch.autograd.grad(loss, self.weights, self.share)

    def add_up(self, grads):
        """Afterwards this rank's half of `total` is complete."""
        halves, own, other = self.split(grads), self.rank, 1 - self.rank
        torch._foreach_copy_(self.targets[other], halves[other])
        self.barrier()
        torch._foreach_add_(self.targets[own], halves[own])
