"""What a direct call costs: the same steps on the pool and under `pxmap run`, in turns.

No launcher starts this suite. It starts the launched job itself, and tells it when to take a turn.
"""

import itertools
import random
import subprocess
import sys
import time
import warnings

import numpy as np
import torch

import pxmap as px
from benchmarks import tables
from benchmarks.suites.torch import pxmap_step
from benchmarks.workloads import RANKS, WORKLOADS

MESH = px.Mesh(dp=RANKS)
WARM_UP_STEPS = 4
# For each case: the transform, and whether the optimizer may reuse its inputs' memory.
TRAINING = {"": (px.pmap, True), ", no donate": (px.pmap, False), ", shard": (px.shard, True)}
NOTES = """\
- **tiny** is `pmap(lambda w, x: (w * x).mean(), out_axes="mean")` on 8 floats. The others are the
  torch suite's training steps, with `pmap` and `donate=True` unless they say otherwise.
- The allocator is glibc's own, as it is for users."""


def build(case):
    """A function that makes one call, and returns its loss."""
    if case == "tiny":
        mean = px.pmap(lambda w, x: (w * x).mean(), out_axes="mean", mesh=MESH)
        w, x = torch.tensor(2.0), torch.arange(8.0)
        return lambda: mean(w, x)
    name = case.partition(",")[0]
    transform, donate = TRAINING[case.removeprefix(name)]
    step = pxmap_step(WORKLOADS[name], transform(mesh=MESH), donate=donate)
    batches = itertools.cycle(px.tree.map(torch.from_numpy, WORKLOADS[name].batches()))
    return lambda: step(next(batches))


def turn(step, count):
    """Seconds per call, and the last loss."""
    start = time.perf_counter()
    for _ in range(count):
        loss = step()
    return (time.perf_counter() - start) / count, loss.item()


def compare(case, job, rounds):
    step = build(case)

    def launched(count):
        print(count, case, file=job.stdin, flush=True)
        return map(float, job.stdout.readline().split())

    systems = {"launcher": launched, "pool": lambda count: turn(step, count)}
    times, order, rng = {name: [] for name in systems}, list(systems), random.Random(0)
    for count in WARM_UP_STEPS, 1:
        (seconds, expected), (_, found) = (system(count) for system in systems.values())
        if not np.isclose(found, expected, rtol=1e-6, atol=0):
            raise RuntimeError(f"{case}: the pool's loss is {found}, the launcher's {expected}")
    count = min(max(3, round(0.25 / seconds)), 200)
    for _ in range(rounds):
        rng.shuffle(order)
        for name in order:
            seconds, _ = systems[name](count)
            times[name].append(seconds)
    base, pool = map(np.array, times.values())
    figures = (tables.figure(np.median(t) * 1e3) for t in (base, pool, pool - base))
    return [case, *figures, tables.ratio(pool, base)]


def main(options):
    warnings.filterwarnings("ignore", ".*went on computing")
    cases = ["tiny", *options.workloads]
    if "gpt" in cases and not options.quick:
        cases += ["gpt, no donate", "gpt, shard"]
    command = [sys.executable, "-m", "pxmap", "run", "-n", str(RANKS), "-m", __name__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as job:
        rows = [compare(case, job, 5 if options.quick else 9) for case in cases]
    header = ["Call", "Launcher, ms", "Pool, ms", "Difference, ms", "Pool / launcher"]
    print(tables.table(header, rows), NOTES, "", sep="\n\n")


def take_turns():
    """The launched job. Only rank 0 hears what to do."""
    built = None, None
    with MESH:
        while order := px.broadcast(sys.stdin.readline().strip(), "dp"):
            count, case = order.split(" ", 1)
            if built[0] != case:
                built = case, build(case)
            px.barrier("dp")
            seconds, loss = turn(built[1], int(count))
            if MESH.rank == 0:
                print(seconds, loss, flush=True)


if __name__ == "__main__":
    take_turns()
