"""With no launcher: steps beside the same under `pxmap run`, and `parallel_map` beside a pool.

This suite starts the launched job itself, and tells it when to take a turn.
"""

import itertools
import multiprocessing
import random
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

import pxmap as px
from benchmarks import tables, world
from benchmarks.suites.torch import pxmap_step
from benchmarks.workloads import RANKS, WORKLOADS

MESH = px.Mesh(dp=RANKS)
WARM_UP_STEPS = 4
PAIRS = [("loop in px.launch", "pxmap run"), ("pmap", "pxmap run"), ("shard", "pxmap run")]
NOTES = """\
The torch suite's steps. In the last two rows a notebook calls each step itself, so that its
function and plain arguments are sent to the ranks every time. The process pool has
two workers and is kept."""


def build(name, transform=px.pmap):
    """A function that makes one call, and returns its loss."""
    step = pxmap_step(WORKLOADS[name], transform(mesh=MESH))
    batches = itertools.cycle(px.tree.map(torch.from_numpy, WORKLOADS[name].batches()))
    return lambda: step(next(batches))


def turn(step, count):
    """Seconds per call, and the last loss."""
    start = time.perf_counter()
    for _ in range(count):
        loss = step()
    return (time.perf_counter() - start) / count, loss.item()


def turn_on_ranks(name, count):
    built = vars(world).setdefault("steps", {})  # a global would arrive as the caller's copy
    if name not in built:
        built.clear()
        built[name] = build(name)
    px.barrier("dp")
    return turn(built[name], count)


def in_turns(systems, rounds):
    times, order, rng = {name: [] for name in systems}, list(systems), random.Random(0)
    for _ in range(rounds):
        rng.shuffle(order)
        for name in order:
            times[name].append(systems[name]())
    return {name: np.array(seconds) for name, seconds in times.items()}


def steps(name, job, rounds):
    def launched(count):
        print(count, name, file=job.stdin, flush=True)
        return tuple(map(float, job.stdout.readline().split()))

    pmap, shard = build(name), build(name, px.shard)
    systems = {
        "pxmap run": launched,
        "loop in px.launch": lambda count: px.launch(turn_on_ranks, name, count, mesh=MESH),
        "pmap": lambda count: turn(pmap, count),
        "shard": lambda count: turn(shard, count),
    }
    for count in WARM_UP_STEPS, 1:
        seconds, losses = zip(*(system(count) for system in systems.values()), strict=True)
        if not np.allclose(losses, losses[0], rtol=1e-5, atol=0):
            raise RuntimeError(f"{name}: the losses of {', '.join(systems)} are {losses}")
    count = min(max(2, round(0.1 / seconds[0])), 200)
    return in_turns({k: lambda x=x: x(count)[0] for k, x in systems.items()}, rounds)


def count_to(n):
    return sum(k * k for k in range(n))


def sort(x):
    return np.sort(x)


def maps(rounds):
    cases = {
        "2 tiny items": (count_to, [10] * 2),
        "500 tiny items": (count_to, [10] * 500),
        "16 of 10 ms": (count_to, [250_000] * 16),
        "16 arrays of 4 MiB": (sort, list(np.random.default_rng(0).random((16, 2**19)))),
    }

    def timed(call):
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    times = {}
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("fork")) as pool:
        for title, (fn, items) in cases.items():
            calls = {
                "parallel_map": lambda fn=fn, x=items: px.parallel_map(fn, x, mesh=MESH),
                "ProcessPoolExecutor": lambda fn=fn, x=items: list(pool.map(fn, x)),
            }
            np.testing.assert_equal(*(call() for call in calls.values()))
            times[title] = in_turns({k: lambda x=x: timed(x) for k, x in calls.items()}, rounds)
    return tables.survey("Independent items", times, [tuple(calls)])


def main(options):
    warnings.filterwarnings("ignore", ".*went on computing")
    rounds = 3 if options.quick else 7
    mapped = maps(rounds)
    command = [sys.executable, "-m", "pxmap", "run", "-n", str(RANKS), "-m", __name__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as job:
        times = {name: steps(name, job, rounds) for name in options.workloads}
    print(tables.survey("No launcher", times, PAIRS), mapped, NOTES, "", sep="\n\n")


def take_turns():
    """The launched job. Only rank 0 hears what to do."""
    with MESH:
        while order := px.broadcast(sys.stdin.readline().strip(), "dp"):
            count, name = order.split()
            seconds, loss = turn_on_ranks(name, int(count))
            if MESH.rank == 0:
                print(seconds, loss, flush=True)


if __name__ == "__main__":
    take_turns()
