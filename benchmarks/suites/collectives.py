"""Each collective on torch tensors, copies and checks included, beside MPI's own."""

from functools import partial

import numpy as np
import torch
from mpi4py import MPI

import pxmap as px
from benchmarks import tables, timing, world
from benchmarks.workloads import RANKS

SIZES = {"1 KiB": 2**10, "1 MiB": 2**20, "32 MiB": 2**25}
NOTES = """\
A rank passes float32 of that size. pxmap compares the ranks' arguments and returns a new tensor.
MPICH is called through mpi4py, and fills a buffer that is allocated once."""


def pairs_of(x):
    """By name: pxmap's call, MPI's, and the buffer that MPI's fills."""
    comm, me, own = world.comm(), world.rank(), x.numpy()
    other, swap = 1 - me, [(0, 1), (1, 0)]

    def into(size, call):
        out = np.empty(size, own.dtype)
        return partial(call, own, out), out

    def exchange():
        if me == 0:
            px.send(x, "dp", other)
        received = px.recv(x, "dp", other)
        if me == 1:
            px.send(x, "dp", other)
        return received

    def plain_exchange(own, out):
        if me == 0:
            comm.Send(own, other)
        comm.Recv(out, other)
        if me == 1:
            comm.Send(own, other)

    def sendrecv(own, out):
        comm.Sendrecv(own, other, recvbuf=out)

    n, copy = own.size, own.copy()
    return {
        ("psum", "Allreduce"): (partial(px.psum, x, "dp"), *into(n, comm.Allreduce)),
        ("pmax", "Allreduce(MAX)"): (
            partial(px.pmax, x, "dp"),
            *into(n, partial(comm.Allreduce, op=MPI.MAX)),
        ),
        ("all_gather", "Allgather"): (
            partial(px.all_gather, x, "dp", tiled=True),
            *into(n * RANKS, comm.Allgather),
        ),
        ("psum_scatter", "Reduce_scatter_block"): (
            partial(px.psum_scatter, x, "dp", tiled=True),
            *into(n // RANKS, comm.Reduce_scatter_block),
        ),
        ("all_to_all", "Alltoall"): (
            partial(px.all_to_all, x, "dp", tiled=True),
            *into(n, comm.Alltoall),
        ),
        ("broadcast", "Bcast"): (partial(px.broadcast, x, "dp"), partial(comm.Bcast, copy), copy),
        ("ppermute", "Sendrecv"): (partial(px.ppermute, x, "dp", swap), *into(n, sendrecv)),
        ("send, recv", "Send, Recv"): (exchange, *into(n, plain_exchange)),
    }


def main(options):
    times = {}
    with px.Mesh(dp=RANKS):
        for size, nbytes in SIZES.items():
            pairs, calls = pairs_of(torch.arange(nbytes / 4) % 64 + world.rank()), {}
            for names, (ours, theirs, expected) in pairs.items():
                if options.systems and names[0] not in options.systems:
                    continue
                theirs()
                if not np.array_equal(ours(), expected):
                    raise RuntimeError(f"{names[0]} differs from MPI's at {size}")
                calls.update(zip(names, (ours, theirs), strict=True))
            rounds = 3 if options.quick else 7
            times[size] = timing.rotate(calls, rounds=rounds, turn_seconds=0.02, min_calls=12)
    world.say(tables.survey("Collectives", times, [x for x in pairs if x[0] in calls]))
    world.say(NOTES)
