"""Paired timing. A machine's speed drifts, so systems take short turns in one job."""

import random
import sys
import time

import numpy as np

from benchmarks import world


def turn(step, count):
    """Seconds per call over `count` calls, on the slower rank."""
    world.comm().Barrier()
    start = time.perf_counter()
    for _ in range(count):
        step()
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        sys.modules["torch"].cuda.synchronize()  # a step only queues its work
    seconds = time.perf_counter() - start
    if "jax" in sys.modules:  # it runs in one rank, and needs the core on which MPI would spin
        everyone = world.comm().Ibarrier()
        while not everyone.Test():
            time.sleep(0.02)
    return max(world.comm().allgather(seconds)) / count


def rotate(steps, *, rounds, turn_seconds, min_calls=3):
    """Give each of the warmed-up `steps` one turn a round; return its seconds per call by round."""
    counts = {
        name: max(min_calls, round(turn_seconds / turn(step, 1))) for name, step in steps.items()
    }
    times = {name: [] for name in steps}
    # No system always inherits the same neighbour's caches and heap. Ranks share the seed.
    order, rng = list(steps), random.Random(0)
    for _ in range(rounds):
        rng.shuffle(order)
        for name in order:
            times[name].append(turn(steps[name], counts[name]))
    return {name: np.array(seconds) for name, seconds in times.items()}


def alone(work):
    """A step in which rank 0 works, and may use both cores: the other rank sleeps."""

    def step():
        if world.rank() == 0:
            work()
        done = world.comm().Ibarrier()
        while not done.Test():
            time.sleep(0.002)

    return step


def fastest(steps, *, rounds):
    """The name of the step that wins a short trial."""
    if len(steps) == 1:
        return next(iter(steps))
    times = rotate(steps, rounds=rounds, turn_seconds=0.1, min_calls=1)
    return min(times, key=lambda name: np.median(times[name]))
