"""All-reduce of torch tensors: `px.psum`, copies included, beside Gloo and MPI."""

from functools import partial

import torch
import torch.distributed as dist

import pxmap as px
from benchmarks import gloo, tables, timing, world
from benchmarks.systems import Systems
from benchmarks.workloads import RANKS

SIZES = {"1 KiB": 2**10, "1 MiB": 2**20, "16 MiB": 2**24, "64 MiB": 2**26}
SYSTEMS = Systems()


def psum_on(mesh, x):
    def call():
        with mesh:
            return px.psum(x, "dp")

    return call


@SYSTEMS.add("psum")
def psum(x):
    """`px.psum` of float32 into a new tensor. Each call also enters `with mesh:`."""
    return psum_on(px.Mesh(dp=RANKS), x)


@SYSTEMS.add("psum-bfloat16", peer_of=["psum"])
def psum_bfloat16(x):
    """The same number of elements in bfloat16, so half of the bytes."""
    return psum_on(px.Mesh(dp=RANKS), x.bfloat16())


@SYSTEMS.add("psum-mpi", peer_of=["psum"])
def psum_mpi(x):
    """`px.psum` of float32 with `Config(transport="mpi")`."""
    return psum_on(px.Mesh(dp=RANKS, config=px.Config(transport="mpi")), x)


@SYSTEMS.add("gloo", peer_of=["psum"])
def gloo_all_reduce(x):
    """torch's `all_reduce` on loopback, in place. It soon sums infinities, at the same speed."""
    x = x.clone()

    def call():
        dist.all_reduce(x)
        return x

    return call


@SYSTEMS.add("mpich")
def mpich_allreduce(x):
    """mpi4py's `Allreduce`, into a buffer that is allocated once."""
    out = torch.empty_like(x)
    allreduce = partial(world.comm().Allreduce, x.numpy(), out.numpy())

    def call():
        allreduce()
        return out

    return call


def measure(names, nbytes, *, quick):
    values = torch.arange(nbytes // 4, dtype=torch.float32) % 64  # exact in bfloat16 too
    calls = {name: SYSTEMS[name].build(values + world.rank()) for name in names}
    for name, call in calls.items():
        if not torch.equal(call().float(), values * RANKS + sum(range(RANKS))):
            raise RuntimeError(f"{name} gave a wrong sum at {nbytes} bytes")
        timing.turn(call, 3)
    return timing.rotate(calls, rounds=3 if quick else 15, turn_seconds=0.03)


def main(options):
    names = SYSTEMS.chosen(options.systems)
    if not names:
        return
    with gloo.process_group():
        times = {size: measure(names, n, quick=options.quick) for size, n in SIZES.items()}
    pairs = [(name, ours) for name in names for ours in SYSTEMS[name].peer_of]
    world.say(tables.medians("Microseconds", times, names, scale=1e6))
    world.say(tables.ratios("Over psum", times, pairs))
    world.say(tables.ratios("Over MPICH", times, [("psum", "mpich")]))
    world.say("\n".join(f"- **{name}**: {SYSTEMS[name].about}" for name in names))
